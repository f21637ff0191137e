"""A neighbour's steps beside slow logits processors, on a simulated clock."""

import itertools
import random
from statistics import fmean

import pytest

from fairlane.engine.step_plan import Processed
from fairlane.engine_api import DEFAULT_MAX_SLOWDOWN
from tests.support.bench import TRUE_COSTS, AttentionBench, OverlapBench, SpeculativeBench, alone
from tests.support.fake_runner import make_request
from tests.support.processors import install, using

SLOW_S = 0.1
_NUMBERS = itertools.count(1000)


class WithProcessors:
    """For a bench. A processor's argument is the time that it takes for a token."""

    def __init__(self, **given):
        super().__init__(**given)
        self.processor_times_s = []  # by call of the sampler
        sample = self.runner.sample

        def sample_and_charge(plan, masks):
            sample(plan, masks)
            result = self.runner.collect()
            for row in result.tokens:
                for use in self.runner._requests[row].sampling.processors:
                    result.processed[row] = Processed(use.arguments)
            self.now_s += result.processors_s
            self.processor_times_s.append(result.processors_s)

        self.runner.sample = sample_and_charge


def bench_of(kind=AttentionBench, **given):
    return type("Bench", (WithProcessors, kind), {})(**given)


def slow(token_s=SLOW_S, name=None, **fields):
    number = next(_NUMBERS)
    return make_request(name or str(number), [number], processors=using(install(), token_s), **fields)


def keep_open(bench, tenant, count, make):
    while sum(s.request.tenant == tenant for s in bench.sequences.by_id.values()) < count:
        bench.add(make())


FLOODS = {
    "one stream": (1, lambda: slow(max_tokens=4000)),
    "many streams": (24, lambda: slow(max_tokens=4000)),
    "first tokens": (24, lambda: slow(max_tokens=1)),
    "one first token after another": (1, lambda: slow(max_tokens=1)),
    "a batch": (8, lambda: slow(max_tokens=4000, tier="batch")),
}
NEIGHBOURS = {
    "a stream": lambda: make_request(str(next(_NUMBERS)), [1], tenant="quiet", max_tokens=4000),
    "long prompts": lambda: make_request(str(next(_NUMBERS)), [next(_NUMBERS)] * 3000, tenant="quiet", max_tokens=1),
}


@pytest.mark.parametrize(
    ("flood", "neighbour"),
    [each for each in itertools.product(FLOODS, NEIGHBOURS) if each != ("a batch", "long prompts")],
)
def test_slow_processors_hold_up_few_of_a_neighbours_steps_for_one_call_each_and_still_progress(flood, neighbour):
    bench = bench_of()
    for _ in range(600):
        keep_open(bench, "quiet", 2 if neighbour == "long prompts" else 1, NEIGHBOURS[neighbour])
        keep_open(bench, "a", *FLOODS[flood])
        bench.step()
    fraction = 0.1 if flood == "a batch" else DEFAULT_MAX_SLOWDOWN - 1
    allowance_s = max(0.001, fraction * bench.scheduler.cost_model.decode_s)
    assert max(bench.processor_times_s) == SLOW_S
    assert 0.5 * allowance_s < fmean(bench.processor_times_s) < 1.2 * allowance_s


def test_their_time_is_the_flows_service_and_is_not_learned_as_every_steps():
    services = []
    for token_s in (1e-9, SLOW_S):
        bench = bench_of()
        bench.add(slow(token_s, max_tokens=50))
        (sequence,) = bench.sequences.by_id.values()
        bench.drain()
        services.append(sequence.flow.service)
        assert bench.scheduler.cost_model.step_s == pytest.approx(TRUE_COSTS["step_s"], rel=0.01)
    assert services[1] - services[0] == pytest.approx(50 * SLOW_S / TRUE_COSTS["token_s"], rel=0.01)


@pytest.mark.parametrize(("tenants", "token_s"), [("a", SLOW_S), ("ab", SLOW_S), ("aaab", 1e-4)])
def test_nobody_sits_out_when_alone_or_beside_an_equal_or_within_the_allowance(tenants, token_s):
    bench = bench_of()
    bench.add(*(slow(token_s, tenant=tenant, max_tokens=40) for tenant in tenants))
    assert bench.steps_until(lambda: not bench.has_work) <= 42


def test_a_batch_never_holds_back_a_live_requests_processors():
    bench = bench_of()
    bench.add(slow(name="live", max_tokens=40), make_request("line", [1], tenant="b", tier="batch", max_tokens=4000))
    assert bench.steps_until(lambda: "live" in bench.finishes) == 40


def test_a_new_request_gets_a_turn_among_its_tenants_slow_streams():
    bench = bench_of()
    bench.add(NEIGHBOURS["a stream"](), slow(max_tokens=4000), slow(max_tokens=4000))
    for _ in range(50):
        bench.step()
    bench.add(slow(name="new", max_tokens=1))
    assert bench.steps_until(lambda: "new" in bench.finishes) < 100


def test_drafts_do_not_multiply_a_slow_call_and_other_models_are_told_of_its_time():
    bench = bench_of(SpeculativeBench, accuracy=1)
    bench.add(slow(name="slow", max_tokens=20))
    assert bench.steps_until(lambda: "slow" in bench.finishes) == 20
    assert bench.step_loop.last_step_s > SLOW_S
    bench.add(slow(1e-5, name="quick", max_tokens=20))
    assert bench.steps_until(lambda: "quick" in bench.finishes) < 10


@pytest.mark.parametrize("kind", [OverlapBench, SpeculativeBench])
@pytest.mark.parametrize("seed", range(10))
def test_every_request_ends_with_its_own_tokens_whatever_the_mix(kind, seed):
    bench, rng, requests = bench_of(kind, pages=20), random.Random(seed), []
    for number in range(30):
        fields = {"tenant": rng.choice("abc"), "tier": rng.choice(["default", "flex", "batch"])}
        uses = using(install(), rng.choice([1e-4, 0.004, 0.03])) if rng.random() < 0.7 else ()
        prompt = [rng.randrange(40) for _ in range(rng.randint(1, 40))]
        requests.append(make_request(str(number), prompt, max_tokens=rng.randint(1, 12), processors=uses, **fields))
        bench.add(requests[-1])
        for _ in range(rng.randrange(4)):
            bench.step()
    bench.steps_until(lambda: not bench.has_work, most=10_000)
    assert {each.id: bench.tokens[each.id] for each in requests} == {each.id: alone(each)[0] for each in requests}
    for _ in range(400):
        bench.step()
    assert not bench.scheduler.processor_pacer._accounts
