"""The SQLite file as the event loop uses it: reader threads, and a writer thread that does group commit."""

import asyncio
import queue
import shutil
import sqlite3
import zlib
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from fairlane.engine_api import Usage
from fairlane.executor import FairExecutor
from fairlane.tenancy.records import Lease
from fairlane.tenancy.store_api import BadCursor, StoreUnavailable
from fairlane.tenancy.stores.sqlite.file_system import is_on_network
from fairlane.tenancy.stores.sqlite.schema import BUSY_TIMEOUT_S
from fairlane.tenancy.stores.sqlite.witness import Witness, committed_in

_BILL_COLUMNS = (
    "request_id, tenant, key_id, model, tier, prices, outcome, prompt_tokens, cached_tokens, completion_tokens, "
    "started_ms, finished_ms"
)
RECORD_COLUMNS = f"{_BILL_COLUMNS}, end_user, details"

# Each statement takes all of its rows as one JSON value. `executemany` releases the GIL for each row, and would wait
# for a busy event loop to return it every time.
_PUT_LEASES = "INSERT OR REPLACE INTO leases SELECT key, value FROM json_each(?)"
_ADD_RECORDS = f"""
    INSERT INTO ledger ({RECORD_COLUMNS}, checksum)
    SELECT {", ".join(f"json_extract(value, '$[{index}]')" for index in range(RECORD_COLUMNS.count(",") + 2))}
    FROM json_each(?) WHERE true ON CONFLICT (request_id) DO NOTHING
"""
_DELETE_LEASES = "DELETE FROM leases WHERE request_id IN (SELECT value FROM json_each(?))"
_WAL_BUSY_TIMEOUT_S = 1
_READERS = 4
_END_POSITION = 10**18
_GROUP_BYTES = 128 << 10  # more than a request's admission and its record write together

Result = TypeVar("Result")


@dataclass(slots=True)
class WriteGroup:
    """The requests' writes that share one transaction."""

    leases: dict[str, tuple[Lease, Usage]] = field(default_factory=dict)  # by request id, with the usage so far
    records: list[Sequence[object]] = field(default_factory=list)  # rows of RECORD_COLUMNS
    released: list[str] = field(default_factory=list)  # request ids whose leases are deleted
    fsync: bool = False  # whether the group must survive a power cut, and not only the death of the process
    waiters: list[asyncio.Future[None]] = field(default_factory=list)
    new_records: int = 0  # once it is written: how many of its records the ledger did not have

    def write(self, connection: sqlite3.Connection) -> None:
        """The caller commits. A single statement outside a transaction commits itself.

        Deletion comes last, because a lease may be checkpointed and released in the same group.
        """
        records = [(*row, record_checksum(row)) for row in self.records]
        writes = ((_PUT_LEASES, self.leases), (_ADD_RECORDS, records), (_DELETE_LEASES, self.released))
        statements = [(statement, msgspec.json.encode(rows).decode()) for statement, rows in writes if rows]
        if (self.fsync or len(statements) > 1) and not connection.in_transaction:
            connection.execute("BEGIN IMMEDIATE")
        for statement, rows_json in statements:
            cursor = connection.execute(statement, [rows_json])
            if statement is _ADD_RECORDS:
                self.new_records = cursor.rowcount


def record_columns_in(version: int) -> str:
    """RECORD_COLUMNS, from a file of this format."""
    return RECORD_COLUMNS if version >= 3 else f"{_BILL_COLUMNS}, '', ''"


def record_checksum(row: Sequence[object]) -> int:
    """Of a row of RECORD_COLUMNS. Empty columns at its end do not count, so adding a column changes no checksum."""
    return zlib.crc32("\0".join(map(str, row)).rstrip("\0").encode())


