"""The adapters' deltas for one GEMM, as a stage before it that only steps with adapters run. The GEMM adds them.

Each sum takes its products in one order, whatever the segment, so a row's result is bit-identical in any batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Final, NamedTuple

import torch
from numba import types
from numba.core import cgutils

from fairlane.engine.backends.cpu import simd
from fairlane.engine.backends.cpu.compiler import BYTES, FLOATS, Floats, Ints, Longs, inlined, kernel, native, primitive
from fairlane.engine.backends.cpu.lora_slots import ADDRESS, ENTRY_SIZE, GROUP, RANK, VECTORS, CpuSlots
from fairlane.engine.backends.cpu.norm import Norm, NormArguments, norm_arguments, norm_row
from fairlane.engine.backends.cpu.processor import HAS_FLOAT16, LANES
from fairlane.engine.backends.cpu.program import Activations, Program
from fairlane.engine.backends.cpu.simd import F32_LANES, I64, Builder, Value, advance, bytes_at, copy, lane_sum, load
from fairlane.engine.backends.cpu.storage import load_widened, switch
from fairlane.engine.backends.lora import COUNT, FIRST, SEGMENT_ROWS, SEGMENT_SIZE, SLOT, Segments, Site

_DTYPES: Final = {4: torch.float32} | ({2: torch.float16} if HAS_FLOAT16 else {})  # by their bytes
_TILE_ROWS: Final = 3  # their sums and inputs, and one vector of weights, fill 16 registers
_AHEAD_BYTES: Final = 2048
_AHEAD_SITES: Final = 4  # a layer on, so that a GEMM prefetches factors in proportion to its own size

# A thread's scratch: which segment's inputs it holds, a tile's sums, and from `_INPUTS` on the segment's inputs and
# their products with the first factor.
_SUMS: Final = 16
_INPUTS: Final = _SUMS + _TILE_ROWS * GROUP

_INT = types.int64


def _tile(*, broadcasts: bool) -> Callable[..., Any]:
    """out[r] = the sum, over the steps, of a group of weights times x[r]'s next vector, or else its next number."""

    def multiply(
        builder: Builder,
        itemsize: Value,
        rows: Value,
        weights: Value,
        steps: Value,
        x: Value,
        x_stride: Value,
        out: Value,
        out_stride: Value,
    ) -> None:
        def emit(dtype: torch.dtype, height: int) -> None:
            sums = [
                [cgutils.alloca_once_value(builder, F32_LANES(None)) for _ in range(height)] for _ in range(VECTORS)
            ]
            with cgutils.for_range(builder, steps) as loop:
                group = advance(builder, weights, builder.mul(loop.index, I64(GROUP * dtype.itemsize)))
                for offset in range(0, GROUP * dtype.itemsize, 64):
                    simd.prefetch(builder, advance(builder, group, _AHEAD_BYTES + offset))
                first = advance(builder, x, loop.index if broadcasts else builder.mul(loop.index, I64(LANES)))
                places = [advance(builder, first, builder.mul(x_stride, I64(row))) for row in range(height)]
                inputs = [simd.splat(builder, builder.load(p)) if broadcasts else load(builder, p) for p in places]
                for number, totals in enumerate(sums):
                    vector = load_widened(
                        builder, advance(builder, group, number * LANES * dtype.itemsize), dtype, LANES
                    )
                    for own, total in zip(inputs, totals, strict=True):
                        builder.store(simd.multiply_add(builder, own, vector, builder.load(total)), total)
                latch = builder.block
            simd.forbid_unrolling(builder, latch)
            for number, totals in enumerate(sums):
                for row, total in enumerate(totals):
                    place = builder.add(builder.mul(out_stride, I64(row)), I64(number * LANES))
                    simd.store(builder, advance(builder, out, place), builder.load(total))

        heights = {height: height for height in range(1, _TILE_ROWS + 1)}
        switch(builder, itemsize, _DTYPES, lambda dtype: switch(builder, rows, heights, partial(emit, dtype)))

    return primitive(types.void(_INT, _INT, BYTES, _INT, FLOATS, _INT, FLOATS, _INT))(multiply)


_dot_tile: Final = _tile(broadcasts=False)
_outer_tile: Final = _tile(broadcasts=True)


class _Deltas(NamedTuple):
    x: Floats
    x_stride: int
    inputs: int
    norm: NormArguments  # of x
    segments: Ints
    order: Ints
    parts: Ints  # each one's first column and outputs
    part_count: int
    entries: Longs  # of the site's first part, in slot 0
    scales: Floats
    slot_stride: int  # in parts
    itemsize: int
    out: Floats
    out_stride: int


@native
def _gather_inputs(a: Any, first: int, rows: int, out: Any, stride: int) -> None:
    for r in range(rows):
        row, own = a.x + a.order[first + r] * a.x_stride, out + r * stride
        if a.norm.width:
            norm_row(a.norm, row, own, a.inputs)
        else:
            copy(row, own, a.inputs)
        for i in range(a.inputs, stride):
            own[i] = 0


