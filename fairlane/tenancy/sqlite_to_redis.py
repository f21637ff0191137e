"""Copies a SQLite data folder into Redis. Until the copy is verified, a marker key stops any server from using it."""

import sqlite3
import sys
from contextlib import AsyncExitStack, aclosing, closing
from pathlib import Path
from typing import Any, NamedTuple

import redis

from fairlane.errors import StartupError
from fairlane.tenancy import reports
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.documents import audit_entry
from fairlane.tenancy.records import Tenant
from fairlane.tenancy.store_api import TENANT, Selection, Store, StoreUnavailable
from fairlane.tenancy.stores.redis.address import blocking_client
from fairlane.tenancy.stores.redis.directory import TENANT_IDS_KEY, documents_key
from fairlane.tenancy.stores.redis.schema import FORMAT_KEY, MOVES_KEY, MOVING_KEY, PREFIX
from fairlane.tenancy.stores.redis.store import LEDGER_IN_REDIS, LedgerOptions, RedisStore
from fairlane.tenancy.stores.sqlite.data_folder import mark_moved, require_not_moved
from fairlane.tenancy.stores.sqlite.database import RECORD_COLUMNS
from fairlane.tenancy.stores.sqlite.integrity import has_store
from fairlane.tenancy.stores.sqlite.ledger import parse_record
from fairlane.tenancy.stores.sqlite.schema import FILE_NAME
from fairlane.tenancy.stores.sqlite.store import SqliteStore
from fairlane.tenancy.webhooks import Webhooks

_ITEMS_PER_CALL = 500
_MOVING = "1"  # a restore sets MOVING_KEY to another value


class Moved(NamedTuple):
    tenants: int
    records: int
    last_cursor: str | None


async def move(
    folder: Path, url: str, *, accept_data_loss: bool = False, ledger: LedgerOptions = LEDGER_IN_REDIS
) -> Moved:
    """The folder keeps its data, marked as moved. Opening it locks servers out, and settles a crash's leases."""
    if not has_store(folder):
        raise StartupError(f"{folder / FILE_NAME} does not exist; check --data-dir")
    try:
        async with AsyncExitStack() as resources:
            source = await resources.enter_async_context(aclosing(SqliteStore(folder, moving=True)))
            target = await resources.enter_async_context(
                aclosing(RedisStore(url, moving=True, accept_data_loss=accept_data_loss, ledger=ledger))
            )
            connection = resources.enter_context(closing(sqlite3.connect(folder / FILE_NAME)))
            client: Any = resources.enter_context(blocking_client(url, decode_responses=True))
            if client.get(MOVING_KEY) != _MOVING:
                _require_empty(client)
                require_not_moved(folder)
            _begin(client)
            if target.mover:
                await target.mover.align()
            _copy_directory(connection, client)
            records = await _copy_ledger(connection, target)
            await _copy_outbox(source, target)
            tenants = await Directory(source.directory).tenants()
            for tenant in tenants:
                await _verify(tenant, source, target)
            last = await target.ledger.records(None, None, 1, Selection(newest_first=True))
            mark_moved(folder)
            client.delete(MOVING_KEY)
            return Moved(len(tenants), records, last[0].cursor if last else None)
    except (StoreUnavailable, redis.RedisError, sqlite3.Error) as error:
        raise StartupError(f"the move failed, and can be run again: {error}") from error


def _data_keys(client: Any) -> list[str]:
    return [key for key in client.scan_iter(PREFIX + "*", 1000) if key not in (FORMAT_KEY, MOVING_KEY)]


def _require_empty(client: Any) -> None:
    if _data_keys(client):
        raise StartupError("this Redis has Fairlane's data already; give an empty one, or another database number")


def _begin(client: Any) -> None:
    """Sets the marker, and deletes what an unfinished move left, but for the id by which PostgreSQL knows it."""
    found = [key for key in _data_keys(client) if key != MOVES_KEY]
    client.set(MOVING_KEY, _MOVING)
    client.hdel(MOVES_KEY, "offered", "moved")
    for first in range(0, len(found), _ITEMS_PER_CALL):
        client.delete(*found[first : first + _ITEMS_PER_CALL])


def _copy_directory(connection: sqlite3.Connection, client: Any) -> None:
    pipeline = client.pipeline(transaction=False)
    for kind, name, body in connection.execute("SELECT kind, name, body FROM documents"):
        pipeline.hset(documents_key(kind), name, body)
        if kind == TENANT:
            pipeline.zadd(TENANT_IDS_KEY, {name: 0})
    entries = [entry for (entry,) in connection.execute("SELECT entry FROM audit ORDER BY position")]
    for entry in (*entries, audit_entry("move_to_redis", None, {})):
        pipeline.xadd(PREFIX + "audit", {"entry": entry})
    pipeline.execute()


async def _copy_ledger(connection: sqlite3.Connection, target: RedisStore) -> int:
    """With a --ledger-url the records only pass through Redis. Returns their number."""
    rows = connection.execute(f"SELECT position, {RECORD_COLUMNS} FROM ledger ORDER BY finished_ms, position")
    count = 0
    while some_rows := rows.fetchmany(_ITEMS_PER_CALL):
        await target.ledger.import_records(list(map(parse_record, some_rows)))
        count += len(some_rows)
        if target.mover:
            await target.mover.drain()
    if target.mover:
        await target.mover.finish()
    return count


async def _copy_outbox(source: Store, target: Store) -> None:
    for webhook in await Webhooks(source.directory).all():
        async for messages in reports.in_slices(await source.outbox.latest(webhook.id, sys.maxsize)):
            await target.outbox.add(webhook.id, messages, None)


async def _verify(tenant: Tenant, source: Store, target: Store) -> None:
    groupings = (("hour", "key", "model", "tier", "outcome"), ("day", "user"))
    original = [await reports.usage(source.ledger, tenant.id, group_by=groups) for groups in groupings]
    copied = [await reports.usage(target.ledger, tenant.id, group_by=groups) for groups in groupings]
    if copied != original or await Directory(target.directory).tenant(tenant.id) != tenant:
        raise StartupError(f"the copy of tenant {tenant.id} differs from the original; run the move again")
