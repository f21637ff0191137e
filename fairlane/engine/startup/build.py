"""Builds an engine from settings: device, memory plan, weights, token budget, KV offload, scheduler and step loop."""

import gc
import hashlib
import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from msgspec.structs import replace

from fairlane import __version__
from fairlane.config import Settings
from fairlane.engine.backends.kv_layout import LAYOUT
from fairlane.engine.distributed.rank_copier import RankCopier
from fairlane.engine.kv_cache.offload.copier import PoolCopier
from fairlane.engine.kv_cache.offload.disk import DiskStore
from fairlane.engine.kv_cache.offload.store import OffloadStore, PageCopier
from fairlane.engine.lora.ranks import LeaderStore
from fairlane.engine.lora.store import SlotStore
from fairlane.engine.machine import format_size, free_memory_bytes
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.config import ModelConfig, require_even_split
from fairlane.engine.models.heads.base import Head
from fairlane.engine.pipeline_step import PipelineLoop
from fairlane.engine.runner.compactor import TorchCompactor
from fairlane.engine.runner.cpu import CpuRunner
from fairlane.engine.runner.head import BaseHeadRunner, CpuHeadRunner
from fairlane.engine.scheduler.scheduler import Scheduler
from fairlane.engine.startup import adapter_slots, auto_settings, compression, memory_plan, token_budget
from fairlane.engine.startup.cache_size import CacheCosts, CacheSize, longest_sequence, new_kv_cache
from fairlane.engine.startup.drafts import open_draft, read_drafts, tapped, taps_of
from fairlane.engine.startup.runners import (
    ModelSource,
    cpu_backend,
    limit_context,
    load_cpu_runners,
    open_model,
)
from fairlane.engine.startup.shared_device import SharedDevice
from fairlane.engine.startup.speculation import new_drafter, new_speculator
from fairlane.engine.step import StepLoop
from fairlane.engine_api import Capacity
from fairlane.errors import StartupError
from fairlane.model_folder import weight_files

if TYPE_CHECKING:
    from fairlane.engine.distributed.process_group import GroupCommunicator
    from fairlane.engine.runner.gpu import GpuRunner
    from fairlane.engine.runner.gpu_head import GpuHeadRunner

logger = logging.getLogger(__name__)

AnyRunner: TypeAlias = "CpuRunner | GpuRunner"
DraftRunner: TypeAlias = "AnyRunner | CpuHeadRunner | GpuHeadRunner | None"


@dataclass(frozen=True)
class EngineParts:
    step_loop: StepLoop
    scheduler: Scheduler
    runner: AnyRunner
    settings: Settings  # with every `auto` and None of the engine's filled in
    capacity: Capacity
    context_tokens: int  # the longest sequence that both the model and the pool can take
    interpreted: bool  # under Triton's interpreter, where a step may take minutes
    group: "GroupCommunicator | None"  # with tensor or pipeline parallelism
    copier: PageCopier
    has_long_rope: bool  # LongRoPE's long factors are in use
    timing: token_budget.Timing
    resources: ExitStack

    def close(self) -> None:
        self.resources.close()


def build_engine(
    settings: Settings, folder: Path, config: ModelConfig, shared: SharedDevice | None = None
) -> EngineParts:
    shared = shared or SharedDevice()
    require_even_split(settings, config)
    config = config.served_with(settings)
    settings = auto_settings.select_device(settings)
    drafts = read_drafts(settings, folder, config)
    if drafts and settings.speculative == "auto" and not settings.draft_model:
        try:
            return _build(settings, folder, config, drafts, shared)
        except StartupError as error:
            logger.warning("Starting again without the checkpoint's MTP layer: %s", error)
        drafts = []
        gc.collect()
    return _build(settings, folder, config, drafts, shared)


def _build(
    settings: Settings, folder: Path, config: ModelConfig, drafts: list[ModelConfig], shared: SharedDevice
) -> EngineParts:
    config = tapped(config, taps_of(drafts))
    models = [open_model(settings, folder, config), *(open_draft(settings, folder, config, each) for each in drafts)]
    settings = memory_plan.resolve_settings(settings, config, models[0].checkpoint.dtype, drafts, shared)
    group = None
    with ExitStack() as resources:
        if settings.ranks > 1:
            from fairlane.engine.distributed.launcher import RankLauncher

            group = resources.enter_context(closing(RankLauncher(settings, folder, config.taps))).group
            models[0] = open_model(settings, folder, config, group)
        runner, draft, size = start_runners(settings, models, shared)
        if group:
            group.wait_until_loaded()
        return _assemble(settings, folder, runner, draft, size, group, shared, resources)


