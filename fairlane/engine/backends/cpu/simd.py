"""A register of float32 lanes as a numba type, so that kernels say exactly what is vectorised.

Functions whose first argument is `builder` emit LLVM code. Kernels call them without it.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from fairlane.engine.backends.cpu.compiler import BYTES, FLOATS, INTS, LONGS, define, native, primitive
from fairlane.engine.backends.cpu.processor import HAS_INT16_PAIRS, HAS_VNNI, LANES

binding.initialize_native_asmparser()  # for inline assembly

Builder = Any
Value = Any

F32, I8, I16, I32, I64 = ir.FloatType(), ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)
F32_LANES, I32_LANES = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
PAIRS, BYTE_LANES = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)

_AVX512_NAMES = {"pmadd.ub.sw": "pmaddubs.w", "pmadd.wd": "pmaddw.d"}


class VectorType(types.Type):  # type: ignore[misc]
    """LANES float32 values."""


VECTOR = VectorType("fairlane.vector")


class VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, F32_LANES)


register_model(VectorType)(VectorModel)


def call(builder: Builder, name: str, result: Any, *arguments: Value) -> Value:
    """Calls an LLVM intrinsic or a C library function."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def load_as(builder: Builder, pointer: Value, kind: Any) -> Value:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def store_as(builder: Builder, pointer: Value, value: Value) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def advance(builder: Builder, pointer: Value, elements: Value | int) -> Value:
    return builder.gep(pointer, [I64(elements) if isinstance(elements, int) else elements])


class _LoopName(ir.MDValue):  # type: ignore[misc]
    """LLVM wants a loop's hints in a node that lists itself first, which llvmlite's nodes cannot compare or hash."""

    __eq__, __hash__ = object.__eq__, object.__hash__


def forbid_unrolling(builder: Builder, latch: Any) -> None:
    """For the loop whose last block is `latch`."""
    module = builder.module
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    name = _LoopName(module, (), name=str(len(module.metadata)))
    name.operands = (name, hint)
    latch.terminator.set_metadata("llvm.loop", name)


def filled(kind: Any, value: float) -> Value:
    return kind([value] * kind.count)


def constant(value: float) -> Value:
    return filled(F32_LANES, value)


@primitive(VECTOR(FLOATS))
def load(builder: Builder, pointer: Value) -> Value:
    return load_as(builder, pointer, F32_LANES)


@primitive(VECTOR(INTS))
def load_ints(builder: Builder, pointer: Value) -> Value:
    return builder.sitofp(load_as(builder, pointer, I32_LANES), F32_LANES)


@primitive(types.void(FLOATS, VECTOR))
def store(builder: Builder, pointer: Value, vector: Value) -> None:
    store_as(builder, pointer, vector)


