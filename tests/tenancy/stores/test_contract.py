"""What every store must do, with a clock that the test moves.

Each test runs on SQLite, on a real Redis, and on a Redis whose records are moving to a real PostgreSQL meanwhile.
"""

import asyncio
import random
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from msgspec.structs import replace

from fairlane.engine_api import Usage
from fairlane.tenancy import reports
from fairlane.tenancy.periods import DAY_MS, HOUR_MS
from fairlane.tenancy.records import Limits
from fairlane.tenancy.store_api import LEASE_S, BadCursor, Change
from tests.support.stores import at


def test_documents_change_together_or_not_at_all_and_survive_a_restart(harness):
    text = "'; DROP TABLE é \" \\ \n"
    assert harness.directory.swap([Change("key", "a", None, text), Change("other", "b", None, "2")], "first")
    assert not harness.directory.swap([Change("key", "a", text, "lost"), Change("other", "b", None, "lost")], "second")
    assert harness.directory.swap([Change("other", "b", "2", "3")], "third")
    harness.restart()
    assert (harness.directory.get("key", "a"), harness.directory.get("key", "b"), harness.directory.scan("other")) == (
        text,
        None,
        ["3"],
    )
    (cursor, first), (_, third) = harness.directory.audit_log(None, 10)
    assert (first, third, harness.directory.audit_log(cursor, 10)[0][1]) == ("first", "third", "third")


ROOMY = {
    "requests_per_minute": 9,
    "max_concurrent": 9,
    "tokens_per_minute": 900,
    "tokens_per_day": 900,
    "tokens_per_month": 900,
}


@pytest.mark.parametrize("tight", ROOMY)
def test_limits_are_debited_together_or_not_at_all(harness, tight):
    harness.tenant(**ROOMY | {tight: 25 if "tokens" in tight else 1})
    before = harness.remaining()
    assert harness.meter.admit(harness.lease(), 10, 4).tokens == 4
    after = harness.remaining()
    assert {name: before[name] - after[name] for name in ROOMY} == {
        name: 14 if "tokens" in name else 1 for name in ROOMY
    }
    grant = harness.meter.admit(harness.lease(), 11, 4)
    assert (grant.tokens, [each.name for each in grant.limit_status.exceeded(11)], harness.remaining()) == (
        0,
        [tight],
        after,
    )


def test_unused_tokens_and_the_concurrency_slot_are_released_once(harness):
    harness.tenant(**ROOMY)
    lease = harness.lease()
    assert harness.meter.admit(lease, 10, 20).tokens == 20
    assert harness.meter.renew(lease, Usage(10, 0, 15), 500).tokens == 870 // 32
    for _ in range(2):
        assert harness.ledger.settle(lease, "completed", Usage(10, 8, 21))
        assert harness.remaining() == dict.fromkeys(ROOMY, 869) | {"requests_per_minute": 8, "max_concurrent": 9}
    assert (harness.billed(), harness.meter.renew(lease, Usage(), 5)) == ([("completed", 10, 8, 21)], None)


def test_a_refusal_after_admission_leaves_no_trace(harness):
    harness.tenant(**ROOMY)
    harness.meter.admit(lease := harness.lease(), 10, 20)
    assert harness.ledger.settle(lease, None, Usage())
    assert harness.ledger.settle(harness.lease(), None, Usage())
    assert (harness.remaining(), harness.billed()) == (ROOMY, [])


def test_buckets_refill_evenly_to_their_size_and_go_on_refilling_after_the_clock_is_set_back(harness):
    harness.tenant(requests_per_minute=6, tokens_per_minute=600)
    harness.spend(Usage(299, 0, 1))
    for seconds, expected in [(5, (5, 350)), (-3600, (4, 348)), (5, (4, 396)), (999, (6, 600))]:
        harness.now += seconds
        assert tuple(harness.remaining().values()) == expected
        harness.spend(Usage(1, 0, 1))


def test_quotas_reset_at_utc_midnight_and_survive_a_restart(harness):
    harness.tenant(tokens_per_day=100, tokens_per_month=10**14)
    days = [
        "2028-02-28T23:59:59",
        "2028-02-29",
        "2028-02-29T23:59:59",
        "2028-03-01",
        "2028-12-31T23:59:59",
        "2029-01-01",
    ]
    for day, (today, this_month) in zip(
        days, [(10, 10), (10, 20), (20, 30), (10, 10), (10, 10), (10, 10)], strict=True
    ):
        harness.now = at(day)
        harness.spend(Usage(9, 0, 1))
        for _ in range(2):
            assert harness.remaining() == {"tokens_per_day": 100 - today, "tokens_per_month": 10**14 - this_month}
            harness.restart()


