"""Paging of LoRA adapters, on a fake store whose reads end when the test says."""

import random
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import pytest

from fairlane.engine.scheduler import adapter_pager
from fairlane.engine.scheduler.adapter_slots import KEEP_IDLE_S, TIME_SLICE_STEPS
from fairlane.engine.step_plan import AdapterUnusable, LoadedAdapter
from fairlane.engine_api import TIERS, Adapter
from tests.support.bench import Bench, OverlapBench, RecurrentOverlapBench, SpeculativeBench, SteppedBench, alone
from tests.support.fake_runner import make_request

LOAD_STEPS = 4  # to the first token, for an adapter that is not resident


class Disk:
    """The store, and the pager's threads. A read takes `read_steps`, and an upload two."""

    def __init__(self, slot_count, read_steps):
        self.slot_count, self.read_steps = slot_count, read_steps
        self.slots, self.reads, self.pending = {}, [], []

    def submit(self, read, adapter):
        self.reads.append(adapter.content_hash)
        steps = 10**9 if adapter.content_hash.startswith("stuck") else self.read_steps
        self.pending.append([steps, future := Future(), lambda: read(adapter)])
        return future

    def tick(self):
        for entry in self.pending:
            entry[0] -= 1
        for _, future, read in [entry for entry in self.pending if entry[0] <= 0]:
            try:
                future.set_result(read())
            except AdapterUnusable as error:
                future.set_exception(error)
        self.pending = [entry for entry in self.pending if entry[0] > 0]

    def read(self, adapter):
        if adapter.content_hash.startswith("bad"):
            raise AdapterUnusable("damaged")
        return LoadedAdapter(adapter.content_hash, 0.05)

    def install(self, slot, loaded):
        self.slots[slot] = "half written"
        yield
        self.slots[slot] = loaded.packed

    def clear(self, slot):
        self.slots.pop(slot, None)


def paged(bench_class=SteppedBench, slots=4, read_steps=2, **given):
    """A bench that checks, in every step, that each row's slot holds its request's adapter."""
    disk = Disk(slots, read_steps)
    bench = bench_class(adapter_store=disk, **{"pages": 400, "rows": 8} | given)
    bench.disk = bench.scheduler.adapter_pager._readers = disk
    forward, step, row_slots = bench.runner.forward, bench.step, {}

    def checked_forward(plan):
        for chunk in plan.chunks:
            if chunk.new_request:
                row_slots[chunk.row] = chunk.new_request.adapter_slot
            adapter = bench.sequences.running[chunk.row].request.adapter
            assert disk.slots.get(row_slots[chunk.row]) == (adapter and adapter.content_hash)
        forward(plan)

    def ticking_step():
        disk.tick()
        step()
        assert not bench.step_loop.retried_steps

    bench.runner.forward, bench.step = checked_forward, ticking_step
    return bench


def request(name, adapter, prompt=(1, 2, 3), **given):
    return replace(make_request(name, prompt, **given), adapter=adapter and Adapter(adapter, Path(adapter), 8))


def steps_to_first_token(bench, request):
    bench.add(request)
    return bench.steps_until(lambda: bench.tokens[request.id], 5000)


@pytest.mark.parametrize("bench_class", [SteppedBench, OverlapBench, SpeculativeBench, RecurrentOverlapBench])
@pytest.mark.parametrize("seed", range(6))
def test_under_any_pressure_each_row_has_its_own_adapter_and_every_request_ends(bench_class, seed):
    rng = random.Random(seed)
    bench = paged(bench_class, slots=rng.choice([1, 2, 5]), rows=rng.choice([2, 6]), pages=rng.choice([14, 60]))
    requests, ended_early = {}, set()
    for number in range(70):
        fields = {"tenant": rng.choice("aabc"), "tier": rng.choice(TIERS), "credit": rng.choice([2, 99])}
        adapter, prompt = rng.choice([None, "bad", *"pqrstuv"]), [7] * rng.randrange(1, 20)
        requests[str(number)] = own = request(str(number), adapter, prompt, max_tokens=rng.randrange(1, 25), **fields)
        bench.add(own)
        for _ in range(rng.randrange(4)):
            bench.step()
        if rng.random() < 0.15:
            tenant, name = rng.choice("abc"), rng.choice(list(requests))
            deltas = bench.scheduler.forget(tenant) if rng.random() < 0.3 else bench.scheduler.abort(name)
            ended_early |= {delta.request_id for delta in deltas}
            bench.note(deltas)
        bench.scheduler.grant(rng.choice(list(requests)), 3)
    for name in requests:
        bench.scheduler.grant(name, 99)
    bench.steps_until(lambda: not bench.has_work, 20_000)
    for name in requests.keys() - ended_early:
        is_bad = requests[name].adapter and requests[name].adapter.content_hash == "bad"
        assert (bench.tokens[name], bench.finishes[name].reason) == (([], "error") if is_bad else alone(requests[name]))
    for tenant in "abc":
        bench.scheduler.forget(tenant)
    assert not bench.disk.slots
    assert not bench.sequences.adapters.tenants


