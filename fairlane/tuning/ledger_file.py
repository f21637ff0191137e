"""Reads an exported ledger: the CSV or JSON lines of `fairlane usage --records`, pages of GET /admin/ledger, or CSV of
PostgreSQL's table. A spreadsheet may have saved it since."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Final, NamedTuple

from fairlane.errors import StartupError
from fairlane.numbers import parse_whole
from fairlane.tuning.requests import Request

_NEEDED: Final = ("started_at", "prompt_tokens", "completion_tokens")
_HOW_TO_EXPORT: Final = "export one with `fairlane usage --records --csv`"
_TRACE_COLUMN = re.compile(r"context[ _-]?tokens|\binput_length\b", re.IGNORECASE)
_LEDGER_COLUMN = re.compile(r"prompt[\s_-]?tokens", re.IGNORECASE)
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d{1,2})[-/.](\d{1,2})[T ]+(\d{1,2})(:.*)", re.IGNORECASE)
_SPACE = re.compile(r"\s*")
_HEAD_CHARS: Final = 4096
_MAX_TOKENS: Final = 10**9
_MAX_MODELS_SHOWN: Final = 5

Row = Mapping[str, object]


class _Record(NamedTuple):
    request: Request
    tenant: str
    model: str
    is_live: bool  # it was served, and not in the batch tier


def is_trace(text: str) -> bool:
    head = text[:_HEAD_CHARS]
    return bool(_TRACE_COLUMN.search(head)) and not _LEDGER_COLUMN.search(head)


def read_ledger(path: Path, text: str, model_name: str) -> tuple[list[Request], list[str]]:
    """The model's live requests in time order, and notes on what was left out."""
    records: dict[object, _Record] = {}
    rows = _json_rows(path, text) if text.lstrip().startswith(("{", "[")) else _csv_rows(path, text)
    for place, row in rows:
        try:
            records[_text(row, "request_id") or place] = _record(row)  # a refund's record replaces the first
        except ValueError as error:
            raise StartupError(f"{path}, {place}: {error}") from error
    live = [record for record in records.values() if record.is_live]
    if not live:
        raise StartupError(f"{path} has no request that generated text outside the batch tier")
    models = Counter(record.model for record in live)
    if model_name not in models and len(models) > 1:
        names = ", ".join(repr(name) for name, _ in models.most_common(_MAX_MODELS_SHOWN))
        raise StartupError(
            f"{path} has requests for several models, such as {names}, and none for {model_name!r}; choose one with "
            "--served-model-name"
        )
    own = [record for record in live if record.model == model_name or len(models) == 1]
    left_out = {
        "batch lines, failed requests, corrections or requests with no output": len(records) - len(live),
        "requests for other models": len(live) - len(own),
    }
    numbers: dict[str, int] = {}
    requests = [
        record.request._replace(tenant=numbers.setdefault(record.tenant, len(numbers))) for record in sorted(own)
    ]
    return requests, [f"Left out of the ledger: {count:,} {what}." for what, count in left_out.items() if count]


def _csv_rows(path: Path, text: str) -> Iterator[tuple[str, Row]]:
    """Lines above the header are a title. A header that comes again is another export's."""
    if not (found := _LEDGER_COLUMN.search(text)):
        raise StartupError(
            f"{path} is not a ledger, an Azure trace or a Mooncake trace, as it has no column prompt_tokens, "
            f"ContextTokens or input_length. For a ledger, {_HOW_TO_EXPORT}"
        )
    start = text.rfind("\n", 0, found.start()) + 1
    lines_above = text.count("\n", 0, start)
    if text[start:].lstrip().startswith("{"):
        raise StartupError(
            f"{path} has text above its first JSON record, which is on line {lines_above + 1}; remove it"
        )
    delimiter = max(",;\t|", key=text[start : start + _HEAD_CHARS].partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text[start:]), delimiter=delimiter, skipinitialspace=True)
    header: list[str] = []
    try:
        for cells in reader:
            place = f"line {lines_above + reader.line_num}"
            if not header or any(map(_LEDGER_COLUMN.fullmatch, cells[header.index("prompt_tokens") :][:1])):
                header = list(map(_column, cells))
                _require_columns(path, header)
            elif any(cell.strip() for cell in cells):
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise StartupError(f"{path}, {place}: it has {len(cells)} cells, but the header has {len(header)}")
                yield place, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise StartupError(f"{path}, line {lines_above + reader.line_num}: it is not valid CSV: {error}") from error


