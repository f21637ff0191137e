"""The pooling loop's queue, with a runner whose clock follows the cost model."""

import random
from collections import Counter, defaultdict

import numpy as np
import pytest

from fairlane.engine.pooling.jobs import ScratchPages
from fairlane.engine.pooling.loop import PoolingLoop
from fairlane.engine.pooling.planner import SHORT_STEP_S, StepLimits
from fairlane.engine.pooling.pooler import Pooler
from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.scheduler.step_budget import MAX_STEP_S
from fairlane.engine_api import TIERS, PoolingInput, PoolingRequest

TOKEN_S = 1e-4
PAGE_TOKENS = 4
RAISES, NAN = 666, 667


class Rig:
    """A token's hidden state is the sum of its input's tokens so far, which a decoder reads through its pages."""

    def __init__(self, pages=None, queue_depth=1000):
        self.now_s = 1.0
        self.slots = {}
        self.tokens = Counter()  # that have been computed, by their value
        self.pooled = defaultdict(bytes)
        self.finishes = {}
        self.loop = PoolingLoop(
            self,
            Pooler(["lasttoken"], [], 1),
            CostModel(token_s=TOKEN_S, step_s=TOKEN_S),
            StepLimits(5000, 256),
            context_tokens=4000,
            queue_depth=queue_depth,
            pages=pages and ScratchPages(pages, PAGE_TOKENS),
            clock=lambda: self.now_s,
        )

    def run(self, pieces):
        rows = []
        for piece in pieces:
            if RAISES in piece.tokens:
                raise RuntimeError("a fault")
            context = piece.input.tokens
            if piece.pages:
                slots = [(piece.pages[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in range(piece.span.stop)]
                self.slots.update(zip(slots[piece.span.start :], piece.tokens, strict=True))
                context = [self.slots[slot] for slot in slots]
            rows += [np.nan if NAN in context else sum(context[: at + 1]) for at in piece.outputs]
            self.tokens.update(piece.tokens)
        self.now_s += TOKEN_S * (1 + sum(len(piece.span) for piece in pieces))
        return np.array(rows, np.float32).reshape(-1, 1)

    def add(self, name, token=1, inputs=1, length=50, tenant=None, **given):
        self.take(
            self.loop.add(PoolingRequest(name, tenant or name, [PoolingInput([token] * length)] * inputs, **given))
        )

    def take(self, deltas):
        for delta in deltas:
            assert delta.request_id not in self.finishes
            self.pooled[delta.request_id] += delta.pooled
            if delta.finish:
                self.finishes[delta.request_id] = delta.finish
        self.loop.audit()

    def step(self, count=1, **given):
        """Returns the time taken."""
        began_s = self.now_s
        for _ in range(count):
            if self.loop.has_work:
                self.take(self.loop.step(**given))
        return self.now_s - began_s

    @property
    def reasons(self):
        return {name: finish.reason for name, finish in self.finishes.items()}


def test_a_step_is_bounded_and_shorter_beside_another_model():
    rig = Rig()
    rig.add("flood", inputs=2000)
    assert 0.9 * MAX_STEP_S < rig.step() <= MAX_STEP_S
    assert rig.loop.last_step_s == pytest.approx(MAX_STEP_S, rel=0.1)
    assert 0.7 * SHORT_STEP_S < rig.step(is_shared=True) <= SHORT_STEP_S


@pytest.mark.parametrize("tenant", ["quiet", "flood"])
def test_a_small_request_is_answered_in_the_next_step_of_a_flood(tenant):
    rig = Rig()
    for number in range(20):
        rig.add(f"flood{number}", inputs=2000, tenant="flood")
    rig.step(5)
    rig.add("query", tenant=tenant)
    step_s = rig.step()
    assert rig.reasons == {"query": "stop"}
    assert step_s <= (SHORT_STEP_S if tenant == "quiet" else MAX_STEP_S)


def test_a_tenants_small_requests_do_not_starve_its_large_one():
    rig = Rig()
    rig.add("large", inputs=100, tenant="a")
    for number in range(500):
        rig.add(str(number), inputs=5, tenant="a")
        if number % 5 == 4:
            rig.step()
    assert "large" in rig.finishes


def test_tenants_share_tokens_by_weight_and_tier_whatever_their_inputs_lengths():
    rig = Rig()
    rig.add("a", 1, 2000, 10)
    rig.add("b", 2, 2000, 200, weight=3.0)
    rig.add("c", 3, 2000, 50, tier="flex")
    rig.step(40)
    assert rig.tokens[2] / rig.tokens[1] == pytest.approx(3, rel=0.05)
    assert (rig.tokens[1] + rig.tokens[2]) / rig.tokens[3] == pytest.approx(8, rel=0.05)
    assert rig.loop.demand().weights == {("a", "default"): 1, ("b", "default"): 3, ("c", "flex"): 1}


def test_the_batch_tier_takes_only_idle_steps():
    rig = Rig()
    rig.add("lines", 2, 100, tier="batch")
    rig.add("live", 1, 100, tier="flex")
    while "live" not in rig.finishes:
        rig.step()
    assert not rig.tokens[2]
    rig.step(10)
    assert rig.reasons["lines"] == "stop"


def test_a_deadline_that_cannot_be_met_is_refused_before_any_work():
    rig = Rig()
    rig.add("flood", inputs=2000)
    rig.add("late", inputs=100, deadline_s=rig.now_s + 0.8)
    rig.add("in time", inputs=100, deadline_s=rig.now_s + 1.2)
    assert rig.step(11) < 1.2
    assert rig.reasons == {"late": "deadline", "in time": "stop"}
    assert rig.finishes["late"].usage.prompt_tokens == 0


def test_a_full_queue_sheds_the_tenant_with_the_most_waiting():
    rig = Rig(queue_depth=3)
    for number in range(3):
        rig.add(f"flood{number}", tenant="flood")
    rig.add("quiet")
    assert rig.reasons == {"flood2": "shed"}


def test_an_abort_reports_the_tokens_that_were_computed():
    rig = Rig()
    rig.add("a", inputs=2000)
    rig.step(2)
    rig.take(rig.loop.abort("a"))
    assert rig.finishes["a"].usage.prompt_tokens == rig.tokens[1] > 0
    assert not rig.loop.has_work


@pytest.mark.parametrize("token", [RAISES, NAN])
def test_a_fault_fails_only_its_own_request(token):
    rig = Rig()
    for name in "abc":
        rig.add(name, token if name == "b" else 1, tenant="one")
    rig.step()
    assert rig.reasons == {"a": "stop", "b": "error", "c": "stop"}


def test_a_decoders_long_input_does_not_hold_up_a_short_one():
    rig = Rig(pages=2000)
    rig.add("long", length=4000)
    assert rig.step() == pytest.approx(MAX_STEP_S)
    rig.add("short")
    rig.step()
    assert rig.reasons == {"short": "stop"}


@pytest.mark.parametrize("pages", [None, 700])
@pytest.mark.parametrize("seed", range(6))
def test_random_traffic_gets_each_result_in_order_and_leaves_nothing_behind(seed, pages):
    rig, rng, expected = Rig(pages, queue_depth=20), random.Random(seed), {}
    for number in range(120):
        lengths = [rng.choice([1, 3, 40, 300, 2700]) for _ in range(rng.randint(1, 4))]
        inputs = [PoolingInput(rng.choices(range(600), k=length)) for length in lengths]
        if rng.random() < 0.05:
            inputs[-1].tokens[-1] = rng.choice([RAISES, NAN])
        expected[str(number)] = [sum(each.tokens) for each in inputs]
        rig.take(rig.loop.add(PoolingRequest(str(number), rng.choice("abc"), inputs, tier=rng.choice(TIERS))))
        rig.step(rng.randrange(3), is_shared=rng.random() < 0.3)
        rig.take(rig.loop.abort(str(rng.randrange(2 * number + 1))))
        if rng.random() < 0.03:
            rig.take(rig.loop.forget("a"))
        assert bool(rig.loop.demand().weights) == rig.loop.has_work
    rig.step(1000)
    assert rig.finishes.keys() == expected.keys()
    assert list(rig.reasons.values()).count("stop") > 40
    for name, sums in expected.items():
        found = np.frombuffer(rig.pooled[name], "<f4").tolist()
        assert found == (sums if rig.reasons[name] == "stop" else sums[: len(found)])
