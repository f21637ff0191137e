"""Replies that are lists of rows: pages of JSON, and CSV."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from fairlane.gateway.errors import invalid
from fairlane.gateway.http.routing import query_choice, query_limit
from fairlane.spreadsheet import csv_lines
from fairlane.tenancy.reports import Row, in_slices
from fairlane.tenancy.store_api import BadCursor

MAX_PAGE_ROWS = 1000


def wants_csv(request: Request) -> bool:
    return query_choice(request, "format", ("json", "csv")) == "csv"


def wants_newest_first(request: Request) -> bool:
    return query_choice(request, "order", ("asc", "desc")) == "desc"


async def csv_response(columns: Sequence[str], rows: Iterable[Row], headers: dict[str, str] | None = None) -> Response:
    pieces = ["".join(lines) async for lines in in_slices(csv_lines(columns, rows))]
    return Response("".join(pieces), headers=headers, media_type="text/csv")


async def encoded(rows: Iterable[object]) -> list[msgspec.Raw]:
    return [msgspec.Raw(msgspec.json.encode(row)) async for some in in_slices(rows) for row in some]


@contextmanager
def paging(request: Request) -> Iterator[tuple[str | None, int]]:
    """Gives the query's cursor and limit, and turns the store's refusal of the cursor into a 400."""
    try:
        yield request.query_params.get("after") or None, query_limit(request, MAX_PAGE_ROWS, MAX_PAGE_ROWS)
    except BadCursor as error:
        raise invalid("after", "after must be a cursor from an earlier page.") from error


def page_of(rows: list[Row], after: str | None, limit: int) -> Row:
    return {
        "object": "list",
        "data": rows,
        "next": rows[-1]["cursor"] if rows else after,
        "has_more": len(rows) == limit,
    }
