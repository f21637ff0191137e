"""Shares over a fleet: real schedulers on a fake clock, and then real servers on a real Redis."""

import asyncio
import itertools
import random
from collections import Counter
from contextlib import ExitStack

import pytest

from fairlane.engine_api import FlowId, FlowReport
from fairlane.gateway import fleet_shares
from fairlane.gateway.fleet_shares import MAX_DISCOUNT, Discounts
from fairlane.tenancy.stores.redis.store import RedisStore
from tests.support import wait_until
from tests.support.bench import Bench
from tests.support.fake_runner import make_request
from tests.support.live import TEXT, serving

EXCHANGE_S = 0.5


class Replica:
    """Keeps its tenants backlogged. One with `prefills_only` generates nothing, as a prefill replica does."""

    def __init__(self, weights, seed, *, prefills_only=False):
        self.bench = Bench(rows=8, budget=64, pages=600, audits=False)
        self.bench.now_s += random.Random(seed).random() * EXCHANGE_S
        self.queue = self.bench.scheduler.fair_queue
        self.weights = weights
        self.discounts = Discounts()
        self.service = Counter()
        self._prefills_only = prefills_only
        self._rng = random.Random(seed)
        self._numbers = itertools.count(1000)
        self._open = {}

    def run(self, duration_s):
        end_s = self.bench.now_s + duration_s
        while self.bench.now_s < end_s:
            counts = Counter(self._open.values())
            for tenant, weight in self.weights.items():
                for _ in range(12 - counts[tenant]):
                    self._submit(tenant, weight)
            self.bench.step()
            for request_id, finish in self.bench.finishes.items():
                self.service[self._open.pop(request_id)] += (
                    finish.usage.prompt_tokens + 2 * finish.usage.completion_tokens
                )
            self.bench.finishes.clear()

    def exchange(self, totals):
        reports = self.queue.report("m")
        totals.update({flow: round(report.service) for flow, report in reports.items()})
        self.queue.discount("m", self.discounts.update(reports, totals))

    def _submit(self, tenant, weight):
        number = next(self._numbers)
        prompt = [number, *[1] * self._rng.randint(0, 40)]
        max_tokens = 0 if self._prefills_only else self._rng.randint(1, 30)
        self.bench.add(make_request(str(number), prompt, max_tokens=max_tokens, tenant=tenant, weight=weight))
        self._open[str(number)] = tenant


def service_of(replicas, totals, *, warm_up_s=15, duration_s=30):
    """With no `totals`, the replicas exchange nothing."""
    for period_s in (warm_up_s, duration_s):
        for replica in replicas:
            replica.service.clear()
        for _ in range(int(period_s / EXCHANGE_S)):
            for replica in replicas:
                replica.run(EXCHANGE_S)
                if totals is not None:
                    replica.exchange(totals)
    return sum((replica.service for replica in replicas), Counter())


def fleet(weights, *reach):
    return [Replica({name: weights[name] for name in names}, seed) for seed, names in enumerate(reach)]


@pytest.mark.parametrize(
    ("weights", "reach"),
    [
        ({"a": 1, "b": 1}, ["ab", "ab", "a"]),
        ({"a": 2, "b": 3}, ["ab", "ab", "a"]),
        ({"a": 1, "b": 1}, ["ab", "ab", "a"] * 4),
        ({"a": 1, "b": 2, "c": 1}, ["ab", "abc", "bc", "ac"]),
        ({"a": 1, "b": 3}, ["ab"] * 3),
    ],
    ids=str,
)
def test_backlogged_tenants_share_a_fleet_by_weight_whichever_replicas_they_reach(weights, reach):
    service = service_of(fleet(weights, *reach), Counter())
    for name, weight in weights.items():
        assert service[name] / service.total() == pytest.approx(weight / sum(weights.values()), rel=0.05)


def test_without_the_exchange_the_tenant_that_reaches_more_replicas_gets_more():
    service = service_of(fleet({"a": 1, "b": 1}, "ab", "ab", "a"), None, warm_up_s=1)
    assert service["a"] / service.total() == pytest.approx(2 / 3, rel=0.05)


def test_service_on_a_prefill_replica_counts():
    replicas = [*fleet({"a": 1, "b": 1}, *["ab"] * 4), Replica({"a": 1}, 9, prefills_only=True)]
    service = service_of(replicas, Counter())
    assert replicas[-1].service["a"] > 0.15 * service.total()
    assert service["a"] == pytest.approx(service["b"], rel=0.05)


def test_a_tenant_that_is_far_ahead_elsewhere_keeps_a_share_here_and_regains_it_all_when_those_replicas_die():
    replicas = fleet({"a": 1, "b": 1}, "ab", "a", "a", "a")
    service_of(replicas, totals := Counter())
    here = replicas[0].service
    assert here["a"] / here.total() == pytest.approx(1 / (1 + MAX_DISCOUNT), rel=0.3)
    after = service_of(replicas[:1], totals, warm_up_s=8)
    assert after["a"] == pytest.approx(after["b"], rel=0.05)