def start_runners(
    settings: Settings, sources: list[ModelSource], shared: SharedDevice
) -> tuple[AnyRunner, DraftRunner, CacheSize]:
    """The model's runner, any draft's, and the size of the cache that each has. Only the backend in use is imported."""
    shared.set_torch_threads(settings)
    main = sources[0]._replace(
        adapter_slots=adapter_slots.on_cpu(settings), saves_queries=settings.kv_compression != "off"
    )
    sources = [main, *sources[1:]]
    if settings.backend == "triton":
        from fairlane.engine.runner import device
        from fairlane.engine.startup import gpu

        if settings.device == "cuda":
            return gpu.start_on_gpu(settings, sources, device.CudaDevice(), shared)
    costs = _cache_costs(settings, sources)
    size = shared.size_for(settings, costs, settings.kv_cache_memory or 0).agreed_by(sources[0].communicator)
    context_tokens = longest_sequence(settings, sources[0].config, size)
    limited = [(limit_context(settings, source.config, context_tokens), source) for source in sources]
    if settings.backend == "triton":
        logger.warning("Triton's kernels are interpreted: this is for testing, and a step takes seconds or minutes")
        interpreter = device.InterpretedDevice()
        pages = shared.pages(gpu.gpu_backend(settings, interpreter), settings, costs, size)
        return *gpu.load_gpu_runners(limited, interpreter, size, pages), size
    backend = cpu_backend(settings)
    pages = shared.pages(backend, settings, costs, size)
    return *load_cpu_runners(limited, backend, size, pages), size


def _cache_costs(settings: Settings, models: Sequence[ModelSource | CausalLM | Head]) -> CacheCosts:
    return CacheCosts.of(settings, *((model.config, model.communicator.shard) for model in models))


def _assemble(
    settings: Settings,
    folder: Path,
    runner: AnyRunner,
    draft: DraftRunner,
    size: CacheSize,
    group: "GroupCommunicator | None",
    shared: SharedDevice,
    resources: ExitStack,
) -> EngineParts:
    models = [runner.model, draft.model] if draft else [runner.model]
    costs = _cache_costs(settings, models)
    config = runner.model.config
    context_tokens = longest_sequence(settings, config, size)
    tokens_per_page = config.cache_groups.tokens_per_page(context_tokens, settings.block_size)
    _log_limits(settings, config, size, context_tokens)
    rows = size.rows or settings.max_num_seqs or 1
    interpreted = settings.backend == "triton" and settings.device == "cpu"
    adapter_store = _adapter_store(runner, group)
    if group and not isinstance(runner, CpuRunner) and not interpreted:  # only now do the other ranks follow steps
        from fairlane.engine.startup import gpu

        gpu.check_graphs(settings, runner, size, costs, shared)
    with shared.borrow(token_budget.pages_needed(settings, len(config.cache_groups)), size, costs) as pages:
        timing, *draft_timings = (
            token_budget.Timing() if interpreted else _measure(each, settings, context_tokens, pages, shared)
            for each in (runner, draft)
            if each and not isinstance(each, BaseHeadRunner)
        )
    budget_tokens = token_budget.step_budget(settings, timing, runner.max_tokens)
    most_budget_tokens, large_step_tokens = token_budget.growth(settings, timing, runner.max_tokens)
    copier = _page_copier(runner, group)
    is_long = bool(config.short_context_tokens and runner.model.max_positions > config.short_context_tokens)
    if offload := open_offload_store(settings, folder, copier, has_long_rope=is_long):
        resources.callback(offload.close)
    compactor = _compactor(settings, runner, context_tokens, resources)
    kv_cache = new_kv_cache(settings, config, size, offload, pages=None if group else (), compactor=compactor)
    if not group:
        kv_cache.share = shared.join(kv_cache.pool, costs.page_bytes, resources)
    scheduler = Scheduler(
        kv_cache,
        rows=rows,
        budget_tokens=budget_tokens,
        most_budget_tokens=most_budget_tokens,
        large_step_tokens=large_step_tokens,
        buffer_tokens=min(runner.max_tokens, token_budget.max_budget_tokens(settings)),
        context_tokens=context_tokens,
        stages=settings.pipeline_parallel_size,
        queue_depth=settings.max_queue_depth,
        max_slowdown=settings.max_slowdown,
        is_decode_replica=settings.role == "decode",
        adapter_store=adapter_store,
        cost_model=timing.cost_model(
            config.attention_tokens,
            costs.page_bytes / tokens_per_page / runner.model.weight_bytes,
            config.head_to_layers * settings.tensor_parallel_size,  # the LM head is not sharded
        ),
    )
    if scheduler.adapter_pager:
        resources.callback(scheduler.adapter_pager.close)
    drafter = new_drafter(settings, runner, draft, draft_timings, context_tokens, scheduler.cost_model)
    loop_class = PipelineLoop if settings.pipeline_parallel_size > 1 else StepLoop
    step_loop = loop_class(scheduler, runner, new_speculator(settings, scheduler, runner, drafter), runner.timer)
    settings = replace(
        settings,
        max_num_seqs=rows,
        max_loras=adapter_store.slot_count if adapter_store else 0,
        max_num_batched_tokens=budget_tokens,
        kv_cache_memory=settings.kv_cache_memory or costs.bytes_of(size),
    )
    capacity = Capacity(
        int(size.pages * tokens_per_page),
        costs.page_bytes / tokens_per_page,
        sum(model.weight_bytes for model in models),
        adapter_store.targets if adapter_store else {},
    )
    return EngineParts(
        step_loop,
        scheduler,
        runner,
        settings,
        capacity,
        context_tokens,
        interpreted,
        group,
        copier,
        is_long,
        timing,
        resources.pop_all(),
    )


