"""4-bit integer weights times int8 inputs, with no expansion: twice the multiply-adds of int16 in an instruction.

Each span of a row's inputs has its own scale. Its products add up in int16 lanes, which may wrap around on the way:
they start from -8 times the sum of their inputs, and so end within 32 * 8 * 127. With VNNI the lanes are int32.
"""

from functools import partial
from typing import Any, Final

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fairlane.engine.backends.cpu import simd
from fairlane.engine.backends.cpu.compiler import FLOATS, primitive
from fairlane.engine.backends.cpu.encodings import (
    BYTE_INPUTS,
    CHUNK_INPUTS,
    INT4_BY_INT8,
    MAX_SPAN_INPUTS,
    PANEL,
    PLANES,
    SPAN_WORDS,
)
from fairlane.engine.backends.cpu.processor import HAS_VNNI, LANES
from fairlane.engine.backends.cpu.simd import (
    F32,
    F32_LANES,
    I8,
    I32,
    I32_LANES,
    I64,
    PAIRS,
    Builder,
    Value,
    advance,
    filled,
)
from fairlane.engine.backends.cpu.storage import switch
from fairlane.engine.backends.grouped import Code

# An encoded block is its int8 inputs, and then for each span: its scale, minus its sum, and where its lanes start.
_SPANS: Final = PLANES * INT4_BY_INT8.quarter_words
_SCALE, _MINUS_SUM, _START = range(3)
_MIN_PEAK_BITS: Final = 0x20000000  # 1e-19
_ROUNDER: Final = 1.5 * 2**23  # adding it rounds to an integer, and leaves that in the low bits


def _lanes(indices: Any) -> Value:
    return ir.VectorType(I32, len(indices))(list(indices))


