"""Rows times their adapters' first factors, as a stage before a GEMM that only steps with adapters run.

Each sum takes its products in one order, whatever the segment, so a row's result is bit-identical in any batch.
"""

from functools import partial
from typing import Any, Final, NamedTuple

from numba import types
from numba.core import cgutils

from fairlane.engine.backends.cpu import simd
from fairlane.engine.backends.cpu.compiler import BYTES, FLOATS, Floats, Ints, Longs, kernel, native, primitive
from fairlane.engine.backends.cpu.gemm_inputs import encode_int16, padded
from fairlane.engine.backends.cpu.lora_slots import (
    ENTRY_SIZE,
    FIRST_FACTORS,
    FORMATS,
    QUAD_RANKS,
    RANK,
    SCALES,
    CpuSlots,
    load_factor_line,
)
from fairlane.engine.backends.cpu.norm import Norm, NormArguments, norm_arguments, norm_row
from fairlane.engine.backends.cpu.processor import LANES, REGISTERS
from fairlane.engine.backends.cpu.program import Activations, Program
from fairlane.engine.backends.cpu.simd import (
    F32_LANES,
    I32_LANES,
    I64,
    Builder,
    Value,
    advance,
    as_floats,
    as_ints,
    bytes_at,
    copy,
    prefetch,
)
from fairlane.engine.backends.cpu.storage import switch
from fairlane.engine.backends.lora import COUNT, FIRST, SEGMENT_ROWS, SEGMENT_SIZE, SLOT, Segments, Site

_TILE_ROWS: Final = REGISTERS // 8  # with 16 registers, LLVM spills the sums of three
_AHEAD_BYTES: Final = 2048

# A thread's scratch: which segment's inputs it holds, their scales, those inputs, and then a tile's products.
_INPUT_SCALES: Final = 16
_INPUTS: Final = _INPUT_SCALES + SEGMENT_ROWS

_INT = types.int64


@primitive(types.void(_INT, _INT, BYTES, _INT, FLOATS, FLOATS, _INT))
def _dot_tile(
    builder: Builder, format_index: Value, rows: Value, weights: Value, inputs: Value, x: Value, out: Value,
    out_stride: Value,
) -> None:  # fmt: skip
    """out[row][rank], for a quad of ranks. Each row of x takes `inputs` words, of which int16 fill half."""

    def emit(is_compressed: bool, height: int) -> None:
        zero, quad_bytes = (I32_LANES(None), 12 * LANES) if is_compressed else (F32_LANES(None), 16 * LANES)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(height)] for _ in range(QUAD_RANKS)]
        words = builder.lshr(inputs, I64(1)) if is_compressed else inputs
        with cgutils.for_range_slice(builder, I64(0), words, I64(LANES)) as (first, _):
            quad = advance(builder, weights, builder.mul(first, I64(quad_bytes // LANES)))
            for offset in range(0, quad_bytes, 64):
                simd.prefetch(builder, advance(builder, quad, _AHEAD_BYTES + offset))
            starts = [advance(builder, x, builder.add(first, builder.mul(inputs, I64(row)))) for row in range(height)]
            vectors = [simd.load(builder, start) for start in starts]
            for line in range(2):
                factors = load_factor_line(builder, quad, line, is_compressed=is_compressed)
                for factor, totals in zip(factors, sums[2 * line : 2 * line + 2], strict=True):
                    for vector, total in zip(vectors, totals, strict=True):
                        builder.store(simd.accumulate(builder, vector, factor, builder.load(total)), total)
            latch = builder.block
        simd.forbid_unrolling(builder, latch)
        for row in range(height):
            own = advance(builder, out, builder.mul(out_stride, I64(row)))
            for rank, totals in enumerate(sums):
                total = builder.load(totals[row])
                total = builder.sitofp(total, F32_LANES) if is_compressed else total
                builder.store(simd.lane_sum(builder, total), advance(builder, own, rank))

    heights = {height: height for height in range(1, _TILE_ROWS + 1)}
    switch(builder, format_index, FORMATS, lambda each: switch(builder, rows, heights, partial(emit, each)))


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
    is_compressed: int
    quad_bytes: int
    out: Floats
    out_stride: int


@native
def _gather_inputs(a: Any, order: Any, rows: int, scratch: Any) -> None:
    stride = padded(a.inputs)
    for r in range(rows):
        row, own = a.x + order[r] * a.x_stride, scratch + (_INPUTS + r * stride)
        if a.norm.width:
            norm_row(a.norm, row, own, a.inputs)
        else:
            copy(row, own, a.inputs)
        for i in range(a.inputs, stride):
            own[i] = 0
        scratch[_INPUT_SCALES + r] = encode_int16(own, stride) if a.is_compressed else 1


@native
def _store_products(a: Any, products: Any, input_scale: Any, scales: Any, rank: int, out: Any) -> None:
    for i in range(rank):
        products[i] = products[i] * input_scale * scales[i]
    if not a.is_compressed:
        copy(products, out, rank)
        return
    out[rank >> 1] = encode_int16(products, rank)
    copy(as_ints(products), as_ints(out), rank >> 1)


@kernel(_Shrink)
def _shrink(a: Any, task: int, scratch: Any) -> None:
    """One part of one segment. Reading the factor bounds it for one row, and multiply-adds from two on."""
    number, part = divmod(task, a.parts)
    segment = a.segments + number * SEGMENT_SIZE
    entry, order, rows = a.entries + segment[SLOT] * a.entry_stride, a.order + segment[FIRST], segment[COUNT]
    rank, stride = entry[RANK], padded(a.inputs)
    if not rank:
        return
    scales, products = as_floats(bytes_at(entry[SCALES])) + part * rank, scratch + (_INPUTS + SEGMENT_ROWS * stride)
    prefetch(scales)
    if as_ints(scratch)[0] != number + 1:
        as_ints(scratch)[0] = number + 1
        _gather_inputs(a, order, rows, scratch)
    for row in range(0, rows, _TILE_ROWS):
        height, x = min(_TILE_ROWS, rows - row), scratch + (_INPUTS + row * stride)
        for first in range(0, rank, QUAD_RANKS):
            weights = bytes_at(entry[FIRST_FACTORS] + (part * rank + first) // QUAD_RANKS * stride * a.quad_bytes)
            _dot_tile(a.is_compressed, height, weights, stride, x, products + first, padded(rank))
        for r in range(height):
            out = a.out + (order[row + r] * a.out_stride + part * rank)
            _store_products(a, products + r * padded(rank), scratch[_INPUT_SCALES + row + r], scales, rank, out)


def shrink(
    program: Program, x: Activations, norm: Norm | None, site: Site, slots: CpuSlots, segments: Segments
) -> Activations:
    """[row][part][rank], for the rows that have adapters. With a `norm`, x is its input.

    For compressed factors, a part's words hold its products as int16, and then their scale.
    """
    out = program.buffer(len(site.parts) * slots.max_rank, x.extent)
    arguments = _Shrink(
        x.data, x.stride, site.inputs, norm_arguments(norm), segments.table, segments.order, len(site.parts),
        slots.entries[0, slots.sites.index(site)], len(slots.sites) * ENTRY_SIZE, slots.is_compressed,
        slots.quad_bytes, out.data, out.stride,
    )  # fmt: skip
    program.launch(
        _shrink,
        arguments,
        x.extent,
        tasks_across=len(site.parts),
        count=segments.count,
        scratch_floats=_INPUTS + SEGMENT_ROWS * padded(site.inputs) + _TILE_ROWS * padded(slots.max_rank),
        for_adapters=True,
    )
    return out
