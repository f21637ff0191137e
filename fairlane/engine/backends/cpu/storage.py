"""The number formats that weights and KV pages are stored in."""

import math
import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Final

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from fairlane.engine.backends import fp8
from fairlane.engine.backends.cpu.compiler import BYTES, primitive
from fairlane.engine.backends.cpu.processor import HAS_FLOAT16
from fairlane.engine.backends.cpu.simd import F32, I8, I16, I32, Builder, Value, advance, call, load_as, store_as

# A format reaches a kernel as its index here.
FORMATS: Final = [torch.float32, torch.bfloat16, *([torch.float16] if HAS_FLOAT16 else [])]
WEIGHT_FORMATS: Final = [*FORMATS, torch.int8]
_FLOAT_KV_FORMATS: Final = [*FORMATS, *([fp8.CODES] if HAS_FLOAT16 else [])]
KV_FORMATS: Final = [*_FLOAT_KV_FORMATS, torch.int16]
CODE_UNIT: Final = 256  # FP8 codes widen to their value over this, which their scale makes up for

_OVERREAD_BYTES: Final = 4096
_SLAB_BYTES: Final = 256 << 20

Allocator = Callable[[Sequence[int], torch.dtype], torch.Tensor]


def allocate(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Zeroed, page-aligned memory that costs nothing until touched. Vector loads may run a little past its end."""
    count = math.prod(shape)
    memory = mmap.mmap(-1, count * dtype.itemsize + _OVERREAD_BYTES, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # a hint that only Linux takes
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype, count=count).view(*shape)


class Slabs:
    """Allocates one model's weights side by side, as a matrix under a few megabytes would get no huge page alone.

    In a virtual machine, reading small pages is a quarter slower.
    """

    def __init__(self) -> None:
        self._left = torch.empty(0, dtype=torch.uint8)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """As the function of that name."""
        size_bytes = math.prod(shape) * dtype.itemsize
        if size_bytes > _SLAB_BYTES // 4:
            return allocate(shape, dtype)
        if size_bytes > len(self._left):
            self._left = allocate((_SLAB_BYTES,), torch.uint8)
        taken = self._left[:size_bytes]
        self._left = self._left[-(-size_bytes // mmap.PAGESIZE) * mmap.PAGESIZE :]
        return taken.view(dtype).view(*shape)


def switch(builder: Builder, value: Value, cases: dict[int, Any], emit: Callable[[Any], None]) -> None:
    """Emits `emit(case)` once for each case, and a jump to the one that `value` selects."""
    after = builder.append_basic_block()
    jump = builder.switch(value, after)
    for number, case in cases.items():
        block = builder.append_basic_block()
        jump.add_case(number, block)
        builder.position_at_end(block)
        emit(case)
        builder.branch(after)
    builder.position_at_end(after)


def for_each_format(
    builder: Builder, formats: Sequence[torch.dtype], format_index: Value, emit: Callable[[torch.dtype], None]
) -> None:
    switch(builder, format_index, dict(enumerate(formats)), emit)


def element(builder: Builder, numbers: Value, index: Value, dtype: torch.dtype) -> Value:
    return advance(builder, numbers, builder.mul(index, index.type(dtype.itemsize)))


def load_widened(builder: Builder, pointer: Value, dtype: torch.dtype, lanes: int) -> Value:
    floats = ir.VectorType(F32, lanes)
    if dtype == torch.float32:
        return load_as(builder, pointer, floats)
    if dtype == torch.float16:
        return builder.fpext(load_as(builder, pointer, ir.VectorType(ir.HalfType(), lanes)), floats)
    if dtype == fp8.CODES:
        halves = _codes_as_halves(builder, load_as(builder, pointer, ir.VectorType(I8, lanes)))
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), lanes)), floats)
    words = ir.VectorType(I32, lanes)
    bits = builder.zext(load_as(builder, pointer, ir.VectorType(I16, lanes)), words)
    return builder.bitcast(builder.shl(bits, words([16] * lanes)), floats)


def _codes_as_halves(builder: Builder, codes: Value) -> Value:
    """Moves sign and magnitude to their places in a float16. Only NaN's magnitude carries into the top exponent bit."""
    shorts = ir.VectorType(I16, codes.type.count)
    seven, one, top = (shorts([number] * shorts.count) for number in (7, 1 << 7, 1 << 14))
    bits = builder.shl(builder.sext(codes, shorts), seven)  # the sign is now in both of the top bits
    return builder.xor(bits, builder.and_(builder.add(bits, one), top))


def _to_code(builder: Builder, number: Value) -> Value:
    """For a number within FP8's range, or NaN."""
    size = call(builder, "llvm.fabs.f32", F32, number)
    bits = builder.bitcast(size, I32)
    half_up = builder.add(builder.and_(builder.lshr(bits, I32(20)), I32(1)), I32(0x7FFFF))
    normal = builder.sub(builder.lshr(builder.add(bits, half_up), I32(20)), I32((127 - 7) << 3))
    # The ULP of 2^14 is 2^-9, the smallest subnormal code, so adding it does the rounding.
    subnormal = builder.bitcast(builder.fadd(size, F32(2.0**14)), I32)
    code = builder.select(builder.fcmp_ordered("<", size, F32(2.0**-6)), subnormal, normal)
    code = builder.select(builder.fcmp_unordered("uno", size, size), I32(0x7F), code)
    sign = builder.and_(builder.lshr(builder.bitcast(number, I32), I32(24)), I32(0x80))
    return builder.trunc(builder.or_(code, sign), I8)


def number_reader(formats: Sequence[torch.dtype]) -> Callable[..., Any]:
    """Makes the primitive `read(numbers, index, format_index)`, which gives a float32."""

    def read(builder: Builder, numbers: Value, index: Value, format_index: Value) -> Value:
        result = cgutils.alloca_once(builder, F32)

        def emit(dtype: torch.dtype) -> None:
            pointer = element(builder, numbers, index, dtype)
            if dtype.is_floating_point:
                number = builder.extract_element(load_widened(builder, pointer, dtype, 1), I32(0))
            else:
                number = builder.sitofp(load_as(builder, pointer, ir.IntType(8 * dtype.itemsize)), F32)
            builder.store(number, result)

        for_each_format(builder, formats, format_index, emit)
        return builder.load(result)

    return primitive(types.float32(BYTES, types.int64, types.int64))(read)


@primitive(types.void(BYTES, types.int64, types.int64, types.float32))
def write_number(builder: Builder, numbers: Value, index: Value, format_index: Value, number: Value) -> None:
    """Rounds to nearest, ties to even, and saturates instead of overflowing to infinity."""

    def emit(dtype: torch.dtype) -> None:
        largest = fp8.MAX_VALUE if dtype == fp8.CODES else torch.finfo(dtype).max
        value = builder.select(builder.fcmp_ordered(">", number, F32(largest)), F32(largest), number)
        value = builder.select(builder.fcmp_ordered("<", value, F32(-largest)), F32(-largest), value)
        if dtype == torch.float16:
            value = builder.fptrunc(value, ir.HalfType())
        elif dtype == fp8.CODES:
            value = _to_code(builder, value)
        elif dtype == torch.bfloat16:
            bits = builder.bitcast(value, I32)
            half_up = builder.add(builder.and_(builder.lshr(bits, I32(16)), I32(1)), I32(0x7FFF))
            value = builder.trunc(builder.lshr(builder.add(bits, half_up), I32(16)), I16)
        store_as(builder, element(builder, numbers, index, dtype), value)

    for_each_format(builder, _FLOAT_KV_FORMATS, format_index, emit)
