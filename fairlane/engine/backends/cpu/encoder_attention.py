"""Bidirectional attention over packed inputs. Keys and values come from the step's own activations."""

import math
from typing import Any, Final, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils

from fairlane.engine.backends.cpu.compiler import FLOATS, Floats, Ints, kernel, native, primitive
from fairlane.engine.backends.cpu.encodings import PANEL, TILE_ROWS
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.program import Activations, Extent, Program
from fairlane.engine.backends.cpu.simd import (
    I64,
    Builder,
    Value,
    advance,
    constant,
    copy,
    exp2,
    lane_max,
    lane_sum,
    load,
    maximum,
    multiply_add,
    splat,
    store,
)
from fairlane.engine.backends.encoder import EncoderBatch

_INT = types.int64
_COLUMNS: Final = (0, LANES)
# A thread's scratch: each query's factor, a tile of results, and then what `_attend` lays out.
_FACTORS: Final = 16
_RESULTS: Final = _FACTORS + 16
_FREE: Final = _RESULTS + TILE_ROWS * PANEL


@primitive(types.void(FLOATS, _INT, FLOATS, _INT, FLOATS, _INT))
def _multiply(
    builder: Builder, x: Value, x_stride: Value, panel: Value, depth: Value, out: Value, stride: Value
) -> None:
    """out[TILE_ROWS][PANEL] = x[TILE_ROWS][depth] times panel[depth][PANEL], with the sums in registers."""
    rows = [advance(builder, x, builder.mul(x_stride, I64(row))) for row in range(TILE_ROWS)]
    sums = [[cgutils.alloca_once_value(builder, constant(0)) for _ in _COLUMNS] for _ in rows]
    with cgutils.for_range(builder, depth) as loop:
        line = advance(builder, panel, builder.mul(loop.index, I64(PANEL)))
        vectors = [load(builder, advance(builder, line, column)) for column in _COLUMNS]
        for row, row_sums in zip(rows, sums, strict=True):
            number = splat(builder, builder.load(advance(builder, row, loop.index)))
            for vector, total in zip(vectors, row_sums, strict=True):
                builder.store(multiply_add(builder, number, vector, builder.load(total)), total)
    for index, row_sums in enumerate(sums):
        row = advance(builder, out, builder.mul(stride, I64(index)))
        for column, total in zip(_COLUMNS, row_sums, strict=True):
            store(builder, advance(builder, row, column), builder.load(total))


@native
def _whole_panels(count: int) -> int:
    return -(-count // PANEL) * PANEL


@native
def _softmax(scores: Any, count: int) -> Any:
    """Replaces base-2 scores by their weights, and returns the factor that makes those sum to 1."""
    padded = _whole_panels(count)
    for i in range(count, padded):
        scores[i] = -np.inf
    low, high = load(scores), load(scores + LANES)
    for i in range(PANEL, padded, PANEL):
        low, high = maximum(low, load(scores + i)), maximum(high, load(scores + (i + LANES)))
    peak = splat(lane_max(maximum(low, high)))
    sums = splat(0.0)
    for i in range(0, padded, PANEL):
        low, high = exp2(load(scores + i) - peak), exp2(load(scores + (i + LANES)) - peak)
        store(scores + i, low)
        store(scores + (i + LANES), high)
        sums = sums + (low + high)
    return np.float32(1) / lane_sum(sums)


class _Attention(NamedTuple):
    qkv: Floats
    qkv_stride: int
    chunk_starts: Ints
    heads: int
    head_dim: int
    scale: float  # to scores in base 2
    out: Floats
    out_stride: int


@native
def _pack_keys_and_values(a: Any, queries: Any, count: int, keys: Any, values: Any) -> None:
    """Keys become [panel of tokens][dimension][token], and values [panel of dimensions][token][dimension].

    The panels' spare columns are zeroed, as what was there could be subnormal, which is slow.
    """
    width, scale = a.heads * a.head_dim, np.float32(a.scale)
    last = keys + (count - 1) // PANEL * PANEL * a.head_dim
    for i in range(0, a.head_dim * PANEL, LANES):
        store(last + i, splat(0.0))
    for token in range(count):
        key = queries + (token * a.qkv_stride + width)
        column = keys + (token // PANEL * PANEL * a.head_dim + token % PANEL)
        for i in range(a.head_dim):
            column[i * PANEL] = key[i] * scale
        for i in range(0, a.head_dim, PANEL):
            source, line = key + (width + i), values + (i * count + token * PANEL)
            store(line, load(source))
            store(line + LANES, load(source + LANES))
            for spare in range(a.head_dim - i, PANEL):
                line[spare] = 0


@kernel(_Attention)
def _attend(a: Any, task: int, scratch: Any) -> None:
    """One head of one input, TILE_ROWS queries at a time. Bound by multiply-adds and the softmax's exponentials."""
    chunk, head = divmod(task, a.heads)
    first = np.int64(a.chunk_starts[chunk])
    count, dim = a.chunk_starts[chunk + 1] - first, a.head_dim
    score_stride = _whole_panels(count) + 16  # so that a tile's rows fall in different cache sets
    keys = scratch + _FREE
    values = keys + _whole_panels(count) * dim
    scores = values + count * _whole_panels(dim)
    last_queries = scores + TILE_ROWS * score_stride
    queries = a.qkv + (first * a.qkv_stride + head * dim)
    _pack_keys_and_values(a, queries, count, keys, values)
    for row in range(0, count, TILE_ROWS):
        rows = min(TILE_ROWS, count - row)
        tile, stride = queries + row * a.qkv_stride, a.qkv_stride
        if rows < TILE_ROWS:  # a whole tile could run past the buffer
            for r in range(TILE_ROWS):
                copy(tile + min(r, rows - 1) * stride, last_queries + r * dim, dim)
            tile, stride = last_queries, dim
        for token in range(0, count, PANEL):
            _multiply(tile, stride, keys + token * dim, dim, scores + token, score_stride)
        for r in range(rows):
            scratch[_FACTORS + r] = _softmax(scores + r * score_stride, count)
        for i in range(0, dim, PANEL):
            _multiply(scores, score_stride, values + i * count, count, scratch + _RESULTS, PANEL)
            for r in range(rows):
                result, factor = scratch + (_RESULTS + r * PANEL), scratch[_FACTORS + r]
                out = a.out + ((first + row + r) * a.out_stride + head * dim + i)
                if i + PANEL <= dim:
                    store(out, load(result) * splat(factor))
                    store(out + LANES, load(result + LANES) * splat(factor))
                else:  # a whole panel would run into the next head's columns
                    for j in range(dim - i):
                        out[j] = result[j] * factor


def attend(program: Program, batch: EncoderBatch, qkv: Activations, heads: int) -> Activations:
    """A row of `qkv` has every head's query, then the keys, then the values."""
    out = program.buffer(qkv.width // 3, Extent.TOKENS)
    head_dim = out.width // heads
    scale = math.log2(math.e) / math.sqrt(head_dim)
    arguments = _Attention(qkv.data, qkv.stride, batch.chunk_starts, heads, head_dim, scale, out.data, out.stride)
    tokens, dim = _whole_panels(batch.max_tokens), _whole_panels(head_dim)
    scratch_floats = _FREE + 2 * tokens * dim + TILE_ROWS * (tokens + 16 + dim)
    program.launch(_attend, arguments, Extent.CHUNKS, tasks_across=heads, scratch_floats=scratch_floats)
    return out
