"""What `fairlane batch` and `fairlane compare` first learn from their file of requests."""

from contextlib import suppress
from pathlib import Path

import click
import msgspec

from fairlane.batches.lines import Line, read_lines, validate_input
from fairlane.batches.steps import finish


class _Body(msgspec.Struct):
    model: str


def first_model(source: Path) -> str | None:
    if not source.is_file():
        raise click.ClickException(f"{source} must be a regular file, because it is read more than once")
    for _, line in read_lines(source):
        with suppress(msgspec.DecodeError):
            if isinstance(line, Line) and (model := msgspec.json.decode(line.body, type=_Body).model):
                return model
    return None


def count_valid_lines(source: Path, max_chars: int) -> int:
    """Refuses the file if any line is not valid."""
    found = finish(validate_input(source, max_chars, None, None))
    if found.errors:
        lines = (f"{source}{f', line {error.line}' if error.line else ''}: {error.message}" for error in found.errors)
        raise click.ClickException("the input is not valid, so nothing was run:\n" + "\n".join(lines))
    return found.lines
