"""The weight format that each kind of layer gets under each value of --quantization."""

from typing import NamedTuple

import torch

from fairlane.engine.backends.base import WeightFormat
from fairlane.engine.layers.quantization.fp8 import Fp8
from fairlane.engine.layers.quantization.int8 import Int8
from fairlane.engine.layers.quantization.unquantized import Unquantized


class WeightFormats(NamedTuple):
    linear: WeightFormat
    embedding: WeightFormat  # and the LM head, which may share its weights
    unquantized: WeightFormat  # for routers, where a small error would choose other experts, and per-head matrices


def weight_formats(dtype: torch.dtype, quantization: str | None = None) -> WeightFormats:
    unquantized = Unquantized(dtype)
    return {
        None: WeightFormats(linear=unquantized, embedding=unquantized, unquantized=unquantized),
        "int8": WeightFormats(linear=Int8(), embedding=Int8(), unquantized=unquantized),
        "fp8": WeightFormats(linear=Fp8(dtype), embedding=unquantized, unquantized=unquantized),
    }[quantization]