def _json_rows(path: Path, text: str) -> Iterator[tuple[str, Row]]:
    """One document after another. Each is a record, a list of them, or a page."""
    decoder = json.JSONDecoder()
    number = 0
    end = 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        try:
            document, end = decoder.raw_decode(text, space.end())
        except json.JSONDecodeError as error:
            raise StartupError(f"{path}, line {error.lineno}: it is not valid JSON: {error.msg}") from error
        listed = document.get("data", document) if isinstance(document, dict) else document
        for row in listed if isinstance(listed, list) else [listed]:
            number += 1
            if not isinstance(row, dict):
                raise StartupError(f"{path}, record {number}: it is not a JSON object")
            if "started_at" not in row:
                row = {_column(name): value for name, value in row.items()}
            if number == 1:
                _require_columns(path, list(row))
            yield f"record {number}", row


def _column(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _require_columns(path: Path, columns: list[str]) -> None:
    if "requests" in columns and "started_at" not in columns:
        raise StartupError(f"{path} has totals, and tuning needs a record for each request; {_HOW_TO_EXPORT}")
    if missing := [name for name in _NEEDED if name not in columns]:
        raise StartupError(f"{path} has no column {missing[0]}, which a ledger has; {_HOW_TO_EXPORT}")
    if twice := [name for name in (*_NEEDED, "cached_tokens") if columns.count(name) > 1]:
        raise StartupError(f"{path} has two columns named {twice[0]}")


def _record(row: Row) -> _Record:
    at_s = _time_s(_text(row, "started_at"))
    prompt, output = (_count(row, name) for name in _NEEDED[1:])
    cached = _count(row, "cached_tokens") if _text(row, "cached_tokens") else 0
    if cached > prompt:
        raise ValueError(f"cached_tokens is {cached}, which is more than its prompt_tokens of {prompt}")
    is_live = bool(prompt and output) and _text(row, "tier").lower() != "batch"
    request = Request(at_s, prompt, output, cached)
    return _Record(request, _text(row, "tenant"), _text(row, "model"), is_live)


def _text(row: Row, name: str) -> str:
    """An export puts an apostrophe before a cell that looks like a formula."""
    value = row.get(name)
    return "" if value is None else str(value).strip().removeprefix("'")


def _count(row: Row, name: str) -> int:
    if not (text := _text(row, name)):
        raise ValueError(f"{name} is empty")
    try:
        count = int(text) if text.isdecimal() and len(text) < 10 else parse_whole(text)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
    if not 0 <= count <= _MAX_TOKENS:
        raise ValueError(f"{name} is {count:,}, and must be from 0 to {_MAX_TOKENS:,}")
    return count


def _time_s(text: str) -> float:
    """With no offset it is UTC. A date that does not begin with its year could be read two ways."""
    if not text:
        raise ValueError("started_at is empty; remove any row that is not a request, such as a total")
    if parts := _YEAR_FIRST.fullmatch(text):
        year, month, day, hour, rest = parts.groups()
        spelling = f"{year}-{month:0>2}-{day:0>2}T{hour:0>2}{rest.upper().removesuffix('UTC').replace(' ', '')}"
        try:
            moment = datetime.fromisoformat(spelling)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except ValueError:
            pass
    raise ValueError(
        f"started_at is {text[:40]!r}; it needs the year first and a 24-hour time, as in 2026-11-01T09:30:00.250Z. "
        "If a spreadsheet has rewritten the times, export the ledger again"
    )
