"""A quiet tenant's times beside floods, on a simulated clock."""

import itertools
import random
import statistics
import time

import pytest

from tests.support.bench import AttentionBench
from tests.support.fake_runner import make_request
from tests.support.matchers import constrained

_NUMBERS = itertools.count(1000)


def plain(prompt_tokens, max_tokens, **fields):
    def request(name):
        return make_request(name, [next(_NUMBERS)] * prompt_tokens, max_tokens=max_tokens, **fields)

    return request


def slow_masks(bench):
    def spend(position):
        bench.now_s += 0.012

    return lambda name: constrained(name, [[1, 2]], on_advance=spend, max_tokens=200)


# How many requests the flood keeps open, and what makes them.
FLOODS = {
    "prompts": (48, lambda bench: plain(384, 64)),
    "long prompt": (1, lambda bench: plain(8000, 1)),
    "scored prompts": (4, lambda bench: plain(8000, 0, prompt_logprobs=0)),
    "short scored prompts": (64, lambda bench: plain(8, 0, prompt_logprobs=0)),
    "decodes": (32, lambda bench: plain(1, 4000)),
    "long contexts": (32, lambda bench: lambda name: make_request(name, [7] * 6000, max_tokens=2000)),
    "tiny requests": (64, lambda bench: plain(1, 1)),
    "one short prompt after another": (1, lambda bench: plain(80, 1)),
    "slow masks": (32, slow_masks),
}


def step_flooded(bench, count, make):
    while sum(s.request.tenant == "a" for s in bench.sequences.by_id.values()) < count:
        bench.add(make(f"flood{next(_NUMBERS)}"))
    began_s = bench.now_s
    if bench.has_work:
        bench.step()
    return bench.now_s - began_s


def probe(bench, count, make, rng, phase, prompt_tokens):
    """The first token's time and the gaps of a request that arrives when `phase` of a step is still to run."""
    for _ in range(rng.randint(8, 14)):
        last_step_s = step_flooded(bench, count, make)
    times_s = [bench.now_s - phase * last_step_s]
    bench.add(plain(prompt_tokens, 24, tenant="quiet")(name := f"probe{next(_NUMBERS)}"))
    while name not in bench.finishes:
        step_flooded(bench, count, make)
        times_s += [bench.now_s] * (len(bench.tokens[name]) + 1 - len(times_s))
    first_s, *gaps_s = (later - earlier for earlier, later in itertools.pairwise(times_s))
    return first_s, gaps_s


def slowdowns(flood, monkeypatch, *, budget=96, prompt_tokens=64):
    """Of the quiet tenant's first tokens and of its gaps."""
    bench, rng = AttentionBench(budget=budget), random.Random(0)
    monkeypatch.setattr(time, "thread_time", lambda: bench.now_s)
    alone_first_s, (alone_gap_s, *_) = probe(bench, 0, None, rng, 0, prompt_tokens)
    count, maker = FLOODS[flood]
    for _ in range(220):
        step_flooded(bench, count, maker(bench))
    probes = [probe(bench, count, maker(bench), rng, tenths / 10, prompt_tokens) for tenths in range(11)]
    firsts = [first_s / alone_first_s for first_s, _ in probes]
    return firsts, [gap_s / alone_gap_s for _, gaps_s in probes for gap_s in gaps_s]


@pytest.mark.parametrize("flood", FLOODS)
def test_a_quiet_tenant_is_within_twice_its_times_alone_at_the_median_and_four_times_at_worst(flood, monkeypatch):
    firsts, gaps = slowdowns(flood, monkeypatch)
    assert statistics.median(firsts) <= 2
    assert statistics.median(gaps) <= 2
    assert max(firsts) <= 4
    assert max(gaps) <= 4


@pytest.mark.parametrize("budget", [48, 64, 71])
@pytest.mark.parametrize("flood", ["prompts", "long prompt", "decodes", "long contexts"])
def test_so_is_its_first_token_with_a_budget_that_barely_holds_its_prompt_or_does_not(flood, budget, monkeypatch):
    firsts, _ = slowdowns(flood, monkeypatch, budget=budget)
    assert statistics.median(firsts) <= 2
    assert max(firsts) <= 4


@pytest.mark.parametrize("flood", ["decodes", "long contexts"])
def test_a_prompt_of_many_budgets_has_about_half_of_the_time_beside_many_streams(flood, monkeypatch):
    firsts, _ = slowdowns(flood, monkeypatch, prompt_tokens=600)
    assert statistics.median(firsts) <= 2.25