def _fold(builder: Builder, vector: Value, combine: Any, lanes: int) -> Value:
    while (half := vector.type.count // 2) >= lanes:
        vector = combine(*(builder.shuffle_vector(vector, vector, _lanes(range(at, at + half))) for at in (0, half)))
    return vector


def _encode_spans(builder: Builder, x: Value, inputs: Value, out: Value, span: int) -> None:
    floats, ints = ir.VectorType(F32, span), ir.VectorType(I32, span)

    def larger(a: Value, b: Value) -> Value:
        return builder.select(builder.icmp_signed(">", a, b), a, b)

    with cgutils.for_range(builder, builder.sdiv(inputs, I64(span))) as loop:
        numbers = simd.load_as(builder, advance(builder, x, builder.mul(loop.index, I64(span))), floats)
        sizes = builder.and_(builder.bitcast(numbers, ints), filled(ints, 0x7FFFFFFF))  # as integers, NaN is largest
        peak_bits = larger(builder.extract_element(_fold(builder, sizes, larger, 1), I32(0)), I32(_MIN_PEAK_BITS))
        peak = builder.bitcast(peak_bits, F32)
        factor = builder.insert_element(floats(ir.Undefined), builder.fdiv(F32(127), peak), I32(0))
        factors = builder.shuffle_vector(factor, factor, ints(None))
        rounded = builder.bitcast(builder.fadd(builder.fmul(numbers, factors), filled(floats, _ROUNDER)), ints)
        codes = builder.trunc(rounded, ir.VectorType(I8, span))
        ordered = builder.shuffle_vector(codes, codes, _lanes([i - i % 4 + BYTE_INPUTS[i % 4] for i in range(span)]))
        simd.store_as(builder, advance(builder, out, builder.mul(loop.index, I64(span // 4))), ordered)
        # The even inputs are in a word's low half. The rounder's own bits leave the low 16 of a sum alone.
        sums = builder.trunc(_fold(builder, rounded, builder.add, 2), ir.VectorType(simd.I16, 2))
        total = builder.add(*(builder.sext(builder.extract_element(sums, I32(i)), I32) for i in range(2)))
        start = (
            builder.mul(total, I32(-Code.INT4.zero))
            if HAS_VNNI
            else builder.mul(sums, filled(sums.type, -Code.INT4.zero))
        )
        entry = advance(builder, out, builder.add(builder.mul(loop.index, I64(SPAN_WORDS)), I64(_SPANS)))
        scale = builder.fmul(peak, F32(1 / 127))
        builder.store(scale, advance(builder, entry, _SCALE))
        builder.store(builder.fmul(builder.sitofp(builder.neg(total), F32), scale), advance(builder, entry, _MINUS_SUM))
        simd.store_as(builder, advance(builder, entry, _START), start)


@primitive(types.void(FLOATS, types.int64, types.int64, FLOATS))
def encode_int8(builder: Builder, x: Value, inputs: Value, span: Value, out: Value) -> None:
    """A block of a row. A span that is not finite gets such a scale."""
    spans = {size: size for size in (CHUNK_INPUTS, MAX_SPAN_INPUTS)}
    switch(builder, span, spans, partial(_encode_spans, builder, x, inputs, out))


def _opaque(builder: Builder, pointer: Value) -> Value:
    """The same pointer, through which LLVM loads again. It would rather keep a line in registers, and spill a sum."""
    return builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=False)


def emit_int4_tile(builder: Builder, tile: Any, height: int) -> None:
    """`tile.scales` is the block's table. The float32 sums stay in `tile.out`, as the registers hold the integers."""
    rows, columns, row_words = range(height), (0, LANES), INT4_BY_INT8.row_words
    outs = [advance(builder, tile.out, builder.mul(tile.out_stride, I64(row))) for row in rows]
    for row, out in enumerate(outs):
        start = advance(builder, tile.start, builder.mul(tile.start_stride, I64(row)))
        for column in columns:
            simd.store(builder, advance(builder, out, column), simd.load(builder, advance(builder, start, column)))
    sums = [[cgutils.alloca_once(builder, I32_LANES) for _ in columns] for _ in rows]

    def across(pointer: Value, row: int, word: int) -> Value:
        return simd.splat(builder, builder.load(advance(builder, pointer, row * row_words + word)))

    def multiply_chunk(chunk: Value) -> None:
        words = advance(builder, tile.inputs, builder.mul(chunk, I64(CHUNK_INPUTS // 4)))
        first = advance(builder, tile.weights, builder.mul(chunk, I64(4 * PANEL)))
        ahead = advance(builder, tile.ahead, builder.mul(builder.mul(chunk, I64(2)), tile.ahead_step))
        for plane in range(PLANES):
            to_plane = builder.mul(tile.plane_bytes, I64(plane))
            for offset in range(0, 4 * PANEL, 64):
                simd.prefetch(builder, advance(builder, advance(builder, ahead, to_plane), offset))
            line = advance(builder, first, to_plane)
            for nibble in range(2):
                source = _opaque(builder, line) if nibble and height > 4 else line
                packed = (simd.load_as(builder, advance(builder, source, 4 * column), I32_LANES) for column in columns)
                shifted = (builder.lshr(each, filled(I32_LANES, 4 * nibble)) for each in packed)
                codes = [builder.and_(each, filled(I32_LANES, 0x0F0F0F0F)) for each in shifted]
                for row in rows:
                    inputs = builder.bitcast(across(words, row, 2 * plane + nibble), I32_LANES)
                    for own, total in zip(codes, sums[row], strict=True):
                        builder.store(simd.add_byte_pairs(builder, own, inputs, builder.load(total)), total)

    def finish_span(entry: Value, table: Value) -> None:
        for row in rows:
            scale, minus_sum = across(entry, row, _SCALE), across(entry, row, _MINUS_SUM)
            for column, cell in zip(columns, sums[row], strict=True):
                total, out = builder.load(cell), advance(builder, outs[row], column)
                if not HAS_VNNI:
                    total = simd.x86(builder, "pmadd.wd", I32_LANES, builder.bitcast(total, PAIRS), filled(PAIRS, 1))
                scales, zeros = (simd.load(builder, advance(builder, table, at + column)) for at in (0, PANEL))
                value = simd.multiply_add(
                    builder, zeros, minus_sum, builder.fmul(builder.sitofp(total, F32_LANES), scale)
                )
                simd.store(builder, out, simd.multiply_add(builder, value, scales, simd.load(builder, out)))

    with cgutils.for_range(builder, tile.spans) as spans:
        entry = advance(builder, tile.inputs, builder.add(builder.mul(spans.index, I64(SPAN_WORDS)), I64(_SPANS)))
        for row in rows:
            for total in sums[row]:
                builder.store(builder.bitcast(across(entry, row, _START), I32_LANES), total)
        with cgutils.for_range(builder, tile.span_chunks) as chunks:
            multiply_chunk(builder.add(builder.mul(spans.index, tile.span_chunks), chunks.index))
            latch = builder.block
        simd.forbid_unrolling(builder, latch)
        finish_span(entry, advance(builder, tile.scales, builder.mul(spans.index, I64(2 * PANEL))))