def flow(tenant, model="m", tier="default"):
    return FlowId(model, tier, tenant)


def discounts_after(rates, backlogged, own=10):
    """`rates` are the fleet's service for each flow in one exchange, of which `own` is this replica's."""
    discounts = Discounts()
    reports = {name: FlowReport(min(own, rate), 1, name in backlogged) for name, rate in rates.items()}
    return [discounts.update(reports, {name: rate * n for name, rate in rates.items()}) for n in range(1, 50)][-1]


def test_only_a_flow_that_has_had_more_than_a_backlogged_one_of_its_model_and_tier_is_discounted():
    rates = {flow("light"): 20, flow("waits"): 100, flow("heavy"): 900}
    rates |= {flow("heavy", model="other"): 900, flow("heavy", tier="flex"): 900}
    assert discounts_after(rates, [flow("waits")]) == {flow("heavy"): pytest.approx(MAX_DISCOUNT)}
    assert discounts_after(rates, []) == {}


def test_a_replica_with_no_others_discounts_nobody():
    rates = {flow("a"): 100, flow("b"): 900}
    assert discounts_after(rates, list(rates), own=900) == {}


def test_discounts_stay_within_bounds_as_flows_come_and_go_and_totals_are_lost():
    rng = random.Random(0)
    discounts = Discounts()
    totals = Counter()
    seen = []
    for _ in range(2000):
        if rng.random() < 0.01:
            totals.clear()
        present = [flow(name) for name in "abcde" if rng.random() < 0.95]
        reports = {name: FlowReport(rng.choice([0, 50]), rng.choice([0.01, 1]), rng.random() < 0.5) for name in present}
        totals.update({name: each.service + rng.choice([0, 100, 10**9]) for name, each in reports.items()})
        found = discounts.update(reports, totals)
        assert found.keys() <= reports.keys()
        seen += found.values()
    assert min(seen) >= 1
    assert max(seen) == pytest.approx(MAX_DISCOUNT)


def test_a_flow_is_backlogged_only_if_it_has_waited_throughout_and_is_reported_once_after_its_last_request():
    bench = Bench(rows=1)
    queue = bench.scheduler.fair_queue
    bench.add(*(make_request(str(n), [n, 1, 1], max_tokens=2, tenant="a", weight=2) for n in range(3)))
    assert queue.report("m") == {flow("a"): FlowReport(0, 2, False)}
    bench.step()
    assert queue.report("m") == {flow("a"): FlowReport(3 + 2, 2, True)}
    bench.drain()
    assert queue.report("m") == {flow("a"): FlowReport(2 + 2 * (3 + 4), 2, False)}
    assert queue.report("m") == {}


def test_redis_adds_a_repeated_call_once_and_lets_every_key_expire(redis_server):
    async def calls():
        locks = (store := RedisStore(redis_server.url)).locks
        try:
            return [
                await locks.add_service("one", 1, {"a": 5, "b": 0}, 30),
                await locks.add_service("one", 1, {"a": 5, "b": 0}, 30),
                await locks.add_service("two", 1, {"b": 2, "a": 2**50}, 30),
                await locks.add_service("one", 2, {"a": 1}, 30),
            ]
        finally:
            await store.aclose()

    assert asyncio.run(calls()) == [[5, 0], [5, 0], [2, 2**50 + 5], [2**50 + 6]]
    lives_s = [redis_server.command("TTL", key) for key in redis_server.command("KEYS", "*service*")]
    assert [0 < each <= 30 for each in lives_s] == [True] * 4


def test_a_server_discounts_a_tenant_that_another_serves_and_stops_while_redis_is_away(
    tmp_path, smollm_encoder, redis_server, monkeypatch
):
    monkeypatch.setattr(fleet_shares, "_EXCHANGE_EVERY_S", 0.05)
    settings = {"redis_url": redis_server.url, "files_dir": str(tmp_path / "files"), "rows": 1}
    with ExitStack() as resources:
        here, there = (resources.enter_context(serving(tmp_path / name, smollm_encoder, **settings)) for name in "12")
        there.key = here.key
        other = here.new_tenant("other")
        here.runner.hold()
        for key in (other, other, other, here.key):
            resources.enter_context(here.connect(here.raw_request(TEXT, key, max_tokens=1000, ignore_eos=True)))
        wait_until(lambda: len(here.engine._open_ids) == 4)

        def weights():
            here.runner.gate.release()
            flows = {name: tenant.flows[1] for name, tenant in here.scheduler.fair_queue.tenants.items()}
            return {name: round(each.weight, 2) for name, each in flows.items()}

        def is_discounted():
            there.post(TEXT, max_tokens=200, ignore_eos=True)
            return weights().get("default", 1) < 0.5

        wait_until(is_discounted)
        assert weights()["other"] == 1
        redis_server.kill()
        wait_until(lambda: weights() == {"default": 1, "other": 1})
        redis_server.start()
        wait_until(is_discounted)
        assert here.state.task_failures["fleet_shares"] == 0
        here.runner.let_go()
