"""Turns decoded JSON into typed values, or into a 400 that names the field and its valid values."""

import difflib
import re
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from fairlane.gateway.errors import GatewayError, invalid, missing, one_of, shorten

Shape = TypeVar("Shape", bound=msgspec.Struct)

# The parts of msgspec's messages.
_PROBLEM = re.compile(r"(?P<problem>.*?)(?: - at (?:`key` in )?`\$\.?(?P<path>[^`]*)`)?", re.DOTALL)
_FIELD = re.compile(r"Object (?P<kind>contains unknown|missing required) field `(?P<name>.*)`", re.DOTALL)
_TYPE_MISMATCH = ("Expected ", "Invalid ", "Integer ", "Number ")
_PATH_STEP = re.compile(r"\[\.\.\.\]|\[\d+\]|\w+")
_UNWANTED_FLOAT = "got `float`"

_EXACT_FLOATS = 2**53  # from here on, a whole float may have been rounded


class Strict(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """The base of a request type: an unknown field is refused and not ignored."""


class Lenient(msgspec.Struct, kw_only=True):
    """The base of a message or a part of one: an unknown field is ignored, as clients add their own."""


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def convert(fields: dict[str, Any], shape: type[Shape]) -> Shape:
    """A whole float counts as an integer, as pandas and spreadsheets write 1.0. Only such a body takes a second try."""
    try:
        try:
            return msgspec.convert(fields, shape)
        except msgspec.ValidationError as error:
            if _UNWANTED_FLOAT not in str(error):
                raise
        return msgspec.convert(_with_integers(fields, [_type_of(shape)]), shape)
    except msgspec.ValidationError as error:
        raise _explain(error, _type_of(shape)) from error


@cache
def _type_of(shape: type) -> inspect.Type:
    return inspect.type_info(shape)


def _with_integers(value: Any, kinds: list[inspect.Type]) -> Any:
    """A copy with integers for whole floats, where one of `kinds` declares an integer. Free-form JSON is left alone."""
    if isinstance(value, float):
        is_whole = value.is_integer() and abs(value) < _EXACT_FLOATS
        return int(value) if is_whole and any(map(_is_integer, kinds)) else value
    for kind in kinds if isinstance(value, list | dict) else ():
        match kind, value:
            case inspect.CollectionType(), list():
                item_kinds = _alternatives(kind.item_type)
                return [_with_integers(item, item_kinds) for item in value]
            case inspect.DictType(), dict():
                item_kinds = _alternatives(kind.value_type)
                return {name: _with_integers(item, item_kinds) for name, item in value.items()}
            case inspect.StructType(), dict() if not kind.tag_field or value.get(kind.tag_field, kind.tag) == kind.tag:
                given = {field.encode_name: field.type for field in kind.fields if field.encode_name in value}
                return value | {name: _with_integers(value[name], _alternatives(given[name])) for name in given}
    return value


def _alternatives(kind: inspect.Type) -> list[inspect.Type]:
    if isinstance(kind, inspect.Metadata):
        return _alternatives(kind.type)
    if isinstance(kind, inspect.UnionType):
        return [each for member in kind.types for each in _alternatives(member)]
    return [kind]


def _is_integer(kind: inspect.Type) -> bool:
    return isinstance(kind, inspect.IntType) or (
        isinstance(kind, inspect.LiteralType) and int in map(type, kind.values)
    )


def _explain(error: msgspec.ValidationError, root: inspect.Type) -> GatewayError:
    """Takes only the location from msgspec's message, and describes what the declared type allows there."""
    parts = _PROBLEM.fullmatch(str(error))
    assert parts
    problem = parts["problem"]
    path = parts["path"] or ""
    param = shorten(path).replace("[...]", "")
    if field := _FIELD.fullmatch(problem):
        name = shorten(field["name"])
        param = f"{param}.{name}" if param else name
        if field["kind"] == "missing required":
            return missing(param)
        known = [each.encode_name for each in _fields(_type_at(root, path))]
        similar = difflib.get_close_matches(name, known, 1, cutoff=0.8)
        remedy = f"Did you mean {similar[0]}?" if similar else "Leave it out."
        return invalid(param, f"{param} is not a known parameter. {remedy}", "unknown_parameter")
    if problem.startswith(_TYPE_MISMATCH):
        message = f"{param} must be {_describe(_type_at(root, path.removesuffix('[...]')))}."
    else:  # a type's own check, which is in our words already
        message = f"In {param}, {problem.rstrip('.')}."
    return invalid(param, message)


def _type_at(kind: inspect.Type, path: str) -> inspect.Type:
    for step in _PATH_STEP.findall(path):
        kind = kind.type if isinstance(kind, inspect.Metadata) else kind
        members = _members(kind)
        if step == "[...]":
            found = [each.value_type for each in members if isinstance(each, inspect.DictType)]
        elif step.startswith("["):
            found = [each.item_type for each in members if isinstance(each, inspect.ListType)]
        else:
            found = [each.type for each in _fields(kind) if each.encode_name == step]
        kind = next(iter(found), kind)  # a caller's odd field name can look like a path
    return kind


def _members(kind: inspect.Type) -> list[inspect.Type]:
    members = kind.types if isinstance(kind, inspect.UnionType) else [kind]
    return [member for member in members if not isinstance(member, inspect.NoneType)]


def _fields(kind: inspect.Type) -> list[inspect.Field]:
    return [field for each in _members(kind) if isinstance(each, inspect.StructType) for field in each.fields]


def _describe(kind: inspect.Type) -> str:
    """The valid values, as words that can follow "must be". A `Meta(description=...)` gives its own."""
    match kind:
        case inspect.Metadata():
            return str((kind.extra_json_schema or {}).get("description") or _describe(kind.type))
        case inspect.UnionType():
            return ", or ".join(map(_describe, _members(kind)))
        case inspect.LiteralType():
            return one_of(msgspec.json.encode(value).decode() for value in kind.values)
        case inspect.BoolType():
            return "true or false"
        case inspect.IntType():
            return "an integer" + _describe_range(kind)
        case inspect.FloatType():
            return "a number" + _describe_range(kind)
        case inspect.DecimalType():
            return "a decimal number"
        case inspect.StrType():
            return "a string" + _describe_length(kind, "characters")
        case inspect.ListType():
            return "an array" + _describe_length(kind, "items")
        case inspect.DictType() if not isinstance(kind.value_type, inspect.AnyType):
            entries = f"each key is {_describe(kind.key_type)} and each value is {_describe(kind.value_type)}"
            return f"an object{_describe_length(kind, 'entries')} in which {entries}"
    return "an object"


def _describe_range(kind: inspect.IntType | inspect.FloatType) -> str:
    if kind.ge is not None and kind.le is not None:
        return f" from {kind.ge:,} to {kind.le:,}"
    bounds = {"above": kind.gt, "no less than": kind.ge, "no more than": kind.le}
    return " and".join(f" {words} {bound:,}" for words, bound in bounds.items() if bound is not None)


def _describe_length(kind: inspect.StrType | inspect.ListType | inspect.DictType, unit: str) -> str:
    if kind.max_length is None:
        return f" of {kind.min_length} or more {unit}" if kind.min_length else ""
    if kind.min_length:
        return f" of {kind.min_length} to {kind.max_length:,} {unit}"
    return f" of at most {kind.max_length:,} {unit}"
