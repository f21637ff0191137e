"""int16 weights that came from bfloat16, stored in 12 bits with no further loss, so that a decode reads a quarter less.

Such a number has at most eight significant bits: it is a byte times a signed power of two, which four bits name. Two
lines are three vectors: each line's bytes, which alternate between its halves, and then both lines' four-bit codes.
"""

from typing import Any, Final

import numpy as np
from numba import types
from numba.core import cgutils

from fairlane.engine.backends.cpu import simd
from fairlane.engine.backends.cpu.compiler import BYTES, entry_point, native, primitive
from fairlane.engine.backends.cpu.encodings import PLANES
from fairlane.engine.backends.cpu.processor import HAS_INT16_PAIRS, LANES
from fairlane.engine.backends.cpu.simd import BYTE_LANES, I64, PAIRS, Builder, Value, advance, filled

_MAX_SHIFT: Final = 6  # so that the factor fits a signed byte
MAX_COMPRESSED: Final = 255 << _MAX_SHIFT
_NEGATIVE: Final = 8
_FACTORS: Final = [(-1 if code & _NEGATIVE else 1) << min(code % _NEGATIVE, _MAX_SHIFT) for code in range(16)]

_VECTOR_BYTES: Final = 4 * LANES
_INT = types.int64


@native
def _split(number: Any) -> tuple[Any, Any]:
    """Its byte and its code. The exponent of its float32 says how far to shift it."""
    size = np.int32(abs(number))
    exponent: Any = np.float32(size).view(np.int32) >> 23
    shift = np.int32(max(0, exponent - 127 - 7))
    return np.int32(size >> shift), np.int32(shift + (_NEGATIVE if number < 0 else 0))


@entry_point(types.void(types.int16[:, :, :, ::1], types.uint8[:, :, ::1]))
def compress(lines: Any, out: Any) -> None:
    """From [pair of lines, line, half, number] to [pair of lines, vector, byte]."""
    for pair in range(len(lines)):
        for half in range(2):
            for i in range(2 * LANES):
                first, first_code = _split(lines[pair, 0, half, i])
                second, second_code = _split(lines[pair, 1, half, i])
                out[pair, 0, 2 * i + half] = first
                out[pair, 1, 2 * i + half] = second
                out[pair, 2, 2 * i + half] = first_code | second_code << 4


def load_summed_line(builder: Builder, pair: Value, line: int) -> list[Value]:
    """Of a pair's first or second line: its first vector, and the sum of both, which fits an int16.

    That takes an instruction and a register less than both vectors do. A tile subtracts only once, from its sums.
    """
    codes = simd.load_as(builder, advance(builder, pair, 2 * _VECTOR_BYTES), PAIRS)
    own_codes = builder.and_(builder.lshr(codes, filled(PAIRS, 4 * line)), filled(PAIRS, 0x0F0F))
    table = BYTE_LANES(_FACTORS * (_VECTOR_BYTES // 16))
    factors = simd.x86(builder, "pshuf.b", BYTE_LANES, table, builder.bitcast(own_codes, BYTE_LANES))
    sizes = simd.load_as(builder, advance(builder, pair, line * _VECTOR_BYTES), PAIRS)
    parts = (builder.bitcast(part, BYTE_LANES) for part in (builder.and_(sizes, filled(PAIRS, 0xFF)), sizes))
    return [simd.x86(builder, "pmadd.ub.sw", PAIRS, part, factors) for part in parts]


def load_compressed_line(builder: Builder, pair: Value, line: int) -> list[Value]:
    """The two vectors of a pair's first or second line."""
    first, both = load_summed_line(builder, pair, line)
    return [first, builder.sub(both, first)]


def _expand_pair(builder: Builder, source: Value, target: Value) -> None:
    for line in range(2):
        for half, numbers in enumerate(load_compressed_line(builder, source, line)):
            simd.store_as(builder, advance(builder, target, (2 * line + half) * _VECTOR_BYTES), numbers)


@primitive(types.void(BYTES, _INT, _INT, BYTES, BYTES, _INT))
def expand(
    builder: Builder, block: Value, plane_bytes: Value, lines: Value, out: Value, ahead: Value, ahead_step: Value
) -> None:
    """Writes a block's int16 lines to `out`, one plane after another. It prefetches as the GEMM's tiles do."""
    if not HAS_INT16_PAIRS:
        return
    with cgutils.for_range_slice(builder, I64(0), lines, I64(2)) as (line, _):
        for plane in range(PLANES):
            to_plane = builder.mul(plane_bytes, I64(plane))
            next_lines = advance(builder, ahead, builder.add(to_plane, builder.mul(line, ahead_step)))
            for offset in range(0, 3 * _VECTOR_BYTES // 2, 64):
                simd.prefetch(builder, advance(builder, next_lines, offset))
            source = builder.add(to_plane, builder.mul(line, I64(3 * _VECTOR_BYTES // 2)))
            target = builder.mul(builder.add(builder.mul(lines, I64(plane)), line), I64(2 * _VECTOR_BYTES))
            _expand_pair(builder, advance(builder, block, source), advance(builder, out, target))
