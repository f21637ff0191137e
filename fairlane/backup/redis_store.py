"""Backs up and restores a store in Redis, by way of a SQLite copy of it.

A restore only adds to Redis what the merged copy has beyond it, so one that is killed loses nothing. Records
reach a --ledger-url as they always do, through Redis.
"""

import asyncio
import itertools
import sqlite3
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import redis

from fairlane.backup import ledger_merge, tenant_files
from fairlane.backup.archive import open_backup, write_archive
from fairlane.backup.rebuild import rebuild
from fairlane.backup.report import Report
from fairlane.backup.salvage import read_intact
from fairlane.batches.folder import check_usable
from fairlane.config import Settings
from fairlane.engine_api import Usage
from fairlane.errors import StartupError
from fairlane.tenancy.documents import audit_entry
from fairlane.tenancy.periods import END_OF_TIME_MS, HOUR_MS
from fairlane.tenancy.records import CORRECTION, Labels, LedgerRecord
from fairlane.tenancy.store_api import Change, StoreUnavailable
from fairlane.tenancy.store_factory import ledger_options
from fairlane.tenancy.stores.redis import checks
from fairlane.tenancy.stores.redis.address import blocking_client
from fairlane.tenancy.stores.redis.directory import documents_key
from fairlane.tenancy.stores.redis.schema import MOVING_KEY, PREFIX
from fairlane.tenancy.stores.redis.store import RedisStore
from fairlane.tenancy.stores.redis.watermark import Watermark
from fairlane.tenancy.stores.sqlite.change_log import DirectoryCopy
from fairlane.tenancy.stores.sqlite.data_folder import create_database
from fairlane.tenancy.stores.sqlite.database import RECORD_COLUMNS
from fairlane.tenancy.stores.sqlite.ledger import parse_record, record_row
from fairlane.tenancy.stores.sqlite.schema import FILE_NAME, connect_briefly

_ITEMS_PER_CALL = 500
_RESTORING = "restore"  # the value of MOVING_KEY, which keeps servers out

_Group = tuple[int, Labels, str]  # of one tenant's records: their hour's start, labels and outcome


def backup(url: str, settings: Settings, target: Path) -> None:
    """Servers may be running. A Redis that does not sync its writes is worth backing up all the more."""

    async def copy_store(path: Path) -> None:
        async with _connected(url, accept_data_loss=True, ledger=ledger_options(settings)) as (store, client):
            checks.require_no_loss(client, Watermark(url, settings.files_folder))
            if not client.exists(PREFIX + "audit"):
                raise StartupError("this Redis has no data of Fairlane's; check --redis-url")
            await _copy_to_sqlite(store, client, path)

    write_archive(target, settings.files_folder, lambda path: asyncio.run(copy_store(path)))


async def restore(source: Path, url: str, settings: Settings, accept: Callable[[Report], None]) -> None:
    """`accept` raises to leave everything as it is."""
    files_root = settings.files_folder
    check_usable(files_root)
    options = {"moving": True, "ledger": ledger_options(settings)._replace(accept_data_loss=True)}
    with TemporaryDirectory() as scratch, open_backup(source, merged := Path(scratch, FILE_NAME)) as archive:
        async with _connected(url, accept_data_loss=settings.redis_accept_data_loss, **options) as (store, client):
            has_lost_data = _has_lost_data(client, Watermark(url, files_root))
            if not has_lost_data and await store.locks.replicas():
                raise StartupError("a server is using this Redis; stop every replica first")
            if client.get(MOVING_KEY) not in (None, _RESTORING):
                raise StartupError("a move into this Redis has not finished; run `fairlane move-to-redis` again")
            ledger_losses = await store.mover.losses() if store.mover else []
            await _copy_to_sqlite(store, client, current := Path(scratch, "current.db"))
            await _copy_strays(store, strays := Path(scratch, "strays.db"))
        known = read_intact(current)
        known.records = itertools.chain(known.records, read_intact(strays).records)
        rebuilt = rebuild(merged, known, files_root, audit_entry("restore", None, {"file": source.name}))
        if has_lost_data:
            rebuilt.report.losses.append("The bills and revocations since the backup that Redis has lost")
        rebuilt.report.losses += ledger_losses
        accept(rebuilt.report)
        async with _connected(url, accept_data_loss=True, watermark_folder=files_root, **options) as (store, client):
            client.set(MOVING_KEY, _RESTORING)
            if store.mover:
                await store.mover.align(take_over=True)
            for tenant in rebuilt.displaced:
                tenant_files.set_aside(files_root, tenant, files_root / f"before-restore-{time.time_ns()}")
            if archive:
                tenant_files.restore_files(archive, files_root, rebuilt.deleted)
            await _add_directory(store, client, rebuilt.directory, known.directory)
            await _add_records(store, merged, current)
            if store.mover:
                await store.mover.finish()
            client.delete(MOVING_KEY)


