"""The default store: one SQLite file in the data folder, used from threads of its own."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import astuple
from pathlib import Path
from typing import Any, TypeVar

import filelock

from fairlane.errors import StartupError
from fairlane.tenancy.records import Key, LedgerRecord, Tenant, UsageTotals
from fairlane.tenancy.schema import migrate
from fairlane.tenancy.store import StoreUnavailable

FILE_NAME = "fairlane.db"

_LIVE_KEYS = "SELECT id, tenant, secret_hash, name, created_at, expires_at FROM keys WHERE revoked_at IS NULL"
_ADD_RECORD = """
    INSERT INTO ledger (request_id, tenant, key_id, model, outcome, prompt_tokens, cached_tokens, completion_tokens,
        started_at, finished_at)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (request_id) DO NOTHING
"""
_SUM_USAGE = """
    SELECT count(*), coalesce(sum(prompt_tokens), 0), coalesce(sum(cached_tokens), 0),
        coalesce(sum(completion_tokens), 0)
    FROM ledger WHERE tenant = ?
"""

Result = TypeVar("Result")


class _Connection:
    """A connection, and the one thread that uses it."""

    def __init__(self, path: Path) -> None:
        self.database = sqlite3.connect(path, check_same_thread=False)
        self.database.executescript("PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON")
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="fairlane-store")

    async def run(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        """Runs `work` as one transaction."""

        def transact() -> Result:
            with self.database:
                return work(self.database)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, transact)
        except sqlite3.Error as error:
            raise StoreUnavailable(str(error)) from error

    def close(self) -> None:
        self._thread.shutdown()
        self.database.close()


class SqliteStore:
    """The folder is locked against a second server, so keys can be looked up in memory."""

    def __init__(self, folder: Path) -> None:
        path = folder / FILE_NAME
        with ExitStack() as resources:
            try:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                resources.enter_context(filelock.FileLock(folder / "lock", blocking=False, thread_local=False))
                migrate(path)
                self._writer = _Connection(path)
                resources.callback(self._writer.close)
                self._reader = _Connection(path)  # so that a long usage query delays no reply
                resources.callback(self._reader.close)
                keys = [Key(*row) for row in self._reader.database.execute(_LIVE_KEYS)]
            except filelock.Timeout as error:
                raise StartupError(f"another server is using {folder}; stop it or choose another --data-dir") from error
            except (OSError, sqlite3.Error) as error:
                raise StartupError(f"cannot open {path}: {error}; check --data-dir") from error
            self._resources = resources.pop_all()
        self._keys = {key.secret_hash: key for key in keys}
        self._unwritten: list[LedgerRecord] = []
        self._next_commit: asyncio.Task[None] | None = None
        self._committing = asyncio.Lock()

    def close(self) -> None:
        self._resources.close()

    async def add_tenant(self, tenant: Tenant) -> bool:
        return await self._write("INSERT INTO tenants VALUES (?, ?) ON CONFLICT (id) DO NOTHING", astuple(tenant))

    async def tenant(self, tenant_id: str) -> Tenant | None:
        rows = await self._read("SELECT id, created_at FROM tenants WHERE id = ?", tenant_id)
        return Tenant(*rows[0]) if rows else None

    async def tenants(self) -> list[Tenant]:
        return [Tenant(*row) for row in await self._read("SELECT id, created_at FROM tenants ORDER BY id")]

    async def add_key(self, key: Key) -> None:
        await self._write("INSERT INTO keys VALUES (?, ?, ?, ?, ?, ?, NULL)", astuple(key))
        self._keys[key.secret_hash] = key

    async def key(self, secret_hash: str) -> Key | None:
        return self._keys.get(secret_hash)

    async def keys(self, tenant_id: str) -> list[Key]:
        return [key for key in self._keys.values() if key.tenant == tenant_id]

    async def revoke_key(self, tenant_id: str, key_id: str) -> bool:
        key = next((key for key in await self.keys(tenant_id) if key.id == key_id), None)
        if key:
            await self._write("UPDATE keys SET revoked_at = ? WHERE id = ?", (int(time.time()), key_id))
            self._keys.pop(key.secret_hash, None)
        return key is not None

    async def record(self, record: LedgerRecord) -> None:
        """Records that arrive during one commit share the next."""
        self._unwritten.append(record)
        self._next_commit = self._next_commit or asyncio.create_task(self._commit())
        await asyncio.shield(self._next_commit)

    async def usage(self, tenant_id: str) -> UsageTotals:
        return UsageTotals(*(await self._read(_SUM_USAGE, tenant_id))[0])

    async def setting(self, name: str) -> str | None:
        rows = await self._read("SELECT value FROM settings WHERE name = ?", name)
        return rows[0][0] if rows else None

    async def put_setting(self, name: str, value: str) -> None:
        await self._write("INSERT OR REPLACE INTO settings VALUES (?, ?)", (name, value))

    async def _commit(self) -> None:
        async with self._committing:
            records, self._unwritten, self._next_commit = self._unwritten, [], None
            rows = [
                (r.request_id, r.tenant, r.key_id, r.model, r.outcome, *astuple(r.usage), r.started_at, r.finished_at)
                for r in records
            ]
            await self._writer.run(lambda database: database.executemany(_ADD_RECORD, rows).rowcount)

    async def _write(self, statement: str, values: Sequence[object]) -> bool:
        return await self._writer.run(lambda database: database.execute(statement, values).rowcount > 0)

    async def _read(self, query: str, *values: object) -> list[Any]:
        return await self._reader.run(lambda database: database.execute(query, values).fetchall())
