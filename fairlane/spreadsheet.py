"""CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

_AMOUNT_COLUMNS = ("amount", "cost")  # they hold decimal strings, which must stay numbers when they are negative
_NEGATIVE = re.compile(r"-[0-9]+(\.[0-9]+)?")


def csv_lines(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> Iterator[str]:
    yield _line(map(_as_text, columns))
    for row in rows:
        yield _line(_cell(name, row.get(name)) for name in columns)


def _line(cells: Iterable[object]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(cells)
    return line.getvalue()


def _cell(column: str, value: object) -> object:
    return value if column in _AMOUNT_COLUMNS and _NEGATIVE.fullmatch(str(value)) else _as_text(value)


def _as_text(value: object) -> object:
    """A spreadsheet evaluates a cell that begins like a formula, unless an apostrophe comes first."""
    is_formula = isinstance(value, str) and (value.startswith(("\t", "\r")) or value.lstrip().startswith(tuple("=+-@")))
    return f"'{value}" if is_formula else value