def test_a_read_that_never_ends_holds_up_no_other_request():
    bench = paged()
    bench.add(request("stuck", "stuck"))
    bench.step()
    assert steps_to_first_token(bench, request("batch", None, tier="batch")) == 1
    assert steps_to_first_token(bench, request("own", None)) == 1
    assert steps_to_first_token(bench, request("other", "x", tenant="b")) == LOAD_STEPS
    assert bench.scheduler.stats().waiting == 1
    assert bench.scheduler.stats().parked == 0


def test_a_model_whose_only_request_waits_for_its_adapter_still_asks_for_steps():
    bench = paged()
    bench.add(request("a", "x"))
    assert bench.step_loop.demand().weights == {("a", "default"): 1}


def flooded(**given):
    bench = paged(audits=False, **given)
    bench.add(*(request(f"flood {n}", f"flood {n}", max_tokens=60) for n in range(1000)))
    bench.steps_until(lambda: bench.scheduler.stats().running == 4)
    return bench


@pytest.mark.parametrize("adapter", [None, "x"])
def test_a_flood_of_a_thousand_adapters_delays_no_other_tenant(adapter):
    quiet = request("quiet", adapter, tenant="b")
    assert steps_to_first_token(flooded(), quiet) == steps_to_first_token(paged(), quiet)


def test_two_tenants_that_want_every_slot_get_half_each_and_then_swap_no_more():
    bench = flooded()
    bench.add(*(request(f"b{n}", f"b{n}", tenant="b", max_tokens=60) for n in range(9)))
    for _ in range(40):
        bench.step()
    assert sorted(name[0] for name in bench.disk.slots.values()) == ["b", "b", "f", "f"]
    assert len(bench.disk.reads) == 6


def test_a_flood_leaves_another_tenants_idle_adapter_alone_for_a_while():
    bench = flooded()
    steps_to_first_token(bench, request("first", "x", tenant="b"))
    for _ in range(300):
        bench.step()
    assert "x" in bench.disk.slots.values()
    bench.now_s += KEEP_IDLE_S
    bench.step()
    assert "x" not in bench.disk.slots.values()


@pytest.mark.parametrize("tenant", "ab")
def test_with_one_slot_a_long_request_gives_way_after_a_time_slice_and_recomputes_nothing(tenant):
    bench = paged(slots=1)
    steps_to_first_token(bench, long := request("long", "x", max_tokens=400))
    assert TIME_SLICE_STEPS < steps_to_first_token(bench, request("short", "y", tenant=tenant)) < TIME_SLICE_STEPS + 9
    bench.drain()
    assert bench.tokens["long"] == alone(long)[0]
    assert bench.runner.computed_tokens == 2 + 400 + 2 + 4


@pytest.mark.parametrize(("tenant", "tier"), [("b", "batch"), ("a", "flex")])
def test_the_batch_tier_and_a_tenants_own_lower_tier_give_their_slot_up_at_once(tenant, tier):
    bench = paged(slots=1)
    steps_to_first_token(bench, request("low", "x", tenant=tenant, tier=tier, max_tokens=900))
    assert steps_to_first_token(bench, request("high", "y", max_tokens=400)) == LOAD_STEPS
    bench.steps_until(lambda: "high" in bench.finishes)
    assert bench.disk.reads == ["x", "y"]


def test_beside_another_tenant_one_reads_for_a_fifth_of_the_time(monkeypatch):
    reads = {}
    for is_shared in (False, True):
        bench = paged(slots=64, pages=4000, audits=False)
        monkeypatch.setattr(adapter_pager.time, "thread_time", iter(n / 20 for n in range(10**6)).__next__)
        bench.add(*(request(str(n), str(n), max_tokens=1) for n in range(300)))
        bench.add(*[request("stream", None, tenant="b", max_tokens=900)] * is_shared)
        for _ in range(500):  # 5 s, and each read counts 0.05 s
            bench.step()
        reads[is_shared] = len(bench.disk.reads)
    assert reads[False] > 150
    assert 20 <= reads[True] <= 30


def test_the_prefix_cache_is_shared_only_by_requests_with_the_same_adapter():
    bench = paged()
    for number, adapter in enumerate([None, "x", "y", "x", None]):
        bench.add(request(str(number), adapter, range(17)))
        bench.drain()
    assert [finish.usage.cached_tokens for finish in bench.finishes.values()] == [0, 0, 0, 16, 16]


def test_requests_that_wait_for_adapters_count_toward_the_queues_depth():
    bench = paged(queue_depth=3, rows=2)
    bench.add(*(request(str(n), str(n)) for n in range(7)), request("other", None, tenant="b"))
    assert {name: finish.reason for name, finish in bench.finishes.items()} == dict.fromkeys("564", "shed")


def test_a_model_with_no_slots_refuses_an_adapter():
    bench = Bench()
    bench.add(request("a", "x"))
    assert bench.finishes["a"].reason == "error"
