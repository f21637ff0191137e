"""Chooses the device, backend and dtypes that are left on `auto`, and refuses settings that conflict."""

import logging
import os
import re
from importlib.util import find_spec
from pathlib import Path

import torch
from msgspec.structs import replace

from fairlane.config import Settings
from fairlane.engine.backends import fp8
from fairlane.engine.backends.kv_layout import KvLayout
from fairlane.engine.distributed.torchrun import local_ranks
from fairlane.engine.kv_cache.spec import LatentSpec, PagedSpec
from fairlane.engine.layers.quantization import registry as quantization
from fairlane.engine.machine import usable_cores
from fairlane.engine.models.config import ModelConfig
from fairlane.errors import StartupError

logger = logging.getLogger(__name__)

_DEVICES = Path("/dev")
_DEFAULT_MAX_NUM_SEQS = {"cpu": 32, "cuda": 256}
_GPU_MEMORY_UTILIZATION = 0.9
_MAX_GPU_HEAD_DIM = 512


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def has_gpu() -> bool:
    """Whether an NVIDIA device is visible to this process, even if torch cannot use it."""
    hidden = not re.match(r"\d|GPU-|MIG-", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    return not hidden and any(os.access(node, os.R_OK | os.W_OK) for node in _DEVICES.glob("nvidia[0-9]*"))


def _driver_fault() -> str | None:
    """Why torch's CUDA build cannot open the GPU that is there. `is_available` only says that it cannot."""
    if torch.version.cuda and not torch.cuda.is_available() and has_gpu():
        try:
            torch.cuda.init()  # type: ignore[no-untyped-call]
        except RuntimeError as error:
            return f"torch, built for CUDA {torch.version.cuda}, cannot use this machine's GPU: {error}"
    return None


def why_no_gpu() -> str | None:
    """The reason that no GPU can be used, or None if one can."""
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return _driver_fault() or "torch finds no GPU"
    if (capability := torch.cuda.get_device_capability(0)) < (8, 0):
        return f"{torch.cuda.get_device_name(0)} is sm_{capability[0]}{capability[1]}, and the minimum is sm_80"
    return "TRITON_INTERPRET is set" if is_interpreted() else None


def select_device(settings: Settings) -> Settings:
    """Chooses the device and the backend. It needs no model, so a mistake shows before any download."""
    device, backend = settings.device, settings.backend
    if backend in ("cpu", "reference") and device == "cuda":
        raise StartupError(f"--backend {backend} runs only on --device cpu; use --backend triton")
    if device != "cpu" and backend in ("auto", "triton") and (reason := why_no_gpu()) is None:
        device, backend = "cuda", "triton"
    elif device == "cuda":
        raise StartupError(f"--device cuda cannot be used: {reason}")
    else:
        if device == backend == "auto" and (fault := _driver_fault()):
            raise StartupError(f"{fault}; fix the NVIDIA driver, or pass --device cpu to serve without the GPU")
        if device == backend == "auto" and (torch.cuda.is_available() or has_gpu()):
            logger.warning("The GPU is not used: %s", reason)
        device, backend = "cpu", "cpu" if backend == "auto" else backend
    if backend == "triton" and not find_spec("triton"):
        raise StartupError("--backend triton needs the package triton, 3.6 or later")
    if backend == "triton" and device == "cpu" and not is_interpreted():
        raise StartupError(
            "--backend triton needs a GPU; to run its kernels slowly without one, set TRITON_INTERPRET=1"
        )
    if device == "cuda" and settings.ranks > 1 and (found := torch.cuda.device_count()) < local_ranks(settings):
        raise StartupError(f"{local_ranks(settings)} ranks need a GPU each, and this machine has {found}")
    return _with_backend(settings, device, backend)


def assume_device(settings: Settings) -> Settings:
    """Like `select_device`, but the requested device need not be on this machine."""
    on_gpu = settings.device == "cuda" or (
        settings.device == "auto" and (settings.quantization == "fp8" or not why_no_gpu())
    )
    return _with_backend(settings, *(("cuda", "triton") if on_gpu else ("cpu", "cpu")))


def _with_backend(settings: Settings, device: str, backend: str) -> Settings:
    if settings.quantization == "fp8" and backend == "cpu":
        raise StartupError("--quantization fp8 needs a GPU; --kv-cache-dtype fp8 works without one")
    if settings.quantization == "int8" and backend == "triton":
        raise StartupError("--quantization int8 needs the CPU backend; use --quantization fp8, or --backend cpu")
    return replace(settings, device=device, backend=backend)


def fill_defaults(settings: Settings, config: ModelConfig, checkpoint_dtype: torch.dtype) -> Settings:
    """Follows `select_device`. Chooses the dtypes and limits that do not depend on free memory."""
    if (settings.max_model_len or 0) > config.context_tokens:
        raise StartupError(f"--max-model-len {settings.max_model_len} exceeds this model's {config.context_tokens}")
    if config.scheme and settings.quantization:
        raise StartupError(f"this checkpoint is already quantized, as {config.scheme.name}; leave out --quantization")
    on_gpu, dtype, kv_dtype = settings.device == "cuda", settings.dtype, settings.kv_cache_dtype
    head_dim = max(
        KvLayout.of(spec, 1, fp8.CODES).value_dim for spec in config.cache_specs() if isinstance(spec, PagedSpec)
    )
    if on_gpu and head_dim > _MAX_GPU_HEAD_DIM:
        raise StartupError(f"head_dim {head_dim} exceeds the GPU kernels' {_MAX_GPU_HEAD_DIM}; use --device cpu")
    chosen: dict[str, object] = {"dtype": str(checkpoint_dtype).removeprefix("torch.") if dtype == "auto" else dtype}
    if settings.backend == "triton" and not on_gpu:
        if "bfloat16" in (dtype, kv_dtype):
            raise StartupError("Triton's interpreter does not support bfloat16; use float32 or float16")
        chosen["dtype"] = "float32" if chosen["dtype"] == "bfloat16" else chosen["dtype"]
    obstacle = _why_no_int16_cache(settings, config)
    if kv_dtype == "int16" and obstacle:
        raise StartupError(f"--kv-cache-dtype int16 needs {obstacle}; use float16")
    if kv_dtype == "auto" and not obstacle and _multiplies_integers(replace(settings, **chosen)):
        chosen["kv_cache_dtype"] = "int16"
    elif kv_dtype == "auto":
        chosen["kv_cache_dtype"] = "bfloat16" if on_gpu and chosen["dtype"] == "bfloat16" else "float16"
    if settings.gpu_memory_utilization and not on_gpu:
        logger.warning("--gpu-memory-utilization is ignored on the CPU, where --kv-cache-memory sizes the pool")
    if on_gpu:
        chosen["gpu_memory_utilization"] = settings.gpu_memory_utilization or _GPU_MEMORY_UTILIZATION
    return replace(
        settings,
        threads=settings.threads or max(1, usable_cores() // local_ranks(settings)),
        max_model_len=settings.max_model_len or config.default_context_tokens,
        max_num_seqs=settings.max_num_seqs or _DEFAULT_MAX_NUM_SEQS[settings.device],
        **chosen,
    )


def _why_no_int16_cache(settings: Settings, config: ModelConfig) -> str | None:
    if settings.backend == "triton":
        return "the CPU backend"
    if settings.block_size % 2:
        return "an even --block-size"
    specs = [spec for spec in config.cache_specs() if isinstance(spec, PagedSpec)]
    if any(isinstance(spec, LatentSpec) or spec.head_dim % 2 for spec in specs):
        return "a model with an even head_dim and no latent attention"
    return None


def _multiplies_integers(settings: Settings) -> bool:
    if settings.backend != "cpu" or settings.dtype == "float32":
        return False
    from fairlane.engine.backends.cpu.instructions import choose_activations

    return choose_activations(settings) != torch.float32


def kv_cache_dtype(settings: Settings) -> torch.dtype:
    """The element type of the KV pool, after `fill_defaults`."""
    return fp8.CODES if settings.kv_cache_dtype == "fp8" else getattr(torch, settings.kv_cache_dtype)


def weight_formats(settings: Settings) -> quantization.WeightFormats:
    """After `fill_defaults`."""
    has_int8 = settings.backend != "triton"
    return quantization.weight_formats(getattr(torch, settings.dtype), settings.quantization, has_int8=has_int8)
