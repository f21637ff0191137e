"""Register tiles: the inner loops of the matrix product and of attention.

Each computes out[r, c] = start[c] + sum over k of a[r, k] * b[k, c] for a few rows, with the sums held in registers.
Every sum is one chain of multiply-adds in order of k, whatever the tile's height. That is why a row's result is the
same, to the bit, in any batch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from fairlane.engine.backends.cpu import simd
from fairlane.engine.backends.cpu.compiler import BYTES, FLOATS, LONGS, primitive
from fairlane.engine.backends.cpu.processor import LANES, REGISTERS
from fairlane.engine.backends.cpu.simd import F32_LANES, I32, I32_LANES, I64, Builder, Value, advance
from fairlane.engine.backends.cpu.storage import FORMATS, KV_FORMATS, element, for_each_format, load_widened, switch

PANEL: Final = 2 * LANES  # outputs in a panel of weights
PANEL_ROWS: Final = 8 if REGISTERS == 32 else 6
ATTENTION_ROWS: Final = 6
ATTENTION_VECTORS: Final = 4 if REGISTERS == 32 else 2

_INT = types.int64


def _tile(
    builder: Builder,
    *,
    rows: Value,
    max_rows: int,
    a: Value,
    a_stride: Value,
    depth: Value,
    formats: Sequence[torch.dtype],
    format_index: Value,
    load_b: Callable[[torch.dtype, Value], Sequence[Value]],
    start: Sequence[Value],
    out: Value,
    out_stride: Value,
    out_columns: Sequence[Value | int],
) -> None:
    """Emits one loop for each format and height, and a jump to the right one."""

    def row_pointer(base: Value, stride: Value, row: int) -> Value:
        return advance(builder, base, builder.mul(stride, I64(row)))

    def emit(dtype: torch.dtype, height: int) -> None:
        sums = [[cgutils.alloca_once_value(builder, value) for value in start] for _ in range(height)]
        a_rows = [row_pointer(a, a_stride, row) for row in range(height)]
        with cgutils.for_range(builder, depth) as loop:
            b = load_b(dtype, loop.index)
            for a_row, row_sums in zip(a_rows, sums, strict=True):
                factor = simd.splat(builder, builder.load(advance(builder, a_row, loop.index)))
                for vector, total in zip(b, row_sums, strict=True):
                    builder.store(simd.multiply_add(builder, factor, vector, builder.load(total)), total)
        for row, row_sums in enumerate(sums):
            out_row = row_pointer(out, out_stride, row)
            for column, total in zip(out_columns, row_sums, strict=True):
                simd.store(builder, advance(builder, out_row, column), builder.load(total))

    heights = {height: height for height in range(1, max_rows + 1)}
    for_each_format(builder, formats, format_index, lambda d: switch(builder, rows, heights, partial(emit, d)))


def _prefetch(builder: Builder, pointer: Value) -> None:
    simd.call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))  # read, into L2, data


@primitive(types.void(_INT, FLOATS, _INT, _INT, BYTES, _INT, FLOATS, FLOATS, _INT, BYTES, _INT))
def panel_tile(
    builder: Builder,
    rows: Value,
    x: Value,
    x_stride: Value,
    depth: Value,
    panel: Value,
    format_index: Value,
    bias: Value,
    out: Value,
    out_stride: Value,
    ahead: Value,
    ahead_step: Value,
) -> None:
    """Rows of x times one panel [depth][PANEL]. Meanwhile it prefetches from `ahead`, `ahead_step` bytes each k.

    A bfloat16 panel interleaves its two halves, so one load widens to two vectors by a shift and a mask.
    """

    def load_b(dtype: torch.dtype, k: Value) -> list[Value]:
        _prefetch(builder, advance(builder, ahead, builder.mul(k, ahead_step)))
        line = advance(builder, panel, builder.mul(k, I64(PANEL * dtype.itemsize)))
        if dtype != torch.bfloat16:
            halves = [line, advance(builder, line, LANES * dtype.itemsize)]
            return [load_widened(builder, half, dtype, LANES) for half in halves]
        pairs = simd.load_as(builder, line, I32_LANES)
        low, high = builder.shl(pairs, I32_LANES([16] * LANES)), builder.and_(pairs, I32_LANES([-1 << 16] * LANES))
        return [builder.bitcast(low, F32_LANES), builder.bitcast(high, F32_LANES)]

    start = [simd.load(builder, advance(builder, bias, column)) for column in (0, LANES)]
    _tile(
        builder, rows=rows, max_rows=PANEL_ROWS, a=x, a_stride=x_stride, depth=depth, formats=FORMATS,
        format_index=format_index, load_b=load_b, start=start, out=out, out_stride=out_stride, out_columns=(0, LANES),
    )  # fmt: skip


def _entry(builder: Builder, table: Value, index: Value | int) -> Value:
    return builder.load(advance(builder, table, index))


@primitive(types.void(_INT, FLOATS, _INT, BYTES, _INT, LONGS, LONGS, _INT, FLOATS, _INT))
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
    scores: Value,
    score_stride: Value,
) -> None:
    """Queries times ATTENTION_VECTORS runs of keys, each [head_dim][page_tokens] from its index in `key_starts`.

    Run i goes to `score_columns[i]`, in order, so a run shorter than a vector is mended by the next one.
    The values that lie behind the keys are prefetched.
    """
    starts = [_entry(builder, key_starts, run) for run in range(ATTENTION_VECTORS)]
    to_values = builder.mul(head_dim, page_tokens)

    def load_b(dtype: torch.dtype, k: Value) -> list[Value]:
        offset = builder.mul(k, page_tokens)
        lines = [element(builder, pages, builder.add(start, offset), dtype) for start in starts]
        for line in lines:
            _prefetch(builder, element(builder, line, to_values, dtype))
        return [load_widened(builder, line, dtype, LANES) for line in lines]

    _tile(
        builder, rows=rows, max_rows=ATTENTION_ROWS, a=queries, a_stride=head_dim, depth=head_dim, formats=KV_FORMATS,
        format_index=format_index, load_b=load_b, start=[simd.constant(0)] * ATTENTION_VECTORS, out=scores,
        out_stride=score_stride, out_columns=[_entry(builder, score_columns, run) for run in range(ATTENTION_VECTORS)],
    )  # fmt: skip


@primitive(types.void(_INT, FLOATS, _INT, _INT, BYTES, _INT, LONGS, _INT, FLOATS))
def value_tile(
    builder: Builder,
    rows: Value,
    shares: Value,
    share_stride: Value,
    tokens: Value,
    pages: Value,
    format_index: Value,
    value_starts: Value,
    first_column: Value,
    out: Value,
) -> None:
    """Shares times ATTENTION_VECTORS vectors of each token's value, which begins at its index in `value_starts`."""
    columns = range(0, ATTENTION_VECTORS * LANES, LANES)

    def load_b(dtype: torch.dtype, k: Value) -> list[Value]:
        line = element(builder, pages, builder.add(_entry(builder, value_starts, k), first_column), dtype)
        return [load_widened(builder, advance(builder, line, c * dtype.itemsize), dtype, LANES) for c in columns]

    _tile(
        builder, rows=rows, max_rows=ATTENTION_ROWS, a=shares, a_stride=share_stride, depth=tokens, formats=KV_FORMATS,
        format_index=format_index, load_b=load_b, start=[simd.constant(0)] * ATTENTION_VECTORS, out=out,
        out_stride=I64(ATTENTION_VECTORS * LANES), out_columns=columns,
    )  # fmt: skip
