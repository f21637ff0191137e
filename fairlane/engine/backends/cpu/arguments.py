"""A kernel's arguments: a NamedTuple on the host, and inside kernels a pointer from which each field is read when used.

As a numba tuple, all of its dozens of fields would be copied at each call of a function.
"""

import struct
from typing import Any, get_type_hints

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_getattr_generic, models, register_model

_WORD = ir.IntType(64)  # every field is one


class Arguments(types.Type):  # type: ignore[misc]
    """The numba type of a NamedTuple whose fields are ints, floats, pointers or other such tuples."""

    def __init__(self, named_tuple: type[tuple[Any, ...]]) -> None:
        super().__init__(f"{named_tuple.__module__}.{named_tuple.__qualname__}")
        self.fields: dict[str, tuple[Any, int]] = {}  # each one's type, and its offset in words
        self.words = 0
        for name, hint in get_type_hints(named_tuple, include_extras=True).items():
            kind = _numba_type(hint)
            self.fields[name] = kind, self.words
            self.words += kind.words if isinstance(kind, Arguments) else 1

    def pack(self, values: tuple[Any, ...]) -> bytes:
        return b"".join(_pack(kind, value) for (kind, _), value in zip(self.fields.values(), values, strict=True))


def _numba_type(hint: Any) -> Any:
    if hasattr(hint, "_fields"):
        return Arguments(hint)
    return {int: types.int64, float: types.float64}.get(hint) or hint.__metadata__[0]


def _pack(kind: Any, value: Any) -> bytes:
    if isinstance(kind, Arguments):
        return kind.pack(value)
    number = value.data_ptr() if hasattr(value, "data_ptr") else value or 0
    return struct.pack("d" if kind == types.float64 else "q", number)


class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Arguments) -> None:
        super().__init__(manager, kind, _WORD.as_pointer())


class _FieldTypes(AttributeTemplate):  # type: ignore[misc]
    key = Arguments

    def generic_resolve(self, kind: Arguments, name: str) -> Any:
        return kind.fields[name][0] if name in kind.fields else None


def _read_field(context: Any, builder: Any, kind: Arguments, pointer: Any, name: str) -> Any:
    field, offset = kind.fields[name]
    address = builder.gep(pointer, [_WORD(offset)])
    if isinstance(field, Arguments):
        return address
    value = builder.load(builder.bitcast(address, context.get_value_type(field).as_pointer()))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))  # so that a store needs no reload after it
    return value


register_model(Arguments)(_Model)
infer_getattr(_FieldTypes)
lower_getattr_generic(Arguments)(_read_field)
