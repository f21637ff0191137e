"""The GEMM's inner loop: a few rows of encoded inputs times one block of one panel, with the sums in registers.

Each sum takes its products in one order, whatever the tile's height, so a row's result is bit-identical in any batch.
Another weight format needs an `Encoding`, and either a case in `_load_line` or, as grouped_blocks.py has,
a pass that expands a block once for all of its tiles.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Final, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from fairlane.engine.backends.cpu import amx, simd
from fairlane.engine.backends.cpu.compiler import BYTES, FLOATS, LONGS, primitive
from fairlane.engine.backends.cpu.compression import load_summed_line
from fairlane.engine.backends.cpu.encodings import (
    COMPRESSED_TILE_ROWS,
    INT4_BY_INT8,
    PANEL,
    PLANES,
    TILE_ENCODINGS,
    TILE_ROWS,
    Encoding,
)
from fairlane.engine.backends.cpu.int4_tiles import emit_int4_tile
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.simd import F32_LANES, I8, I32_LANES, I64, PAIRS, Builder, Value, advance
from fairlane.engine.backends.cpu.storage import load_widened, switch

_COLUMNS: Final = (0, LANES)
LIST_SHIFT: Final = 16
PIECE_BYTES: Final = 64 * PLANES  # from each listed address
_INT = types.int64
_SIGNATURE: Final = types.void(
    _INT, _INT, FLOATS, _INT, BYTES, _INT, FLOATS, FLOATS, _INT, FLOATS, _INT, BYTES, _INT, _INT, _INT, _INT
)


class _Tile(NamedTuple):
    """out[r] = start[r] + inputs[r] times the weights. For each line it also prefetches from each plane."""

    encoding: Value
    rows: Value
    inputs: Value
    lines: Value
    weights: Value  # in the first plane
    plane_bytes: Value
    scales: Value
    start: Value
    start_stride: Value
    out: Value
    out_stride: Value
    ahead: Value
    ahead_plane_bytes: Value
    ahead_step: Value  # bytes for each line
    chunks: Value  # of int8 inputs, in place of `lines`
    unit_shift: Value  # from a chunk's number to its unit's


class _Listed(NamedTuple):
    """More to prefetch: for each line, the piece at index (first + line * step) >> LIST_SHIFT of a list."""

    addresses: Value
    first: Value
    step: Value


def _load_line(builder: Builder, encoding: Encoding, line: Value, nth: int) -> list[Value]:
    """For compressed weights `line` is a pair, of which it takes the `nth`; the second vector is the sum of both."""
    if encoding.is_compressed:
        return load_summed_line(builder, line, nth)
    halves = [line, advance(builder, line, encoding.line_bytes // 2)]
    if encoding.weights == torch.int8:
        return [builder.sext(simd.load_as(builder, half, ir.VectorType(I8, PANEL)), PAIRS) for half in halves]
    if encoding.inputs != torch.float32:
        return [simd.load_as(builder, half, PAIRS) for half in halves]
    if encoding.weights != torch.bfloat16:
        return [load_widened(builder, half, encoding.weights, LANES) for half in halves]
    pairs = simd.load_as(builder, line, I32_LANES)
    low, high = builder.shl(pairs, I32_LANES([16] * LANES)), builder.and_(pairs, I32_LANES([-1 << 16] * LANES))
    return [builder.bitcast(low, F32_LANES), builder.bitcast(high, F32_LANES)]


def _accumulate(builder: Builder, encoding: Encoding, word: Value, weights: Value, total: Value) -> Value:
    if encoding.inputs == torch.float32:
        return simd.multiply_add(builder, word, weights, total)
    add_pairs = simd.add_int16_pairs if encoding.is_integer else simd.add_bfloat16_pairs
    return add_pairs(builder, builder.bitcast(word, PAIRS), weights, total)


def _prefetch_lines(builder: Builder, tile: _Tile, line_bytes: int, plane: int, line: Value) -> None:
    ahead = advance(builder, tile.ahead, builder.mul(tile.ahead_plane_bytes, I64(plane)))
    ahead = advance(builder, ahead, builder.mul(line, tile.ahead_step))
    for offset in range(0, line_bytes, 64):
        simd.prefetch(builder, advance(builder, ahead, offset))


def _listed_piece(builder: Builder, listed: _Listed, line: Value) -> Value:
    index = builder.lshr(builder.add(listed.first, builder.mul(line, listed.step)), I64(LIST_SHIFT))
    return simd.bytes_at(builder, builder.load(advance(builder, listed.addresses, index)))


def _emit_loop(builder: Builder, tile: _Tile, encoding: Encoding, height: int, listed: _Listed | None = None) -> None:
    zero = I32_LANES(None) if encoding.is_integer else F32_LANES(None)
    sums = [[cgutils.alloca_once_value(builder, zero) for _ in _COLUMNS] for _ in range(height)]
    lines = 2 if encoding.is_compressed else 1  # at a time

    def add_line(words: Value, vectors: list[Value]) -> None:
        for row, row_sums in enumerate(sums):
            words_across = simd.splat(builder, builder.load(advance(builder, words, row * encoding.row_words)))
            for vector, total in zip(vectors, row_sums, strict=True):
                builder.store(_accumulate(builder, encoding, words_across, vector, builder.load(total)), total)

    with cgutils.for_range_slice(builder, I64(0), tile.lines, I64(lines)) as (first, _):
        words = advance(builder, tile.inputs, first)
        first_line = advance(builder, tile.weights, builder.mul(first, I64(encoding.stored_line_bytes)))
        pieces = [_listed_piece(builder, listed, builder.add(first, I64(n))) for n in range(lines)] if listed else []
        for plane in range(PLANES):
            for piece in pieces:
                simd.prefetch(builder, advance(builder, piece, 64 * plane))
            _prefetch_lines(builder, tile, lines * encoding.stored_line_bytes, plane, first)
            line = advance(builder, first_line, builder.mul(tile.plane_bytes, I64(plane)))
            for nth in range(lines):
                vectors = _load_line(builder, encoding, line, nth)
                add_line(advance(builder, words, plane * encoding.quarter_words + nth), vectors)
        latch = builder.block
    simd.forbid_unrolling(builder, latch)
    for row, row_sums in enumerate(sums):
        low, high = (builder.load(total) for total in row_sums)
        if encoding.is_compressed:  # the sum of both may have wrapped around, and the difference is exact all the same
            high = builder.sub(high, low)
        _finish_row(builder, tile, encoding, I64(row), [low, high])


def _finish_row(builder: Builder, tile: _Tile, encoding: Encoding, row: Value, sums: list[Value]) -> None:
    start = advance(builder, tile.start, builder.mul(tile.start_stride, row))
    out = advance(builder, tile.out, builder.mul(tile.out_stride, row))
    scale_at = builder.add(builder.mul(row, I64(encoding.row_words)), I64(PLANES * encoding.quarter_words))
    for column, total in zip(_COLUMNS, sums, strict=True):
        before = simd.load(builder, advance(builder, start, column))
        if encoding.is_integer:
            scaled = builder.fmul(
                builder.sitofp(total, F32_LANES), simd.load(builder, advance(builder, tile.scales, column))
            )
            row_scale = simd.splat(builder, builder.load(advance(builder, tile.inputs, scale_at)))
            after = simd.multiply_add(builder, scaled, row_scale, before)
        else:
            after = builder.fadd(before, total)
        simd.store(builder, advance(builder, out, column), after)


def _emit_amx(builder: Builder, tile: _Tile, encoding: Encoding) -> None:
    prefetch = partial(_prefetch_lines, builder, tile, encoding.line_bytes)
    sums = amx.multiply_block(
        builder, encoding, tile.rows, tile.inputs, tile.lines, tile.weights, tile.plane_bytes, prefetch
    )
    with cgutils.for_range(builder, tile.rows) as loop:
        row = advance(builder, sums, builder.mul(loop.index, I64(PANEL)))
        _finish_row(
            builder, tile, encoding, loop.index, [simd.load(builder, advance(builder, row, c)) for c in _COLUMNS]
        )


def _heights(encoding: Encoding, max_rows: int) -> dict[int, int]:
    tallest = min(max_rows, COMPRESSED_TILE_ROWS if encoding.is_compressed else encoding.tile_rows)
    return {height: height for height in range(1, tallest + 1)}


def _tile_of(max_rows: int) -> Callable[..., Any]:
    """Emits one loop for each encoding and height, and a jump to the right one."""

    def multiply_tile(builder: Builder, *arguments: Value) -> None:
        tile = _Tile(*arguments)

        def emit(encoding: Encoding) -> None:
            heights = _heights(encoding, max_rows)
            if encoding.uses_amx:
                _emit_amx(builder, tile, encoding)
            elif encoding == INT4_BY_INT8:
                switch(builder, tile.rows, heights, partial(emit_int4_tile, builder, tile))
            else:
                switch(builder, tile.rows, heights, partial(_emit_loop, builder, tile, encoding))

        switch(builder, tile.encoding, dict(enumerate(TILE_ENCODINGS)), emit)

    return primitive(_SIGNATURE)(multiply_tile)


@primitive(types.void(*_SIGNATURE.args, LONGS, _INT, _INT))
def multiply_integer_tile(builder: Builder, *arguments: Value) -> None:
    """As `multiply_tile`, for int16 inputs, with a `_Listed` after its arguments."""
    tile, listed = _Tile(*arguments[:-3]), _Listed(*arguments[-3:])

    def emit(encoding: Encoding) -> None:
        emit_loop = partial(_emit_loop, builder, tile, encoding, listed=listed)
        switch(builder, tile.rows, _heights(encoding, TILE_ROWS), emit_loop)

    switch(builder, tile.encoding, {index: each for index, each in enumerate(TILE_ENCODINGS) if each.is_integer}, emit)


multiply_tile: Final = _tile_of(TILE_ROWS)
multiply_row: Final = _tile_of(1)
