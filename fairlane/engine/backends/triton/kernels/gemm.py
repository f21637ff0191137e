"""The GEMMs that cuBLAS does not offer everywhere: in FP8, into float32, grouped by expert, and for candidate tokens.

Weights are [expert, output, input]. Reading them bounds a GEMM up to about a hundred rows, and tensor cores beyond.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairlane.engine.backends.triton.kernels.chip import Chip
from fairlane.engine.backends.triton.kernels.fp8_codec import widen
from fairlane.engine.backends.triton.kernels.norm_activation import Quantized, tile, tiling

_CANDIDATE_PARTS = 16
_MAX_SPLITS = 8
_MIN_SPLIT_STEPS = 4  # of a tile's depth: a shorter loop cannot fill its pipeline


class Weights(NamedTuple):
    numbers: Tensor
    scales: Tensor | None = None  # [expert, output], if the numbers are FP8 codes
    bias: Tensor | None = None  # [expert, output]


class Groups(NamedTuple):
    """Pairs of token and expert, by expert. Pair p is token `p // per_token`'s."""

    pairs: Tensor  # [expert, nth pair]
    counts: Tensor  # [expert]
    per_token: int


@triton.jit
def find_rows(
    pairs: tl.tensor, counts: tl.tensor, pair_stride: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's expert, which is EXPERTS if it has none, and its pairs. Missing ones are -1."""
    each = tl.arange(0, triton.next_power_of_2(EXPERTS))
    sizes = tl.load(counts + each, each < EXPERTS, 0)
    tiles = (sizes + ROWS - 1) // ROWS
    before = (tl.cumsum(tiles) <= tl.program_id(0)) & (each < EXPERTS)
    expert = tl.sum(before.to(tl.int32))
    nth = (tl.program_id(0) - tl.sum(tl.where(before, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    return expert, tl.load(pairs + expert * pair_stride + nth, nth < tl.sum(tl.where(each == expert, sizes, 0)), -1)


@triton.jit(do_not_specialize=["rows", "pair_stride", "repeats"])
def _gemm(
    x: tl.tensor, x_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor, bias: tl.tensor, out: tl.tensor,
    pairs: tl.tensor, counts: tl.tensor, rows: tl.tensor, pair_stride: tl.tensor, repeats: tl.tensor,
    EXPERTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, NATIVE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """out[split, row] = x[row // repeats] times the row's expert, over one split of the inputs.

    Programs that follow each other share their weights.
    """
    if pairs is None:
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        first_output = 0
    else:
        expert, row = find_rows(pairs, counts, pair_stride, EXPERTS, ROWS)
        if expert == EXPERTS:
            return
        first_output = expert * OUTPUTS
    live, column = (row >= 0) & (row < rows), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    # What lies outside repeats a row or column that exists, so that the loop needs no mask for it.
    source, output = tl.where(live, row // repeats, 0), first_output + tl.minimum(column, OUTPUTS - 1)
    if NATIVE:  # casting what is loaded would send it through registers
        x, weights = x.to(tl.pointer_type(tl.float8e4nv)), weights.to(tl.pointer_type(tl.float8e4nv))
    depth = tl.arange(0, DEPTH)
    if SPLITS > 1:  # then each is a whole number of steps
        depth += tl.program_id(2) * (INPUTS // SPLITS)
        out += tl.program_id(2) * rows * OUTPUTS
    lefts = x + source.to(tl.int64)[:, None] * INPUTS + depth[None, :]
    rights = weights + output.to(tl.int64)[None, :] * INPUTS + depth[:, None]
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, INPUTS // SPLITS, DEPTH):
        if INPUTS % DEPTH == 0:
            left, right = tl.load(lefts + first), tl.load(rights + first)
        else:
            zero = 0.0 if NATIVE else 0
            left = tl.load(lefts + first, first + depth[None, :] < INPUTS, zero)
            right = tl.load(rights + first, first + depth[:, None] < INPUTS, zero)
        if scales is None:
            sums = tl.dot(left, right, sums, input_precision="ieee")
        elif NATIVE:
            sums = tl.dot(left, right, sums, max_num_imprecise_acc=DEPTH)  # Hopper's own FP8 sums keep only 14 bits
        else:
            sums = tl.dot(widen(left, False), widen(right, False), sums)
    if scales is not None:
        sums *= tl.load(x_scales + source)[:, None] * tl.load(scales + output)[None, :]
    if bias is not None:
        sums += tl.load(bias + output, tl.program_id(2) == 0, 0.0).to(tl.float32)[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * OUTPUTS + column[None, :], sums, live[:, None] & (column < OUTPUTS))


def _tile(rows_each: int, outputs: int, inputs: int, itemsize: int, chip: Chip) -> dict[str, int]:
    """The largest that leaves about a program for each multiprocessor. `outputs` adds up the experts'."""
    height = triton.next_power_of_2(rows_each)
    if itemsize == 4:
        rows, columns, depth_bytes, stages = 16, 32, 256, 4
    elif height <= 32:
        narrow = outputs < 40 * chip.multiprocessors
        rows, columns, depth_bytes, stages = max(16, height), *((32, 512, 4) if narrow else (64, 256, 5))
    elif height * outputs < 128 * 128 * chip.multiprocessors:
        rows, columns, depth_bytes, stages = 64, 64, 128, 4
    elif height == 64 or itemsize == 1:  # FP8 keeps two sets of sums
        rows, columns, depth_bytes, stages = 64, 128, 128, 4
    else:
        rows, columns, depth_bytes, stages = 128, 128, 128, 3
    depth = min(depth_bytes // itemsize, max(32, triton.next_power_of_2(inputs)))
    shape = {"ROWS": rows, "COLUMNS": columns, "DEPTH": depth, "num_stages": stages, "num_warps": max(4, rows // 16)}
    # Left to itself ptxas spills these to save registers, though it is shared memory that limits them.
    return shape | {"maxnreg": 128} if rows == 32 or (rows, columns) == (16, 64) else shape


@triton.jit(do_not_specialize=["rows"])
def _sum_splits(
    parts: tl.tensor, out: tl.tensor, rows: tl.tensor,
    SPLITS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """In a fixed order, which atomic additions would not keep. Bound by launch latency."""
    row, column, inside = tile(rows, WIDTH, ROWS, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + (split * rows + row) * WIDTH + column, inside, 0.0)
    tl.store(out + row * WIDTH + column, total, inside)


def _splits(programs: int, inputs: int, depth: int, chip: Chip) -> int:
    """Split-K, for a GEMM whose tiles would leave half of the multiprocessors, or more, with no weights to read."""
    splits = 1
    while splits < _MAX_SPLITS and 2 * splits * programs <= chip.multiprocessors:
        if inputs % (2 * splits * depth) or inputs < 2 * splits * depth * _MIN_SPLIT_STEPS:
            break
        splits *= 2
    return splits


def gemm(
    x: Tensor | Quantized, weights: Weights, dtype: torch.dtype, chip: Chip, groups: Groups | None = None
) -> Tensor:
    left, x_scales = x if isinstance(x, Quantized) else (x, None)
    experts, outputs, inputs = weights.numbers.shape
    return launch(
        _gemm, (left, x_scales, *weights), (experts, outputs, inputs), dtype, chip, groups,
        lambda rows: _tile(triton.cdiv(rows, experts), min(experts, rows) * outputs, inputs, left.itemsize, chip),
        INPUTS=inputs, NATIVE=chip.native_fp8 and x_scales is not None,
    )  # fmt: skip


def launch(
    kernel: Any,
    operands: tuple[Any, ...],
    sizes: tuple[int, int, int],
    dtype: torch.dtype,
    chip: Chip,
    groups: Groups | None,
    tile_for: Callable[[int], dict[str, int]],
    **constants: object,
) -> Tensor:
    """Runs a GEMM kernel whose first operand is x, on weights of (experts, outputs, inputs).

    With `groups` the result has a row for each pair, and x has one for each pair or for each token.
    """
    x, (experts, outputs, inputs) = operands[0], sizes
    rows = groups.pairs.shape[1] * groups.per_token if groups else len(x)
    out: Tensor = x.new_empty(rows, outputs, dtype=dtype)
    if not rows:
        return out
    shape = tile_for(rows)
    grid = min(rows, triton.cdiv(rows, shape["ROWS"]) + experts - 1), triton.cdiv(outputs, shape["COLUMNS"])
    splits = 1 if groups or grid[0] > 1 else _splits(grid[1], inputs, shape["DEPTH"], chip)
    parts = out if splits == 1 else out.new_empty(splits, rows, outputs, dtype=torch.float32)
    pairs, counts, pair_stride = (groups.pairs, groups.counts, groups.pairs.stride(0)) if groups else (None, None, 0)
    kernel[(*grid, splits)](
        *operands, parts, pairs, counts, rows, pair_stride, rows // len(x), EXPERTS=experts, OUTPUTS=outputs,
        SPLITS=splits, **shape, **constants,
    )  # fmt: skip
    if splits > 1:
        sum_grid, sum_constants = tiling(rows, outputs, whole_rows=False)
        _sum_splits[sum_grid](parts, out, rows, SPLITS=splits, **sum_constants)
    return out


@triton.jit
def _candidate_logits(
    x: tl.tensor, head: tl.tensor, counts: tl.tensor, candidates: tl.tensor, out: tl.tensor,
    MAX_CANDIDATES: tl.constexpr, INPUTS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A part of one output's candidates. Bound by reading their rows of the LM head."""
    output = tl.program_id(0)
    count = tl.load(counts + output)
    for first in range(tl.program_id(1) * ROWS, count, tl.num_programs(1) * ROWS):
        nth = first + tl.arange(0, ROWS)
        tokens = tl.load(candidates + output * MAX_CANDIDATES + nth, nth < count, 0).to(tl.int64)
        sums = tl.zeros([ROWS, DEPTH], tl.float32)
        for begin in range(0, INPUTS, DEPTH):
            depth = begin + tl.arange(0, DEPTH)[None, :]
            weights = tl.load(head + tokens[:, None] * INPUTS + depth, depth < INPUTS, 0.0).to(tl.float32)
            sums += weights * tl.load(x + output * INPUTS + depth, depth < INPUTS, 0.0).to(tl.float32)
        tl.store(out + output * MAX_CANDIDATES + nth, tl.sum(sums, 1), nth < count)


def candidate_logits(x: Tensor, head: Tensor, counts: Tensor, candidates: Tensor) -> Tensor:
    """Float32 [output, nth candidate], for the first `counts[output]` of `candidates[output]`."""
    out = x.new_empty(len(x), candidates.shape[1], dtype=torch.float32)
    _candidate_logits[len(x), _CANDIDATE_PARTS](
        x,
        head,
        counts,
        candidates,
        out,
        MAX_CANDIDATES=out.shape[1],
        INPUTS=x.shape[1],
        ROWS=16,
        DEPTH=512,
        num_warps=8,
    )
    return out
