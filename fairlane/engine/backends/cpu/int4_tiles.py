"""4-bit integer weights times int8 inputs, with no expansion: twice the multiply-adds of int16 in an instruction.

Each chunk of a row's inputs has its own scale. Its products add up in two int16 lanes, each within 16 * 15 * 127, or
with VNNI in an int32. The weights' zero comes off afterwards, times the sum of the inputs.
"""

from collections.abc import Callable, Sequence
from typing import Any, Final

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fairlane.engine.backends.cpu import simd
from fairlane.engine.backends.cpu.compiler import FLOATS, primitive
from fairlane.engine.backends.cpu.encodings import BYTE_INPUTS, CHUNK_INPUTS, INT4_BY_INT8, PANEL, PLANES
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.simd import F32, F32_LANES, I8, I32, I32_LANES, I64, Builder, Value, advance, filled

# An encoded block is its int8 inputs, and then for each chunk its scale and minus its sum.
_SCALES: Final = PLANES * INT4_BY_INT8.quarter_words
_CHUNK_WORDS: Final = CHUNK_INPUTS // 4
_MIN_PEAK_BITS: Final = 0x20000000  # 1e-19
_ROUNDER: Final = 1.5 * 2**23  # adding it rounds to an integer, and leaves that in the low bits
_COLUMNS: Final = (0, LANES)


def _lanes(indices: Sequence[int]) -> Value:
    return ir.VectorType(I32, len(indices))(list(indices))


def _fold(builder: Builder, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while half := vector.type.count // 2:
        vector = combine(*(builder.shuffle_vector(vector, vector, _lanes(range(at, at + half))) for at in (0, half)))
    return builder.extract_element(vector, I32(0))


def _scale_at(builder: Builder, block: Value, chunk: Value) -> Value:
    return advance(builder, advance(builder, block, _SCALES), builder.mul(chunk, I64(2)))


@primitive(types.void(FLOATS, types.int64, FLOATS))
def encode_int8(builder: Builder, x: Value, chunks: Value, out: Value) -> None:
    """A block of a row. A chunk that is not finite gets such a scale."""
    floats, ints = ir.VectorType(F32, CHUNK_INPUTS), ir.VectorType(I32, CHUNK_INPUTS)
    byte_order = _lanes([i - i % 4 + BYTE_INPUTS[i % 4] for i in range(CHUNK_INPUTS)])

    def larger(a: Value, b: Value) -> Value:
        return builder.select(builder.icmp_signed(">", a, b), a, b)

    with cgutils.for_range(builder, chunks) as loop:
        numbers = simd.load_as(builder, advance(builder, x, builder.mul(loop.index, I64(CHUNK_INPUTS))), floats)
        sizes = builder.and_(builder.bitcast(numbers, ints), filled(ints, 0x7FFFFFFF))  # as integers, NaN is largest
        peak = builder.bitcast(larger(_fold(builder, sizes, larger), I32(_MIN_PEAK_BITS)), F32)
        factor = builder.insert_element(floats(ir.Undefined), builder.fdiv(F32(127), peak), I32(0))
        factors = builder.shuffle_vector(factor, factor, ints(None))
        rounded = builder.bitcast(builder.fadd(builder.fmul(numbers, factors), filled(floats, _ROUNDER)), ints)
        codes = builder.trunc(rounded, ir.VectorType(I8, CHUNK_INPUTS))
        words = advance(builder, out, builder.mul(loop.index, I64(_CHUNK_WORDS)))
        simd.store_as(builder, words, builder.shuffle_vector(codes, codes, byte_order))
        total = builder.sitofp(builder.trunc(_fold(builder, rounded, builder.add), simd.I16), F32)
        entry, scale = _scale_at(builder, out, loop.index), builder.fmul(peak, F32(1 / 127))
        builder.store(scale, entry)
        builder.store(builder.fmul(builder.fneg(total), scale), advance(builder, entry, 1))


def _opaque(builder: Builder, pointer: Value) -> Value:
    """The same pointer, through which LLVM loads again. It would rather keep a line in registers, and spill a sum."""
    return builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=False)


