"""Reads a block of grouped weights for the GEMM: its scales and zeros, and its codes as lines of int16 or float32.

grouped_packing.py has the layout.
"""

from functools import partial
from typing import Any, Final, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from fairlane.engine.backends import fp8
from fairlane.engine.backends.cpu import simd
from fairlane.engine.backends.cpu.compiler import BYTES, FLOATS, Bytes, Floats, Ints, native, primitive
from fairlane.engine.backends.cpu.encodings import (
    BYTE_INPUTS,
    CHUNK_INPUTS,
    EXPANDED_ENCODINGS,
    MAX_BLOCK_INPUTS,
    PANEL,
    PLANES,
    Encoding,
)
from fairlane.engine.backends.cpu.grouped_packing import FP4_ZERO, GroupedPacked, int16_shift
from fairlane.engine.backends.cpu.packing import Packed
from fairlane.engine.backends.cpu.processor import HAS_INT16_PAIRS, LANES
from fairlane.engine.backends.cpu.simd import (
    BYTE_LANES,
    F32_LANES,
    I8,
    I32_LANES,
    I64,
    PAIRS,
    VECTOR,
    Builder,
    Value,
    advance,
    as_floats,
    filled,
    prefetch,
    splat,
    store,
)
from fairlane.engine.backends.cpu.storage import FORMATS, element, for_each_format, load_widened, switch
from fairlane.engine.backends.grouped import FP4_VALUES, Code

TABLE_FLOATS: Final = MAX_BLOCK_INPUTS // CHUNK_INPUTS * 2 * PANEL  # [unit][scales, zeros][PANEL]

_LEAD_UNITS: Final = 16  # how far the prefetches of scales and zeros run ahead
_FP4_BYTES: Final = [int(FP4_ZERO + 2 * value) for value in FP4_VALUES.tolist()]
_INT = types.int64


class Groups(NamedTuple):
    """What `GroupedPacked` adds to a matrix, as kernels read it."""

    stored_inputs: int = 0  # 0 if the matrix is not grouped
    expansion: int = -1  # its index in EXPANDED_ENCODINGS, if the tiles do not read the codes themselves
    unit_shift: int = 0  # a unit has 2 to this power chunks
    units: int = 0  # of a panel
    block_units: int = 0
    scales: Bytes = None
    scale_format: int = 0
    scale_bytes: int = 0
    has_zeros: int = 0
    zeros: Bytes = None
    zero: float = 0  # if there are no zeros
    has_sources: int = 0
    sources: Ints = None
    has_input_scales: int = 0
    input_scales: Floats = None


