"""Describes a setting from its declaration, for --help and for errors."""

from typing import Any

import msgspec
from msgspec.inspect import BoolType, FloatType, IntType, LiteralType, Metadata, StrType, Type, UnionType, type_info

from fairlane.config.settings import Settings
from fairlane.engine_api import TIERS
from fairlane.prices import PRICE_RANGE

FIELDS = {field.name: field for field in msgspec.structs.fields(Settings)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def declared(name: str) -> tuple[Type, dict[str, Any]]:
    """A setting's type without None, and the title and description that annotate it."""
    kind = type_info(FIELDS[name].type)
    notes: dict[str, Any] = {}
    while isinstance(kind, Metadata | UnionType):
        if isinstance(kind, Metadata):
            notes |= kind.extra_json_schema or {}
            kind = kind.type
        else:
            kind = kind.types[0]
    return kind, notes


def valid_values(name: str) -> str:
    match declared(name)[0]:
        case LiteralType(values=values):
            return f"one of {', '.join(map(str, values))}"
        case BoolType():
            return "true or false"
        case StrType():
            return "text that is not empty"
        case IntType(ge=low, le=None):
            return f"a whole number of at least {low}"
        case IntType(ge=low, le=high):
            return f"a whole number from {low} to {high}"
        case FloatType(gt=None, ge=low, le=high):
            return f"a number from {low} to {high}"
        case FloatType(gt=low, le=high):
            return f"a number above {low} and at most {high}"
        case _:
            return f"prices by tier ({', '.join(TIERS)}), each with input, output and optionally cached, {PRICE_RANGE}"


def placeholder(name: str) -> str:
    """What stands for a setting's value in --help."""
    kind, notes = declared(name)
    if isinstance(kind, LiteralType):
        return "|".join(map(str, kind.values))
    return "true|false" if isinstance(kind, BoolType) else str(notes.get("title", "N"))


def help_text(name: str) -> str:
    """A setting's entry in --help, with its default. Where there is none, the description says what happens."""
    notes = declared(name)[1]
    default = FIELDS[name].default
    if default in (None, ()):
        return str(notes["description"])
    if notes.get("title") == "SIZE":
        default = f"{default >> 30}GiB" if default % 2**30 == 0 else f"{default / 2**20:g}MiB"
    elif isinstance(default, bool):
        default = str(default).lower()
    elif isinstance(default, float):
        default = f"{default:g}"
    return f"{notes['description']} Default: {default}."
