"""What `fairlane batch` and `fairlane compare` first learn from their file of requests."""

from pathlib import Path

import click

from fairlane.batches import lines
from fairlane.batches.steps import finish


def first_model(source: Path) -> str | None:
    if not source.is_file():
        raise click.ClickException(f"{source} must be a regular file, because it is read more than once")
    return finish(lines.first_model(source))


def count_valid_lines(source: Path, max_chars: int) -> int:
    """Refuses the file if any line is not valid."""
    found = finish(lines.validate_input(source, max_chars, None, None))
    if found.errors:
        faults = (f"{source}{f', line {error.line}' if error.line else ''}: {error.message}" for error in found.errors)
        raise click.ClickException("the input is not valid, so nothing was run:\n" + "\n".join(faults))
    return found.lines
