"""Which of the processor's multiply-add instructions a server's GEMMs use."""

import torch

from fairlane.config import Settings
from fairlane.engine.backends.cpu import amx, processor
from fairlane.engine.backends.cpu.encodings import Encoding, choose_encoding, choose_grouped_encoding
from fairlane.engine.backends.grouped import Code
from fairlane.errors import StartupError


def choose_activations(settings: Settings) -> torch.dtype:
    """A float32 KV cache asks for transformers' text, so beside one `auto` rounds nothing."""
    if settings.cpu_activations == "auto":
        if not processor.HAS_INT16_PAIRS or settings.kv_cache_dtype == "float32":
            return torch.float32
        return torch.int8 if settings.quantization == "int4" else torch.int16
    if settings.cpu_activations == "bfloat16":
        if not processor.HAS_BFLOAT16_PAIRS:
            raise StartupError("--cpu-activations bfloat16 needs AVX-512 BF16, which this processor lacks; use auto")
        if settings.dtype != "bfloat16":
            raise StartupError(f"--cpu-activations bfloat16 needs bfloat16 weights, not {settings.dtype}; use auto")
        if processor.HAS_AMX and not amx.request_permission():
            raise StartupError("--cpu-activations bfloat16 uses AMX, which needs Linux 5.16 or later; use auto")
    activations: torch.dtype = getattr(torch, settings.cpu_activations)
    return activations


def _linear_encoding(settings: Settings, stored: Code | None) -> Encoding:
    if (code := Code.INT4 if settings.quantization == "int4" else stored) is not None:
        return choose_grouped_encoding(code, choose_activations(settings))
    weights = torch.int8 if settings.quantization == "int8" else getattr(torch, settings.dtype)
    return choose_encoding(weights, choose_activations(settings))


def describe(settings: Settings, stored: Code | None = None) -> str:
    """`stored` is a quantized checkpoint's kind of code."""
    encoding = _linear_encoding(settings, stored)
    vectors = {16: "AVX-512", 8: "AVX2"}.get(processor.LANES, "128-bit vectors")
    if encoding.inputs == torch.bfloat16:
        return f"bfloat16 on {'AMX' if encoding.uses_amx else 'AVX-512 BF16'}"
    if encoding.inputs == torch.float32:
        return f"float32 on {vectors}"
    could_use_amx = processor.HAS_AMX and settings.dtype == "bfloat16" and not settings.quantization and stored is None
    advice = "; --cpu-activations bfloat16 would use AMX" if could_use_amx else ""
    return f"int{8 * encoding.inputs.itemsize} on {vectors}{' VNNI' if processor.HAS_VNNI else ''}{advice}"