@inlined
def _shrink(a: Any, weights: Any, rank: int, scale: Any, rows: int, stride: int, out: Any, scratch: Any) -> None:
    """`out` is [row][rank]."""
    for first in range(0, rank, VECTORS):
        own = weights + first * stride * a.itemsize
        for row in range(0, rows, _TILE_ROWS):
            height, x = min(_TILE_ROWS, rows - row), scratch + (_INPUTS + row * stride)
            _dot_tile(a.itemsize, height, own, stride // LANES, x, stride, scratch + _SUMS, GROUP)
            for r in range(height):
                for i in range(min(VECTORS, rank - first)):
                    total = lane_sum(load(scratch + (_SUMS + r * GROUP + i * LANES)))
                    out[(row + r) * rank + first + i] = total * scale


@inlined
def _expand(a: Any, weights: Any, rank: int, rows: int, x: Any, outputs: int, out: Any, scratch: Any) -> None:
    for row in range(0, rows, _TILE_ROWS):
        height, own_out = min(_TILE_ROWS, rows - row), out + row * a.out_stride
        for column in range(0, outputs, GROUP):
            is_whole = column + GROUP <= outputs  # or else it would run into the next part's columns
            target, stride = (own_out + column, a.out_stride) if is_whole else (scratch + _SUMS, GROUP)
            own = weights + column * rank * a.itemsize
            _outer_tile(a.itemsize, height, own, rank, x + row * rank, rank, target, stride)
            for r in range(0 if is_whole else height):
                copy(target + r * GROUP, own_out + (r * a.out_stride + column), outputs - column)


@kernel(_Deltas)
def _deltas(arguments: Any, task: int, scratch: Any) -> None:
    """One part of one segment. Memory bandwidth bounds it for one row, and multiply-adds from three on."""
    a = arguments[0]
    number, part = divmod(task, a.part_count)
    segment = a.segments + number * SEGMENT_SIZE
    index, first, rows = segment[SLOT] * a.slot_stride + part, segment[FIRST], segment[COUNT]
    weights, rank = bytes_at(a.entries[index * ENTRY_SIZE + ADDRESS]), a.entries[index * ENTRY_SIZE + RANK]
    stride = -(-a.inputs // LANES) * LANES
    if rank and simd.as_ints(scratch)[0] != number + 1:
        simd.as_ints(scratch)[0] = number + 1
        _gather_inputs(a, first, rows, scratch + _INPUTS, stride)
    products = scratch + (_INPUTS + SEGMENT_ROWS * stride)
    _shrink(a, weights, rank, a.scales[index], rows, stride, products, scratch)
    second = weights + -(-rank // VECTORS) * VECTORS * stride * a.itemsize
    out = a.out + (first * a.out_stride + a.parts[2 * part])
    _expand(a, second, rank, rows, products, a.parts[2 * part + 1], out, scratch)


class Deltas(NamedTuple):
    """A row of `sums` for each that has an adapter, in the segments' order."""

    sums: Activations
    segments: Segments
    slots: CpuSlots
    later: Site  # whose factors the GEMM prefetches


class DeltaArguments(NamedTuple):
    is_wanted: int = 0
    segment_count: Ints = None
    segments: Ints = None
    places: Ints = None
    sums: Floats = None
    stride: int = 0
    later_entries: Longs = None  # of the later site's first part, in slot 0
    later_parts: int = 0
    slot_stride: int = 0


def delta_arguments(deltas: Deltas | None) -> DeltaArguments:
    if not deltas:
        return DeltaArguments()
    sums, segments, slots, later = deltas
    return DeltaArguments(
        True, segments.count, segments.table, segments.places, sums.data, sums.stride,
        slots.entries[0, later.first_part :], len(later.parts), slots.entries.shape[1],
    )  # fmt: skip


@native
def later_factors(d: Any, number: int, pieces_each: int) -> tuple[Any, int]:
    """The start and the bytes of a piece of the later site's factors, if each segment's are cut in that many."""
    segment, piece = divmod(number, pieces_each)
    if segment >= d.segment_count[0]:
        return simd.as_bytes(d.sums), 0
    entries = d.later_entries + d.segments[segment * SEGMENT_SIZE + SLOT] * d.slot_stride * ENTRY_SIZE
    size = (entries[d.later_parts * ENTRY_SIZE + ADDRESS] - entries[ADDRESS]) // pieces_each
    return bytes_at(entries[ADDRESS] + piece * size), size


@native
def add_deltas(d: Any, first: int, rows: int, column: int, second_column: int, sums: Any, stride: int) -> None:
    """To a panel's sums, whose two vectors have these columns."""
    for r in range(rows):
        place = d.places[first + r]
        if place >= 0:
            own, values = sums + r * stride, d.sums + place * d.stride
            simd.store(own, load(own) + load(values + column))
            simd.store(own + LANES, load(own + LANES) + load(values + second_column))


@native
def prefetch_deltas(d: Any, first: int, rows: int, column: int, second_column: int) -> None:
    """Another core may have computed them."""
    for r in range(rows):
        values = d.sums + max(0, d.places[first + r]) * d.stride
        simd.prefetch(values + column)
        simd.prefetch(values + second_column)


def compute_deltas(
    program: Program, x: Activations, norm: Norm | None, site: Site, slots: CpuSlots, segments: Segments
) -> Deltas:
    """With a `norm`, x is its input."""
    out = program.buffer(site.outputs, x.extent)
    arguments = _Deltas(
        x.data, x.stride, site.inputs, norm_arguments(norm), segments.table, segments.order,
        torch.tensor(site.parts, dtype=torch.int32), len(site.parts), slots.entries[0, site.first_part :],
        slots.scales[0, site.first_part :], slots.entries.shape[1], slots.dtype.itemsize, out.data, out.stride,
    )  # fmt: skip
    program.launch(
        _deltas,
        arguments,
        x.extent,
        tasks_across=len(site.parts),
        count=segments.count,
        scratch_floats=_INPUTS + SEGMENT_ROWS * (site.inputs + LANES + slots.max_rank),
        for_adapters=True,
    )
    return Deltas(out, segments, slots, slots.sites[(slots.sites.index(site) + _AHEAD_SITES) % len(slots.sites)])