@asynccontextmanager
async def _connected(url: str, **options: Any) -> AsyncIterator[tuple[RedisStore, Any]]:
    try:
        async with aclosing(RedisStore(url, **options)) as store:
            with blocking_client(url, decode_responses=True) as client:
                yield store, client
    except (StoreUnavailable, redis.RedisError, OSError) as error:
        raise StartupError(f"the command failed, and can be run again: {error}") from error


def _has_lost_data(client: Any, watermark: Watermark) -> bool:
    try:
        checks.require_no_loss(client, watermark)
    except StartupError:
        return True
    return False


async def _copy_to_sqlite(store: RedisStore, client: Any, path: Path) -> None:
    """The documents are read after the audit log, so they have every change that it lists."""
    create_database(path)
    with closing(connect_briefly(path)) as connection:
        connection.execute("BEGIN")
        cursor = None
        while entries := await store.directory.audit_log(cursor, _ITEMS_PER_CALL):
            connection.executemany("INSERT INTO audit (entry) VALUES (?)", [(entry,) for _, entry in entries])
            cursor = entries[-1][0]
        for key in client.scan_iter(documents_key("*"), _ITEMS_PER_CALL):
            kind = key.removeprefix(documents_key(""))
            documents = ((kind, name, body) for name, body in client.hscan_iter(key, count=_ITEMS_PER_CALL))
            connection.executemany("REPLACE INTO documents VALUES (?, ?, ?)", documents)
        cursor = None
        while records := await store.ledger.records(None, cursor, _ITEMS_PER_CALL):
            _insert(connection, records)
            cursor = records[-1].cursor
        connection.execute("COMMIT")


async def _copy_strays(store: RedisStore, path: Path) -> None:
    """The bills that only PostgreSQL still knows. A correction is not whole without its entry in Redis."""
    create_database(path)
    with closing(connect_briefly(path)) as connection:
        connection.execute("BEGIN")
        async for records in store.ledger.stray_records():
            _insert(connection, [record for record in records if record.outcome != CORRECTION])
        connection.execute("COMMIT")


def _insert(connection: sqlite3.Connection, records: Sequence[LedgerRecord]) -> None:
    rows = (record_row(each.lease, each.outcome, Usage(*each.counts[1:]), each.finished_ms) for each in records)
    ledger_merge.add_records(connection, ((None, *row) for row in rows))


async def _add_directory(store: RedisStore, client: Any, merged: DirectoryCopy, current: DirectoryCopy) -> None:
    present = set(current.audit.values())
    *entries, restore_entry = (entry for _, entry in sorted(merged.audit.items()) if entry not in present)
    pipeline = client.pipeline(transaction=False)
    for entry in entries:
        pipeline.xadd(PREFIX + "audit", {"entry": entry})
    pipeline.execute()
    changes = [Change(*key, current.documents.get(key), body) for key, body in merged.documents.items()]
    if not await store.directory.swap([change for change in changes if change.new != change.old], restore_entry):
        raise StoreUnavailable("something else has changed Redis meanwhile")


async def _add_records(store: RedisStore, merged: Path, current: Path) -> None:
    with closing(connect_briefly(merged)) as connection:
        connection.execute("ATTACH ? AS current", [str(current)])
        rows = connection.execute(
            f"SELECT position, {RECORD_COLUMNS} FROM main.ledger "
            "WHERE request_id NOT IN (SELECT request_id FROM current.ledger) ORDER BY finished_ms, position"
        )
        lost: dict[str, Counter[_Group]] = {}
        while records := list(map(parse_record, rows.fetchmany(_ITEMS_PER_CALL))):
            in_sums = set()
            for _, lease, outcome, _, finished_ms in records:
                if lease.tenant not in lost:
                    lost[lease.tenant] = await _lost_records(store, connection, lease.tenant)
                if lost[lease.tenant][group := (finished_ms // HOUR_MS * HOUR_MS, lease.labels, outcome)]:
                    lost[lease.tenant][group] -= 1
                    in_sums.add(lease.request_id)
            await store.ledger.import_records(records, in_sums)
            if store.mover:
                await store.mover.drain()


async def _lost_records(store: RedisStore, connection: sqlite3.Connection, tenant: str) -> Counter[_Group]:
    """How many records Redis's sums count and PostgreSQL has lost. Bringing one back must not bill it again."""
    rollups = await store.ledger.rollups(tenant, HOUR_MS, 0, END_OF_TIME_MS)
    counted = Counter({(each.start_ms, each.labels, each.outcome): each.counts.requests for each in rollups})
    rows = connection.execute(
        "SELECT start_ms, key_id, model, tier, prices, outcome, requests FROM current.tallies "
        "WHERE tenant = ? AND period_ms = ?",
        (tenant, HOUR_MS),
    )
    return counted - Counter({(row[0], Labels(*row[1:5]), row[5]): row[6] for row in rows})