@pytest.mark.parametrize("prompt_tokens", [64, 150, 2000])
def test_many_streams_keep_a_third_of_their_speed_beside_one_prompt_after_another(prompt_tokens):
    def tokens_per_s(prompts):
        bench = AttentionBench()
        bench.add(*(plain(1, 4000, tenant="streams")(str(n)) for n in range(30)))
        for _ in range(300):
            step_flooded(bench, prompts, plain(prompt_tokens, 1))
        return sum(len(bench.tokens[str(n)]) for n in range(30)) / (bench.now_s - 1)

    assert tokens_per_s(1) / tokens_per_s(0) > 1 / 3


def flood_tokens_per_s(bench, **quiet):
    count, maker = FLOODS["prompts"]
    if quiet:
        bench.add(plain(4, 8000, tenant="quiet", **quiet)("stream"))
    for _ in range(300):
        step_flooded(bench, count, maker(bench))
    return (bench.runner.computed_tokens - len(bench.tokens["stream"])) / (bench.now_s - 1)


def test_a_paced_tenant_keeps_a_third_of_its_speed_and_all_of_it_with_a_higher_weight_or_no_bound():
    alone = flood_tokens_per_s(AttentionBench())
    assert 0.33 < flood_tokens_per_s(AttentionBench(), weight=1) / alone < 0.6
    assert flood_tokens_per_s(AttentionBench(), weight=0.05) / alone > 0.95
    assert flood_tokens_per_s(AttentionBench(max_slowdown=1000), weight=1) / alone > 0.95


def test_a_paced_tenants_streams_take_turns_and_its_new_request_starts():
    bench = AttentionBench()
    bench.add(plain(4, 900, tenant="quiet")("quiet"), *(plain(1, 900)(str(n)) for n in range(24)))
    bench.steps_until(lambda: bench.tokens["23"])
    bench.tokens.clear()
    for _ in range(100):
        bench.step()
    lengths = [len(bench.tokens[str(n)]) for n in range(24)]
    assert 15 < min(lengths) <= max(lengths) < 30
    bench.add(plain(32, 1)("new"))
    assert bench.steps_until(lambda: "new" in bench.finishes) <= 16


def test_many_tenants_with_a_stream_each_all_run_in_every_step():
    bench = AttentionBench()
    bench.add(*(plain(1, 60, tenant=str(n))(str(n)) for n in range(32)))
    assert bench.steps_until(lambda: len(bench.finishes) == 32) == 60


@pytest.mark.parametrize(("is_beside_a_stream", "fewest", "most"), [(False, 32, 32), (True, 2, 6)])
def test_beside_a_stream_each_request_that_starts_counts_for_the_gateways_time(is_beside_a_stream, fewest, most):
    bench = AttentionBench()
    if is_beside_a_stream:
        bench.add(plain(4, 900, tenant="quiet")("quiet"))
        bench.step()
    bench.add(*(plain(1, 1)(str(n)) for n in range(64)))
    bench.step()
    assert fewest <= len(bench.finishes) <= most


def test_beside_a_stream_a_very_long_prompt_goes_on_in_under_half_of_the_steps():
    bench = AttentionBench()
    bench.add(plain(12_000, 1)("long"))
    bench.steps_until(lambda: bench.runner.computed_tokens > 10_000)
    bench.add(plain(4, 900, tenant="quiet")("quiet"))
    bench.steps_until(lambda: len(bench.tokens["quiet"]) > 20)
    chunks = [chunk for _ in range(100) for chunk in bench.step().chunks if chunk.start > 10_000]
    assert 30 <= len(chunks) < 50


@pytest.mark.parametrize("left_tokens", [40, 60, 80])
def test_a_newcomer_does_not_wait_for_the_end_of_a_long_prompt_that_takes_several_steps(left_tokens):
    bench = AttentionBench(budget=96)
    bench.add(plain(12_000, 1)("long"))
    bench.steps_until(lambda: bench.runner.computed_tokens >= 12_000 - left_tokens - 15)
    bench.add(plain(64, 1, tenant="quiet")("quiet"))
    assert bench.steps_until(lambda: "quiet" in bench.finishes) <= 2


def test_steps_stay_shorter_for_a_while_after_a_quiet_tenant_has_left():
    bench = AttentionBench()
    count, maker = FLOODS["prompts"]

    def longest_step_s(steps):
        return max(step_flooded(bench, count, maker(bench)) for _ in range(steps))

    alone_s = longest_step_s(50)
    bench.add(plain(4, 8, tenant="quiet")("quiet"))
    longest_step_s(20)
    assert longest_step_s(150) < 0.85 * alone_s
    assert longest_step_s(100) > 0.95 * alone_s