def _compactor(
    settings: Settings, runner: AnyRunner, context_tokens: int, resources: ExitStack
) -> TorchCompactor | None:
    if not (spec := compression.compressed_spec(settings, runner.model.config)):
        return None
    compression.require_room(spec, context_tokens)
    scales = compression.attention_scales(runner.model)
    compactor = TorchCompactor(spec, runner.model.cache, scales, runner.synchronize, settings.threads or 1)
    return resources.enter_context(closing(compactor))


def _page_copier(runner: AnyRunner, group: "GroupCommunicator | None") -> PageCopier:
    own = PoolCopier(runner.model.cache.pools, runner.synchronize)
    if not group:
        return own
    with group.collective():
        return RankCopier(own, group)


def _adapter_store(runner: AnyRunner, group: "GroupCommunicator | None") -> SlotStore | LeaderStore | None:
    if not (group and runner.adapter_store):
        return runner.adapter_store
    with group.collective():
        return LeaderStore(runner.adapter_store, group)


def _log_limits(settings: Settings, config: ModelConfig, size: CacheSize, context_tokens: int) -> None:
    if context_tokens != settings.max_model_len:
        logger.warning("The KV pool limits the context to %d tokens; raise --kv-cache-memory for more", context_tokens)
    elif context_tokens == config.default_context_tokens < config.context_tokens:
        logger.info("The context is %d tokens; --max-model-len takes up to %d", context_tokens, config.context_tokens)
    if 0 < size.rows < (settings.max_num_seqs or 1):
        logger.warning(
            "The KV cache holds the state of %d running sequences; raise --kv-cache-memory for more", size.rows
        )


def _measure(
    runner: AnyRunner, settings: Settings, context_tokens: int, pages: Sequence[int], shared: SharedDevice
) -> token_budget.Timing:
    config = runner.model.config
    max_tokens = min(runner.max_tokens, context_tokens, config.context_tokens)
    return token_budget.measure(
        runner,
        settings,
        pages,
        shared.in_turn,
        max_tokens=max_tokens,
        vocab_size=config.vocab_size,
        groups=len(config.cache_groups),
    )


def kv_folder(settings: Settings) -> Path:
    return settings.data_folder / "kv"


def open_offload_store(
    settings: Settings, model_folder: Path, copier: PageCopier, *, has_long_rope: bool = False
) -> OffloadStore | None:
    host_bytes, disk_bytes = settings.kv_host_memory or 0, settings.kv_disk_space or 0
    for flag, size in (("--kv-host-memory", host_bytes), ("--kv-disk-space", disk_bytes)):
        if 0 < size < 2 * copier.page_bytes:
            raise StartupError(f"{flag} {size} bytes is less than two KV pages, which take {copier.page_bytes} each")
    if host_bytes > (free_bytes := free_memory_bytes()):
        raise StartupError(f"--kv-host-memory {format_size(host_bytes)} exceeds the free {format_size(free_bytes)}")
    disk = None
    if disk_bytes:
        fingerprint = kv_fingerprint(settings, model_folder, has_long_rope=has_long_rope)
        disk = DiskStore(kv_folder(settings), fingerprint, copier.page_bytes, disk_bytes)
    return OffloadStore(copier, host_bytes, disk) if host_bytes or disk else None


def kv_fingerprint(settings: Settings, folder: Path, *, has_long_rope: bool, version: str = __version__) -> bytes:
    """Hashes all that KV depends on besides tokens, including the weights: file names and times can be stale."""
    s = settings
    chosen = (version, LAYOUT, s.backend, s.dtype, s.quantization, s.kv_cache_dtype, s.block_size, s.load_format)
    identity = hashlib.sha256(repr((*chosen, s.cpu_activations)).encode())
    if s.ranks > 1:  # a page is each rank's part in turn
        identity.update(repr((s.tensor_parallel_size, s.pipeline_parallel_size)).encode())
    if has_long_rope:
        identity.update(b"long factors")
    logger.info("Hashing the weights, so that nothing computed by another model is ever used")
    for path in [folder / "config.json", *([] if s.load_format == "dummy" else weight_files(folder))]:
        with path.open("rb") as file:
            identity.update(hashlib.file_digest(file, "sha256").digest())
    return identity.digest()
