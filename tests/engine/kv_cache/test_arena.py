"""Models with pages of different sizes in one arena, stepped by the real engine."""

import random
from dataclasses import replace

import pytest

from fairlane.engine.core import Engine
from fairlane.engine.kv_cache.arena import KvArena
from fairlane.engine.kv_cache.manager import KVCacheManager
from fairlane.engine.kv_cache.pool import PagePool
from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.scheduler.scheduler import Scheduler
from fairlane.engine.step import StepLoop
from tests.support.bench import alone
from tests.support.fake_runner import FakeAsyncRunner, FakeRunner, make_request

PAGE_TOKENS = 4


class Slots:
    """A runner's KV, in the memory of all. Reading what another model has overwritten raises."""

    def __init__(self, memory, name, token_bytes):
        self._memory = memory
        self._name = name
        self._token_bytes = token_bytes

    def _span(self, slot):
        start = (slot[0] * PAGE_TOKENS + slot[1]) * self._token_bytes
        return slice(start, start + self._token_bytes)

    def __setitem__(self, slot, entry):
        self._memory[self._span(slot)] = [(self._name, entry)] * self._token_bytes

    def __getitem__(self, slot):
        ((name, entry),) = set(self._memory[self._span(slot)])
        assert name == self._name
        return entry


class Device:
    def __init__(self, size_bytes, runner_class=FakeRunner, **token_bytes):
        self.discarded = []
        self.arena = KvArena(size_bytes, self.discarded.append)
        self.memory = [None] * size_bytes
        self.engine = Engine()
        self.engine._deliver = self._receive
        self.engine._serving = True
        self.runner_class = runner_class
        self.shares = {}
        self.requests = {}
        self.outputs = {}
        self.finishes = {}
        for name, size in token_bytes.items():
            self.add(name, size)

    def add(self, name, token_bytes):
        page_bytes = PAGE_TOKENS * token_bytes
        cache = KVCacheManager(PagePool(self.arena.size_bytes // page_bytes, PAGE_TOKENS, pages=()))
        cache.share = self.shares[name] = self.arena.join(cache.pool, page_bytes)
        runner = self.runner_class(PAGE_TOKENS)
        runner._slots = Slots(self.memory, name, token_bytes)
        costs = CostModel(token_s=0.001, step_s=0.01)
        costs.observe = lambda plan, duration_s: None
        scheduler = Scheduler(cache, rows=8, budget_tokens=32, context_tokens=10**4, cost_model=costs)
        self.engine.add_model(name, StepLoop(scheduler, runner))

    def submit(self, model, name, prompt, **options):
        prompt = random.Random(name).choices(range(50), k=prompt) if isinstance(prompt, int) else prompt
        self.requests[name] = replace(make_request(name, prompt, **options), model=model)
        self.engine.submit([self.requests[name]])

    def step(self, count=1):
        for _ in range(count):
            self.engine._inbox.put(lambda: None)
            self.engine._iterate()

    def finish(self, *names, within=20_000):
        for steps in range(within):
            if self.finishes.keys() >= set(names or self.requests):
                self.engine._audit()
                return steps
            self.step()
        raise AssertionError(f"still open: {self.requests.keys() - self.finishes.keys()}")

    def _receive(self, deltas):
        for delta in deltas:
            self.outputs.setdefault(delta.request_id, []).extend(token.id for token in delta.tokens)
            if delta.finish:
                self.finishes[delta.request_id] = delta.finish


@pytest.mark.parametrize("runner_class", [FakeRunner, FakeAsyncRunner])
@pytest.mark.parametrize("seed", range(6))
def test_replies_are_as_if_each_model_were_alone_however_the_memory_moves(seed, runner_class):
    rng = random.Random(seed)
    sizes = {"a": rng.choice([1, 2]), "b": 3, "c": rng.choice([7, 10])}
    device = Device(rng.choice([1200, 4400]), runner_class, **sizes)
    prefixes = [rng.choices(range(50), k=40) for _ in range(3)]
    held = set()
    for number in range(120):
        model = rng.choice("abc" if number % 40 < 20 else "abc"[number // 40])
        room = min(160, device.shares[model].pool.page_count * PAGE_TOKENS)
        prompt = (rng.choice(prefixes) + rng.choices(range(50), k=120))[: rng.randint(1, room - 1)]
        options = {"tenant": rng.choice("xyz"), "tier": rng.choice(["priority", "default", "default", "flex", "batch"])}
        device.submit(model, str(number), prompt, max_tokens=rng.randint(1, min(30, room - len(prompt))), **options)
        device.step(rng.randrange(8))
        device.engine._audit()
        held.add(tuple(share.held_bytes for share in device.shares.values()))
    device.finish()
    for name, request in device.requests.items():
        assert (device.outputs[name], device.finishes[name].reason) == alone(request)
    assert device.engine.stats.retried_steps == 0
    assert len(held) > 10


def test_an_idle_models_memory_all_goes_to_one_that_needs_it_and_comes_back():
    device = Device(4800, a=2, b=3)
    for name, model, tokens in [("first", "a", 2390), ("second", "b", 1590), ("third", "a", 2390)]:
        device.submit(model, name, tokens)
        device.finish()
        assert device.shares[model].held_bytes > 0.99 * 4800


def flood(device, model, count=60, **options):
    for number in range(count):
        device.submit(model, f"flood{number}", 250, max_tokens=100, tenant="flood", **options)
    device.step(120)


@pytest.mark.parametrize("tier", ["default", "batch"])
def test_a_flood_that_fills_the_memory_gives_way_at_once_to_a_tenant_of_another_model(tier):
    device = Device(4096, a=2, b=3)
    flood(device, "a", tier=tier)
    assert device.engine.stats.kv_used_share > 0.8
    device.submit("b", "quiet", 480, tenant="quiet")
    assert device.finish("quiet") <= 2 * (480 / 32 + 4) + 2


def test_a_flood_on_another_model_never_preempts_a_tenant_within_its_share():
    device = Device(4096, a=2, b=3)
    for name in ("one", "two"):
        device.submit("b", name, 100, max_tokens=200, tenant="quiet")
    flood(device, "a")
    device.finish("one", "two")
    assert device.engine.stats_of("b").preemptions == 0


def test_a_flood_takes_no_cached_prefix_from_a_model_that_holds_less():
    device = Device(4096, a=2, b=3)
    prompt = list(range(41))
    device.submit("b", "before", prompt)
    device.finish()
    for number in range(30):
        device.submit("a", f"flood{number}", 200, tenant="flood")
        device.finish()
    device.submit("b", "after", prompt)
    device.finish()
    assert device.finishes["after"].usage.cached_tokens == 40


def test_a_prompt_that_needs_nearly_all_the_memory_is_not_starved_by_a_flood():
    device = Device(4096, a=2, b=3)
    flood(device, "a", count=300)
    device.submit("b", "long", 1300, tenant="quiet")
    device.finish("long", within=400)
    device.finish("flood20")


def test_a_model_that_leaves_gives_up_exactly_its_own_memory():
    device = Device(4096, a=2, b=3)
    device.submit("b", "some", 300)
    device.finish()
    held_bytes = device.shares["b"].held_bytes
    device.engine.remove_model("b")
    device.shares["b"].leave()
    assert sum(map(len, device.discarded)) == held_bytes
    written = {address for address, cell in enumerate(device.memory) if cell}
    assert written <= {address for span in device.discarded for address in span}
    device.submit("a", "all", 2040)
    device.finish()