def test_a_restart_does_not_refill_the_buckets(harness):
    harness.tenant(requests_per_minute=6, tokens_per_minute=600)
    harness.spend(Usage(299, 0, 1))
    harness.restart()
    assert tuple(harness.remaining().values()) == (5, 300)


def test_a_changed_limit_and_a_suspension_apply_to_open_leases(harness):
    harness.tenant()
    lease = harness.lease()
    assert harness.meter.admit(lease, 10, 100).tokens == 100
    harness.tenants.change_tenant("a", lambda old: replace(old, limits=Limits(tokens_per_day=112)))
    assert harness.meter.renew(lease, Usage(), 50).tokens == 2
    harness.tenants.change_tenant("a", lambda old: replace(old, limits=Limits(), suspended=True))
    for grant in (
        harness.meter.renew(lease, Usage(), 50),
        harness.meter.admit(harness.lease(), 1, 1),
        harness.meter.admit(harness.lease("who"), 1, 1),
    ):
        assert (grant.tokens, grant.limit_status.active) == (0, False)


def test_an_expired_lease_is_billed_for_its_last_checkpoint(harness):
    harness.tenant(tokens_per_day=9000, max_concurrent=2)
    harness.meter.admit(dead := harness.lease(), 10, 50)
    harness.meter.admit(alive := harness.lease(), 10, 50)
    harness.meter.renew(dead, Usage(10, 4, 30), 50)
    for _ in range(2):
        harness.now += LEASE_S * 0.6
        harness.meter.renew(alive, Usage(), 0)
        harness.ledger.reap()
    assert (harness.billed(), tuple(harness.remaining().values())) == (
        [("interrupted", 10, 4, 30)],
        (9000 - 40 - 60, 1),
    )
    assert (harness.meter.renew(dead, Usage(), 5), harness.ledger.settle(dead, "completed", Usage(10, 4, 70))) == (
        None,
        False,
    )


def test_after_a_crash_the_last_checkpoint_is_billed_and_the_rest_is_released(harness):
    harness.tenant(tokens_per_day=9000, max_concurrent=2)
    harness.meter.admit(lease := harness.lease(), 10, 50)
    harness.meter.renew(lease, Usage(10, 0, 30), 50)
    harness.now += LEASE_S
    harness.restart()
    harness.ledger.reap()
    assert (harness.billed(), tuple(harness.remaining().values())) == ([("interrupted", 10, 0, 30)], (8960, 2))


def test_a_reply_that_ended_in_an_error_costs_nothing_even_if_its_record_was_written(harness):
    harness.tenant(tokens_per_day=900)
    lease = harness.spend(Usage(10, 2, 5), prices="1/1/1")
    (exported,) = harness.ledger.records("a", None, 10)
    for _ in range(2):
        assert harness.ledger.settle(lease, "failed", Usage())
        assert (harness.billed(), harness.remaining()) == ([("failed", 0, 0, 0)], {"tokens_per_day": 900})
    assert [row["outcome"] for row in harness.usage(0, reports.END_OF_TIME_MS, ["outcome"])[1]] == ["failed"]
    assert [record.lease for record in harness.ledger.records("a", exported.cursor, 10)] == [lease]


def test_records_export_by_cursor_in_order_and_by_tenant(harness):
    harness.tenant("a")
    harness.tenant("b")
    leases = [harness.spend(Usage(1, 0, 1), tenant="ab"[number % 2]) for number in range(9)]
    for tenant, expected in ((None, leases), ("b", leases[1::2])):
        exported = []
        while page := harness.ledger.records(tenant, exported[-1].cursor if exported else None, 2):
            exported += page
        assert [record.lease for record in exported] == expected
    with pytest.raises(BadCursor):
        harness.ledger.records(None, "1 OR 1", 2)


def test_usage_over_any_range_equals_the_sum_of_its_records_in_exact_decimals(harness):
    harness.tenant()
    rng, spent = random.Random(0), []
    for _ in range(120):
        harness.now += rng.choice([0, 1, 1800, 3600, 40_000])
        usage = Usage(rng.randint(50, 10**6), rng.randint(0, 50), rng.randint(1, 99))
        lease = harness.spend(
            usage, key=rng.choice("xy"), prices=rng.choice(["0.1/0.01/0.3", "999999999.000000000001/0/7"])
        )
        fresh, cached, output = map(Decimal, lease.labels.prices.split("/"))
        picos = [int(price * 10**12) for price in (fresh, cached, output)]
        cost = (
            picos[0] * (usage.prompt_tokens - usage.cached_tokens)
            + picos[1] * usage.cached_tokens
            + picos[2] * usage.completion_tokens
        )
        spent.append((lease.started_ms, lease.labels.key_id, usage.prompt_tokens, cost))
    edges = [ms + shift for ms, *_ in spent for shift in (0, 1, -ms % HOUR_MS, -ms % DAY_MS)]
    for _ in range(40):
        start_ms, end_ms = sorted(rng.sample(edges, 2))
        group_by = rng.choice([["day", "key"], ["hour"], ["month"]])
        total, rows = harness.usage(start_ms, end_ms, group_by)
        inside, expected = [entry for entry in spent if start_ms <= entry[0] < end_ms], Counter()
        for ms, key, prompt_tokens, _ in inside:
            moment = datetime.fromtimestamp(ms / 1000, UTC)
            names = {"key": key, "day": f"{moment:%F}", "hour": f"{moment:%FT%H}:00Z", "month": f"{moment:%Y-%m}"}
            expected[tuple(names[name] for name in group_by)] += prompt_tokens
        assert {tuple(row[name] for name in group_by): row["prompt_tokens"] for row in rows} == expected
        assert total["requests"] == len(inside)
        assert Decimal(total["cost"] or 0) == Decimal(f"{sum(entry[3] for entry in inside)}e-18")