def group_arguments(m: Packed) -> Groups:
    if not isinstance(m, GroupedPacked):
        return Groups()
    code, is_expanded = m.encoding.code, m.encoding in EXPANDED_ENCODINGS
    assert code is not None
    return Groups(
        stored_inputs=m.stored_inputs,
        expansion=EXPANDED_ENCODINGS.index(m.encoding) if is_expanded else -1,
        unit_shift=(m.unit // CHUNK_INPUTS).bit_length() - 1,
        units=m.stored_inputs // m.unit,
        block_units=m.block_inputs // m.unit,
        scales=m.unit_scales,
        scale_format=FORMATS.index(m.unit_scales.dtype),
        scale_bytes=m.unit_scales.itemsize,
        has_zeros=m.zeros is not None,
        zeros=m.zeros,
        zero=FP4_ZERO if code == Code.FP4 else code.zero,
        has_sources=m.sources is not None,
        sources=m.sources,
        has_input_scales=m.input_scales is not None,
        input_scales=m.input_scales,
    )


@primitive(VECTOR(BYTES, _INT, _INT))
def _load_scales(builder: Builder, scales: Value, index: Value, format_index: Value) -> Value:
    result = cgutils.alloca_once(builder, F32_LANES)

    def emit(dtype: torch.dtype) -> None:
        builder.store(load_widened(builder, element(builder, scales, index, dtype), dtype, LANES), result)

    for_each_format(builder, FORMATS, format_index, emit)
    return builder.load(result)


@primitive(VECTOR(BYTES))
def _load_zeros(builder: Builder, zeros: Value) -> Value:
    return builder.uitofp(simd.load_as(builder, zeros, ir.VectorType(I8, LANES)), F32_LANES)


@native
def fill_table(g: Any, first_unit: int, units: int, table: Any) -> None:
    """A block's scales and zeros, as float32."""
    for at in range(first_unit * PANEL, (first_unit + units) * PANEL, PANEL):
        ahead = at + _LEAD_UNITS * PANEL
        prefetch(as_floats(g.scales + ahead * g.scale_bytes))
        if g.has_zeros:
            prefetch(as_floats(g.zeros + ahead))
        for column in range(0, PANEL, LANES):
            store(table + column, _load_scales(g.scales, at + column, g.scale_format))
            store(table + (PANEL + column), _load_zeros(g.zeros + (at + column)) if g.has_zeros else splat(g.zero))
        table = table + 2 * PANEL


def _load_words(builder: Builder, code: Code, line: Value, half: int) -> list[Value]:
    """A plane's codes of one chunk, for half of the panel: two vectors of words, whose bytes are unsigned."""
    first = advance(builder, line, half * 4 * LANES)
    if code == Code.INT8:
        return [simd.load_as(builder, advance(builder, first, word * 4 * PANEL), I32_LANES) for word in range(2)]
    words, mask = simd.load_as(builder, first, I32_LANES), filled(I32_LANES, 0x0F0F0F0F)
    nibbles = [builder.and_(words, mask), builder.and_(builder.lshr(words, filled(I32_LANES, 4)), mask)]
    return [_fp4_bytes(builder, each) for each in nibbles] if code == Code.FP4 else nibbles


def _fp4_bytes(builder: Builder, words: Value) -> Value:
    codes, number = builder.bitcast(words, BYTE_LANES), partial(filled, BYTE_LANES)
    if HAS_INT16_PAIRS:
        table = BYTE_LANES(_FP4_BYTES * (BYTE_LANES.count // len(_FP4_BYTES)))
        return builder.bitcast(simd.x86(builder, "pshuf.b", BYTE_LANES, table, codes), I32_LANES)
    sizes = low = builder.and_(codes, number(7))
    for slope, offset in ((2, 4), (4, 16)):  # twice the sizes are 0 to 4, then 6, 8 and 12
        line = builder.sub(builder.mul(low, number(slope)), number(offset))
        sizes = builder.select(builder.icmp_signed(">", line, sizes), line, sizes)
    signed = builder.select(builder.icmp_signed(">", codes, number(7)), builder.neg(sizes), sizes)
    return builder.bitcast(builder.add(signed, number(FP4_ZERO)), I32_LANES)


def _in_both_halves(builder: Builder, numbers: Value) -> Value:
    """Rounds each to an int16, for both inputs of a line."""
    bits = builder.bitcast(builder.fadd(numbers, simd.constant(1.5 * 2**23)), PAIRS)
    return builder.shuffle_vector(
        bits, bits, ir.VectorType(simd.I32, PAIRS.count)([i & ~1 for i in range(PAIRS.count)])
    )


def _int16_lines(builder: Builder, code: Code, line: Value, half: int, multipliers: Value, zeros: Value) -> list[Value]:
    lines, number = [], partial(filled, PAIRS)
    for words in _load_words(builder, code, line, half):
        pairs = builder.bitcast(words, PAIRS)
        for codes in (builder.and_(pairs, number(0xFF)), builder.lshr(pairs, number(8))):
            values = builder.sub(builder.shl(codes, number(int16_shift(code))), zeros)
            lines.append(simd.x86(builder, "pmul.hr.sw", PAIRS, values, multipliers))
    return lines


def _float32_lines(builder: Builder, code: Code, line: Value, half: int, scales: Value, zeros: Value) -> list[Value]:
    if code == Code.FP8:
        places = (advance(builder, line, each * PANEL + half * LANES) for each in range(CHUNK_INPUTS // PLANES))
        return [builder.fmul(load_widened(builder, place, fp8.CODES, LANES), scales) for place in places]
    lines = []
    for words in _load_words(builder, code, line, half):
        for byte in map(BYTE_INPUTS.index, range(4)):
            codes = builder.and_(builder.lshr(words, filled(I32_LANES, 8 * byte)), filled(I32_LANES, 0xFF))
            lines.append(builder.fmul(builder.fsub(builder.sitofp(codes, F32_LANES), zeros), scales))
    return lines


class _Block(NamedTuple):
    expansion: Value
    codes: Value  # in the first plane
    plane_bytes: Value
    units: Value
    unit_chunks: Value
    table: Value
    block_scales: Value  # for int16
    out: Value
    ahead: Value
    ahead_step: Value  # bytes for each line that it writes to a plane


def _emit_expansion(builder: Builder, block: _Block, encoding: Encoding) -> None:
    code, halves = encoding.code, range(2)
    assert code is not None
    chunk_lines = CHUNK_INPUTS // PLANES // encoding.line_inputs
    chunk_bytes = chunk_lines * encoding.stored_line_bytes
    if encoding.is_integer:
        factor = simd.constant(2 ** (15 - int16_shift(code)))
        factors = [
            builder.fdiv(factor, simd.load(builder, advance(builder, block.block_scales, h * LANES))) for h in halves
        ]
    with cgutils.for_range(builder, block.units) as units:
        entry = advance(builder, block.table, builder.mul(units.index, I64(2 * PANEL)))
        scales, zeros = (
            [simd.load(builder, advance(builder, entry, at + h * LANES)) for h in halves] for at in (0, PANEL)
        )
        if encoding.is_integer:
            scales = [_in_both_halves(builder, builder.fmul(*each)) for each in zip(scales, factors, strict=True)]
            zeros = [builder.shl(_in_both_halves(builder, each), filled(PAIRS, int16_shift(code))) for each in zeros]
        with cgutils.for_range(builder, block.unit_chunks) as chunks:
            chunk = builder.add(builder.mul(units.index, block.unit_chunks), chunks.index)
            out = advance(builder, block.out, builder.mul(chunk, I64(PLANES * chunk_lines * PANEL)))
            ahead = advance(builder, block.ahead, builder.mul(builder.mul(chunk, I64(chunk_lines)), block.ahead_step))
            source = advance(builder, block.codes, builder.mul(chunk, I64(chunk_bytes)))
            for plane in range(PLANES):
                to_plane = builder.mul(block.plane_bytes, I64(plane))
                for offset in range(0, chunk_bytes, 64):
                    simd.prefetch(builder, advance(builder, advance(builder, ahead, to_plane), offset))
                for half in halves:
                    to_lines = _int16_lines if encoding.is_integer else _float32_lines
                    lines = to_lines(builder, code, advance(builder, source, to_plane), half, scales[half], zeros[half])
                    for number, vector in enumerate(lines, plane * chunk_lines):
                        simd.store_as(builder, advance(builder, out, number * PANEL + half * LANES), vector)
            latch = builder.block
        simd.forbid_unrolling(builder, latch)


@primitive(types.void(_INT, BYTES, _INT, _INT, _INT, FLOATS, FLOATS, FLOATS, BYTES, _INT))
def expand_codes(builder: Builder, *arguments: Value) -> None:
    """Writes a block's lines in the order of their inputs. It prefetches as the GEMM's tiles do."""
    block = _Block(*arguments)
    switch(builder, block.expansion, dict(enumerate(EXPANDED_ENCODINGS)), partial(_emit_expansion, builder, block))
