"""Attention's inner loops: a few query rows times VECTORS vectors of keys or of values, with the sums in registers.

Every sum is one chain of multiply-adds in index order, whatever the tile's height, so a row's result is bit-identical
in any batch. For int16 pages each factor is a pair, and the sums are int32.
"""

from collections.abc import Callable
from functools import partial
from typing import Final

import torch
from numba import types
from numba.core import cgutils

from fairlane.engine.backends import fp8
from fairlane.engine.backends.cpu import simd
from fairlane.engine.backends.cpu.compiler import BYTES, FLOATS, LONGS, primitive
from fairlane.engine.backends.cpu.prefetch_streams import LINE_BYTES, Prefetcher, prefetching
from fairlane.engine.backends.cpu.processor import HAS_VNNI, LANES, REGISTERS
from fairlane.engine.backends.cpu.simd import F32_LANES, I32_LANES, I64, PAIRS, Builder, Value, advance
from fairlane.engine.backends.cpu.storage import CODE_UNIT, KV_FORMATS, for_each_format, load_widened, switch

TILE_ROWS: Final = 6
VECTORS: Final = 4
COLUMNS: Final = VECTORS * LANES
MAX_ROWS: Final = 48  # query rows that take each block of keys while it is in the cache
BLOCK_KEYS: Final = 128
TREE_KEYS: Final = 16  # the most nodes in a draft tree
STORED_KEYS: Final = BLOCK_KEYS + TREE_KEYS  # among which a block's are, if a tree's other branches lie between them
SCORE_STRIDE: Final = STORED_KEYS + 16  # with room for vectors past the end

