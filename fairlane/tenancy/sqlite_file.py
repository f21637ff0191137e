"""The SQLite file as the event loop uses it: a reader thread, and a writer thread that commits in groups."""

import asyncio
import sqlite3
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from fairlane.tenancy.store import StoreUnavailable
from fairlane.workers import Workers

RECORD_COLUMNS = (
    "request_id, tenant, key_id, model, tier, prices, outcome, prompt_tokens, cached_tokens, completion_tokens, "
    "started_ms, finished_ms"
)

# A group goes in as JSON, one statement a table. Python gives up the GIL for each row of an `executemany`, and would
# wait for a busy event loop to hand it back every time.
_PUT_LEASES = "INSERT OR REPLACE INTO leases SELECT key, value FROM json_each(?)"
_DROP_LEASES = "DELETE FROM leases WHERE request_id IN (SELECT value FROM json_each(?))"
_ADD_RECORDS = f"""
    INSERT INTO ledger ({RECORD_COLUMNS})
    SELECT {", ".join(f"json_extract(value, '$[{index}]')" for index in range(RECORD_COLUMNS.count(",") + 1))}
    FROM json_each(?) WHERE true ON CONFLICT (request_id) DO NOTHING
"""
_BUSY_TIMEOUT_S = 1

Result = TypeVar("Result")


@dataclass
class Group:
    """Writes that one commit will make."""

    leases: dict[str, Any] = field(default_factory=dict)
    records: list[Sequence[object]] = field(default_factory=list)
    ended: list[str] = field(default_factory=list)
    synced: bool = False  # it must survive a power cut, and not only the death of the process
    waiters: list[asyncio.Future[None]] = field(default_factory=list)

    def write(self, database: sqlite3.Connection) -> None:
        for statement, rows in ((_PUT_LEASES, self.leases), (_ADD_RECORDS, self.records), (_DROP_LEASES, self.ended)):
            if rows:
                database.execute(statement, [msgspec.json.encode(rows).decode()])


class SqliteFile:
    def __init__(self, path: Path) -> None:
        self.writer = sqlite3.connect(path, _BUSY_TIMEOUT_S, check_same_thread=False)
        self._reader = sqlite3.connect(path, _BUSY_TIMEOUT_S, check_same_thread=False)
        self._writing = Workers(1, "fairlane-store")
        self._reading = Workers(1, "fairlane-store")
        self._synced: bool | None = None
        self.group = Group()
        self._committing = False

    def close(self) -> None:
        self._writing.close()
        self._reading.close()
        self._reader.close()
        self.writer.close()

    async def read(self, query: str, *values: object) -> list[Any]:
        return await _run(self._reading, lambda: self._reader.execute(query, values).fetchall())

    async def transact(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        return await _run(self._writing, lambda: self._transact(work, True))

    def commit(self, *, synced: bool) -> asyncio.Future[None]:
        """Done when what is now in `group` is written. Writes that arrive during one commit share the next."""
        self.group.synced |= synced
        self.group.waiters.append(waiter := asyncio.get_running_loop().create_future())
        if not self._committing:
            self._begin_commit()
        return waiter

    def _begin_commit(self) -> None:
        group, self.group, self._committing = self.group, Group(), True
        self._writing.run(self._transact, group.write, group.synced).add_done_callback(partial(self._end_commit, group))

    def _end_commit(self, group: Group, written: asyncio.Future[None]) -> None:
        self._committing, error = False, written.exception()
        for waiter in group.waiters:
            if not waiter.cancelled():
                waiter.set_exception(StoreUnavailable(str(error))) if error else waiter.set_result(None)
        if self.group.waiters:
            self._begin_commit()

    def _transact(self, work: Callable[[sqlite3.Connection], Result], synced: bool) -> Result:
        if synced != self._synced:
            self.writer.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
            self._synced = synced
        with self.writer:
            return work(self.writer)


async def _run(thread: Workers, work: Callable[[], Result]) -> Result:
    try:
        return await thread.run(work)
    except sqlite3.Error as error:
        raise StoreUnavailable(str(error)) from error
