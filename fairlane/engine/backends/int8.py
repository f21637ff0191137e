"""The rounding of int8 weights: each output's weights become whole numbers from -127 to 127, with one scale."""

from typing import Final

import torch
from torch import Tensor

LARGEST: Final = 127


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    scales = weight.float().abs().amax(1).clamp(min=1e-20) / LARGEST
    return (weight / scales[:, None]).round().to(torch.int8), scales


def widen(codes: Tensor, scales: Tensor) -> Tensor:
    return codes * scales[:, None]
