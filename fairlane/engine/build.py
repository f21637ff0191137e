"""Puts an engine together from settings: backend, weights, KV pool and token budget."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from msgspec.structs import replace

from fairlane.config import Settings
from fairlane.engine import assembly, placement
from fairlane.engine.assembly import Model
from fairlane.engine.backends.base import Backend
from fairlane.engine.backends.reference import ReferenceBackend
from fairlane.engine.eviction import rebuild_credit
from fairlane.engine.forecast import Speed
from fairlane.engine.models.checkpoint import Checkpoint, DummyCheckpoint, SafetensorsCheckpoint
from fairlane.engine.models.spec import ModelSpec
from fairlane.engine.pages import PagePool
from fairlane.engine.plan import AheadRunner, Chunk, History, StepPlan, StepRunner
from fairlane.engine.runner import Runner
from fairlane.engine.scheduler import Scheduler
from fairlane.engine.speculation.drafter import Drafter
from fairlane.engine.speculation.lengths import FixedLengths, MeasuredLengths
from fairlane.engine.speculation.lookup import LookupDrafter
from fairlane.engine.speculation.pairing import find_draft_model
from fairlane.engine.speculation.small_model import ModelDrafter
from fairlane.engine.speculation.stepper import Speculating
from fairlane.engine.stepping import Stepper, stepper_for
from fairlane.engine.tiers.build import open_tiers
from fairlane.engine.tiers.copier import PoolCopier
from fairlane.engine.tiers.store import Tiers
from fairlane.errors import StartupError
from fairlane.messages import Capacity, Sampling

if TYPE_CHECKING:
    from fairlane.engine.device.runner import DeviceRunner

logger = logging.getLogger(__name__)

TARGET_STEP_S = 0.1  # a new request waits for the step in hand, so this bounds what others can cost it
_CATCH_UP_S = 0.025  # that a draft model's reading of prompts may add to a step
_PROBE_TOKENS = {"cpu": 64, "cuda": 2048}  # enough that a step's time is mostly its tokens'


AnyRunner: TypeAlias = "Runner | DeviceRunner"


@dataclass(frozen=True)
class EngineParts:
    stepper: Stepper
    scheduler: Scheduler
    runner: AnyRunner
    tiers: Tiers | None
    settings: Settings  # with every `auto` and None of the engine's filled in
    capacity: Capacity
    context_tokens: int  # the longest sequence that both the model and the pool can take
    interpreted: bool  # a step may then take minutes

    def close(self) -> None:
        if self.tiers:
            self.tiers.close()


def build_engine(settings: Settings, folder: Path, spec: ModelSpec) -> EngineParts:
    settings = placement.place(settings)
    models = [Model(spec, _checkpoint(settings, folder))]
    if settings.draft_model:
        draft_folder, draft_spec = find_draft_model(settings, folder, spec)
        models.append(Model(draft_spec, _checkpoint(settings, draft_folder)))
    settings = placement.resolve(settings, spec, models[0].checkpoint.dtype)
    torch.set_num_threads(settings.threads or 1)
    runners, pool_bytes = _start_runners(settings, models)

    runner, page_bytes = runners[0], sum(each.decoder.page_bytes for each in runners)
    pages = assembly.page_count(pool_bytes, page_bytes)
    pool = PagePool(pages, settings.block_size, rebuild_credit(spec.attention_tokens))
    context_tokens = min(settings.max_model_len or spec.context_tokens, capacity_tokens := pages * pool.page_tokens)
    if context_tokens != settings.max_model_len:
        logger.warning("The KV pool limits the context to %d tokens; raise --kv-cache-memory for more", context_tokens)
    interpreted = settings.backend == "triton" and settings.device == "cpu"
    speed, *draft_speeds = (Speed() if interpreted else _measure(each, pool, settings) for each in runners)
    budget_tokens = _budget(settings, runner, speed)
    pools = [layer.attention.pages for layer in runner.decoder.layers]
    tiers = open_tiers(settings, folder, PoolCopier(pools, runner.drain if isinstance(runner, AheadRunner) else None))
    scheduler = Scheduler(
        pool,
        rows=settings.max_num_seqs or 1,
        budget_tokens=budget_tokens,
        context_tokens=context_tokens,
        queue_depth=settings.max_queue_depth,
        speed=speed,
        tiers=tiers,
    )
    drafter: Drafter = LookupDrafter()
    for draft_runner, draft_speed in zip(runners[1:], draft_speeds, strict=True):
        drafter = ModelDrafter(
            draft_runner,
            page_tokens=pool.page_tokens,
            context_tokens=min(context_tokens, draft_runner.decoder.spec.context_tokens),
            budget_tokens=_budget(settings, draft_runner, draft_speed, _CATCH_UP_S),
            step_s=draft_speed.step_s or 1,
        )
    stepper = _stepper(settings, scheduler, runner, drafter, speed)
    settings = replace(settings, max_num_batched_tokens=budget_tokens, kv_cache_memory=pool_bytes)
    capacity = Capacity(capacity_tokens, page_bytes / pool.page_tokens, sum(r.decoder.weight_bytes for r in runners))
    return EngineParts(stepper, scheduler, runner, tiers, settings, capacity, context_tokens, interpreted)


def _checkpoint(settings: Settings, folder: Path) -> Checkpoint:
    return DummyCheckpoint(settings.device) if settings.load_format == "dummy" else SafetensorsCheckpoint(folder)


def _start_runners(settings: Settings, models: list[Model]) -> tuple[Sequence[AnyRunner], int]:
    """Also returns the bytes of their pools. A backend is imported only when it is used, as importing it is slow."""
    if settings.backend == "triton":
        from fairlane.engine.device import build, seam

        if settings.device == "cuda":
            return build.start_on_gpu(settings, models, seam.CudaDevice())
    pool_bytes = settings.kv_cache_memory or 0
    page_bytes = sum(len(spec.layers) * assembly.kv_layout(settings, spec).page_bytes for spec, _ in models)
    pages = assembly.page_count(pool_bytes, page_bytes)
    fitted = [(assembly.fitted(settings, model.spec, pages * settings.block_size), model) for model in models]
    if settings.backend == "triton":
        logger.warning("Triton's kernels are interpreted: this is for testing, and a step takes seconds or minutes")
        return [build.load_runner(own, *model, seam.InterpretedDevice(), pages) for own, model in fitted], pool_bytes
    backend = host_backend(settings)
    return [assembly.host_runner(own, assembly.load_decoder(own, *m, backend, pages)) for own, m in fitted], pool_bytes


def host_backend(settings: Settings) -> Backend[Any, Any]:
    dtype = getattr(torch, settings.dtype)
    if settings.backend == "reference":
        return ReferenceBackend(dtype, settings.quantization)
    logger.info("Loading the CPU kernels; the first start compiles them, which takes some seconds")
    from fairlane.engine.backends.cpu.backend import CpuBackend

    return CpuBackend(dtype, settings.threads or 1, quantized=settings.quantization == "int8")


def _stepper(settings: Settings, scheduler: Scheduler, runner: AnyRunner, drafter: Drafter, speed: Speed) -> Stepper:
    """Drafts need the last step's tokens, so they exclude look-ahead. Where there is that, `auto` keeps it."""
    unasked = settings.speculative == "auto" and not settings.draft_model
    if settings.speculative == "off" or (unasked and isinstance(runner, AheadRunner)):
        return stepper_for(scheduler, runner, runner.watch)
    lengths = MeasuredLengths(speed, drafter) if settings.speculative == "auto" else FixedLengths()
    return Speculating(scheduler, runner, drafter, lengths, most_outputs=runner.max_outputs, watch=runner.watch)