UNROLLED_PAIRS: Final = min(4, LANES // 2)  # of int16, that a loop takes at a time. Factors are padded with 0

_INT = types.int64
_Cell = tuple[int, int]  # a row and a vector


class _Tile:
    """Emits a tile of one format and height. It is half as wide where the sums would not fit the registers."""

    def __init__(self, builder: Builder, prefetcher: Prefetcher, dtype: torch.dtype, height: int) -> None:
        self.dtype = dtype
        self.height = height
        self.is_paired = dtype == torch.int16
        self.lane_bytes = 4 if self.is_paired else dtype.itemsize
        registers = REGISTERS - 1 if self.is_paired and not HAS_VNNI else REGISTERS  # a product needs one
        self.width = VECTORS if height * VECTORS + min(height, VECTORS) < registers else VECTORS // 2
        self.cells = [(row, vector) for row in range(height) for vector in range(self.width)]
        if height < self.width:  # then the factors stay in registers, and the vectors pass through one
            self.cells.sort(key=lambda cell: cell[1])
        self._builder = builder
        self._prefetcher = prefetcher

    def multiply(
        self,
        depth: Value,
        factor_at: Callable[[int, Value], Value],
        vectors_at: Callable[[Value], list[Value]],
        starts: dict[_Cell, Value] | None = None,
    ) -> dict[_Cell, Value]:
        """sum[row, vector] = the sum over k of factor[row, k] * vectors[k, vector], as float32.

        The callbacks give addresses, for each k in turn. The loop prefetches as many cache lines as it reads.
        """
        builder, zero = self._builder, (I32_LANES if self.is_paired else F32_LANES)(None)
        unrolled = UNROLLED_PAIRS if self.is_paired else 1
        sums = {cell: cgutils.alloca_once_value(builder, starts[cell] if starts else zero) for cell in self.cells}
        with cgutils.for_range_slice(builder, I64(0), depth, I64(unrolled)) as (first, _):
            self._prefetcher.emit(max(1, unrolled * self.width * LANES * self.lane_bytes // LINE_BYTES))
            for nth in range(unrolled):
                k = builder.add(first, I64(nth))
                self._add_products(sums, [factor_at(row, k) for row in range(self.height)], vectors_at(k))
            latch = builder.block
        simd.forbid_unrolling(builder, latch)
        totals = {cell: builder.load(sums[cell]) for cell in sorted(sums)}
        return {cell: builder.sitofp(total, F32_LANES) for cell, total in totals.items()} if self.is_paired else totals

    def _add_products(self, sums: dict[_Cell, Value], factors_at: list[Value], vectors_at: list[Value]) -> None:
        builder = self._builder
        factors: dict[int, Value] = {}
        loaded: dict[int, Value] = {}
        for (row, vector), total in sums.items():
            if row not in factors:
                factors[row] = simd.splat(builder, builder.load(factors_at[row]))
            if vector not in loaded:
                loaded[vector] = self._load_vector(vectors_at[vector])
            builder.store(simd.accumulate(builder, factors[row], loaded[vector], builder.load(total)), total)

    def _load_vector(self, pointer: Value) -> Value:
        if self.is_paired:
            return simd.load_as(self._builder, pointer, PAIRS)
        return load_widened(self._builder, pointer, self.dtype, LANES)


def _for_each_tile(
    builder: Builder, format_index: Value, rows: Value, streams: Value, emit: Callable[[_Tile], None]
) -> None:
    """Emits the code for each format and height, and a jump to the right one."""

    def emit_height(dtype: torch.dtype, height: int) -> None:
        with prefetching(builder, streams) as prefetcher:
            emit(_Tile(builder, prefetcher, dtype, height))

    heights = {height: height for height in range(1, TILE_ROWS + 1)}
    for_each_format(
        builder, KV_FORMATS, format_index, lambda dtype: switch(builder, rows, heights, partial(emit_height, dtype))
    )


def _entry(builder: Builder, table: Value, index: Value) -> Value:
    return builder.load(advance(builder, table, index))


@primitive(types.void(_INT, FLOATS, _INT, BYTES, _INT, _INT, _INT, LONGS, LONGS, LONGS, FLOATS, LONGS))
def score_keys(
    builder: Builder,
    rows: Value,
    queries: Value,
    depth: Value,
    head: Value,
    format_index: Value,
    page_tokens: Value,
    runs: Value,
    run_starts: Value,
    run_scales: Value,
    run_columns: Value,
    scores: Value,
    streams: Value,
) -> None:
    """Queries, as [depth][MAX_ROWS], times runs of keys, and times any scales of the format's.

    A run is [depth][page_tokens], at its start's distance from `head`. Its scores go to its column, in order, so a run
    shorter than a vector is overwritten by the next one.
    """

    def factor_at(row: int, k: Value) -> Value:
        return advance(builder, advance(builder, queries, builder.mul(k, I64(MAX_ROWS))), row)

    def emit_runs(tile: _Tile, own: list[Value]) -> None:
        starts = [advance(builder, head, _entry(builder, run_starts, run)) for run in own]
        line_bytes = builder.mul(page_tokens, I64(tile.lane_bytes))
        offset = cgutils.alloca_once_value(builder, builder.neg(line_bytes))

        def vectors_at(_: Value) -> list[Value]:
            """Given the offset's formula, LLVM would keep a register for each address in the unrolled loop."""
            builder.store(line := simd.opaque(builder, builder.add(builder.load(offset), line_bytes)), offset)
            return [advance(builder, start, line) for start in starts]

        sums = tile.multiply(depth, factor_at, vectors_at)
        for vector, run in enumerate(own):
            out, scales = advance(builder, scores, _entry(builder, run_columns, run)), simd.constant(1)
            if tile.dtype in (torch.int16, fp8.CODES):
                scales = simd.load(builder, advance(builder, head, _entry(builder, run_scales, run)))
                scales = builder.fmul(scales, simd.constant(1 if tile.is_paired else CODE_UNIT))
            for row in range(tile.height):
                simd.store(builder, advance(builder, out, row * SCORE_STRIDE), builder.fmul(sums[row, vector], scales))

    def emit(tile: _Tile) -> None:
        with cgutils.for_range_slice(builder, I64(0), runs, I64(tile.width)) as (first, _):
            emit_runs(tile, [builder.add(first, I64(vector)) for vector in range(tile.width)])

    _for_each_tile(builder, format_index, rows, streams, emit)


@primitive(types.void(_INT, FLOATS, FLOATS, _INT, BYTES, _INT, LONGS, _INT, FLOATS, _INT, LONGS))
def add_values(
    builder: Builder,
    rows: Value,
    probs: Value,
    prob_scales: Value,
    depth: Value,
    head: Value,
    format_index: Value,
    value_starts: Value,
    value_dim: Value,
    out: Value,
    out_stride: Value,
    streams: Value,
) -> None:
    """Adds to `out` the probabilities times the values, which are at their starts' distance from `head`.

    `prob_scales` has each row's, if the probabilities are int16 pairs.
    """

    def factor_at(row: int, k: Value) -> Value:
        return advance(builder, advance(builder, probs, k), row * SCORE_STRIDE)

    def emit_columns(tile: _Tile, first: Value) -> None:
        columns = advance(builder, head, builder.mul(first, I64(tile.lane_bytes)))

        def vectors_at(k: Value) -> list[Value]:
            line = advance(builder, columns, _entry(builder, value_starts, k))
            return [advance(builder, line, vector * LANES * tile.lane_bytes) for vector in range(tile.width)]

        def sum_at(row: int, vector: int) -> Value:
            own = advance(builder, out, builder.add(builder.mul(out_stride, I64(row)), first))
            return advance(builder, own, vector * LANES)

        starts = None if tile.is_paired else {cell: simd.load(builder, sum_at(*cell)) for cell in tile.cells}
        for (row, vector), total in tile.multiply(depth, factor_at, vectors_at, starts).items():
            if tile.is_paired:
                scale = simd.splat(builder, builder.load(advance(builder, prob_scales, row)))
                total = simd.multiply_add(builder, total, scale, simd.load(builder, sum_at(row, vector)))
            simd.store(builder, sum_at(row, vector), total)

    def emit(tile: _Tile) -> None:
        with cgutils.for_range_slice(builder, I64(0), value_dim, I64(tile.width * LANES)) as (first, _):
            emit_columns(tile, first)

    _for_each_tile(builder, format_index, rows, streams, emit)
