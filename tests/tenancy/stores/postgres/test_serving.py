"""Servers with a --ledger-url, while the database works, is down, and hangs."""

import asyncio
import socket
from contextlib import contextmanager

import asyncpg
import pytest

from fairlane.engine_api import Usage
from fairlane.tenancy.ledger_writer import LedgerWriter
from fairlane.tenancy.store_api import LEASE_S, LedgerUnavailable
from fairlane.tenancy.stores.postgres import database as connections
from fairlane.tenancy.stores.redis import keeper
from loadtest.inside.postgres_server import PASSWORD
from tests.support import wait_until
from tests.support.batches import assert_billed_once, ended, line, read, submit
from tests.support.contract import error_of
from tests.support.live import TEXT

USED = Usage(10, 2, 5)


@pytest.fixture
def serve(start, redis_server, database, monkeypatch, quick_probes):
    monkeypatch.setattr(keeper, "ROUND_S", 0.05)
    return lambda **settings: start(**{"redis_url": redis_server.url, "ledger_url": database.url} | settings)


@contextmanager
def refusing_connections(database):
    database.server.query(f"ALTER DATABASE {database.name} ALLOW_CONNECTIONS false")
    try:
        database.disconnect_all()
        yield
    finally:
        database.server.query(f"ALTER DATABASE {database.name} ALLOW_CONNECTIONS true")


def wait_for_moves(live):
    wait_until(lambda: not asyncio.run_coroutine_threadsafe(records_in_redis(live.gateway.store), live.loop).result())


async def records_in_redis(store):
    await store.keeper.measure()
    return store.keeper.status.records_in_redis


def test_an_existing_ledger_drains_and_every_route_answers_as_before(serve, database):
    old = serve(ledger_url=None)
    key = old.new_tenant("gone", prices={"default": {"input": "0.1", "output": "0.3"}})
    ids = [old.post(TEXT, key=each, user="ann").headers["x-request-id"] for each in (key, old.key, key)]
    old.admin("POST", "/tenants/gone/corrections", {"id": "c", "amount": "-0.5", "reason": "r", "request_id": ids[0]})
    old.admin("DELETE", "/tenants/gone")
    first, *_, last = old.records()
    period = f"from={first['finished_at']}&to=2100-01-01"
    paths = [
        *(f"/ledger?{period}", f"/ledger?tenant=gone&order=desc&{period}", f"/ledger?after={first['cursor']}&{period}"),
        *(f"/tenants/gone/usage?group_by=user,outcome&{period}", f"/tenants/gone/invoice?{period}"),
        *(f"/requests/{ids[0]}", f"/requests/{last['request_id']}"),
    ]
    before = [old.admin("GET", path) for path in paths]
    assert ([reply.status for reply in before], last["outcome"]) == ([200] * len(paths), "correction")
    wait_until(lambda: old.metric("ledger_redis_records") == 4)
    assert 0 < old.metric("redis_memory_used_bytes") < old.metric("redis_memory_max_bytes")

    wait_for_moves(new := serve(ledger_max_backlog=1))
    assert database.request_ids() == [*ids, last["request_id"]]
    assert [new.admin("GET", path).json for path in paths] == [reply.json for reply in before]
    error_of(new.admin("GET", "/requests/req_%00"), 404)
    assert "database of usage records" in old.admin("GET", "/ledger").json["error"]["message"]
    assert old.post(TEXT).status == 200
    status = new.admin("GET", "/status")
    assert (status.json["settings"]["ledger_url"], PASSWORD in status.text) == ("(set)", False)


def test_serving_goes_on_without_the_database_up_to_the_backlog(serve, database, caplog):
    live = serve(ledger_max_backlog=4)
    moved_id = live.post(TEXT).headers["x-request-id"]
    wait_for_moves(live)
    with refusing_connections(database):
        wait_until(lambda: live.metric("ledger_database_up") == 0)
        assert "--ledger-url" in live.admin("GET", "/status").json["ledger"]["fault"]
        keyed = live.call("POST", TEXT, live.body(TEXT), headers={"idempotency-key": "one"})
        assert [keyed.status, live.post(TEXT).status, live.post(TEXT).status] == [200] * 3
        assert (live.call("GET", "/v1/usage").json["requests"], live.call("GET", "/ready").status) == (4, 200)
        for path in ("/ledger", f"/requests/{moved_id}"):
            error_of(live.admin("GET", path), 503)
        assert live.post(TEXT).status == 200
        wait_until(lambda: live.call("GET", "/ready").status == 503)
        error_of(live.post(TEXT), 503)
        assert live.metric("ledger_backlog_records") == 4
    wait_until(lambda: live.call("GET", "/ready").status == 200)
    assert live.post(TEXT).status == 200
    wait_for_moves(live)
    assert database.request_ids() == [record["request_id"] for record in live.records()]
    assert len(database.request_ids()) == 6
    assert ("--ledger-max-backlog is 4" in caplog.text, PASSWORD in caplog.text) == (True, False)


def test_a_replica_that_stops_moves_the_latest_records(serve, database, monkeypatch):
    monkeypatch.setattr(keeper, "ROUND_S", 3600)
    live = serve(ledger_url=f"{database.url}?connect_timeout=5")  # as hosted services write it
    asyncio.run_coroutine_threadsafe(live.gateway.store.keeper.start(), live.loop).result()
    request_id = live.post(TEXT).headers["x-request-id"]
    assert database.request_ids() == []
    live.stop()
    assert database.request_ids() == [request_id]


def test_a_batch_waits_for_the_database_and_each_line_is_billed_once(serve, database):
    live = serve()
    live.post(TEXT)
    wait_for_moves(live)
    with live.sdk() as sdk:
        with refusing_connections(database):
            batch = submit(sdk, list(map(line, range(8))))
            wait_until(lambda: sdk.batches.retrieve(batch.id).status == "in_progress")
        answers = read(sdk, ended(sdk, batch).output_file_id)
    wait_for_moves(live)
    assert len(answers) == 8
    assert_billed_once(answers, live.records()[1:])


def test_a_database_that_hangs_fails_reads_in_time_and_holds_up_no_lease(replica, open_replica, monkeypatch):
    refunded = replica.spend(USED)
    replica.drain()
    monkeypatch.setattr(connections, "TIMEOUT_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        cut_off = open_replica(f"postgresql://127.0.0.1:{silent.getsockname()[1]}/db")
        for call in (cut_off.billed, cut_off.drain):
            with pytest.raises(LedgerUnavailable, match="has not answered"):
                call()
        replica.meter.admit(expired := replica.lease(), 10, 5)
        cut_off.now += LEASE_S + 1
        writer = LedgerWriter(cut_off.store.ledger)
        writer.settle_later(refunded, "failed", Usage())
        writer.settle_later(replica.lease(), None, Usage())
        cut_off.run(writer.flush())
    assert replica.ledger.find(expired.request_id).outcome == "interrupted"
    assert list(writer._deferred) == [refunded.request_id]


def test_a_query_that_hangs_gives_its_connection_up(replica, database, monkeypatch):
    async def read_while_locked():
        holder = await asyncpg.connect(database.url)
        await holder.execute("BEGIN; LOCK fairlane_ledger")
        with monkeypatch.context() as patch:
            patch.setattr(connections, "TIMEOUT_S", 0.1)
            for _ in range(10):
                with pytest.raises(LedgerUnavailable, match="has not answered"):
                    await replica.store.ledger.records(None, None, 1)
        await holder.close()

    replica.spend(USED)
    replica.drain()
    replica.run(read_while_locked())
    assert len(replica.billed()) == 1
