"""The write that decides whether the server is ready."""

import asyncio
import resource
import sqlite3
from contextlib import aclosing, closing, contextmanager

import pytest

from fairlane.engine_api import Usage
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.records import Labels, Lease, Tenant
from fairlane.tenancy.store_api import StoreUnavailable
from fairlane.tenancy.stores.sqlite.schema import FILE_NAME
from fairlane.tenancy.stores.sqlite.store import SqliteStore


@contextmanager
def files_limited_to(size_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_the_probe_fails_while_there_is_room_for_a_page_but_not_for_a_record(tmp_path):
    async def run():
        async with aclosing(SqliteStore(tmp_path)) as store:
            await Directory(store.directory).add_tenant(Tenant("a", 1))
            await store.meter.admit(lease := Lease("r", "a", Labels("k", "m", "default", ""), 1), 1, 1)
            with files_limited_to((tmp_path / f"{FILE_NAME}-wal").stat().st_size + 3 * 4096):
                with pytest.raises(StoreUnavailable):
                    await store.ledger.settle(lease, "completed", Usage(1, 0, 1))
                with pytest.raises(StoreUnavailable):
                    await store.probe()
            await store.probe()

    asyncio.run(run())


def test_the_probe_fails_while_another_program_has_the_write_lock(tmp_path):
    async def run():
        async with aclosing(SqliteStore(tmp_path)) as store:
            store.database.writer.execute("PRAGMA busy_timeout = 0")
            with closing(sqlite3.connect(tmp_path / FILE_NAME)) as other:
                other.execute("BEGIN IMMEDIATE")
                with pytest.raises(StoreUnavailable, match="locked"):
                    await store.probe()
            await store.probe()

    asyncio.run(run())


def test_probes_leave_nothing_behind(tmp_path):
    async def run():
        async with aclosing(SqliteStore(tmp_path)) as store:
            pages = await store.database.read("PRAGMA page_count")
            for _ in range(50):
                await store.probe()
            assert await store.database.read("PRAGMA page_count") == pages
            assert await store.database.read("SELECT * FROM leases") == []

    asyncio.run(run())