@primitive(VECTOR(types.float32))
def splat(builder: Builder, scalar: Value) -> Value:
    first = builder.insert_element(F32_LANES(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, I32_LANES(None))


@primitive(VECTOR(VECTOR, VECTOR, VECTOR))
def multiply_add(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", F32_LANES, a, b, c)


def _assembly(builder: Builder, text: str, total: Value, *others: Value) -> Value:
    """One instruction that changes `total`, which is $0. The others are $2 on."""
    kind = "v" if LANES == 16 else "x"  # any vector register
    signature = ir.FunctionType(total.type, [value.type for value in (total, *others)])
    return builder.asm(signature, text, f"={kind},0" + f",{kind}" * len(others), [total, *others], side_effect=False)


def opaque(builder: Builder, number: Value) -> Value:
    """The same integer, of which the optimizer then knows nothing."""
    return builder.asm(ir.FunctionType(number.type, [number.type]), "", "=r,0", [number], side_effect=False)


def x86(builder: Builder, name: str, result: Any, a: Value, b: Value) -> Value:
    """An integer instruction, by the name of its AVX2 intrinsic."""
    full_name = f"avx2.{name}" if LANES == 8 else f"avx512.{_AVX512_NAMES.get(name, name)}.512"
    return call(builder, f"llvm.x86.{full_name}", result, a, b)


def _vnni(builder: Builder, name: str, total: Value, a: Value, b: Value) -> Value:
    return _assembly(builder, ("" if LANES == 16 else "{vex} ") + f"{name} $3, $2, $0", total, a, b)


def add_int16_pairs(builder: Builder, a: Value, b: Value, total: Value) -> Value:
    """total[i] + a[2i] * b[2i] + a[2i + 1] * b[2i + 1], as int32."""
    if HAS_VNNI:
        return _vnni(builder, "vpdpwssd", total, a, b)
    if HAS_INT16_PAIRS:
        # LLVM would regroup plain integer additions, and run out of registers.
        return _assembly(builder, "vpaddd $2, $0, $0", total, x86(builder, "pmadd.wd", I32_LANES, a, b))
    products = builder.mul(*(builder.sext(vector, ir.VectorType(I32, 2 * LANES)) for vector in (a, b)))
    halves = (I32_LANES(list(range(first, 2 * LANES, 2))) for first in (0, 1))
    return builder.add(total, builder.add(*(builder.shuffle_vector(products, products, half) for half in halves)))


def accumulate(builder: Builder, words: Value, vector: Value, total: Value) -> Value:
    """total + words * vector, for float32 lanes, or for int16 pairs if `vector` has those."""
    if vector.type == PAIRS:
        return add_int16_pairs(builder, builder.bitcast(words, PAIRS), vector, total)
    return multiply_add(builder, words, vector, total)


def add_byte_pairs(builder: Builder, unsigned: Value, signed: Value, total: Value | None) -> Value:
    """Adds the products of each word's four bytes to its two int16, in pairs; or with VNNI, to the whole int32."""
    if HAS_VNNI:
        return _vnni(builder, "vpdpbusd", total or I32_LANES(None), unsigned, signed)
    products = x86(builder, "pmadd.ub.sw", PAIRS, *(builder.bitcast(each, BYTE_LANES) for each in (unsigned, signed)))
    return _assembly(builder, "vpaddw $2, $0, $0", total, products) if total else products


def total_of_byte_pairs(builder: Builder, total: Value) -> Value:
    """As int32."""
    return total if HAS_VNNI else x86(builder, "pmadd.wd", I32_LANES, total, filled(PAIRS, 1))


def add_bfloat16_pairs(builder: Builder, a: Value, b: Value, total: Value) -> Value:
    """As `add_int16_pairs`, in float32."""
    return _assembly(builder, "vdpbf16ps $3, $2, $0", total, a, b)


@primitive(types.void(FLOATS))
def prefetch(builder: Builder, pointer: Value) -> None:
    """For reading, into L2."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(pointer, I8.as_pointer()), I32(0), I32(2), I32(1))


@primitive(VECTOR(VECTOR, VECTOR))
def maximum(builder: Builder, a: Value, b: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@primitive(VECTOR(VECTOR, VECTOR))
def minimum(builder: Builder, a: Value, b: Value) -> Value:
    """Like `maximum`, it gives `b` if that is NaN."""
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@primitive(VECTOR(VECTOR, VECTOR, VECTOR))
def where_at_least(builder: Builder, vector: Value, floor: Value, chosen: Value) -> Value:
    """`chosen` in the lanes where `vector >= floor`, and 0 in the others."""
    return builder.select(builder.fcmp_ordered(">=", vector, floor), chosen, constant(0))


@primitive(types.boolean(VECTOR, VECTOR))
def any_at_least(builder: Builder, vector: Value, floor: Value) -> Value:
    lanes = builder.bitcast(builder.fcmp_ordered(">=", vector, floor), ir.IntType(LANES))
    return builder.icmp_unsigned("!=", lanes, lanes.type(0))


def _fold(builder: Builder, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    distance = LANES
    while distance := distance // 2:
        partners = I32_LANES([lane ^ distance for lane in range(LANES)])
        vector = combine(vector, builder.shuffle_vector(vector, vector, partners))
    return builder.extract_element(vector, I32(0))


@primitive(types.float32(VECTOR))
def lane_sum(builder: Builder, vector: Value) -> Value:
    return _fold(builder, vector, builder.fadd)


@primitive(types.float32(VECTOR))
def lane_max(builder: Builder, vector: Value) -> Value:
    return _fold(builder, vector, partial(maximum, builder))


# Adding 1.5 * 2^23 rounds to an integer and leaves it, with the exponent's bias, in the low bits.
_ROUNDER = 1.5 * 2**23 + 127


def _power_of_two(builder: Builder, rounded: Value) -> Value:
    """2^n, from n + _ROUNDER."""
    return builder.bitcast(builder.shl(builder.bitcast(rounded, I32_LANES), I32_LANES([23] * LANES)), F32_LANES)


@primitive(VECTOR(VECTOR))
def exp(builder: Builder, x: Value) -> Value:
    """e^x as 2^n * e^r with |r| <= ln(2) / 2. Below -80 it is exactly 0, which keeps slow subnormals out."""
    underflows = builder.fcmp_ordered("<", x, constant(-80))
    x = builder.select(builder.fcmp_ordered(">", x, constant(80)), constant(80), x)
    x = builder.select(underflows, constant(0), x)
    rounder = constant(_ROUNDER)
    rounded = multiply_add(builder, x, constant(1 / math.log(2)), rounder)
    n = builder.fsub(rounded, rounder)
    ln2_high = 355 / 512  # few bits, so its product with n is exact
    r = multiply_add(builder, n, constant(-ln2_high), x)
    r = multiply_add(builder, n, constant(ln2_high - math.log(2)), r)
    series = constant(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = multiply_add(builder, series, r, constant(1 / math.factorial(power)))
    two_to_n = _power_of_two(builder, rounded)
    return builder.select(underflows, constant(0), builder.fmul(series, two_to_n))


def _exp2_terms() -> list[float]:
    """A polynomial for 2^f where |f| <= 1/2, exact at 0. Fitting at Chebyshev nodes keeps it within 3e-7."""
    nodes = np.cos(np.pi * (np.arange(32) + 0.5) / 32) / 2
    return [1.0, *map(float, np.polynomial.polynomial.polyfit(nodes, (np.exp2(nodes) - 1) / nodes, 4, w=nodes))]


@primitive(VECTOR(VECTOR))
def exp2(builder: Builder, x: Value) -> Value:
    """2^x for x <= 0, in half the instructions of `exp`. Below -100 it is exactly 0."""
    rounder = constant(_ROUNDER)
    rounded = builder.fadd(x, rounder)
    fraction = builder.fsub(x, builder.fsub(rounded, rounder))
    series, *terms = map(constant, reversed(_exp2_terms()))
    for term in terms:
        series = multiply_add(builder, series, fraction, term)
    two_to_n = _power_of_two(builder, rounded)
    return builder.select(builder.fcmp_ordered("<", x, constant(-100)), constant(0), builder.fmul(series, two_to_n))


@native
def copy(source: Any, out: Any, width: int) -> None:
    for i in range(width):
        out[i] = source[i]


@native
def prefetch_floats(first: Any, count: int) -> None:
    for i in range(0, count, 16):
        prefetch(first + i)


@primitive(INTS(FLOATS))
def as_ints(builder: Builder, pointer: Value) -> Value:
    return builder.bitcast(pointer, I32.as_pointer())


@primitive(FLOATS(BYTES))
def as_floats(builder: Builder, pointer: Value) -> Value:
    return builder.bitcast(pointer, F32.as_pointer())


@primitive(types.CPointer(types.int16)(BYTES))
def as_shorts(builder: Builder, pointer: Value) -> Value:
    return builder.bitcast(pointer, I16.as_pointer())


@primitive(BYTES(FLOATS))
def as_bytes(builder: Builder, pointer: Value) -> Value:
    return builder.bitcast(pointer, I8.as_pointer())


@primitive(BYTES(types.int64))
def bytes_at(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, I8.as_pointer())


@primitive(types.int64(BYTES))
def address_of(builder: Builder, pointer: Value) -> Value:
    return builder.ptrtoint(pointer, I64)


@primitive(LONGS(FLOATS))
def as_longs(builder: Builder, pointer: Value) -> Value:
    return builder.bitcast(pointer, I64.as_pointer())


for _operator, _emit in (
    (operator.add, ir.IRBuilder.fadd),
    (operator.sub, ir.IRBuilder.fsub),
    (operator.mul, ir.IRBuilder.fmul),
    (operator.truediv, ir.IRBuilder.fdiv),
):
    define(_operator, VECTOR(VECTOR, VECTOR), _emit)
for _pointer in (FLOATS, INTS, LONGS, BYTES):
    define(operator.add, _pointer(_pointer, types.int64), advance)
