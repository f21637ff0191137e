"""Attention's inner loops: a few query rows times VECTORS vectors of keys or of values, with the sums in registers.

Every sum is one chain of multiply-adds in index order, whatever the tile's height, so a row's result is bit-identical
in any batch. For int16 pages each factor is a pair, and the sums are int32.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

import torch
from numba import types
from numba.core import cgutils

from fairlane.engine.backends import fp8
from fairlane.engine.backends.cpu import simd
from fairlane.engine.backends.cpu.compiler import BYTES, FLOATS, LONGS, primitive
from fairlane.engine.backends.cpu.processor import HAS_VNNI, LANES, REGISTERS
from fairlane.engine.backends.cpu.simd import F32_LANES, I32_LANES, I64, PAIRS, Builder, Value, advance
from fairlane.engine.backends.cpu.storage import KV_FORMATS, element, for_each_format, load_widened, switch

TILE_ROWS: Final = 6
VECTORS: Final = 4
COLUMNS: Final = VECTORS * LANES
MAX_ROWS: Final = 48  # query rows that take each block of keys while it is in the cache
BLOCK_KEYS: Final = 128
TREE_KEYS: Final = 16  # the most nodes in a draft tree
STORED_KEYS: Final = BLOCK_KEYS + TREE_KEYS  # among which a block's are, if a tree's other branches lie between them
SCORE_STRIDE: Final = STORED_KEYS + 16  # with room for vectors past the end

STREAMS: Final = 4  # from which a tile prefetches in turn
_LINES: Final = 2 if LANES == 16 else 1  # cache lines that a tile reads for each k; twice as many of int16 pairs
STEP_BYTES: Final = 64 * _LINES // STREAMS  # by which the streams advance for each k

_INT = types.int64
_AHEAD: Final = types.Tuple([BYTES, LONGS, _INT])  # what to prefetch, as `kv_prefetch.take` gives it


def _prefetch(builder: Builder, ahead: Value, k: Value, lines: int) -> None:
    address, streams, step = (builder.extract_value(ahead, field) for field in range(3))
    address = advance(builder, address, builder.mul(k, step))
    first = builder.and_(builder.mul(k, I64(lines)), I64(STREAMS - 1))
    for line in range(lines):
        simd.prefetch(builder, advance(builder, address, _entry(builder, streams, builder.add(first, I64(line)))))


def _line_numbers(dtype: torch.dtype) -> int:
    """That one lane takes for each k."""
    return 2 if dtype == torch.int16 else 1


def _load_vector(builder: Builder, pointer: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.int16:
        return simd.load_as(builder, pointer, PAIRS)
    return load_widened(builder, pointer, dtype, LANES)


def _tile(
    builder: Builder,
    *,
    rows: Value,
    depth: Value,
    format_index: Value,
    factor_at: Callable[[int, Value], Value],
    vector_at: Callable[[torch.dtype, int, Value], Value],
    sum_at: Callable[[int, int], Value],
    scale_at: Callable[[int], Value] | None,
    ahead: Value,
) -> None:
    """sum[row, vector] = the sum over k of factor[row, k] * vectors[k, vector]. The callbacks give addresses.

    With `scale_at`, the sums start at 0, and end as float32 times any scales of the format's. Without, they go on.

    Emits one loop for each format and height, or two of half the width where the sums would not fit the registers.
    """

    def emit_loop(dtype: torch.dtype, height: int, vectors: Sequence[int]) -> None:
        cells = [(row, vector) for row in range(height) for vector in vectors]
        if height < len(vectors):  # then the factors stay in registers, and the vectors pass through one
            cells.sort(key=lambda cell: cell[1])
        kind = I32_LANES if dtype == torch.int16 else F32_LANES
        starts = {cell: kind(None) if scale_at else simd.load_as(builder, sum_at(*cell), kind) for cell in cells}
        sums = {cell: cgutils.alloca_once_value(builder, start) for cell, start in starts.items()}
        with cgutils.for_range(builder, depth) as loop:
            if not vectors[0]:
                _prefetch(builder, ahead, loop.index, _LINES * _line_numbers(dtype))
            factors: dict[int, Value] = {}
            loaded: dict[int, Value] = {}
            for (row, vector), total in sums.items():
                if row not in factors:
                    factors[row] = simd.splat(builder, builder.load(factor_at(row, loop.index)))
                if vector not in loaded:
                    loaded[vector] = _load_vector(builder, vector_at(dtype, vector, loop.index), dtype)
                builder.store(simd.accumulate(builder, factors[row], loaded[vector], builder.load(total)), total)
            latch = builder.block
        simd.forbid_unrolling(builder, latch)
        is_scaled = dtype in (torch.int16, fp8.CODES)
        scales = {vector: simd.load(builder, scale_at(vector)) for vector in vectors} if scale_at and is_scaled else {}
        for cell in sorted(sums):
            total = builder.load(sums[cell])
            if scales:
                total = builder.sitofp(total, F32_LANES) if kind == I32_LANES else total
                total = builder.fmul(total, scales[cell[1]])
            simd.store_as(builder, sum_at(*cell), total)

    def emit(dtype: torch.dtype, height: int) -> None:
        registers = REGISTERS - 1 if dtype == torch.int16 and not HAS_VNNI else REGISTERS  # a product needs one
        width = VECTORS if height * VECTORS + min(height, VECTORS) < registers else VECTORS // 2
        for first in range(0, VECTORS, width):
            emit_loop(dtype, height, range(first, first + width))

    heights = {height: height for height in range(1, TILE_ROWS + 1)}
    for_each_format(builder, KV_FORMATS, format_index, lambda d: switch(builder, rows, heights, partial(emit, d)))


def _entry(builder: Builder, table: Value, index: Value | int) -> Value:
    return builder.load(advance(builder, table, index))


@primitive(types.void(_INT, FLOATS, _INT, BYTES, _INT, LONGS, LONGS, _INT, FLOATS, FLOATS, _AHEAD))
def key_tile(
    builder: Builder,
    rows: Value,
    queries: Value,
    head_dim: Value,
    pages: Value,
    format_index: Value,
    key_starts: Value,
    score_columns: Value,
    page_tokens: Value,
    scales: Value,
    scores: Value,
    ahead: Value,
) -> None:
    """Queries, as [head_dim][MAX_ROWS], times VECTORS runs of keys.

    Run i is [head_dim][page_tokens] from `key_starts[i]`. It goes to `score_columns[i]`, in order, so a run shorter
    than a vector is overwritten by the next one.
    """
    starts = [_entry(builder, key_starts, run) for run in range(VECTORS)]
    columns = [advance(builder, scores, _entry(builder, score_columns, run)) for run in range(VECTORS)]

    def vector_at(dtype: torch.dtype, run: int, k: Value) -> Value:
        line = builder.mul(k, builder.mul(page_tokens, I64(_line_numbers(dtype))))
        return element(builder, pages, builder.add(starts[run], line), dtype)

    _tile(
        builder,
        rows=rows,
        depth=head_dim,
        format_index=format_index,
        factor_at=lambda row, k: advance(builder, advance(builder, queries, builder.mul(k, I64(MAX_ROWS))), row),
        vector_at=vector_at,
        sum_at=lambda row, run: advance(builder, columns[run], row * SCORE_STRIDE),
        scale_at=lambda run: advance(builder, scales, _entry(builder, score_columns, run)),
        ahead=ahead,
    )


@primitive(types.void(_INT, FLOATS, _INT, BYTES, _INT, LONGS, _INT, FLOATS, _INT, _AHEAD))
def value_tile(
    builder: Builder,
    rows: Value,
    probs: Value,
    tokens: Value,
    pages: Value,
    format_index: Value,
    value_starts: Value,
    first_column: Value,
    out: Value,
    out_stride: Value,
    ahead: Value,
) -> None:
    """Adds to `out` the probabilities times COLUMNS of each token's value, which `value_starts` finds."""

    def vector_at(dtype: torch.dtype, vector: int, k: Value) -> Value:
        numbers = I64(_line_numbers(dtype))
        columns = element(builder, pages, builder.mul(first_column, numbers), dtype)
        line = element(builder, columns, _entry(builder, value_starts, builder.mul(k, numbers)), dtype)
        return advance(builder, line, vector * LANES * _line_numbers(dtype) * dtype.itemsize)

    out_rows = [advance(builder, out, builder.mul(out_stride, I64(row))) for row in range(TILE_ROWS)]
    _tile(
        builder,
        rows=rows,
        depth=tokens,
        format_index=format_index,
        factor_at=lambda row, k: advance(builder, advance(builder, probs, k), row * SCORE_STRIDE),
        vector_at=vector_at,
        sum_at=lambda row, vector: advance(builder, out_rows[row], vector * LANES),
        scale_at=None,
        ahead=ahead,
    )
