"""Changes the ledger's tables, in transactions that take turns: each holds the lock on the state's row."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from fairlane.tenancy.records import CORRECTION, LedgerRecord
from fairlane.tenancy.store_api import LedgerUnavailable
from fairlane.tenancy.stores.postgres import schema
from fairlane.tenancy.stores.postgres.cursors import Cursor
from fairlane.tenancy.stores.postgres.database import TIMEOUT_S, Database
from fairlane.tenancy.stores.postgres.rows import COLUMNS, from_row, to_row
from fairlane.tenancy.stores.postgres.state import State, read_state

_ROWS_PER_REWIND = 5000
_CREATION_LOCK = int.from_bytes(b"fairlane")

_COLUMNS = ", ".join(COLUMNS)
# Redis deletes what has been committed, so a commit must be on disk. A replica that freezes must not keep the lock.
_BEGIN = f"""
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = {int(1000 * TIMEOUT_S)};
    SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'
"""
_HAS_TABLES = "SELECT to_regclass('fairlane_ledger_state') IS NOT NULL"
_SET_STATE = "UPDATE fairlane_ledger_state SET ledger_id = $1, cursor_ms = $2, cursor_number = $3, rows_deleted = false"
_REFUND = """
    WITH replaced AS (DELETE FROM fairlane_ledger WHERE cursor_ms = $1 AND cursor_number = $2 RETURNING *)
    INSERT INTO fairlane_ledger_refunded SELECT *, $3 FROM replaced
"""
_SET_ASIDE = """
    WITH lost AS (
        DELETE FROM fairlane_ledger WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM fairlane_ledger WHERE (cursor_ms, cursor_number) > ($1, $2)
            ORDER BY cursor_ms DESC, cursor_number DESC LIMIT $3
        )) RETURNING *
    ), kept AS (INSERT INTO fairlane_ledger_set_aside SELECT * FROM lost)
    SELECT count(*) FROM lost
"""
_UNDO_REFUNDS = f"""
    WITH undone AS (DELETE FROM fairlane_ledger_refunded WHERE refund_number > $1 RETURNING *)
    INSERT INTO fairlane_ledger SELECT {_COLUMNS} FROM undone WHERE cursor_number <= $1
"""
_HAS_ROW = "EXISTS (SELECT FROM fairlane_ledger WHERE request_id = aside.request_id)"
# A lost correction stays aside. Its entry was lost too, so its id is free, and posting it again must not double it.
_TAKE_SET_ASIDE = f"""
    DELETE FROM fairlane_ledger_set_aside AS aside WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM fairlane_ledger_set_aside AS aside WHERE outcome <> '{CORRECTION}' OR {_HAS_ROW}
        ORDER BY cursor_ms, cursor_number LIMIT $1
    )) RETURNING {_COLUMNS}, {_HAS_ROW}
"""


class Transaction:
    def __init__(self, connection: Any, state: State) -> None:
        self._connection = connection
        self.state = state

    async def append(self, records: Sequence[LedgerRecord], refunds: Mapping[Cursor, Cursor], end: Cursor) -> None:
        """Adds all that comes after the state's end, up to this one. `refunds` maps a record to its replacement."""
        rows = [to_row(record) for record in records if Cursor.parse(record.cursor) > self.state.end]
        await self._connection.copy_records_to_table("fairlane_ledger", records=rows, columns=COLUMNS)
        if replaced := [(*old, new.number) for old, new in refunds.items() if new <= end]:
            await self._connection.executemany(_REFUND, replaced)
        await self.set_state(self.state.ledger_id, end)

    async def rewind(self, ledger_id: str, end: Cursor) -> None:
        """One step towards a table that ends at this cursor. The state changes only with the last step."""
        if await self._connection.fetchval(_SET_ASIDE, *end, _ROWS_PER_REWIND) == _ROWS_PER_REWIND:
            await self._connection.execute(
                "UPDATE fairlane_ledger_state SET rows_deleted = $1", self.state.rows_deleted
            )
            return
        await self._connection.execute(_UNDO_REFUNDS, end.number)
        await self.set_state(ledger_id, end)

    async def take_set_aside(self, limit: int) -> list[tuple[LedgerRecord, bool]]:
        """The oldest, each with whether the ledger has a row for its request."""
        rows = sorted(map(tuple, await self._connection.fetch(_TAKE_SET_ASIDE, limit)), key=lambda row: row[:2])
        return [(from_row(row[:-1]), row[-1]) for row in rows]

    async def set_state(self, ledger_id: str | None, end: Cursor) -> None:
        """This also clears the mark that the transaction's own deletions have made."""
        await self._connection.execute(_SET_STATE, ledger_id, *end)
        self.state = State(ledger_id, end)

    async def durability_warnings(self) -> list[str]:
        if await self._connection.fetchval("SHOW fsync") == "on":
            return []
        return ["The database at --ledger-url has fsync off, so a crash of its machine would lose usage records"]


@asynccontextmanager
async def transaction(database: Database) -> AsyncIterator[Transaction]:
    """Creates the tables if there are none."""
    async with database.connection("moves") as connection:
        await connection.execute(_BEGIN)
        if not await connection.fetchval(_HAS_TABLES):
            await _create_tables(connection)
        await connection.execute(
            "INSERT INTO fairlane_ledger_state SELECT WHERE NOT EXISTS (SELECT FROM fairlane_ledger_state) "
            "ON CONFLICT DO NOTHING"
        )
        yield Transaction(connection, await read_state(connection, lock=True))
        await connection.execute("COMMIT")


async def _create_tables(connection: Any) -> None:
    """Replicas may start together. `to_regclass` could answer from a cache that predates the wait for the lock."""
    if (encoding := await connection.fetchval("SHOW server_encoding")) not in ("UTF8", "SQL_ASCII"):
        raise LedgerUnavailable(f"the database at --ledger-url has the encoding {encoding}; create one with UTF8")
    await connection.execute("SELECT pg_advisory_xact_lock($1)", _CREATION_LOCK)
    if not await connection.fetchval(
        "SELECT true FROM pg_tables WHERE tablename = 'fairlane_ledger_state' AND schemaname = current_schema()"
    ):
        await connection.execute(schema.CREATE)
