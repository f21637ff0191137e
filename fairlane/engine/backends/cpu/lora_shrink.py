"""Rows times their adapters' first factors, as a stage before a GEMM that only steps with adapters run.

Each sum takes its products in one order, whatever the segment, so a row's result is bit-identical in any batch.
"""

from functools import partial
from typing import Any, Final, NamedTuple

import torch
from numba import types
from numba.core import cgutils

from fairlane.engine.backends.cpu import simd
from fairlane.engine.backends.cpu.compiler import BYTES, FLOATS, Floats, Ints, Longs, kernel, native, primitive
from fairlane.engine.backends.cpu.lora_slots import DTYPES, ENTRY_SIZE, FIRST_FACTORS, RANK, VECTORS, CpuSlots
from fairlane.engine.backends.cpu.norm import Norm, NormArguments, norm_arguments, norm_row
from fairlane.engine.backends.cpu.processor import LANES, REGISTERS
from fairlane.engine.backends.cpu.program import Activations, Program
from fairlane.engine.backends.cpu.simd import F32_LANES, I64, Builder, Value, advance, as_ints, bytes_at, copy
from fairlane.engine.backends.cpu.storage import load_widened, switch
from fairlane.engine.backends.lora import COUNT, FIRST, SEGMENT_ROWS, SEGMENT_SIZE, SLOT, Segments, Site

_TILE_ROWS: Final = REGISTERS // 8  # with 16 registers, LLVM spills the sums of three
_AHEAD_BYTES: Final = 2048

# A thread's scratch: which segment's inputs it holds, a tile's sums, and those inputs.
_SUMS: Final = 16
_INPUTS: Final = 32

_INT = types.int64


@primitive(types.void(_INT, _INT, BYTES, _INT, FLOATS, FLOATS))
def _dot_tile(
    builder: Builder, itemsize: Value, rows: Value, weights: Value, inputs: Value, x: Value, out: Value
) -> None:
    """out[row][rank], for VECTORS ranks."""

    def emit(dtype: torch.dtype, height: int) -> None:
        sums = [[cgutils.alloca_once_value(builder, F32_LANES(None)) for _ in range(height)] for _ in range(VECTORS)]
        with cgutils.for_range_slice(builder, I64(0), inputs, I64(LANES)) as (first, _):
            group = advance(builder, weights, builder.mul(first, I64(VECTORS * dtype.itemsize)))
            for offset in range(0, VECTORS * LANES * dtype.itemsize, 64):
                simd.prefetch(builder, advance(builder, group, _AHEAD_BYTES + offset))
            starts = [builder.add(first, builder.mul(inputs, I64(row))) for row in range(height)]
            vectors = [simd.load(builder, advance(builder, x, start)) for start in starts]
            for rank, totals in enumerate(sums):
                factor = load_widened(builder, advance(builder, group, rank * LANES * dtype.itemsize), dtype, LANES)
                for vector, total in zip(vectors, totals, strict=True):
                    builder.store(simd.multiply_add(builder, vector, factor, builder.load(total)), total)
            latch = builder.block
        simd.forbid_unrolling(builder, latch)
        for rank, totals in enumerate(sums):
            for row, total in enumerate(totals):
                builder.store(simd.lane_sum(builder, builder.load(total)), advance(builder, out, row * VECTORS + rank))

    heights = {height: height for height in range(1, _TILE_ROWS + 1)}
    switch(builder, itemsize, DTYPES, lambda dtype: switch(builder, rows, heights, partial(emit, dtype)))


class _Shrink(NamedTuple):
    x: Floats
    x_stride: int
    inputs: int
    norm: NormArguments  # of x
    segments: Ints
    order: Ints
    parts: int
    entries: Longs  # the site's, in slot 0
    entry_stride: int
    scales: Floats
    scale_stride: int
    itemsize: int
    out: Floats
    out_stride: int


@native
def _gather_inputs(a: Any, order: Any, rows: int, out: Any, stride: int) -> None:
    for r in range(rows):
        row, own = a.x + order[r] * a.x_stride, out + r * stride
        if a.norm.width:
            norm_row(a.norm, row, own, a.inputs)
        else:
            copy(row, own, a.inputs)
        for i in range(a.inputs, stride):
            own[i] = 0


@kernel(_Shrink)
def _shrink(arguments: Any, task: int, scratch: Any) -> None:
    """One part of one segment. Reading the factor bounds it for one row, and multiply-adds from two on."""
    a = arguments[0]
    number, part = divmod(task, a.parts)
    segment = a.segments + number * SEGMENT_SIZE
    entry, order, rows = a.entries + segment[SLOT] * a.entry_stride, a.order + segment[FIRST], segment[COUNT]
    rank, scale, stride = entry[RANK], a.scales[segment[SLOT] * a.scale_stride + part], -(-a.inputs // LANES) * LANES
    if not scale:
        for r in range(rows):
            for i in range(rank):
                a.out[order[r] * a.out_stride + part * rank + i] = 0
        return
    if as_ints(scratch)[0] != number + 1:
        as_ints(scratch)[0] = number + 1
        _gather_inputs(a, order, rows, scratch + _INPUTS, stride)
    factor = bytes_at(entry[FIRST_FACTORS]) + part * -(-rank // VECTORS) * VECTORS * stride * a.itemsize
    for row in range(0, rows, _TILE_ROWS):
        height = min(_TILE_ROWS, rows - row)
        for first in range(0, rank, VECTORS):
            weights = factor + first * stride * a.itemsize
            _dot_tile(a.itemsize, height, weights, stride, scratch + (_INPUTS + row * stride), scratch + _SUMS)
            for r in range(height):
                out = a.out + (order[row + r] * a.out_stride + part * rank + first)
                for i in range(min(VECTORS, rank - first)):
                    out[i] = scratch[_SUMS + r * VECTORS + i] * scale


def shrink(
    program: Program, x: Activations, norm: Norm | None, site: Site, slots: CpuSlots, segments: Segments
) -> Activations:
    """[row][part][rank], scaled, for the rows that have adapters. With a `norm`, x is its input."""
    out = program.buffer(len(site.parts) * slots.max_rank, x.extent)
    arguments = _Shrink(
        x.data, x.stride, site.inputs, norm_arguments(norm), segments.table, segments.order, len(site.parts),
        slots.entries[0, slots.sites.index(site)], len(slots.sites) * ENTRY_SIZE, slots.scales[0, site.first_part :],
        slots.scales.stride(0), slots.dtype.itemsize, out.data, out.stride,
    )  # fmt: skip
    program.launch(
        _shrink,
        arguments,
        x.extent,
        tasks_across=len(site.parts),
        count=segments.count,
        scratch_floats=_INPUTS + SEGMENT_ROWS * (site.inputs + LANES),
        for_adapters=True,
    )
    return out
