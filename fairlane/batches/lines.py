"""Reads and validates a batch input file: UTF-8 or UTF-16, with or without a byte order mark, and any line ends."""

import hashlib
import io
import itertools
import json
import re
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, NamedTuple, TextIO, get_args

import msgspec

from fairlane.batches.records import BatchError, Endpoint
from fairlane.batches.steps import Steps
from fairlane.json_lines import encode_line

MAX_LINES = 50_000
MAX_ERRORS = 100
_MAX_CUSTOM_ID_CHARS = 512
_PIECE_CHARS = 64 << 10  # a long line is read in pieces, as decoding it whole would hold the GIL

# A result gives it back in the same type, so that it still joins with the table that it came from.
CustomId = Annotated[str, msgspec.Meta(min_length=1, max_length=_MAX_CUSTOM_ID_CHARS)] | int | float


class Line(msgspec.Struct, forbid_unknown_fields=True):
    custom_id: CustomId
    method: Annotated[str, msgspec.Meta(pattern=r"(?i)\A\s*post\s*\Z")]
    url: Endpoint
    body: msgspec.Raw  # validated when the line is run, so that a bad body fails only this line

    @property
    def custom_id_text(self) -> str:
        """The same for 1, 1.0 and "1", which a reader of the results may not tell apart."""
        custom_id = self.custom_id
        return str(int(custom_id) if isinstance(custom_id, float) and custom_id.is_integer() else custom_id)


class Validation(NamedTuple):
    lines: int
    errors: list[BatchError]
    custom_id_bytes: int  # of them all, as JSON


class _NamesModel(msgspec.Struct):
    model: str


ScannedLine = tuple[int, Line | BatchError] | None

_DECODER = msgspec.json.Decoder(Line)
_MODEL_DECODER = msgspec.json.Decoder(_NamesModel)
_SHAPE = "Each line must be a JSON object with exactly these fields: custom_id, method, url and body."
_ARRAY = "Each line must be a JSON object, and this one starts an array. Write one request on each line (JSON Lines)."
_NOT_FINITE = "JSON has no NaN or Infinity. For an empty cell, write null or leave the field out."
_FIELD_RULES = {
    "custom_id": f"custom_id must be a string of 1 to {_MAX_CUSTOM_ID_CHARS} characters, or a number.",
    "method": "method must be POST.",
    "url": f"url must be one of {', '.join(get_args(Endpoint))}.",
}


def read_lines(path: Path, max_chars: int = sys.maxsize) -> Iterator[tuple[int, Line | BatchError]]:
    """Each line with its number, as an editor counts them. Blank lines are skipped."""
    return filter(None, scan_lines(path, max_chars))


def scan_lines(path: Path, max_chars: int = sys.maxsize) -> Generator[ScannedLine, None, None]:
    """Like `read_lines`, but also yields None after every bit of work that gives no line, so that it can be paused."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        # A bad character becomes a lone surrogate, so that it is reported with its own line.
        handler = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        with io.TextIOWrapper(file, encoding, handler) as text:
            for number in itertools.count(1):
                try:
                    if not (piece := text.readline(_PIECE_CHARS)):
                        return
                    line = None if piece == "\n" else (yield from _read_line(text, piece, number, max_chars))
                except UnicodeError:
                    message = f"The file is not valid {encoding.upper()} text."
                    yield number, BatchError("invalid_json_line", message, None, number)
                    return
                yield (number, line) if line else None


def first_model(path: Path, max_chars: int = sys.maxsize, max_lines: int = sys.maxsize) -> Steps[str | None]:
    """The first that a request names."""
    with closing(scan_lines(path, max_chars)) as lines:
        for found in lines:
            yield
            if found and found[0] > max_lines:
                break
            with suppress(msgspec.DecodeError):
                if found and isinstance(found[1], Line) and (model := _MODEL_DECODER.decode(found[1].body).model):
                    return model
    return None


def validate_input(
    path: Path, max_chars: int, endpoint: Endpoint | None, max_lines: int | None = MAX_LINES
) -> Steps[Validation]:
    """Counts the requests, and finds lines that are malformed, repeat a custom_id, or are for another endpoint."""
    first_lines: dict[bytes, int] = {}  # by a digest of the custom_id, which may take 2 kB
    errors: list[BatchError] = []
    custom_id_bytes = 0
    for found in scan_lines(path, max_chars):
        yield
        if not found:
            continue
        number, line = found
        if isinstance(line, BatchError):
            errors.append(line)
        elif endpoint not in (None, line.url):
            message = f"url must be the batch's endpoint, {endpoint}."
            errors.append(BatchError("mismatched_url", message, "url", number))
        elif (first := first_lines.setdefault(_digest(line.custom_id_text), number)) != number:
            message = f"custom_id must be unique, and line {first} has the same one."
            errors.append(BatchError("duplicate_custom_id", message, "custom_id", number))
        elif max_lines and len(first_lines) > max_lines:
            errors.append(
                BatchError("too_many_tasks", f"A batch may have at most {max_lines:,} requests.", None, number)
            )
            break
        else:
            custom_id_bytes += len(encode_line(line.custom_id))
        if len(errors) == MAX_ERRORS:
            break
    if not (first_lines or errors):
        errors.append(BatchError("empty_file", "The file has no requests."))
    return Validation(len(first_lines), errors, custom_id_bytes)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def _read_line(text: TextIO, piece: str, number: int, max_chars: int) -> Steps[Line | BatchError | None]:
    """Reads on from a line's first piece. None if the line is blank."""
    parts: list[bytes] = []
    chars = 0
    is_text = True
    while piece:
        is_last = piece.endswith("\n") or len(piece) < _PIECE_CHARS
        chars += len(piece.removesuffix("\n"))
        if not parts:
            piece = piece.lstrip().removeprefix("\ufeff")  # concatenated files keep their byte order marks
        if is_last:
            piece = piece.rstrip()
        if piece and chars <= max_chars:
            try:
                parts.append(piece.encode())
            except UnicodeError:
                is_text = False
        if is_last:
            break
        yield
        piece = text.readline(_PIECE_CHARS)
    if chars > max_chars:
        return BatchError("line_too_long", f"The line is longer than {max_chars:,} characters.", None, number)
    if not is_text:
        return BatchError("invalid_json_line", "The line is not valid UTF-8 or UTF-16 text.", None, number)
    return _parse(b"".join(parts), number) if parts else None


def _parse(data: bytes, number: int) -> Line | BatchError:
    try:
        return _DECODER.decode(data)
    except msgspec.ValidationError as error:
        return BatchError("invalid_request", _ARRAY if data.startswith(b"[") else _explain(error), None, number)
    except (msgspec.DecodeError, RecursionError) as error:
        position = re.search(r"\(byte (\d+)\)", str(error))
        where = f" at byte {position[1]}" if position else ""
        is_not_finite = position and data.startswith((b"NaN", b"Infinity"), int(position[1]))
        cure = _NOT_FINITE if is_not_finite else _SHAPE
        return BatchError("invalid_json_line", f"The line is not valid JSON{where}. {cure}", None, number)


def _explain(error: msgspec.ValidationError) -> str:
    """msgspec tells which field is wrong only in its message."""
    if found := re.fullmatch(r"Object (missing required|contains unknown) field `(.*)`", str(error), re.DOTALL):
        fault = "is missing" if found[1] == "missing required" else "is not allowed"
        return f"The field {found[2][:100]!r} {fault}. {_SHAPE}"
    if found := re.search(r"at `\$\.(\w+)`$", str(error)):
        return _FIELD_RULES.get(found[1], _SHAPE)
    return _SHAPE