def _settled(builder: Builder, total: Value) -> Value:
    """LLVM must finish this sum before what follows. It would start the next ones early, and spill."""
    constraints = "=v,0,~{memory}" if LANES == 16 else "=x,0,~{memory}"
    return builder.asm(ir.FunctionType(total.type, [total.type]), "", constraints, [total], side_effect=True)


def _across(builder: Builder, pointer: Value, row: int, word: int) -> Value:
    return simd.splat(builder, builder.load(advance(builder, pointer, row * INT4_BY_INT8.row_words + word)))


def _multiply_chunk(builder: Builder, tile: Any, chunk: Value, height: int) -> list[list[Value]]:
    """The int32 sums, by row and half of the panel."""
    sums: list[list[Value]] = [[None] * len(_COLUMNS) for _ in range(height)]
    words = advance(builder, tile.inputs, builder.mul(chunk, I64(_CHUNK_WORDS)))
    first = advance(builder, tile.weights, builder.mul(chunk, I64(4 * PANEL)))
    ahead = advance(builder, tile.ahead, builder.mul(builder.mul(chunk, I64(2)), tile.ahead_step))
    for plane in range(PLANES):
        to_plane = builder.mul(tile.plane_bytes, I64(plane))
        for offset in range(0, 4 * PANEL, 64):
            simd.prefetch(builder, advance(builder, advance(builder, ahead, to_plane), offset))
        line = advance(builder, first, to_plane)
        for nibble in range(2):
            source = _opaque(builder, line) if nibble and height > 4 else line
            packed = (simd.load_as(builder, advance(builder, source, 4 * column), I32_LANES) for column in _COLUMNS)
            shifted = (builder.lshr(each, filled(I32_LANES, 4 * nibble)) for each in packed)
            codes = [builder.and_(each, filled(I32_LANES, 0x0F0F0F0F)) for each in shifted]
            for row in range(height):
                inputs = builder.bitcast(_across(builder, words, row, 2 * plane + nibble), I32_LANES)
                pairs = zip(codes, sums[row], strict=True)
                sums[row] = []
                for own, old in pairs:
                    total = simd.add_byte_pairs(builder, own, inputs, old)
                    sums[row].append(_settled(builder, total) if height > 1 else total)
    return [[simd.total_of_byte_pairs(builder, total) for total in row_sums] for row_sums in sums]


def emit_int4_tile(builder: Builder, tile: Any, height: int) -> None:
    """`tile.scales` is the block's table. The float32 sums wait on the stack, as the registers hold the integers."""
    totals = cgutils.alloca_once(builder, F32_LANES, size=height * len(_COLUMNS))
    totals = _opaque(builder, builder.bitcast(totals, F32.as_pointer()))

    def copy(source: Value, source_stride: Value, target: Value, target_stride: Value) -> None:
        for row in map(I64, range(height)):
            source_row = advance(builder, source, builder.mul(source_stride, row))
            target_row = advance(builder, target, builder.mul(target_stride, row))
            for column in _COLUMNS:
                vector = simd.load(builder, advance(builder, source_row, column))
                simd.store(builder, advance(builder, target_row, column), vector)

    copy(tile.start, tile.start_stride, totals, I64(PANEL))
    with cgutils.for_range(builder, tile.chunks) as loop:
        entry = _scale_at(builder, tile.inputs, loop.index)
        table = advance(builder, tile.scales, builder.mul(builder.lshr(loop.index, tile.unit_shift), I64(2 * PANEL)))
        for row, sums in enumerate(_multiply_chunk(builder, tile, loop.index, height)):
            scale, minus_sum = _across(builder, entry, row, 0), _across(builder, entry, row, 1)
            for column, integers in zip(_COLUMNS, sums, strict=True):
                scales, zeros = (simd.load(builder, advance(builder, table, at + column)) for at in (0, PANEL))
                scaled = builder.fmul(builder.sitofp(integers, F32_LANES), scale)
                value = simd.multiply_add(builder, zeros, minus_sum, scaled)
                total = advance(builder, totals, row * PANEL + column)
                simd.store(builder, total, simd.multiply_add(builder, value, scales, simd.load(builder, total)))
        latch = builder.block
    simd.forbid_unrolling(builder, latch)
    copy(totals, I64(PANEL), tile.out, tile.out_stride)
