"""What a replica keeps in memory, and the rules that Redis keeps, are never behind a change."""

import asyncio
import random
import shutil
from contextlib import AsyncExitStack, aclosing

import pytest
from msgspec.structs import replace

from fairlane.engine_api import Usage
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.documents import SERVER
from fairlane.tenancy.plans import Plan, Plans
from fairlane.tenancy.records import Labels, Lease, Limits, Tenant
from fairlane.tenancy.store_api import Change, StoreUnavailable
from fairlane.tenancy.stores.redis import document_cache, meter
from fairlane.tenancy.stores.redis.store import RedisStore


@pytest.fixture
def with_replicas(redis_server):
    def run(check, count=2, **options):
        async def main():
            async with AsyncExitStack() as stack:
                stores = [RedisStore(redis_server.url, **options) for _ in range(count)]
                await check(*[await stack.enter_async_context(aclosing(store)) for store in stores])

        asyncio.run(main())

    return run


def script_calls(redis_server):
    return redis_server.command("INFO", "commandstats")["cmdstat_evalsha"]["calls"]


async def read_as_a_request(store, *names):
    await store.directory.get("key", "any")
    return await store.directory.get_recent([("note", name) for name in names])


async def put(store, name, body):
    while not await store.directory.swap([Change("note", name, await store.directory.get("note", name), body)], "{}"):
        pass


@pytest.mark.parametrize("seed", range(3))
def test_no_read_misses_a_change_that_was_confirmed_before_it_began(with_replicas, monkeypatch, seed):
    monkeypatch.setattr(document_cache, "MAX_DOCUMENTS", 4)
    monkeypatch.setattr(document_cache, "MAX_ENTRIES_BEHIND", 4)
    rng = random.Random(seed)
    confirmed = dict.fromkeys("abcde", 0)

    async def write(stores, name):
        for version in range(1, 25):
            await put(rng.choice(stores), name, str(version))
            confirmed[name] = version
            await asyncio.sleep(rng.choice([0, 0.002, 0.02]))

    async def read(store):
        while min(confirmed.values()) < 24:
            expected = {name: confirmed[name] for name in rng.sample(list(confirmed), 2)}
            for name, body in zip(expected, await read_as_a_request(store, *expected), strict=True):
                assert int(body or 0) >= expected[name]

    async def check(*stores):
        await asyncio.gather(*(write(stores, name) for name in confirmed), *map(read, stores * 4))

    with_replicas(check)


def test_a_change_drops_only_the_documents_that_it_changed(with_replicas, redis_server):
    async def check(writer, reader):
        await put(writer, "quiet", "1")
        assert await read_as_a_request(reader, "quiet", "busy") == ["1", None]
        await put(writer, "busy", "2")
        assert await read_as_a_request(reader, "busy") == ["2"]
        calls = script_calls(redis_server)
        assert await read_as_a_request(reader, "quiet", "busy") == ["1", "2"]
        assert script_calls(redis_server) == calls + 1

    with_replicas(check)


@pytest.mark.parametrize("is_accepted", [False, True])
def test_a_document_that_redis_has_lost_is_not_served_from_the_cache(
    with_replicas, redis_server, tmp_path, is_accepted
):
    async def check(store):
        await put(store, "a", "old")
        shutil.copytree(tmp_path / "appendonlydir", tmp_path / "older")
        await put(store, "a", "lost")
        assert await read_as_a_request(store, "a") == ["lost"]
        redis_server.kill()
        with pytest.raises(StoreUnavailable):
            await read_as_a_request(store, "a")
        redis_server.start("--appenddirname", "older")
        if not is_accepted:
            with pytest.raises(StoreUnavailable, match="has lost"):
                await read_as_a_request(store, "a")
            return
        await put(store, "b", "later than the lost change")
        assert await read_as_a_request(store, "a") == ["old"]

    with_replicas(check, 1, accept_data_loss=is_accepted)


@pytest.mark.parametrize("through", ["tenant", "plan"])
def test_a_checkpoint_tells_of_a_suspension_on_another_replica(with_replicas, through):
    async def check(admin, serving):
        await Plans(admin.directory).add(Plan("plan", 1), SERVER)
        await Directory(admin.directory).add_tenant(Tenant("a", 1, plan="plan"))
        await serving.probe()
        lease = Lease("req", "a", Labels("key", "m", "default", ""), 0)
        await serving.meter.admit(lease, 10, 10)
        assert (await serving.meter.renew(lease, Usage(10, 0, 1), 0)).limit_status.active
        if through == "plan":
            await Plans(admin.directory).change("plan", lambda old: replace(old, settings={"suspended": True}), SERVER)
        else:
            await Directory(admin.directory).change_tenant("a", lambda old: replace(old, suspended=True))
        assert not (await serving.meter.renew(lease, Usage(10, 0, 2), 0)).limit_status.active
        await admin.ledger.settle(lease, None, Usage())
        assert await serving.meter.renew(lease, Usage(10, 0, 3), 0) is None

    with_replicas(check)


def test_a_recent_status_has_the_tenants_use_by_every_key_and_ends_with_a_change_or_its_time(
    with_replicas, monkeypatch
):
    async def check(store):
        directory = Directory(store.directory)
        await directory.add_tenant(Tenant("a", 1, limits=Limits(max_concurrent=2)))
        for key in ("one", "two"):
            assert store.meter.recent_status("a", key) is None
            await store.meter.admit(Lease(key, "a", Labels(key, "m", "default", ""), 0), 1, 1)
        status = store.meter.recent_status("a", "one")
        assert [(scope.key_id, scope.meter.open_requests) for scope in status.scopes] == [("", 2), ("one", 1)]
        with monkeypatch.context() as patch:
            patch.setattr(meter, "RECENT_S", -1)
            assert store.meter.recent_status("a", "one") is None
        await directory.change_tenant("a", lambda old: replace(old, limits=Limits()))
        assert store.meter.recent_status("a", "one") is None

    with_replicas(check, 1)
