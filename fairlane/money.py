"""Amounts of the operator's currency, as whole numbers of a unit so small that no cost is ever rounded.

A price has 12 decimal places and is for a million tokens, and a discount is a percentage with 4. That makes 24.
"""

import re
from decimal import Context, Decimal, Inexact
from typing import Final, TypeAlias

Money: TypeAlias = int

DECIMALS: Final = 24
UNIT: Final[Money] = 10**DECIMALS
MAX_AMOUNT: Final = 10**12  # of a limit, a credit or a correction
MAX_TOTAL: Final = 10**15  # Redis's Lua keeps the whole part in a double, which is exact up to 9 times this

_EXACT = Context(prec=100, traps=[Inexact])
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_MAX_CHARS = 64
_FLOAT_DIGITS = 15  # a JSON number with more may have been rounded on its way here


def to_money(amount: str | Decimal) -> Money:
    return int(Decimal(amount).scaleb(DECIMALS, _EXACT))


def format_money(amount: Money) -> str:
    return format_decimal(Decimal(amount).scaleb(-DECIMALS, _EXACT))


def format_decimal(number: Decimal) -> str:
    """With no exponent and no trailing zeros."""
    return format(number.normalize(_EXACT), "f") if number else "0"


def parse_decimal(value: object, low: int = 0, high: int = MAX_AMOUNT, places: int = DECIMALS) -> str:
    """A JSON string or number, as `format_decimal` spells it. A ValueError's text can follow "must be"."""
    text = str(value).strip() if isinstance(value, str | int | float | Decimal) else ""
    if len(text) <= _MAX_CHARS and _NUMBER.fullmatch(text):
        number = Decimal(text).normalize(_EXACT)
        _, digits, exponent = number.as_tuple()
        if isinstance(value, float) and len(digits) > _FLOAT_DIGITS:
            raise ValueError(f"a string, as a JSON number with over {_FLOAT_DIGITS} digits is not exact")
        if low <= number <= high and int(exponent) >= -places:
            return format_decimal(number)
    raise ValueError(
        f'a decimal such as "12.5", from {low:,} to {high:,}, with a point and at most {places} decimal places'
    )