class SteadyClock:
    """Moves a harness's clock only while no call is in flight.

    A test's time travels to Redis with each call, so a call that was overtaken would look like a clock set back.
    """

    def __init__(self, harness):
        self._harness = harness
        self._gate = asyncio.Lock()
        self._calls = []

    async def call(self, method, *arguments):
        async with self._gate:
            self._calls.append(task := asyncio.create_task(method(*arguments)))
        return await task

    async def advance(self, seconds):
        async with self._gate:
            await asyncio.gather(*self._calls)
            self._calls.clear()
            self._harness.now += seconds


@pytest.mark.parametrize("seed", range(4))
def test_no_interleaving_exceeds_a_limit_and_the_counters_end_equal_to_the_ledger(harness, seed):
    harness.now = began = at("2028-02-29T23:58")
    harness.tenant(tokens_per_day=2500, tokens_per_minute=1500, max_concurrent=6, requests_per_minute=60)
    rng, open_leases, served = random.Random(seed), set(), Counter()
    clock, store = SteadyClock(harness), harness.store

    async def request():
        lease, prompt_tokens, made = harness.lease(), rng.randint(1, 60), 0
        grant = await clock.call(store.meter.admit, lease, prompt_tokens, rng.randint(1, 200))
        if not grant.tokens:
            served["refusals"] += 1
            return
        open_leases.add(lease)
        assert len(open_leases) <= 6
        served["tokens"] += prompt_tokens
        while grant.tokens:
            made += (tokens := rng.randint(0, grant.tokens))
            served["tokens"] += tokens
            assert served["tokens"] <= 1500 + 25 * (harness.now - began)
            if rng.random() < 0.3:
                break
            grant = await clock.call(store.meter.renew, lease, Usage(prompt_tokens, 0, made), rng.randint(1, 200))
        open_leases.remove(lease)
        assert await clock.call(store.ledger.settle, lease, "completed", Usage(prompt_tokens, 0, made))

    async def client():
        for _ in range(40):
            await clock.advance(rng.random())
            await request()
            await asyncio.sleep(0.002)

    async def all_clients():
        async with asyncio.TaskGroup() as clients:
            for _ in range(12):
                clients.create_task(client())

    harness.run(all_clients())
    total, days = harness.usage(0, reports.END_OF_TIME_MS, ["day"])
    by_day, meter = (
        [day["prompt_tokens"] + day["completion_tokens"] for day in days],
        harness.meter.limit_status("a").meter,
    )
    assert (len(by_day), total["prompt_tokens"] + total["completion_tokens"]) == (2, served["tokens"])
    assert 2300 < max(by_day) <= 2500
    assert (meter.open_requests, meter.reserved_tokens, meter.day_tokens, served["refusals"] > 0) == (
        0,
        0,
        by_day[-1],
        True,
    )


def test_a_batch_tier_lease_counts_only_against_quotas_and_leaves_no_record_if_it_expires(harness):
    whole = {"requests_per_minute": 1, "tokens_per_minute": 5, "max_concurrent": 1, "tokens_per_day": 1000}
    harness.tenant(**whole)
    harness.spend(Usage(90, 0, 10), tier="batch")
    grant = harness.meter.admit(lease := harness.lease(tier="batch"), 50, 8)
    assert (grant.tokens, [each.name for each in grant.limit_status.allowances()]) == (8, ["tokens_per_day"])
    assert harness.meter.renew(lease, Usage(50, 0, 4), 8).tokens == 8
    assert harness.remaining() == whole | {"tokens_per_day": 834}
    harness.restart()
    harness.now += LEASE_S + 1
    harness.ledger.reap()
    assert (harness.remaining(), harness.billed()) == (whole | {"tokens_per_day": 900}, [("completed", 90, 0, 10)])
    assert not harness.ledger.settle(lease, "completed", Usage(50, 0, 9))


