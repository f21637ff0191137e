"""What the SQLite store keeps in memory, how it shares its readers, and how it tells the time."""

import asyncio
import gc
import multiprocessing
import threading
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from contextlib import aclosing

from msgspec.structs import replace

from fairlane.engine_api import Usage
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.records import Labels, Lease, Limits, Tenant, hash_secret
from fairlane.tenancy.store_api import LEASE_S
from fairlane.tenancy.stores.sqlite.store import SqliteStore

JUMP_S = 40 * 86_400


def lease_of(tenant, request_id):
    return Lease(request_id, tenant, Labels("k", "m", "default", ""), 1)


async def spend(store, tenant, request_id, tokens):
    lease = lease_of(tenant, request_id)
    assert (await store.meter.admit(lease, tokens - 1, 1)).tokens
    await store.ledger.settle(lease, "completed", Usage(tokens - 1, 0, 1))


def test_deleted_tenants_take_no_memory_before_or_after_a_restart(tmp_path):
    """In a process of its own, as tracemalloc would also count what other tests' threads allocate."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(check_deleted_tenants_memory, tmp_path).result()


def check_deleted_tenants_memory(tmp_path):
    async def come_and_go(store, names):
        directory = Directory(store.directory)
        for name in map(str, names):
            secret = await directory.add_first_tenant(Tenant(name, 1))
            await store.meter.admit(lease := lease_of(name, name), 1, 1)
            await directory.change_tenant(name, lambda old: replace(old, deleted=True))
            await store.ledger.settle(lease, "cancelled", Usage(1, 0, 1))
            assert (await store.meter.limit_status(name)).meter.month_tokens == 2
            assert await directory.key(hash_secret(secret)) is None
            assert not await directory.add_tenant(Tenant(name, 2))

    def traced_bytes():
        gc.collect()
        ours = tracemalloc.Filter(True, "*/fairlane/tenancy/*")
        cursors = tracemalloc.Filter(False, "*/sqlite/database.py")  # a connection remembers its last 200
        kept = tracemalloc.take_snapshot().filter_traces([ours, cursors])
        return sum(trace.size for trace in kept.traces)

    async def bytes_beyond_an_empty_store():
        async with aclosing(SqliteStore(tmp_path / "empty")):
            empty_bytes = traced_bytes()
        async with aclosing(SqliteStore(tmp_path)):
            return traced_bytes() - empty_bytes

    async def run():
        async with aclosing(SqliteStore(tmp_path)) as store:
            await come_and_go(store, range(3))
            tracemalloc.start()
            await come_and_go(store, range(3, 53))
            assert traced_bytes() < 5_000
        # What the tenants take would show at every restart. A stray allocation shows in one.
        extra_bytes = [await bytes_beyond_an_empty_store() for _ in range(3)]
        assert sorted(extra_bytes)[1] < 1_000  # 20 bytes a tenant

    try:
        asyncio.run(run())
    finally:
        tracemalloc.stop()


def test_one_tenants_long_queries_hold_up_no_other_read_or_write(tmp_path):
    release = threading.Event()

    async def run():
        async with aclosing(SqliteStore(tmp_path)) as store:
            slow = [store.database.read_for("a", lambda row: release.wait(30), "SELECT 1") for _ in range(20)]
            waiting = asyncio.gather(*slow)
            await Directory(store.directory).add_tenant(Tenant("b", 1))
            await spend(store, "b", "r", 5)
            assert len(await store.ledger.rollups("b", None, 0, 10**14)) == 1
            assert await store.ledger.find("r")
            release.set()
            assert await waiting == [[True]] * 20

    asyncio.run(run())


def test_setting_the_date_ends_no_lease(tmp_path, monkeypatch):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)

    async def run():
        nonlocal now
        async with aclosing(SqliteStore(tmp_path)) as store:
            await Directory(store.directory).add_tenant(Tenant("a", 1))
            await store.meter.admit(lease := lease_of("a", "r"), 1, 1)
            now += JUMP_S
            await store.ledger.reap()
            assert await store.meter.renew(lease, Usage(), 1)

    asyncio.run(run())


def test_quotas_and_leases_recover_from_a_wrong_clock_that_lasted_over_a_restart(tmp_path):
    now = began = 1_834_000_000

    async def run():
        nonlocal now
        async with aclosing(SqliteStore(tmp_path, lambda: now)) as store:
            await Directory(store.directory).add_tenant(Tenant("a", 1, limits=Limits(tokens_per_month=999)))
            await spend(store, "a", "right", 100)
        now += JUMP_S
        async with aclosing(SqliteStore(tmp_path, lambda: now)) as store:
            await spend(store, "a", "wrong", 10)
            await store.meter.admit(lease_of("a", "abandoned"), 1, 1)
            for now in (began, began + LEASE_S):  # noqa: B007
                await store.ledger.reap()
            assert (await store.meter.limit_status("a")).meter.month_tokens == 100
            assert (await store.ledger.find("abandoned")).finished_ms == 1000 * now
        async with aclosing(SqliteStore(tmp_path, lambda: now)) as store:
            assert (await store.meter.limit_status("a")).meter.month_tokens == 100

    asyncio.run(run())
