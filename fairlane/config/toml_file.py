"""Reads the settings file, keeping each number's spelling."""

import re
import tomllib
from decimal import Decimal
from pathlib import Path
from typing import Any

from fairlane.errors import StartupError
from fairlane.files import read_text

_BEFORE_QUOTES = re.compile(r"""^[^"']*""")
_BAD_SYNTAX = re.compile(
    r"(?:Invalid (?:value|statement)|Expected ).*\(at line (\d+), column \d+\)"
)  # tomllib's message
_UNQUOTED = re.compile(r"""(?P<key>\s*[\w."'-]+\s*=\s*)(?P<value>[^\s"'\[{#][^"#]*)(#.*)?""")
_NUMBER_OR_BOOLEAN = re.compile(r"[+-]?\d[\d,._'\u2019\s]*|true|false", re.IGNORECASE)


class TomlFloat(Decimal):
    """Exact, as a price must be. Its text is the file's, because 500.000 may not mean 500."""

    spelling: str

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling

    __repr__ = __str__


def read_toml(file: Path) -> dict[str, Any]:
    """Beyond TOML, it takes unquoted values such as 1,000,000 and True, and a web page's no-break spaces.

    Only a line at which TOML's own reading has failed is changed, so a valid file keeps its meaning.
    """
    lines = [*read_text(file).split("\n"), ""]  # so that an error in the last line has a line number too
    while True:
        try:
            return tomllib.loads("\n".join(lines), parse_float=TomlFloat)
        except tomllib.TOMLDecodeError as error:
            fault = str(error)
            if position := _BAD_SYNTAX.fullmatch(fault):
                index = int(position[1]) - 1
                if (repaired := _repaired(lines[index])) != lines[index]:
                    lines[index] = repaired
                    continue
                if unquoted := _UNQUOTED.fullmatch(repaired):
                    fault = f'line {index + 1} has text with no quotes; write {unquoted["key"].strip()} "..."'
            raise StartupError(f"{file} is not valid TOML: {fault}") from error


def _repaired(line: str) -> str:
    line = _BEFORE_QUOTES.sub(lambda start: start[0].replace("\u00a0", " "), line).rstrip("\u00a0")
    unquoted = _UNQUOTED.fullmatch(line)
    if unquoted and _NUMBER_OR_BOOLEAN.fullmatch(value := unquoted["value"].strip()):
        return f'{unquoted["key"]}"{value}"'
    return line
