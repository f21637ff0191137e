"""Segmented LoRA: each program takes up to SEGMENT_ROWS rows that have the same adapter, as in Punica's SGMV.

Segments, ranks and offsets are read on the device, so one CUDA graph serves any mix of adapters. In a slot, a part is
its first factor as [rank][input] and then its second as [rank][output], with zeros up to a multiple of RANK_STEP.
Reading the factors bounds both kernels.
"""

import math
from typing import Final, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

RANK_STEP: Final = 16
_DEPTH: Final = 128
_COLUMNS: Final = 128
_SPLIT_INPUTS: Final = 1024  # a decode has few segments, so split-K is what occupies the multiprocessors
_MAX_SPLITS: Final = 8


class Adapters(NamedTuple):
    numbers: Tensor  # [slot, number]
    entries: Tensor  # [slot, part, 2]: the offset in the slot and the rank, each in units of RANK_STEP
    scales: Tensor  # [slot, part]
    columns: Tensor  # [part, 2]: its first column in its site, and its outputs
    max_rank: int


class Segments(NamedTuple):
    used: Tensor  # how many of the table's there are
    table: Tensor  # [segment, 3]: the slot, the first index into `order`, and the number of rows
    order: Tensor
    rows: int  # the most that one has


@triton.jit
def _read_segment(
    table: tl.tensor, order: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Its slot, its places in `order`, the rows that are there, and which of those exist."""
    segment = table + 3 * tl.program_id(0)
    place, live = tl.load(segment + 1) + tl.arange(0, ROWS), tl.arange(0, ROWS) < tl.load(segment + 2)
    return tl.load(segment).to(tl.int64), place, tl.load(order + place, live, 0).to(tl.int64), live


@triton.jit(do_not_specialize=["first_part", "all_parts", "slot_units", "rank_steps", "rows"])
def _lora_shrink(
    x: tl.tensor, products: tl.tensor, numbers: tl.tensor, entries: tl.tensor, count: tl.tensor, table: tl.tensor,
    order: tl.tensor, first_part: tl.tensor, all_parts: tl.tensor, slot_units: tl.tensor, rank_steps: tl.tensor,
    rows: tl.tensor, INPUTS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """products[part, step of ranks, split, place] = x[order[place]] times the first factor, over one split."""
    if tl.program_id(0) >= tl.load(count):
        return
    slot, place, row, live = _read_segment(table, order, ROWS)
    entry, step = (
        entries + 2 * (slot * all_parts + first_part + tl.program_id(1) // rank_steps),
        tl.program_id(1) % rank_steps,
    )
    if step >= tl.load(entry + 1):
        return
    rank = tl.arange(0, STEP)
    factor = numbers + (slot * slot_units + tl.load(entry)) * STEP + (step * STEP + rank)[None, :] * INPUTS
    sums = tl.zeros([ROWS, STEP], tl.float32)
    for first in range(0, INPUTS, SPLITS * DEPTH):
        depth = first + tl.program_id(2) * DEPTH + tl.arange(0, DEPTH)
        left = tl.load(x + row[:, None] * INPUTS + depth[None, :], depth[None, :] < INPUTS, 0.0)
        right = tl.load(factor + depth[:, None], depth[:, None] < INPUTS, 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    own = (tl.program_id(1) * SPLITS + tl.program_id(2)).to(tl.int64) * rows + place
    tl.store(products + own[:, None] * STEP + rank[None, :], sums, live[:, None])


@triton.jit(do_not_specialize=["first_part", "all_parts", "slot_units", "rank_steps", "rows"])
def _lora_expand(
    y: tl.tensor, products: tl.tensor, numbers: tl.tensor, entries: tl.tensor, scales: tl.tensor, columns: tl.tensor,
    count: tl.tensor, table: tl.tensor, order: tl.tensor, first_part: tl.tensor, all_parts: tl.tensor,
    slot_units: tl.tensor, rank_steps: tl.tensor, rows: tl.tensor, INPUTS: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr, UNIT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """y[order[place]] += the products times the second factor. The products stay float32: float16 could overflow."""
    if tl.program_id(0) >= tl.load(count):
        return
    slot, place, row, live = _read_segment(table, order, ROWS)
    part = first_part + tl.program_id(2)
    index = slot * all_parts + part
    steps = tl.load(entries + 2 * index + 1)
    # Both are multiples of UNIT, which lets the compiler use vector loads once it knows.
    first_column, outputs = tl.load(columns + 2 * part) // UNIT * UNIT, tl.load(columns + 2 * part + 1) // UNIT * UNIT
    if (steps == 0) | (tl.program_id(1) * COLUMNS >= outputs):
        return
    rank, column = tl.arange(0, STEP), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    factor = numbers + (slot * slot_units + tl.load(entries + 2 * index) + steps * INPUTS) * STEP + column[None, :]
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(steps):
        left = tl.zeros([ROWS, STEP], tl.float32)
        for split in tl.static_range(SPLITS):
            own = ((tl.program_id(2) * rank_steps + step) * SPLITS + split).to(tl.int64) * rows + place
            left += tl.load(products + own[:, None] * STEP + rank[None, :], live[:, None], 0.0)
        right = tl.load(factor + (step * STEP + rank)[:, None] * outputs, column[None, :] < outputs, 0.0)
        sums = tl.dot(left, right.to(tl.float32), sums, input_precision=PRECISION)
    target, inside = y + row[:, None] * WIDTH + first_column + column[None, :], live[:, None] & (column < outputs)
    tl.store(target, tl.load(target, inside, 0.0).to(tl.float32) + sums * tl.load(scales + index), inside)


def add_deltas(y: Tensor, x: Tensor, adapters: Adapters, segments: Segments, first_part: int, sizes: list[int]) -> None:
    """To y, in place. `sizes` are the outputs of the site's parts, and `segments.table` is as long as the grid."""
    rows, inputs = x.shape
    rank_steps = triton.cdiv(adapters.max_rank, RANK_STEP)
    splits = min(_MAX_SPLITS, triton.next_power_of_2(triton.cdiv(inputs, _SPLIT_INPUTS)))
    products = x.new_empty(len(sizes), rank_steps, splits, rows, RANK_STEP, dtype=torch.float32)
    slot_units = adapters.numbers.shape[1] // RANK_STEP
    shared = segments.used, segments.table, segments.order, first_part, len(adapters.columns), slot_units, rank_steps
    shape = {"INPUTS": inputs, "ROWS": segments.rows, "STEP": RANK_STEP, "SPLITS": splits}
    _lora_shrink[len(segments.table), len(sizes) * rank_steps, splits](
        x, products, adapters.numbers, adapters.entries, *shared, rows, **shape, DEPTH=_DEPTH
    )
    _lora_expand[len(segments.table), triton.cdiv(max(sizes), _COLUMNS), len(sizes)](
        y, products, adapters.numbers, adapters.entries, adapters.scales, adapters.columns, *shared, rows, **shape,
        WIDTH=y.shape[1], COLUMNS=_COLUMNS, UNIT=math.gcd(16, *sizes),
        PRECISION="ieee" if x.dtype == torch.float32 else "tf32",
    )  # fmt: skip