def _budget(settings: Settings, runner: AnyRunner, speed: Speed, step_s: float = TARGET_STEP_S) -> int:
    in_time = round(step_s / speed.token_s) if speed.token_s else runner.max_tokens
    return settings.max_num_batched_tokens or min(
        runner.max_tokens, max(assembly.least_budget_tokens(settings), in_time)
    )


def _measure(runner: AnyRunner, pool: PagePool, settings: Settings) -> Speed:
    spec, limits = (
        runner.decoder.spec,
        (runner.max_tokens, settings.max_model_len or 1, pool.page_count * pool.page_tokens),
    )
    tokens = min(_PROBE_TOKENS[settings.device], spec.context_tokens, *limits)
    return Speed(
        _time_step(runner, pool, tokens, spec.vocab_size) / tokens, _time_step(runner, pool, 1, spec.vocab_size)
    )


def _time_step(runner: StepRunner, pool: PagePool, tokens: int, vocab_size: int) -> float:
    """Runs a prefill a few times, on pages that are still blank, and returns its best time in seconds."""
    prompt = [token % vocab_size for token in range(tokens)]
    history = History(Sampling(max_tokens=1), prompt, ())
    plan = StepPlan([Chunk(0, 0, prompt, range(pool.pages_for(tokens)), samples=True, history=history)])
    times_s: list[float] = []
    while len(times_s) < 3 and sum(times_s) < 2:
        began = time.perf_counter()
        runner.forward(plan)
        if runner.sample().failed_rows:
            raise StartupError("the model's logits are not finite: its weights are damaged, or overflow --dtype")
        times_s.append(time.perf_counter() - began)
    return min(times_s)
