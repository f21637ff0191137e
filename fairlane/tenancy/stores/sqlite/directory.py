"""Documents and the audit log in SQLite.

What every request reads is cached in memory: tenants that are not deleted, their keys, and what their limits and prices
come from. A key that is not in the cache is unknown, so a flood of wrong keys reads nothing from the disk.
"""

import asyncio
import sqlite3
from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from fairlane.tenancy.documents import decode
from fairlane.tenancy.plans import Plan, on_plan
from fairlane.tenancy.records import NO_LIMITS, Budget, Credited, Limits, Tenant
from fairlane.tenancy.store_api import BUDGET, CREDITED, KEY, PLAN, PRICING, TENANT, Change
from fairlane.tenancy.stores.sqlite.change_log import ChangeLog, DirectoryCopy, write_change_log
from fairlane.tenancy.stores.sqlite.database import Database, WriteGroup, cursor_range

_CACHED_WHOLE = (PLAN, BUDGET, CREDITED, PRICING)
_GET = "SELECT body FROM documents WHERE kind = ? AND name = ?"
_SCAN = "SELECT name, body FROM documents WHERE kind = ?"
_KEY_HASHES = "SELECT body FROM documents WHERE kind = 'keys-of:' || ?"
_LIVE_KEYS = f"""
    SELECT name, body FROM documents WHERE kind = '{KEY}' AND name NOT IN (
        SELECT keys.body FROM documents AS tenants JOIN documents AS keys ON keys.kind = 'keys-of:' || tenants.name
        WHERE tenants.kind = '{TENANT}' AND json_extract(tenants.body, '$.deleted')
    )
"""


class SqliteDirectory:
    def __init__(self, database: Database, change_log: ChangeLog) -> None:
        self._database = database
        self._change_log = change_log
        self._keys: dict[str, str] = {}
        self._tenant_bodies: dict[str, str] = {}
        self._tenants: dict[str, Tenant] = {}  # decoded for the meter
        self._others: dict[str, dict[str, str]] = {kind: {} for kind in _CACHED_WHOLE}
        self.on_delete: Callable[[str], None] = lambda tenant: None

    def load_cache(self) -> None:
        for name, body in self._database.writer.execute(_SCAN, [TENANT]):
            self._cache_tenant(name, body)
        self._keys = dict(self._database.writer.execute(_LIVE_KEYS))
        self._others = {kind: dict(self._database.writer.execute(_SCAN, [kind])) for kind in _CACHED_WHOLE}

    def tenant_in_force(self, tenant_id: str) -> Tenant | None:
        """With its plan's settings. None if it is deleted."""
        tenant = self._tenants.get(tenant_id)
        return on_plan(tenant, decode(self._others[PLAN].get(tenant.plan), Plan)) if tenant and tenant.plan else tenant

    def budgets_of(self, key_id: str | None) -> dict[str, Limits]:
        """By key id, the limits of this key and of each that it counts against."""
        found = {}
        while key_id:
            budget = decode(self._others[BUDGET].get(key_id), Budget)
            found[key_id] = budget.limits if budget else NO_LIMITS
            key_id = budget.parent if budget else None
        return found

    def credited(self, tenant_id: str) -> Credited:
        return decode(self._others[CREDITED].get(tenant_id), Credited) or Credited()

    def rewrite_change_log(self) -> None:
        """For startup. The write lock keeps another process from logging a newer change in the old file."""
        with self._database.writer as connection:
            connection.execute("BEGIN IMMEDIATE")
            write_change_log(self._database.folder, DirectoryCopy.of(connection))

    async def flush_change_log(self) -> None:
        await self._database.on_write_thread(self._change_log.flush)

    async def get(self, kind: str, name: str) -> str | None:
        """Other kinds are not cached, so that `fairlane keys reset-admin` can change them while the server runs."""
        if kind == KEY:
            return self._keys.get(name)
        if kind in self._others:
            return self._others[kind].get(name)
        if kind == TENANT and name in self._tenant_bodies:
            return self._tenant_bodies[name]
        rows = await self._database.read(_GET, kind, name)
        return rows[0][0] if rows else None

    async def get_many(self, documents: Sequence[tuple[str, str]]) -> list[str | None]:
        return [await self.get(kind, name) for kind, name in documents]

    get_recent = get_many

    async def tenant_page(self, after: str, limit: int) -> list[str]:
        query = f"{_SCAN} AND name > ? ORDER BY name LIMIT ?"
        return await self._database.read_for("/tenants", lambda row: str(row[1]), query, TENANT, after, limit)

    async def scan(self, kind: str) -> list[str]:
        return await self._database.read_for(f"/{kind}", lambda row: str(row[1]), _SCAN, kind)

    async def swap(self, changes: Sequence[Change], audit_entry: str, records: Sequence[Sequence[object]] = ()) -> bool:
        """Shielded, so that a caller's cancellation cannot leave the cache or the change log behind the file.

        The same transaction adds `records` to the ledger.
        """
        return await asyncio.shield(self._swap(changes, audit_entry, WriteGroup(records=list(records))))

    async def audit_log(self, after: str | None, limit: int, newest_first: bool = False) -> list[tuple[str, str]]:
        order = "DESC" if newest_first else "ASC"
        query = f"SELECT position, entry FROM audit WHERE position > ? AND position < ? ORDER BY 1 {order} LIMIT ?"
        rows = await self._database.read(query, *cursor_range(after, newest_first), limit)
        return [(str(position), entry) for position, entry in rows]

    async def audit_end(self) -> str | None:
        ((position,),) = await self._database.read("SELECT max(position) FROM audit")
        return None if position is None else str(position)

    async def _swap(self, changes: Sequence[Change], audit_entry: str, group: WriteGroup) -> bool:
        rows = [(change.kind, change.name, change.new) for change in changes]
        dead_keys: list[str] = []

        def compare_and_swap(connection: sqlite3.Connection) -> int | None:
            """Returns the audit entry's position."""
            connection.execute("BEGIN IMMEDIATE")
            for change in changes:
                row = connection.execute(_GET, (change.kind, change.name)).fetchone()
                if (row[0] if row else None) != change.old:
                    return None
            connection.executemany("REPLACE INTO documents VALUES (?, ?, ?)", rows)
            for kind, name, body in rows:
                if kind == TENANT and msgspec.json.decode(body, type=Tenant).deleted:
                    dead_keys.extend(secret_hash for (secret_hash,) in connection.execute(_KEY_HASHES, [name]))
            group.write(connection)
            return connection.execute("INSERT INTO audit (entry) VALUES (?)", [audit_entry]).lastrowid

        position = await self._database.transact(compare_and_swap, new_records=lambda: group.new_records)
        if position is None:
            return False
        for kind, name, body in rows:
            if kind == TENANT:
                self._cache_tenant(name, body)
            elif kind == KEY:
                self._keys[name] = body
            elif kind in self._others:
                self._others[kind][name] = body
        for secret_hash in dead_keys:
            self._keys.pop(secret_hash, None)
        await self._database.on_write_thread(partial(self._change_log.append, position, audit_entry, rows))
        return True

    def _cache_tenant(self, name: str, body: str) -> None:
        tenant = msgspec.json.decode(body, type=Tenant)
        if not tenant.deleted:
            self._tenant_bodies[name] = body
            self._tenants[name] = tenant
        elif self._tenants.pop(name, None):
            del self._tenant_bodies[name]
            self.on_delete(name)
