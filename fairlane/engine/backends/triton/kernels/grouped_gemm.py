"""The GEMM on 4-bit or 8-bit codes that have a scale for each unit of inputs. Activations are not quantized.

A code less its zero is exact in 16 bits, so tensor cores multiply those, and each unit's sums are scaled in float32.
Reading the codes bounds it for a few rows, and widening them beyond that.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairlane.engine.backends.triton.kernels.chip import Chip
from fairlane.engine.backends.triton.kernels.fp8_codec import widen
from fairlane.engine.backends.triton.kernels.gemm import Groups, find_rows, launch

_BLOCK_OUTPUTS = 128  # of FP8's usual blocks


class GroupedWeights(NamedTuple):
    codes: Tensor  # [expert, unit, output, byte]. 4-bit codes have a unit's first half in the low bits
    scales: Tensor  # [expert, unit, output], as `compact_scales` leaves them
    zeros: Tensor | None  # [expert, unit, output]. Without them, an integer's zero is its middle code
    sources: Tensor | None  # [expert, stored input]: its place in a row of x
    input_scales: Tensor | None  # [expert, stored input]
    bias: Tensor | None  # [expert, output]
    bits: int
    is_float: bool
    scale_outputs: int  # that share a scale


@triton.jit
def _values(
    codes: tl.tensor, zeros: tl.tensor, BITS: tl.constexpr, IS_FLOAT: tl.constexpr, NATIVE: tl.constexpr
) -> tl.tensor:
    """As float16."""
    if not IS_FLOAT:
        values = (codes.to(tl.int16) | 0x6400).to(tl.float16, bitcast=True) - zeros  # those bits are 1024 + the code
    elif BITS == 8:
        values = widen(codes, NATIVE)
    else:  # e2m1's fields go to a float16's lowest exponent bits, which has 2^-14 of its value
        bits = codes.to(tl.int16)
        values = ((bits & 7) << 9 | (bits & 8) << 12).to(tl.int16).to(tl.float16, bitcast=True) * 16384.0
    return values


@triton.jit
def _inputs(
    rows: tl.tensor,
    sources: tl.tensor,
    input_scales: tl.tensor,
    first: tl.tensor,
    stored: tl.tensor,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """`rows` points at rows of x, `stored` are inputs in the weights' order, and `first` is the expert's first."""
    if sources is not None:
        numbers = tl.load(rows + tl.load(sources + first + stored)[None, :])
    elif INPUTS % 128 == 0:
        numbers = tl.load(rows + stored[None, :])
    else:
        numbers = tl.load(rows + stored[None, :], stored[None, :] < INPUTS, 0.0)
    if input_scales is not None:
        numbers = (numbers * tl.load(input_scales + first + stored)[None, :]).to(numbers.dtype)
    return numbers


@triton.jit(do_not_specialize=["rows", "pair_stride", "repeats"])
def _grouped_gemm(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, sources: tl.tensor, input_scales: tl.tensor,
    bias: tl.tensor, out: tl.tensor, pairs: tl.tensor, counts: tl.tensor, rows: tl.tensor, pair_stride: tl.tensor,
    repeats: tl.tensor, EXPERTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, UNITS: tl.constexpr,
    BITS: tl.constexpr, IS_FLOAT: tl.constexpr, NATIVE: tl.constexpr, SCALE_UNITS: tl.constexpr,
    SCALE_OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """As gemm.py's `_gemm`. DEPTH is the inputs of a unit."""
    if pairs is None:
        expert, row = 0, tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    else:
        expert, row = find_rows(pairs, counts, pair_stride, EXPERTS, ROWS)
        if expert == EXPERTS:
            return
    live, column = (row >= 0) & (row < rows), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    output, lefts = (
        tl.minimum(column, OUTPUTS - 1),
        x + tl.where(live, row // repeats, 0).to(tl.int64)[:, None] * INPUTS,
    )
    BYTES: tl.constexpr = DEPTH * BITS // 8
    byte, sums = tl.arange(0, BYTES), tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(UNITS // SPLITS):
        unit = tl.program_id(2) * (UNITS // SPLITS) + step
        entry = (expert * UNITS + unit).to(tl.int64) * OUTPUTS + output
        packed = tl.load(codes + entry[None, :] * BYTES + byte[:, None])
        if zeros is None:
            offsets = tl.full([1, COLUMNS], 1024 + (1 << (BITS - 1)), tl.float16)
        else:
            offsets = (tl.load(zeros + entry).to(tl.int16) + 1024).to(tl.float16)[None, :]
        own = tl.zeros([ROWS, COLUMNS], tl.float32)
        for half in tl.static_range(8 // BITS):
            left = _inputs(
                lefts, sources, input_scales, expert * UNITS * DEPTH, unit * DEPTH + half * BYTES + byte, INPUTS
            )
            right = _values(packed >> 4 * half & (1 << BITS) - 1, offsets, BITS, IS_FLOAT, NATIVE)
            own = tl.dot(left, right.to(left.dtype), own, input_precision="ieee")
        scale_row = (expert * SCALE_UNITS + unit % SCALE_UNITS).to(tl.int64) * ((OUTPUTS - 1) // SCALE_OUTPUTS + 1)
        scale = tl.load(scales + scale_row + output // SCALE_OUTPUTS)
        if scales.dtype.element_ty == tl.uint8:
            sums += own * (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)[None, :]
        else:
            sums += own * scale.to(tl.float32)[None, :]
    if bias is not None:
        sums += tl.load(bias + expert * OUTPUTS + output, tl.program_id(2) == 0, 0.0).to(tl.float32)[None, :]
    places = (tl.program_id(2) * rows + row).to(tl.int64)[:, None] * OUTPUTS + column[None, :]
    tl.store(out + places, sums, live[:, None] & (column < OUTPUTS))


def _tile(rows_each: int, unit: int, itemsize: int) -> dict[str, int]:
    """Taller tiles widen each code for more rows. Two sets of sums limit their area."""
    rows = 16 if itemsize == 4 or rows_each <= 16 else 64 if rows_each <= 256 else 128
    shape = {"ROWS": rows, "COLUMNS": 32 if itemsize == 4 else 64, "DEPTH": unit}
    return shape | {"num_stages": 4 if rows == 16 else 3, "num_warps": max(4, rows // 16), "maxnreg": 255}


def grouped_gemm(x: Tensor, weights: GroupedWeights, chip: Chip, groups: Groups | None = None) -> Tensor:
    experts, units, outputs, unit_bytes = weights.codes.shape
    unit = unit_bytes * 8 // weights.bits
    return launch(
        _grouped_gemm, (x, *weights[:-3]), (experts, outputs, units * unit), x.dtype, chip, groups,
        lambda rows: _tile(triton.cdiv(rows, experts), unit, x.itemsize),
        INPUTS=x.shape[1], UNITS=units, BITS=weights.bits, IS_FLOAT=weights.is_float, NATIVE=chip.native_fp8,
        SCALE_UNITS=weights.scales.shape[1], SCALE_OUTPUTS=weights.scale_outputs,
    )  # fmt: skip


def compact_scales(scales: Tensor) -> tuple[Tensor, int]:
    """Keeps one of the scales that all units, or a block of outputs, share; and of powers of two, their exponents.

    Also returns the number of outputs that share one.
    """
    if (scales == scales[:, :1]).all():
        scales = scales[:, :1]
    is_by_block = torch.equal(scales, scales[..., torch.arange(scales.shape[2]) // _BLOCK_OUTPUTS * _BLOCK_OUTPUTS])
    outputs = _BLOCK_OUTPUTS if is_by_block else 1
    scales = scales[..., ::outputs]
    bits = scales.float().contiguous().view(torch.int32)
    return scales if (bits & ~0x7F800000).any() else (bits >> 23).to(torch.uint8), outputs


def pack_units(codes: Tensor, bits: int) -> Tensor:
    """From [output, unit, input], a byte each, to one expert's `GroupedWeights.codes`."""
    if bits == 4:
        low, high = torch.chunk(codes, 2, 2)
        codes = low | high << 4
    return codes.transpose(0, 1)
