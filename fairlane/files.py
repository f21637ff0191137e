"""Reads the text files that operators write or download."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fairlane.errors import StartupError


def read_text(path: Path) -> str:
    """Reads UTF-8 or UTF-16, with or without a byte order mark, and any line ends."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        kind = "CSV UTF-8" if path.suffix.lower() == ".csv" else "UTF-8"
        raise StartupError(f"{path} is not UTF-8 text, at line {line}; save it as {kind}") from error


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        document = json.loads(read_text(path))
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return document


@contextmanager
def reading_tensors(path: Path, advice: str) -> Iterator[None]:
    """Names the file if its reader fails. A pickle that is cut short or altered raises errors of almost any type."""
    try:
        path.open("rb").close()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise StartupError(f"{path} is damaged; {advice}") from error
