"""Encodes rows of activations for the GEMM, a block at a time.

Each thread does this for itself, in its own scratch, so it needs no barrier and the result is in that core's cache.
"""

from typing import Any, Final

import numpy as np
from llvmlite import ir
from numba import types

from fairlane.engine.backends.cpu.compiler import FLOATS, native, primitive
from fairlane.engine.backends.cpu.encodings import CHUNK_INPUTS, MAX_INPUT_NORM, MAX_INT16, PLANES
from fairlane.engine.backends.cpu.int4_tiles import encode_int8
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.simd import (
    I16,
    I32_LANES,
    VECTOR,
    Builder,
    Value,
    constant,
    lane_max,
    lane_sum,
    load,
    maximum,
    multiply_add,
    splat,
    store,
    store_as,
)

INT16_UNIT: Final = 4 * LANES  # numbers that are encoded at a time
_MIN_SCALE: Final = 1e-19  # smaller numbers' squares underflow


@primitive(types.void(FLOATS, VECTOR))
def store_int16(builder: Builder, pointer: Value, vector: Value) -> None:
    # Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
    bits = builder.bitcast(builder.fadd(vector, constant(1.5 * 2**23)), I32_LANES)
    store_as(builder, pointer, builder.trunc(bits, ir.VectorType(I16, LANES)))


@primitive(types.void(FLOATS, VECTOR))
def _store_bfloat16(builder: Builder, pointer: Value, vector: Value) -> None:
    """Rounds to nearest, ties to even."""
    one, shift, half, nan = (I32_LANES([number] * LANES) for number in (1, 16, 0x7FFF, 0x7FC0))
    bits = builder.bitcast(vector, I32_LANES)
    rounded = builder.lshr(builder.add(bits, builder.add(builder.and_(builder.lshr(bits, shift), one), half)), shift)
    rounded = builder.select(builder.fcmp_unordered("uno", vector, vector), nan, rounded)
    store_as(builder, pointer, builder.trunc(rounded, ir.VectorType(I16, LANES)))


@native
def _int16_scale(x: Any, count: int, max_norm: float, max_size: float) -> Any:
    """NaN if any number is. Four chains hide the instructions' latency."""
    a = b = c = d = peaks = splat(0.0)
    for i in range(0, count, 4 * LANES):
        e, f, g, h = load(x + i), load(x + (i + LANES)), load(x + (i + 2 * LANES)), load(x + (i + 3 * LANES))
        a, b, c, d = multiply_add(e, e, a), multiply_add(f, f, b), multiply_add(g, g, c), multiply_add(h, h, d)
        peaks = maximum(peaks, maximum(maximum(e * e, f * f), maximum(g * g, h * h)))
    squares = lane_sum((a + b) + (c + d))
    scale = max(np.sqrt(squares) * (1 / max_norm), np.sqrt(lane_max(peaks)) * (1 / max_size), _MIN_SCALE)
    return np.float32(scale + 0 * squares)


@native
def padded(count: int) -> int:
    return -(-count // INT16_UNIT) * INT16_UNIT


@native
def encode_int16(x: Any, count: int, max_norm: float = MAX_INPUT_NORM, max_size: float = MAX_INT16 - 1) -> Any:
    """In place, with room for `padded(count)` floats. Returns the integers' scale."""
    for i in range(count, padded(count)):
        x[i] = 0
    scale = _int16_scale(x, padded(count), max_norm, max_size)
    factor = splat(np.float32(1) / scale)
    for i in range(0, padded(count), LANES):
        store_int16(x + (i >> 1), load(x + i) * factor)
    return scale


@native
def _encode_block(m: Any, x: Any, out: Any) -> None:
    quarter = m.block_inputs // PLANES
    factor = splat(1.0)
    if m.is_integer:
        scale = out[PLANES * m.quarter_words] = _int16_scale(x, m.block_inputs, MAX_INPUT_NORM, MAX_INT16 - 1)
        factor = splat(np.float32(1) / scale)
    for plane in range(PLANES):
        numbers, own = x + plane * quarter, out + plane * m.quarter_words
        if m.is_integer:
            for i in range(0, quarter, LANES):
                store_int16(own + (i >> 1), load(numbers + i) * factor)
        elif quarter > m.lines:
            for i in range(0, quarter, LANES):
                _store_bfloat16(own + (i >> 1), load(numbers + i))
        else:
            for i in range(0, quarter, LANES):
                store(own + i, load(numbers + i))


@native
def encode_row(m: Any, x: Any, inputs: int, out: Any, block_stride: int, spare: Any) -> None:
    """`m` has the fields of gemm_panels.py's `Matrix`. `spare` has room for a block."""
    for block in range(m.blocks):
        numbers, count = x + block * m.block_inputs, inputs - block * m.block_inputs
        if count < m.block_inputs:
            for i in range(m.block_inputs):
                spare[i] = numbers[i] if i < count else 0
            numbers = spare
        if m.has_int8_inputs:
            encode_int8(numbers, m.block_inputs // CHUNK_INPUTS, out + block * block_stride)
        else:
            _encode_block(m, numbers, out + block * block_stride)


@native
def arrange_row(g: Any, expert: int, x: Any, inputs: int, out: Any) -> tuple[Any, int]:
    """The row as a grouped matrix takes it, which may be in `out`, and its length."""
    first = expert * g.stored_inputs
    if g.has_sources:
        sources, inputs = g.sources + first, g.stored_inputs
        for i in range(inputs):
            out[i] = x[sources[i]]
        x = out
    if g.has_input_scales:
        for i in range(0, inputs, LANES):
            store(out + i, load(x + i) * load(g.input_scales + (first + i)))
        x = out
    return x, inputs
