"""Reads the records that have left Redis. Each read also checks that the database has them all."""

from collections.abc import AsyncIterator
from typing import Any

from fairlane.tenancy.periods import HOUR_MS
from fairlane.tenancy.records import Counts, Labels, LedgerRecord, Rollup
from fairlane.tenancy.store_api import Selection
from fairlane.tenancy.stores.postgres.cursors import MAX_PART, START, Cursor, Moved
from fairlane.tenancy.stores.postgres.database import Database, Lane
from fairlane.tenancy.stores.postgres.rows import COLUMNS, escape, from_row, unescape
from fairlane.tenancy.stores.postgres.state import read_state

_ROWS_PER_SUM = 20_000
_ROWS_PER_READ = 1000

_COLUMNS = ", ".join(COLUMNS)
_FINISHED_MS = "(extract(epoch FROM finished_at) * 1000)::bigint"
# BETWEEN repeats the comparisons of rows, which alone would not end an index scan.
_IN_RANGE = """
    cursor_ms BETWEEN $1 AND $3 AND (cursor_ms, cursor_number) > ($1, $2) AND (cursor_ms, cursor_number) <= ($3, $4)
"""
_SELECTED = f"{_IN_RANGE} AND cursor_number <> ALL($5) AND {_FINISHED_MS} >= $6 AND {_FINISHED_MS} < $7"
# The planner underrates how many rows match, and would read and sort a tenant's whole history for one page. Only the
# tenant's index gives an order that begins with the tenant, and `= ANY` keeps that from being dropped as a constant.
_BEGIN_ORDERED_SCAN = "BEGIN READ ONLY; SET LOCAL enable_sort = off; SET LOCAL jit = off"
_FIND = f"SELECT {_COLUMNS} FROM fairlane_ledger WHERE request_id = $1"
_END_OF_PAGE = f"""
    SELECT cursor_ms, cursor_number FROM fairlane_ledger WHERE {_IN_RANGE} AND tenant = ANY($5)
    ORDER BY tenant, cursor_ms, cursor_number OFFSET $6 LIMIT 1
"""
_SUMS = f"""
    SELECT {_FINISHED_MS} / {HOUR_MS} * {HOUR_MS}, key_id, model, tier, prices, outcome,
        CASE WHEN $9 THEN coalesce(end_user, '') ELSE '' END,
        count(*), sum(prompt_tokens)::bigint, sum(cached_tokens)::bigint, sum(completion_tokens)::bigint
    FROM fairlane_ledger WHERE {_SELECTED} AND tenant = $8 AND ({_FINISHED_MS} < cursor_ms) = $10
    GROUP BY 1, 2, 3, 4, 5, 6, 7
"""


class PostgresReader:
    """A range of cursors leaves out `after`, and includes `last`."""

    def __init__(self, database: Database, *, accept_data_loss: bool) -> None:
        self._database = database
        self._accept_data_loss = accept_data_loss

    async def verify(self, moved: Moved) -> None:
        await self._fetch(moved, "look-ups", "SELECT")

    async def find(self, moved: Moved, request_id: str) -> LedgerRecord | None:
        rows = await self._fetch(moved, "look-ups", _FIND, escape(request_id))
        return from_row(max(map(tuple, rows))) if rows else None

    async def records(
        self, moved: Moved, tenant: str | None, after: Cursor, last: Cursor, limit: int, selection: Selection
    ) -> list[LedgerRecord]:
        order = "DESC" if selection.newest_first else "ASC"
        of_tenant = [] if tenant is None else [[escape(tenant)]]
        narrowed = f"AND tenant = ANY($9) ORDER BY tenant {order}," if of_tenant else "ORDER BY"
        query = f"""
            SELECT {_COLUMNS} FROM fairlane_ledger WHERE {_SELECTED}
            {narrowed} cursor_ms {order}, cursor_number {order} LIMIT $8
        """
        arguments = (*after, *last, moved.refunded, selection.start_ms, selection.end_ms, limit, *of_tenant)
        return list(map(from_row, await self._fetch(moved, "reports", query, *arguments)))

    async def sums(
        self, moved: Moved, tenant: str, after: Cursor, last: Cursor, times_ms: range, *, by_user: bool, backdated: bool
    ) -> AsyncIterator[list[Rollup]]:
        """By hour, a page at a time, so that no query takes long. A backdated record finished before its cursor."""
        tenant = escape(tenant)
        while after < last:
            ends = await self._fetch(moved, "reports", _END_OF_PAGE, *after, *last, [tenant], _ROWS_PER_SUM)
            end = Cursor(*ends[0]) if ends else last
            selected = (*after, *end, moved.refunded, times_ms.start, times_ms.stop, tenant)
            yield list(map(_parse_rollup, await self._fetch(moved, "reports", _SUMS, *selected, by_user, backdated)))
            after = end

    async def strays(self, moved: Moved) -> AsyncIterator[list[LedgerRecord]]:
        """The records that Redis may have lost: those beyond what it has moved, and those that were set aside."""
        for table, after in (("fairlane_ledger", moved.end), ("fairlane_ledger_set_aside", START)):
            query = f"SELECT {_COLUMNS} FROM {table} WHERE {_IN_RANGE} ORDER BY 1, 2 LIMIT {_ROWS_PER_READ}"
            while True:
                async with self._database.connection("reports") as connection:
                    rows = await connection.fetch(query, *after, MAX_PART, MAX_PART)
                if not rows:
                    break
                yield list(map(from_row, rows))
                after = Cursor(*rows[-1][:2])

    async def _fetch(self, moved: Moved, lane: Lane, query: str, *arguments: object) -> list[Any]:
        """The check comes second, so that it sees whatever had happened to the rows."""
        async with self._database.connection(lane) as connection:
            if lane == "reports":
                await connection.execute(_BEGIN_ORDERED_SCAN)
            rows: list[Any] = await connection.fetch(query, *arguments)
            if lane == "reports":
                await connection.execute("COMMIT")
            state = await read_state(connection)
        state.require_own(moved)
        if not self._accept_data_loss:
            state.require_whole(moved)
        return rows


def _parse_rollup(row: Any) -> Rollup:
    *labels, outcome, user = map(unescape, row[1:7])
    return Rollup(row[0], Labels(*labels), outcome, Counts(*row[7:]), user)
