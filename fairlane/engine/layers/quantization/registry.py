"""The weight format that each kind of layer gets under each value of --quantization."""

from typing import NamedTuple

import torch

from fairlane.engine.backends.base import WeightFormat
from fairlane.engine.layers.quantization.fp8 import Fp8
from fairlane.engine.layers.quantization.int4 import Int4
from fairlane.engine.layers.quantization.int8 import Int8
from fairlane.engine.layers.quantization.unquantized import Unquantized


class WeightFormats(NamedTuple):
    linear: WeightFormat | Int4  # for those that are not stored quantized
    embedding: WeightFormat  # and the LM head, which may share its weights
    unquantized: WeightFormat  # for routers, where a small error would choose other experts, and per-head matrices


def weight_formats(dtype: torch.dtype, quantization: str | None = None, *, has_int8: bool = True) -> WeightFormats:
    """In 4 bits, the LM head alone would add two thirds to the KL divergence of SmolLM2-135M's layers."""
    unquantized = Unquantized(dtype)
    return {
        None: WeightFormats(linear=unquantized, embedding=unquantized, unquantized=unquantized),
        "int8": WeightFormats(linear=Int8(), embedding=Int8(), unquantized=unquantized),
        "int4": WeightFormats(linear=Int4(), embedding=Int8() if has_int8 else unquantized, unquantized=unquantized),
        "fp8": WeightFormats(linear=Fp8(dtype), embedding=unquantized, unquantized=unquantized),
    }[quantization]
