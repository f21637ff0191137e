"""Reads the settings file, keeping each number's spelling."""

import re
import tomllib
from decimal import Decimal
from pathlib import Path
from typing import Any

from fairlane.errors import StartupError
from fairlane.files import read_text

_BAD_VALUE = re.compile(r"(?:Invalid value|Expected newline).*\(at line (\d+), column \d+\)")  # tomllib's message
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
    """Beyond TOML, it takes values such as 1,000,000 and True, as if they were quoted.

    Only a line at which TOML's own reading has failed is changed, so a valid file keeps its meaning.
    """
    lines = [*read_text(file).split("\n"), ""]  # so that an error in the last line has a line number too
    while True:
        try:
            return tomllib.loads("\n".join(lines), parse_float=TomlFloat)
        except tomllib.TOMLDecodeError as error:
            position = _BAD_VALUE.fullmatch(str(error))
            unquoted = position and _UNQUOTED.fullmatch(lines[int(position[1]) - 1])
            if not (position and unquoted):
                raise StartupError(f"{file} is not valid TOML: {error}") from error
            value = unquoted["value"].strip()
            if not _NUMBER_OR_BOOLEAN.fullmatch(value):
                message = f'line {position[1]} has text with no quotes; write {unquoted["key"].strip()} "..."'
                raise StartupError(f"{file} is not valid TOML: {message}") from error
            lines[int(position[1]) - 1] = f'{unquoted["key"]}"{value}"'
