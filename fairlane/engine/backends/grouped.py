"""Weights as 4-bit or 8-bit codes with a scale for each group of inputs. Every quantized layout is read as this.

weight[output, input] = (the code's value - zeros[output, group]) * scales[output, group] * input_scales[input]
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Final, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

UNIT_SIZES: Final = (128, 64, 32)

_FP4_SIZES: Final = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP4_VALUES: Final = torch.cat([_FP4_SIZES, -_FP4_SIZES])
_UNIT_BITS: Final = 24  # a scale and a zero


class Code(IntEnum):
    INT4 = 0  # unsigned, like INT8
    INT8 = 1
    FP4 = 2  # e2m1
    FP8 = 3  # e4m3

    @property
    def bits(self) -> int:
        return 4 if self in (Code.INT4, Code.FP4) else 8

    @property
    def zero(self) -> int:
        """The code of 0, in a weight that has no zeros of its own."""
        return 1 << (self.bits - 1) if self in (Code.INT4, Code.INT8) else 0


class Units(NamedTuple):
    """A weight as kernels take it: its inputs sorted by group, and the groups cut and padded to units of one size."""

    code: Code
    codes: Tensor  # [output, unit, input of the unit]. Padding stands for 0
    scales: Tensor  # [output, unit]
    zeros: Tensor | None
    sources: Tensor  # int32, for each sorted input: its place in a row of activations
    is_sorted: bool  # then no input has moved, and only the end is padded
    input_scales: Tensor | None  # for each sorted input


@dataclass(frozen=True)
class GroupedWeight:
    code: Code
    codes: Tensor  # [output, input], a uint8 each. Backends pack them
    scales: Tensor  # [output, group]
    groups: Tensor  # [input], int64
    zeros: Tensor | None = None  # [output, group], uint8
    input_scales: Tensor | None = None  # [input], float32, at most 1

    def __getitem__(self, outputs: slice | Tensor) -> "GroupedWeight":
        zeros = None if self.zeros is None else self.zeros[outputs]
        return replace(self, codes=self.codes[outputs], scales=self.scales[outputs], zeros=zeros)

    def columns(self, inputs: slice) -> "GroupedWeight":
        input_scales = None if self.input_scales is None else self.input_scales[inputs]
        return replace(self, codes=self.codes[:, inputs], groups=self.groups[inputs], input_scales=input_scales)

    @property
    def form(self) -> tuple[object, ...]:
        """What all experts of a matrix must have in common."""
        return self.code, self.scales.dtype, self.zeros is None, self.groups.bincount().tolist()

    def fuses_with(self, other: "GroupedWeight") -> bool:
        return self.form == other.form and torch.equal(self.groups, other.groups)

    @staticmethod
    def concatenate(parts: Sequence["GroupedWeight"]) -> "GroupedWeight":
        """Their outputs, one after another. They must fuse with each other."""
        zeros = [part.zeros for part in parts if part.zeros is not None]
        codes, scales = torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])
        return replace(parts[0], codes=codes, scales=scales, zeros=torch.cat(zeros) if zeros else None)

    def dequantize(self) -> Tensor:
        if self.code == Code.FP8:
            values = self.codes.view(torch.float8_e4m3fn).float()
        elif self.code == Code.FP4:
            values = FP4_VALUES[self.codes.int()]
        else:
            values = self.codes.float() - (self.code.zero if self.zeros is None else self.zeros[:, self.groups])
        values *= self.scales[:, self.groups]
        return values if self.input_scales is None else values * self.input_scales

    def in_units(self) -> Units:
        """Of the size that takes the least memory. Act-order and tensor shards can leave groups of any sizes."""
        sizes = self.groups.bincount()
        unit = min(UNIT_SIZES, key=lambda size: int(_count(sizes, size).sum()) * (size * self.code.bits + _UNIT_BITS))
        unit_groups = torch.repeat_interleave(_count(sizes, unit))
        paddings = _count(sizes, unit) * unit - sizes
        sorted_groups, order = self.groups.sort(stable=True)
        places = torch.arange(len(order)) + (paddings.cumsum(0) - paddings)[sorted_groups]
        sources = torch.full((len(unit_groups) * unit,), -1).index_copy(0, places, order).view(-1, unit)
        is_padding = sources < 0
        sources = sources.where(~is_padding, sources[:, :1]).flatten()
        zeros = None if self.zeros is None else self.zeros[:, unit_groups]
        if is_sorted := torch.equal(places, order):
            codes = functional.pad(self.codes, (0, len(sources) - len(order)))
        else:
            codes = self.codes.index_select(1, sources)
        codes = torch.unflatten(codes, 1, (-1, unit))
        units, offsets = is_padding.nonzero().T
        codes[:, units, offsets] = self.code.zero if zeros is None else zeros[:, units]
        input_scales = None if self.input_scales is None else self.input_scales[sources]
        return Units(self.code, codes, self.scales[:, unit_groups], zeros, sources.int(), is_sorted, input_scales)


def even_groups(inputs: int, group_size: int) -> Tensor:
    return torch.arange(inputs) // group_size


def _count(sizes: Tensor, unit: int) -> Tensor:
    return (sizes + unit - 1) // unit
