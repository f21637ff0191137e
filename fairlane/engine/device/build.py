"""Loads a model onto a device, sizes its KV pool, and makes it ready."""

import logging
from dataclasses import replace

import torch
from msgspec import structs

from fairlane.config import Settings
from fairlane.engine.assembly import Model, fitted, host_batch, host_runner, load_decoder, page_count
from fairlane.engine.backends.reference import ReferenceBackend
from fairlane.engine.backends.triton.backend import TritonBackend
from fairlane.engine.device import self_check
from fairlane.engine.device.memory import Allowance
from fairlane.engine.device.runner import DeviceRunner
from fairlane.engine.device.seam import Device
from fairlane.engine.models.checkpoint import Checkpoint, DummyCheckpoint
from fairlane.engine.models.spec import ModelSpec
from fairlane.engine.pages import PagePool
from fairlane.errors import StartupError

logger = logging.getLogger(__name__)

_MINIATURE = {"max_num_seqs": 4, "max_num_batched_tokens": 256, "max_model_len": 512}


def load_runner(
    settings: Settings, spec: ModelSpec, checkpoint: Checkpoint, device: Device, pages: int
) -> DeviceRunner:
    dtype = getattr(torch, settings.dtype)
    backend = TritonBackend(dtype, device.where, device.chip, quantized=settings.quantization == "fp8")
    decoder = load_decoder(settings, spec, checkpoint, backend, pages)
    return DeviceRunner(decoder, host_batch(settings), device, dtype, pruning=settings.candidate_pruning)


def start_on_gpu(settings: Settings, models: list[Model], device: Device) -> tuple[list[DeviceRunner], int]:
    """Runners that are warm and checked, and the bytes of their pools, which have the same number of pages."""
    allowance, itemsize = Allowance(device.memory(), settings), getattr(torch, settings.dtype).itemsize
    weights = {"for weights": sum(spec.weight_bytes(itemsize, bool(settings.quantization)) for spec, _ in models)}
    allowance.require(weights)
    logger.info("Checking the GPU's kernels; the first start compiles them, which takes a minute or two")
    try:
        _check_kernels(settings, self_check.miniature(models[0].spec), device)
        runners = [load_runner(fitted(settings, model.spec), *model, device, pages=1) for model in models]
        working_bytes = max(device.working_bytes(runner.warm_up) for runner in runners)
        page_bytes = sum(runner.decoder.page_bytes for runner in runners)
        pages = page_count(pool_bytes := allowance.pool_bytes(device.memory(), working_bytes, page_bytes), page_bytes)
        for runner in runners:
            runner.decoder = runner.decoder.with_pages(pages)
            runner.capture()
        _trial(settings, models[0].spec, pages).check_graphs(runners[0])
    except torch.OutOfMemoryError as error:
        free_bytes = device.memory().free_bytes
        raise allowance.refusal(weights | {"and more for buffers and steps": free_bytes}) from error
    except StartupError:
        raise
    except Exception as error:  # Triton's, its C compiler's and the driver's have no common class
        logger.exception("The GPU backend could not start")
        raise StartupError(
            f"the GPU backend could not start: {str(error)[-300:]}; it needs a C compiler and Python's headers, "
            "and --device cpu serves without the GPU"
        ) from error
    return runners, pool_bytes


def _check_kernels(settings: Settings, spec: ModelSpec, device: Device) -> None:
    settings = structs.replace(settings, **_MINIATURE)
    spec = replace(spec, context_tokens=_MINIATURE["max_model_len"])
    pages = 2 * -(-spec.context_tokens // settings.block_size) + _MINIATURE["max_num_seqs"]
    backend = ReferenceBackend(getattr(torch, settings.dtype), settings.quantization)
    reference = host_runner(settings, load_decoder(settings, spec, DummyCheckpoint(), backend, pages))
    runner = load_runner(settings, spec, DummyCheckpoint(), device, pages)
    fp8 = "weights" if settings.quantization else "kv" if settings.kv_cache_dtype == "fp8" else "nothing"
    _trial(settings, spec, pages).check_kernels(runner, reference, fp8=fp8)


def _trial(settings: Settings, spec: ModelSpec, pages: int) -> self_check.Trial:
    batch = host_batch(settings)
    return self_check.Trial(
        PagePool(pages, settings.block_size),
        rows=min(batch.max_rows, batch.max_tokens),
        budget_tokens=batch.max_tokens,
        context_tokens=min(settings.max_model_len or spec.context_tokens, pages * settings.block_size),
        vocab_size=spec.vocab_size,
    )
