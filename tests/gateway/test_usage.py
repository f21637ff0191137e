"""What usage reports, and wrong keys, may take of the store and the event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

from fairlane.tenancy import reports
from fairlane.tenancy.periods import HOUR_MS
from fairlane.tenancy.records import Counts, Labels, Lease, LedgerRecord
from fairlane.tenancy.stores.redis.store import RedisStore
from tests.support import wait_until
from tests.support.live import TEXT


def test_a_tenants_reports_run_one_at_a_time_and_hold_up_no_other_tenants(live, monkeypatch):
    other = live.new_tenant("other")
    begun = []
    may_end = asyncio.Event()
    usage = reports.usage

    async def slow_usage(ledger, tenant, *arguments):
        begun.append(tenant)
        if tenant == "default":
            await may_end.wait()
        return await usage(ledger, tenant, *arguments)

    monkeypatch.setattr(reports, "usage", slow_usage)
    with ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(live.call, "GET", "/v1/usage") for _ in range(4)]
        wait_until(lambda: begun and live.state.open_requests == 4)
        assert live.call("GET", "/v1/usage", key=other).status == 200
        begun_meanwhile = list(begun)
        live.loop.call_soon_threadsafe(may_end.set)
    assert begun_meanwhile == ["default", "other"]
    assert [reply.result().status for reply in replies] == [200] * 4


def test_wrong_keys_that_wait_for_the_store_hold_up_no_key_in_use(live, monkeypatch):
    live.post(TEXT)
    waiting = []
    may_end = asyncio.Event()
    find_key = live.gateway.directory.key

    async def slow_if_wrong(secret_hash):
        if not (key := await find_key(secret_hash)):
            waiting.append(secret_hash)
            await may_end.wait()
        return key

    monkeypatch.setattr(live.gateway.directory, "key", slow_if_wrong)
    with ThreadPoolExecutor(8) as pool:
        replies = [pool.submit(live.call, "GET", "/v1/models", key=f"wrong-{number}") for number in range(8)]
        wait_until(lambda: live.state.open_requests == 8)
        status = live.post(TEXT).status
        lookups = len(waiting)
        live.loop.call_soon_threadsafe(may_end.set)
    assert status == 200
    assert lookups == 4
    assert {reply.result().status for reply in replies} == {401}


def test_a_report_of_many_pages_is_whole_and_reads_no_record_into_the_server(redis_server):
    first_ms = 400_000 * HOUR_MS
    times_ms = [first_ms + number for number in range(600)] + [first_ms + hour * HOUR_MS for hour in range(1, 300)]
    labels = Labels("key", "model", "default", "")

    def sent_bytes():
        return redis_server.command("INFO", "stats")["total_net_output_bytes"]

    async def check():
        async with aclosing(RedisStore(redis_server.url)) as store:
            records = [
                LedgerRecord("", Lease(f"req_{ms}", "a", labels, 0), "completed", Counts(1, 2, 0, 3), ms)
                for ms in times_ms
            ]
            await store.ledger.import_records(records)
            before_bytes = sent_bytes()
            total, _ = await reports.usage(store.ledger, "a", first_ms + 1, first_ms + 599)
            assert total["requests"] == 598
            assert sent_bytes() - before_bytes < 10 * 598
            _, hours = await reports.usage(store.ledger, "a", group_by=["hour"])
            assert [row["requests"] for row in hours] == [600] + [1] * 299

    asyncio.run(check())
