"""Start-up on a GPU: check the kernels, load the weights, profile memory, size the KV pool, capture CUDA graphs."""

import atexit
import logging
import os
import shutil
import tempfile
from pathlib import Path

import torch
import triton

from fairlane.config import Settings
from fairlane.engine.backends.triton.backend import TritonBackend
from fairlane.engine.models.config import ModelConfig
from fairlane.engine.runner.device import Device
from fairlane.engine.runner.gpu import GpuRunner
from fairlane.engine.startup import self_check
from fairlane.engine.startup.cache_size import CacheCosts, CacheSize
from fairlane.engine.startup.memory_plan import GpuMemoryBudget, weight_bytes
from fairlane.engine.startup.runners import ModelSource, limit_context, load_weights, new_input_batch
from fairlane.engine.step_plan import RunnerLost
from fairlane.errors import StartupError

logger = logging.getLogger(__name__)


def load_gpu_runner(settings: Settings, source: ModelSource, device: Device, size: CacheSize) -> GpuRunner:
    dtype = getattr(torch, settings.dtype)
    backend = TritonBackend(dtype, device.where, device.chip)
    model = load_weights(settings, source, backend, size)
    return GpuRunner(model, new_input_batch(settings, source.config), device, dtype, pruning=settings.candidate_pruning)


def check_kernels(settings: Settings, config: ModelConfig, device: Device) -> None:
    ensure_writable_triton_cache()
    self_check.check_kernels(settings, config, lambda own, source, size: load_gpu_runner(own, source, device, size))


def start_on_gpu(settings: Settings, sources: list[ModelSource], device: Device) -> tuple[list[GpuRunner], CacheSize]:
    """Returns a warmed-up runner for each model, and the size of the cache that each has."""
    budget = GpuMemoryBudget(device.memory(), settings, is_stored_quantized=bool(sources[0].config.scheme))
    shards = [(source.config, source.communicator.shard) for source in sources]
    weights = {"for weights": sum(weight_bytes(settings, *shard) for shard in shards)}
    budget.require(weights)
    logger.info("Checking the GPU's kernels; the first start compiles them, which takes a minute or two")
    try:
        check_kernels(settings, sources[0].config, device)
        runners = [
            load_gpu_runner(limit_context(settings, source.config), source, device, CacheSize(1, 1))
            for source in sources
        ]
        activation_bytes = max(device.peak_bytes(runner.warm_up) for runner in runners)
        costs = CacheCosts.of(settings, *shards)
        size = costs.divide(settings, budget.pool_bytes(device.memory(), activation_bytes, costs.min_bytes))
        size = size.agreed_by(sources[0].communicator)
        for runner in runners:
            runner.model.cache.allocate(size.pages, size.state_slots)
            if settings.ranks == 1:  # steps with collectives run eagerly
                runner.capture()
        if settings.ranks == 1:
            self_check.SelfCheck(settings, sources[0].config, size).check_graphs(runners[0])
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
    return runners, size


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