class Database:
    def __init__(self, path: Path) -> None:
        self.folder = path.parent
        self._has_wal = not is_on_network(path)
        timeout_s = _WAL_BUSY_TIMEOUT_S if self._has_wal else BUSY_TIMEOUT_S
        self.writer = sqlite3.connect(path, timeout_s, isolation_level=None, check_same_thread=False)
        self._readers: queue.SimpleQueue[sqlite3.Connection] = queue.SimpleQueue()  # the idle connections
        for _ in range(_READERS + 1):
            self._readers.put(sqlite3.connect(path, timeout_s, check_same_thread=False))
        self._write_thread = ThreadPoolExecutor(1, "fairlane-store")
        self._tenant_read_threads = FairExecutor("fairlane-store-usage", threads=_READERS, threads_per_tenant=1)
        if self._has_wal:
            self._read_thread = ThreadPoolExecutor(1, "fairlane-store-reader")
        else:
            # With a rollback journal, readers block writers, and a power cut during a write without fsync could
            # corrupt the file.
            self._read_thread = self._write_thread
            self.writer.execute("PRAGMA synchronous = EXTRA")
        self._fsync: bool | None = None  # the writer's current setting
        self._witness: Witness | None = None
        self._committing = False
        self._write_failed = False  # since the last probe that passed
        self.pending = WriteGroup()

    def close(self) -> None:
        """Waits for the reads and transactions that have been submitted."""
        self._tenant_read_threads.close()
        self._write_thread.shutdown()
        self._read_thread.shutdown()
        while not self._readers.empty():
            self._readers.get().close()
        self.writer.close()
        if self._witness:
            self._witness.close()

    def start_witness(self) -> None:
        """For the process that has the folder's lock."""
        self._witness = Witness(self.folder, committed_in(self.writer))

    def write_now(self, group: WriteGroup | None = None) -> None:
        """For startup: blocks until the group, and every earlier commit, is durable."""
        self._write_group(replace(group or WriteGroup(), fsync=True))

    async def on_write_thread(self, work: Callable[[], Result]) -> Result:
        return await _run(self._write_thread, work)

    async def read(self, query: str, *values: object) -> list[Any]:
        """For a look-up, which a request may be waiting for."""
        return await _run(self._read_thread, partial(self._read, tuple, query, values))

    async def read_for(self, tenant: str, parse: Callable[[Any], Result], query: str, *values: object) -> list[Result]:
        """For a query that may be long. A tenant's queries run one at a time, and tenants share the threads fairly."""
        read = partial(self._read, parse, query, values)
        if self._has_wal:
            return await _result_of(self._tenant_read_threads.run(tenant, read))
        return await _result_of(self._tenant_read_threads.run(tenant, lambda: self._write_thread.submit(read).result()))

    async def transact(
        self,
        work: Callable[[sqlite3.Connection], Result],
        *,
        fsync: bool = True,
        new_records: Callable[[], int] = lambda: 0,
    ) -> Result:
        """`work` begins its own transaction, which is then committed, or rolled back if `work` raises."""
        return await _run(self._write_thread, partial(self._transact, work, fsync=fsync, new_records=new_records))

    async def probe(self) -> None:
        """Raises StoreUnavailable unless a request's writes would succeed."""
        await _run(self._write_thread, self._probe)

    def commit(self, *, fsync: bool) -> asyncio.Future[None]:
        """Resolves when `pending` is written. Writes that arrive during one commit share the next."""
        waiter = asyncio.get_running_loop().create_future()
        self.pending.waiters.append(waiter)
        self.pending.fsync |= fsync
        if not self._committing:
            self._begin_commit()
        return waiter

    def _read(self, parse: Callable[[Any], Result], query: str, values: Sequence[object]) -> list[Result]:
        """SQLite releases the GIL for each row, so parsing row by row never holds it for long."""
        connection = self._readers.get()
        try:
            return list(map(parse, connection.execute(query, values)))
        finally:
            self._readers.put(connection)

    def _begin_commit(self) -> None:
        group = self.pending
        self.pending = WriteGroup()
        self._committing = True
        written = asyncio.get_running_loop().run_in_executor(self._write_thread, self._write_group, group)
        written.add_done_callback(partial(self._end_commit, group))

    def _end_commit(self, group: WriteGroup, written: asyncio.Future[None]) -> None:
        self._committing = False
        error = written.exception()
        for waiter in group.waiters:
            if waiter.cancelled():
                continue
            if error:
                waiter.set_exception(StoreUnavailable(str(error)))
            else:
                waiter.set_result(None)
        if self.pending.waiters:
            self._begin_commit()

    def _write_group(self, group: WriteGroup) -> None:
        self._transact(group.write, fsync=group.fsync, new_records=lambda: group.new_records)

    def _transact(
        self, work: Callable[[sqlite3.Connection], Result], *, fsync: bool, new_records: Callable[[], int] = lambda: 0
    ) -> Result:
        if self._has_wal and fsync != self._fsync:
            self.writer.execute(f"PRAGMA synchronous = {'FULL' if fsync else 'NORMAL'}")
            self._fsync = fsync
        try:
            with self.writer:
                result = work(self.writer)
                witness = self._witness if fsync and self.writer.in_transaction else None
                if witness:
                    self.writer.execute("UPDATE commits SET count = count + 1")
        except sqlite3.Error:
            self._write_failed = True
            raise
        if witness:
            witness.add_commit(new_records())
        return result

    def _probe(self) -> None:
        """Writes one page. A full disk may have room for that, so after a failure it writes as much as a request."""
        disk = shutil.disk_usage(self.folder)
        size_bytes = _GROUP_BYTES if self._write_failed or disk.free < _GROUP_BYTES else 0

        def write_and_delete(connection: sqlite3.Connection) -> None:
            connection.execute("BEGIN IMMEDIATE")
            connection.execute("INSERT INTO leases VALUES ('', zeroblob(?))", [size_bytes])
            connection.execute("DELETE FROM leases WHERE request_id = ''")

        self._transact(write_and_delete, fsync=False)
        self._write_failed = False


def cursor_range(cursor: str | None, newest_first: bool) -> tuple[int, int]:
    """The positions between which the rows after a pagination cursor lie. A cursor is a `position`, in decimal."""
    if cursor is not None and not (cursor.isascii() and cursor.isdigit() and len(cursor) <= 18):
        raise BadCursor
    return (0, int(cursor or _END_POSITION)) if newest_first else (int(cursor or 0), _END_POSITION)


async def _run(thread: ThreadPoolExecutor, work: Callable[[], Result]) -> Result:
    return await _result_of(asyncio.get_running_loop().run_in_executor(thread, work))


async def _result_of(call: Awaitable[Result]) -> Result:
    try:
        return await call
    except (sqlite3.Error, OSError) as error:
        raise StoreUnavailable(str(error)) from error