def test_a_lock_has_one_holder_and_a_replica_is_listed_until_its_heartbeat_expires(harness, redis_url):
    shared = redis_url is not None  # SQLite has one server, so it grants every lock and lists no replicas
    assert harness.locks.claim("job", "first", 99)
    assert harness.locks.claim("job", "first", 99)
    assert harness.locks.claim("job", "second", 99) != shared
    assert harness.locks.claim("job", "first", 0)
    assert harness.locks.claim("job", "second", 99)
    harness.locks.heartbeat("one", "its body", 5)
    assert harness.locks.replicas() == (["its body"] if shared else [])
    harness.now += 5
    assert harness.locks.replicas() == []


JUMP_S = 40 * 86_400


@pytest.mark.parametrize("jump_s", [JUMP_S, 86_400, -JUMP_S])
def test_after_a_wrong_clock_is_put_right_bills_buckets_and_quotas_are_right(harness, jump_s):
    harness.now = began = at("2028-02-10T12:00")
    harness.tenant(requests_per_minute=1, tokens_per_day=1000, tokens_per_month=5000)
    harness.spend(Usage(99, 0, 1))
    harness.now += jump_s
    harness.remaining()
    harness.now += 60
    harness.spend(Usage(9, 0, 1))
    harness.now = began + 100
    harness.remaining()
    harness.now += 60
    harness.spend(Usage(1, 0, 1))
    assert harness.ledger.records("a", None, 9)[-1].finished_ms == 1000 * harness.now
    assert harness.remaining()["tokens_per_day"] == 898
    assert harness.remaining()["tokens_per_month"] == (4888 if jump_s == 86_400 else 4898)


def test_usage_by_time_and_export_by_cursor_are_right_however_the_clock_moves(harness):
    harness.tenant()
    rng = random.Random(0)
    spent = []
    for _ in range(150):
        harness.now += rng.choice([0, 1, 700, -900, 3000, -2500])
        spent.append(harness.spend(Usage(1, 0, 1)))
    refunded = spent.pop(100)
    harness.ledger.settle(refunded, "failed", Usage())
    assert [record.lease for record in harness.ledger.records("a", None, 999)] == [*spent, refunded]
    times_ms = [lease.started_ms for lease in spent]
    for _ in range(40):
        start_ms, end_ms = sorted(rng.sample(times_ms, 2))
        assert harness.usage(start_ms, end_ms)[0]["prompt_tokens"] == sum(start_ms <= ms < end_ms for ms in times_ms)


def test_a_key_is_found_by_its_id_and_says_whether_it_was_rotated_or_revoked(harness):
    harness.tenant()
    rotated, revoked = (harness.tenants.add_key("a")[0].id for _ in range(2))
    successor, _ = harness.tenants.rotate_key("a", rotated, 0, None)
    harness.tenants.revoke_key("a", revoked)
    assert harness.tenants.key_by_id("a", rotated).replaced_by == successor.id
    assert harness.tenants.key_by_id("a", revoked).revoked_at
    assert harness.tenants.key_by_id("a", revoked).replaced_by is None
    assert harness.tenants.key_by_id("b", revoked) is None


def test_a_record_is_found_by_its_request_id(harness):
    harness.tenant()
    lease = harness.spend(Usage(10, 2, 5))
    assert [harness.ledger.find(lease.request_id)] == harness.ledger.records(None, None, 9)
    assert harness.ledger.find("req_other") is None


@pytest.mark.parametrize("redis_url", ["redis"], indirect=True)
def test_a_clock_that_jumps_ends_no_live_replicas_lease_and_keeps_nothing_of_a_dead_one(harness):
    harness.tenant()
    harness.meter.admit(lease := harness.lease(), 10, 50)
    harness.ledger.reap()
    harness.now += JUMP_S
    harness.ledger.reap()
    assert harness.meter.renew(lease, Usage(10, 0, 5), 1)
    assert harness.locks.claim("job", "dead", 15)
    harness.locks.heartbeat("dead", "its body", 5)
    harness.now -= JUMP_S
    harness.ledger.reap()
    assert harness.billed() == []
    assert not harness.locks.claim("job", "other", 15)
    harness.now += LEASE_S
    harness.ledger.reap()
    assert harness.billed() == [("interrupted", 10, 0, 5)]
    assert harness.locks.claim("job", "other", 15)
    assert harness.locks.replicas() == []


def test_the_audit_logs_end_is_a_cursor_for_what_comes_later(harness):
    assert harness.directory.audit_end() is None
    harness.tenant("a")
    cursor = harness.directory.audit_end()
    harness.directory.swap([], "later")
    assert [entry for _, entry in harness.directory.audit_log(cursor, 9)] == ["later"]
