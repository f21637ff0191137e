"""4-bit weights made at load, with no calibration data: a scale and a zero for each group of 32 inputs.

Each input's column is first divided by its typical size, so that a large column does not coarsen its neighbours. That
lowered the KL divergence of three small models by 14% to 25%, and raised SmolLM2-1.7B's by 8%.
"""

from typing import Final

import torch
from torch import Tensor
from torch.nn import functional

from fairlane.engine.backends.grouped import Code, GroupedWeight, even_groups

_GROUP_SIZE: Final = 32
_MAX_CODE: Final = 15
_MIN_COLUMN_SIZE: Final = 0.1  # of the mean, so that a dead input's scale is not 0
_TINY: Final = 1e-20
_STEP_WEIGHTS: Final = 1 << 18  # rounded at a time, so that the float32 copies stay in the cache


class Int4:
    name = "int4"
    bytes_each = (4 * _GROUP_SIZE + 16 + 8) / _GROUP_SIZE / 8

    def group(self, weight: Tensor) -> GroupedWeight:
        inputs = weight.shape[1]
        steps = torch.split(weight.cpu(), max(1, _STEP_WEIGHTS // inputs))
        sizes = (sum(map(_column_squares, steps), torch.zeros(inputs)) / len(weight)).sqrt().clamp(min=_MIN_COLUMN_SIZE)
        sizes /= sizes.max()
        codes, scales, zeros = map(torch.cat, zip(*(_round(rows / sizes) for rows in steps), strict=True))
        return GroupedWeight(Code.INT4, codes[:, :inputs], scales, even_groups(inputs, _GROUP_SIZE), zeros, sizes)


def _column_squares(rows: Tensor) -> Tensor:
    """Each row counts alike, whatever its own size. One that is not finite spoils only itself."""
    squares = rows.float().square()
    return squares.div_(squares.mean(1, keepdim=True).clamp(min=_TINY)).nan_to_num_(0).sum(0)


def _round(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and zeros. A group's largest weight stays exact: clipping it lowers the error, but not KL."""
    groups = torch.unflatten(functional.pad(rows, (0, -rows.shape[1] % _GROUP_SIZE)), 1, (-1, _GROUP_SIZE))
    below, above = -groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    zeros = (_MAX_CODE * below / (below + above).clamp(min=_TINY)).round()
    steps = torch.where(above > below, _MAX_CODE - zeros, zeros).clamp(min=1)
    scales = (torch.maximum(above, below) / steps).clamp(min=_TINY).bfloat16()
    codes = (groups / scales).round_().add_(zeros).clamp_(0, _MAX_CODE)
    return codes.to(torch.uint8).flatten(1), scales[..., 0], zeros[..., 0].to(torch.uint8)
