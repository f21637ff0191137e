"""Output in which users' text cannot move a terminal's cursor, change its colours or reorder a line."""

import json
import re
from collections.abc import Iterable

import click

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_CONTROL_BUT_LAYOUT = re.compile(rf"(?!\r\n|[\n\t]){_CONTROL.pattern}")


def printable(text: str) -> str:
    """As one line, with each control character spelled as an escape."""
    return _CONTROL.sub(_escape, text)


def echo_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))


def echo_json_lines(rows: Iterable[object]) -> None:
    for row in rows:
        click.echo(json.dumps(row))


def echo_file(pieces: Iterable[str]) -> None:
    """CSV or HTML, in UTF-8 whatever the locale. Line ends and tabs are the only control characters that stay."""
    for piece in pieces:
        click.echo(_CONTROL_BUT_LAYOUT.sub(_escape, piece).encode(), nl=False)


def _escape(character: re.Match[str]) -> str:
    return character[0].encode("unicode_escape").decode()
