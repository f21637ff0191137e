"""4-bit weights made at load, with no calibration data: a scale and a zero for each group of 64 inputs.

Each input's column is first divided by its typical size, so that a large column does not coarsen its neighbours. On
SmolLM2-135M that removes a third of the KL divergence.
"""

from typing import Final

import torch
from torch import Tensor
from torch.nn import functional

from fairlane.engine.backends.grouped import Code, GroupedWeight, even_groups

_GROUP_SIZE: Final = 64
_MAX_CODE: Final = 15
_RANGE: Final = 0.96  # of a group's: clipping its extremes a little makes the steps finer for the rest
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
    """Codes, scales and zeros. Once the codes are chosen, each scale is fitted to them by least squares."""
    groups = torch.unflatten(functional.pad(rows, (0, -rows.shape[1] % _GROUP_SIZE)), 1, (-1, _GROUP_SIZE))
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    step = ((high - low) * (_RANGE / _MAX_CODE)).clamp(min=_TINY)
    zeros = ((_MAX_CODE - (high + low) / step) / 2).round().clamp(0, _MAX_CODE)
    values = (groups / step).round_().clamp_(-zeros, _MAX_CODE - zeros)
    scales = torch.linalg.vecdot(values, groups) / torch.linalg.vecdot(values, values).clamp(min=1)
    return values.add_(zeros).to(torch.uint8).flatten(1), scales.bfloat16(), zeros[..., 0].to(torch.uint8)
