"""Reads options' values as people type them."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, NoReturn

import click

from fairlane.numbers import parse_number, parse_whole

Parse = Callable[[str], Any]  # its ValueError names the cause

NULL: Final = object()  # the word `none`, as None is an option that was not given

_PLAIN_AMOUNT = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_GROUPED_AMOUNT = re.compile(r"[+-]?[1-9][0-9]{0,2}([,_ ])[0-9]{3}(\1[0-9]{3})*(\.[0-9]*)?")
_ONE_COMMA = re.compile(r"([+-]?[0-9]+),([0-9]+)")


@dataclass(frozen=True)
class Value(click.ParamType):  # type: ignore[type-arg]  # it is not generic in click 8.2
    """An option's type. `name` stands for the value in --help."""

    name: str
    parse: Parse

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str | None:
        return self.name if isinstance(param, click.Option) else None

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self.parse(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)

    def or_word(self, word: str, meaning: object) -> "Value":
        """In free text, only the word's exact spelling has the meaning."""

        def parse(text: str) -> Any:
            is_word = word == (text if self.parse is str else text.strip().lower())
            return meaning if is_word else self.parse(text)

        return Value(f"{self.name}|{word}", parse)

    def or_none(self) -> "Value":
        return self.or_word("none", NULL)


def parse_amount(text: str) -> str:
    """A decimal string with no separators. The server checks its range."""
    amount = unicodedata.normalize("NFKC", text).strip().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"-?[1-9][0-9]{0,2}\.000", amount):
        raise ValueError(
            f"{text!r} is ambiguous, as the point may mark thousands; write {amount[:-4]} or {amount[:-4]}000"
        )
    if _PLAIN_AMOUNT.fullmatch(amount):
        return amount
    if parts := _ONE_COMMA.fullmatch(amount):
        decimal = f"{parts[1]}.{parts[2]}".removesuffix(".000")
        thousands = f" or {parts[1]}{parts[2]}" if len(parts[2]) == 3 else ""
        raise ValueError(
            f"{text!r} is ambiguous, as a comma may mark decimals or thousands; write {decimal}{thousands}"
        )
    if grouped := _GROUPED_AMOUNT.fullmatch(amount):
        return amount.replace(grouped[1], "")
    raise ValueError(f"{text!r} is not a number such as 1200.50, with a point before any decimals and no unit")


def whole(name: str, low: int, high: int) -> Value:
    def parse(text: str) -> int:
        if not low <= (number := parse_whole(text)) <= high:
            raise ValueError(f"{number:,} is not from {low:,} to {high:,}")
        return number

    return Value(name, parse)


def positive(name: str, high: float) -> Value:
    def parse(text: str) -> float:
        if not 0 < (number := float(parse_number(text, high))) <= high:
            raise ValueError(f"{text.strip()} is not above 0 and at most {high:,.0f}")
        return number

    return Value(name, parse)


def one_of(choices: Sequence[str]) -> Value:
    def parse(text: str) -> str:
        if (choice := text.strip().lower()) not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return choice

    return Value("|".join(choices), parse)


def list_of(item: Value) -> Value:
    def parse(text: str) -> list[Any]:
        if not (parts := list(filter(None, map(str.strip, text.split(","))))):
            raise ValueError("the list is empty; give one or more values, with commas between them")
        return list(dict.fromkeys(map(item.parse, parts)))

    return Value("LIST", parse)


def percent(number: Value) -> Value:
    return Value("PERCENT", lambda text: number.parse(text.strip().removesuffix("%")))


def json_object(parse_float: Parse) -> Value:
    def parse(text: str) -> dict[str, Any]:
        try:
            document = json.loads(text, parse_float=parse_float, parse_constant=_refuse_constant)
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not valid JSON at character {error.pos + 1}; check its quotes") from error
        if not isinstance(document, dict):
            raise ValueError("it must be a JSON object, in braces")
        return document

    return Value("JSON", parse)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def text(name: str) -> Value:
    return Value(name, str)


WHOLE: Final = Value("N", parse_whole)
AMOUNT: Final = Value("AMOUNT", parse_amount)
