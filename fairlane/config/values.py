"""Reads one setting's value, as people type it in a flag, a variable or the file."""

import json
import math
import re
from contextlib import suppress
from decimal import Decimal
from urllib.parse import urlsplit

import msgspec
from msgspec.inspect import BoolType, FloatType, IntType, LiteralType, StrType, Type

from fairlane.config.fields import FIELDS, declared, valid_values
from fairlane.config.kv_events import parse_kv_events
from fairlane.errors import StartupError
from fairlane.numbers import parse_number, parse_whole

_SIZE = re.compile(r"(\d(?:[\d,._'\u2019\s]*\d)?(?:e\+?\d+)?)\s?(?:([KMGT])(i?))?B?", re.IGNORECASE)
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([\w.-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?/*")
_DEFAULT_PORTS = {"http": 80, "https": 443}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def parse_value(name: str, value: object, source: str) -> object:
    """`source` names the flag, variable or key that the value came from."""
    kind, notes = declared(name)
    if name == "allowed_origins":
        return _parse_origins(value, source)
    if name == "logits_processors":
        return _parse_classes(value, source)
    if name == "kv_events_config":
        return parse_kv_events(value, source)
    if name == "otlp_traces_endpoint":
        return _parse_http_url(value, source)
    try:
        if notes.get("title") == "SIZE" and isinstance(value, str | Decimal):
            plain: object = parse_size(str(value), source)
        elif notes.get("title") == "JSON":
            plain = _plain_prices(json.loads(value, parse_float=Decimal) if isinstance(value, str) else value)
        else:
            plain = _plain(value, kind)
        return msgspec.convert(plain, FIELDS[name].type, strict=False)
    except (msgspec.ValidationError, json.JSONDecodeError) as error:
        raise StartupError(f"{source}: {value!r} is not valid; give {valid_values(name)}") from error
    except ValueError as error:
        raise StartupError(f"{source}: {error}") from error


def _plain(value: object, kind: Type) -> object:
    """Spells a value in the one way that its type takes. A ValueError names the cause."""
    if isinstance(kind, StrType) and type(value) is not bool and isinstance(value, int | Decimal):
        raise ValueError(f"{value} is a number, and text is needed; put it in quotes")
    if isinstance(kind, StrType) or not isinstance(value, str | Decimal):
        return value
    text = str(value).strip().lower()
    match kind:
        case BoolType():
            return _BOOLEANS.get(text, text)
        case LiteralType():
            return text
        case IntType() if any(map(str.isdigit, text)):
            return parse_whole(str(value))
        case FloatType(le=high) if any(map(str.isdigit, text)):
            return float(parse_number(str(value), high or math.inf))
    return text


def _plain_prices(value: object) -> object:
    """With names in lower case, and exact numbers."""
    if not isinstance(value, dict):
        return Decimal(value) if isinstance(value, Decimal) else value
    table = {name.lower(): _plain_prices(each) for name, each in value.items()}
    if len(table) < len(value):
        raise ValueError(f"one of {', '.join(value)} is set twice")
    return table


def parse_size(text: str, source: str) -> int:
    if not (match := _SIZE.fullmatch(text.strip())):
        raise StartupError(f"{source}: {text!r} is not a size; write it like 512MiB or 2GB")
    number, prefix, binary = match.groups()
    try:
        if not prefix:
            return parse_whole(number)
        return int(parse_number(number) * (1024 if binary else 1000) ** " KMGT".index(prefix.upper()))
    except ValueError as error:
        raise StartupError(f"{source}: {error}") from error


def _parse_http_url(value: object, source: str) -> str:
    """The error does not quote the value, which may hold a password."""
    with suppress(ValueError):
        url = urlsplit(str(value).strip())
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and " " not in url.netloc:
            return url.geturl()
    raise StartupError(f"{source}: give an http or https URL, such as http://localhost:4318")


def _parse_classes(value: object, source: str) -> tuple[str, ...]:
    """From comma-separated text, or from a list in the file."""
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    names = [text for item in items if (text := str(item).strip())]
    for name in names:
        module, _, kind = name.partition(":")
        if module.endswith(".py") or not all(part.isidentifier() for part in (*module.split("."), kind)):
            raise StartupError(
                f"{source}: {name!r} is not a class; write it as module:Class, like my_hooks:BannedWords for a class "
                "in my_hooks.py, whose folder is in PYTHONPATH"
            )
        if names.count(name) > 1:
            raise StartupError(f"{source}: {name} is listed twice")
    return tuple(names)


def _parse_origins(value: object, source: str) -> tuple[str, ...]:
    """From comma-separated text, or from a list in the file."""
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    origins = dict.fromkeys(_parse_origin(text, source) for item in items if (text := str(item).strip()))
    return ("*",) if "*" in origins else tuple(origins)


def _parse_origin(text: str, source: str) -> str:
    """Spells it as a browser's Origin header does: in lower-case ASCII, with no default port and no slash."""
    if text == "*":
        return text
    if match := _ORIGIN.fullmatch(text.lower()):
        scheme, host, port = match.groups()
        with suppress(UnicodeError):
            origin = f"{scheme}://{host.encode('idna').decode()}"
            if port is None or int(port) == _DEFAULT_PORTS.get(scheme):
                return origin
            if int(port) <= 65535:
                return f"{origin}:{int(port)}"
    raise StartupError(
        f"{source}: {text!r} is not an origin; give a scheme, a whole host name and optionally a port, with no path, "
        "like https://app.example.com or http://localhost:3000, or * for all"
    )
