"""Reads numbers as people type them. A spelling that has two meanings is refused, and never guessed."""

import math
import re
from decimal import Decimal

_MAX_CHARS = 64
_SPACES_AND_APOSTROPHES = re.compile(r"[\s'\u2019]")
_UNGROUPED = re.compile(r"[+-]?(\d+(_\d+)*(\.\d*)?|\.\d+)(e[+-]?\d{1,2})?", re.IGNORECASE)
# Groups of three, or India's groups of two before the last. The decimal mark is whichever does not separate them.
_GROUPED = re.compile(
    r"(?P<whole>[+-]?(?!0)\d{1,3}(?P<mark>[,. ])(?:(?:\d{3}(?P=mark))*|(?:\d{2}(?P=mark))+)\d{3})"
    r"(?:(?!(?P=mark))[.,](?P<fraction>\d+))?"
)
_POINT_OR_THOUSANDS = re.compile(r"[+-]?(?!0)\d{1,3}\.\d{3}")
_SUFFIXED = re.compile(r"(\d+(?:\.\d+)?) ?([kKMG])")


def parse_whole(text: str) -> int:
    """Reads 1000000, 1,000,000, 1_000_000, 1 000 000, 1.000.000, 1e6 and 1000000.0. The caller checks the range.

    A ValueError's message quotes the text, and gives the cause and the cure.
    """
    text = text.strip()
    if _POINT_OR_THOUSANDS.fullmatch(text):
        raise _ambiguous(text, may_have_fraction=False)
    number = _read(text, "a whole number")
    if number != int(number):
        raise ValueError(f"{text!r} has a fraction; give a whole number")
    return int(number)


def parse_number(text: str, high: float = math.inf) -> Decimal:
    """Like `parse_whole`, for a number that may have a fraction.

    1.125 is a decimal. 1.500 is ambiguous, as a decimal needs no last zero, unless 1500 is above `high`.
    """
    text = text.strip()
    if _POINT_OR_THOUSANDS.fullmatch(text) and text.endswith("0") and int(text.replace(".", "")) <= high:
        raise _ambiguous(text, may_have_fraction=True)
    if re.fullmatch(r"[+-]?(\d+,\d{1,2}|0,\d+)", text):
        raise ValueError(f"{text!r} has a decimal comma; write {text.replace(',', '.')}")
    return Decimal(text) if _POINT_OR_THOUSANDS.fullmatch(text) else _read(text, "a number")


def _read(text: str, wanted: str) -> Decimal:
    if len(text) > _MAX_CHARS:
        raise ValueError(f"{text[:20] + '...'!r} is too long to be {wanted}")
    spelling = _SPACES_AND_APOSTROPHES.sub(" ", text)
    if grouped := _GROUPED.fullmatch(spelling):
        return Decimal(f"{grouped['whole'].replace(grouped['mark'], '')}.{grouped['fraction'] or 0}")
    if _UNGROUPED.fullmatch(spelling):
        return Decimal(spelling)
    raise ValueError(f"{text!r} {_fault(spelling, wanted)}")


def _ambiguous(text: str, *, may_have_fraction: bool) -> ValueError:
    other = f"or {Decimal(text).normalize():f}" if may_have_fraction or text.endswith("000") else "if that is meant"
    meanings = f"{text.replace('.', '')} {other}"
    return ValueError(f"{text!r} is ambiguous, as its point may mark thousands or decimals; write {meanings}")


def _fault(spelling: str, wanted: str) -> str:
    if suffixed := _SUFFIXED.fullmatch(spelling):
        power = "KMG".index(suffixed[2].upper()) + 1
        decimal, binary = (int(Decimal(suffixed[1]) * base**power) for base in (1000, 1024))
        return f"is ambiguous, as it may mean {decimal:,} or {binary:,}; write the number in full"
    if re.fullmatch(r"[+-]?\d+,\d{1,2}", spelling):
        return "has a decimal comma, or too few digits after its comma; give a whole number, such as 1500 or 1,500"
    if re.fullmatch(r"[+-]?\d[\d,._ ]*", spelling):
        return "does not have its digits in groups of three; write it like 1000000 or 1,000,000"
    return f"is not {wanted}; write it in digits with no unit, like 1000000 or 1,000,000"
