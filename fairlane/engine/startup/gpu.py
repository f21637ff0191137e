"""Start-up on a GPU: check the kernels, load the weights, profile memory, size the KV pool, capture CUDA graphs."""

import atexit
import logging
import os
import shutil
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import triton

from fairlane.config import Settings
from fairlane.engine.backends.triton.backend import TritonBackend
from fairlane.engine.models.config import ModelConfig
from fairlane.engine.models.heads.base import HeadConfig
from fairlane.engine.runner.device import Device
from fairlane.engine.runner.gpu import GpuRunner
from fairlane.engine.runner.gpu_head import GpuHeadRunner
from fairlane.engine.startup import adapter_slots, self_check
from fairlane.engine.startup.cache_size import CacheCosts, CacheSize
from fairlane.engine.startup.memory_plan import GpuMemoryBudget, weight_bytes
from fairlane.engine.startup.runners import ModelSource, input_batch_for, limit_context, load_head_parts, load_weights
from fairlane.engine.startup.shared_device import SharedDevice, split_pages
from fairlane.engine.step_plan import RunnerLost
from fairlane.errors import StartupError

logger = logging.getLogger(__name__)


def gpu_backend(settings: Settings, device: Device) -> TritonBackend:
    return TritonBackend(getattr(torch, settings.dtype), device.where, device.chip)


def load_gpu_runner(
    settings: Settings, source: ModelSource, device: Device, size: CacheSize, pages: torch.Tensor | None = None
) -> GpuRunner:
    dtype = getattr(torch, settings.dtype)
    model = load_weights(settings, source, gpu_backend(settings, device), size, pages)
    return GpuRunner(model, input_batch_for(settings, model), device, dtype, pruning=settings.candidate_pruning)


def load_gpu_runners(
    models: Sequence[tuple[Settings, ModelSource]], device: Device, size: CacheSize, pages: Sequence[torch.Tensor]
) -> tuple[GpuRunner, GpuRunner | GpuHeadRunner | None]:
    """The model's, and that of its draft model or head."""
    runner = load_gpu_runner(*models[0], device, size, pages[0])
    if len(models) == 1:
        return runner, None
    if isinstance(models[1][1].config, HeadConfig):
        assert runner.drafts
        return runner, GpuHeadRunner(*load_head_parts(*models[1], runner.model, size, pages[1]), device, runner.drafts)
    return runner, load_gpu_runner(*models[1], device, size, pages[1])


def check_kernels(settings: Settings, config: ModelConfig, device: Device) -> None:
    ensure_writable_triton_cache()
    self_check.check_kernels(settings, config, lambda own, source, size: load_gpu_runner(own, source, device, size))


def check_graphs(
    settings: Settings, runner: GpuRunner, size: CacheSize, costs: CacheCosts, shared: SharedDevice
) -> None:
    config = runner.model.config
    with shared.borrow(self_check.pages_needed(settings, config), size, costs) as borrowed:
        shared.in_turn(partial(self_check.SelfCheck(settings, config, size, borrowed).check_graphs, runner))


def start_on_gpu(
    settings: Settings, sources: list[ModelSource], device: Device, shared: SharedDevice
) -> tuple[GpuRunner, GpuRunner | GpuHeadRunner | None, CacheSize]:
    """Returns the model's runner and any draft's, warmed up, and the size of the cache that each has.

    With several ranks, each calls it at once: the warm-up makes NCCL's connections, which a capture cannot, and all
    capture the same collectives in the same order. Rank 0 is left to call `check_graphs`.

    Other models serve on while the weights are loaded, and pause for whatever is measured or captured.
    """
    if settings.ranks > 1:
        sources[0].communicator.free_graphs = device.free_graphs
    memory = device.memory()
    budget = GpuMemoryBudget(
        memory, settings, is_stored_quantized=bool(sources[0].config.scheme), has_pool=bool(shared.arena)
    )
    shards = [(source.config, source.communicator.shard) for source in sources]
    weights = {"for weights": sum(weight_bytes(settings, *shard) for shard in shards)}
    budget.require(weights)
    slots = adapter_slots.on_gpu(settings, sources[0].config, memory.total_bytes)
    sources = [sources[0]._replace(adapter_slots=sources[0].communicator.all_reduce_min(slots)), *sources[1:]]
    if settings.max_loras:
        budget.require(weights | {"for --max-loras": slots * adapter_slots.slot_bytes(settings, sources[0].config)})
    logger.info("Checking the GPU's kernels; the first start compiles them, which takes a minute or two")
    try:
        shared.in_turn(partial(check_kernels, settings, sources[0].config, device))
        costs = CacheCosts.of(settings, *shards)
        # Kernels are compiled for the pages' stride, so the one page of the warm-up is laid out as the arena's are.
        one_page = split_pages(
            torch.empty(costs.page_bytes, dtype=torch.uint8, device=device.where), 1, costs.page_sizes
        )
        limited = [(limit_context(settings, source.config), source) for source in sources]
        main, draft = load_gpu_runners(limited, device, CacheSize(1, 1), one_page)
        runners = [main, draft] if draft else [main]
        activation_bytes = max(shared.in_turn(partial(device.peak_bytes, runner.warm_up)) for runner in runners)
        pool_bytes = budget.pool_bytes(device.memory(), activation_bytes, costs.min_bytes, shared.others_bytes)
        size = shared.size_for(settings, costs, pool_bytes).agreed_by(sources[0].communicator)
        for runner, pages in zip(runners, shared.pages(main.model.backend, settings, costs, size), strict=True):
            runner.model.cache.allocate(size.pages, size.state_slots, pages)
            shared.in_turn(runner.capture)
        if isinstance(draft, GpuHeadRunner) and main.takes_trees:
            shared.in_turn(main.capture_trees)
        if settings.ranks == 1:
            check_graphs(settings, main, size, costs, shared)
    except torch.OutOfMemoryError as error:
        free_bytes = device.memory().free_bytes
        raise budget.refusal(weights | {"and more for buffers and activations": free_bytes}) from error
    except (StartupError, RunnerLost):
        raise
    except Exception as error:  # Triton's, its C compiler's and the driver's have no common class
        logger.exception("The GPU backend could not start")
        if isinstance(error, torch.AcceleratorError):
            cause = f"{str(error).splitlines()[0]}; `make gpu-check` tests each kernel"
        else:
            cause = f"{str(error)[-300:]}; it needs a C compiler and Python's headers"
        raise StartupError(
            f"the GPU backend could not start: {cause}, and --device cpu serves without the GPU"
        ) from error
    return main, draft, size


def ensure_writable_triton_cache() -> None:
    """Triton loads each kernel from its cache folder, so it cannot run without a writable one."""
    folder = Path(triton.knobs.cache.dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = f"cannot be kept in {folder}: {error.strerror}; set TRITON_CACHE_DIR to a folder that can be written"
        try:
            scratch = tempfile.mkdtemp(prefix="fairlane-triton-")
        except OSError:
            raise StartupError(f"there is no temporary folder, and the GPU kernels {cause}") from error
        os.environ["TRITON_CACHE_DIR"] = scratch
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        logger.warning("Each start compiles the GPU kernels, as they %s", cause)
