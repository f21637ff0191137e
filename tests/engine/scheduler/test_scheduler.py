import random
from collections import Counter

import pytest

from fairlane.engine.kv_cache import states
from fairlane.engine.scheduler import preemption
from fairlane.engine_api import TIERS
from tests.support.bench import (
    GROUPED_STEPPED_BENCHES,
    Bench,
    GroupedCache,
    OffloadBench,
    OffloadOverlapBench,
    OverlapBench,
    OverlapTreeBench,
    RecurrentBench,
    SpeculativeBench,
    WindowBench,
    WindowTreeBench,
    alone,
    scored_alone,
)
from tests.support.fake_runner import make_request


def random_mix(bench_class, seed):
    rng = random.Random(seed)
    page_tokens = rng.choice([1, 3, 4, 16])
    bench = bench_class(
        pages=-(-rng.choice([64, 80, 400]) // page_tokens),
        page_tokens=page_tokens,
        rows=rng.randint(1, 8),
        budget=rng.choice([1, 3, 8, 64]),
        tokens_a_step=rng.choice([lambda: 1, lambda: rng.randint(0, 4)]),
    )
    stems = [[rng.randrange(40) for _ in range(36)] for _ in range(2)]
    requests = {
        str(number): make_request(
            str(number),
            rng.choice(stems)[: rng.randint(1, 36)] + [rng.randrange(40) for _ in range(rng.randint(0, 4))],
            tenant=(tenant := rng.choice("aabc")),
            weight={"a": 1, "b": 4, "c": 0.5}[tenant],
            tier=rng.choice([*TIERS, "default", "default"]),
            credit=rng.choice([0, 3, 100]),
            max_tokens=rng.randint(0, 24),
            prompt_logprobs=rng.choice([None, None, None, 0]),
            seed=rng.randrange(2),
            stop_tokens=frozenset([0]),
        )
        for number in range(25)
    }
    unsent, credit, aborted = list(requests.values()), {}, set()
    for _ in range(20_000):
        unfinished = [name for name in credit if name not in bench.finishes]
        if not unsent and not unfinished:
            break
        if unsent and rng.random() < 0.4:
            bench.add(request := unsent.pop())
            credit[request.id] = request.credit_tokens
        if credit and rng.random() < 0.03:
            aborted.add(name := rng.choice(list(credit)))
            bench.note(bench.scheduler.abort(name))
        if unfinished and rng.random() < 0.5:
            bench.scheduler.grant(name := rng.choice(unfinished), tokens := rng.randint(1, 6))
            credit[name] += tokens
        if bench.has_work:
            bench.step()
        assert all(len(bench.tokens[name]) <= tokens for name, tokens in credit.items())
    return bench, requests, aborted


@pytest.mark.parametrize(
    "bench_class",
    [
        *(Bench, OverlapBench, SpeculativeBench),
        *(pytest.param(each, marks=pytest.mark.long) for each in (OverlapTreeBench, WindowTreeBench)),
        *(
            pytest.param(each, marks=pytest.mark.long)
            for each in (OffloadBench, OffloadOverlapBench, WindowBench, RecurrentBench, *GROUPED_STEPPED_BENCHES)
        ),
    ],
)
def test_under_any_mix_each_request_gets_the_tokens_it_gets_alone_and_one_final_delta(monkeypatch, bench_class):
    for name in ("TIME_SLICE_TOKENS", "MIN_LEAD", "STARVATION_STEPS"):
        monkeypatch.setattr(preemption, name, 3)  # so that these short requests meet every rule
    monkeypatch.setattr(states, "MIN_SNAPSHOT_TOKENS", 1)
    seen = Counter()
    for seed in range(100 if issubclass(bench_class, GroupedCache) else 200):
        bench, requests, aborted = random_mix(bench_class, seed)
        assert bench.finishes.keys() == requests.keys(), f"seed {seed}"
        for name, request in requests.items():
            (expected, reason), tokens, finish = alone(request), bench.tokens[name], bench.finishes[name]
            if finish.reason == "abort":
                assert name in aborted
                assert tokens == expected[: len(tokens)], f"seed {seed}"
            else:
                assert (tokens, finish.reason) == (expected, reason), f"seed {seed}"
                assert finish.usage.prompt_tokens == len(request.prompt)
            if request.sampling.prompt_logprobs is not None:
                scores = bench.prompt_logprobs[name]
                scored_tokens = len(scores) if finish.reason == "abort" and not tokens else None
                assert scores == scored_alone(request)[:scored_tokens], f"seed {seed}"
            assert finish.usage.completion_tokens == len(tokens)
            assert finish.usage.cached_tokens <= min(finish.usage.prompt_tokens, len(request.prompt) - 1)
            seen.update([finish.reason, "hit" if finish.usage.cached_tokens else "miss"])
        load = bench.scheduler.stats()
        assert (load.running, load.waiting, load.parked, load.kv_used_tokens) == (0, 0, 0, 0)
        seen.update(preemption=load.preemptions, displacement=load.displacements, restored=load.restored_tokens)
    assert min(seen[kind] for kind in ("stop", "length", "abort", "hit", "preemption", "displacement")) > 100
    assert (seen["restored"] > 1000) == (
        issubclass(bench_class, OffloadBench) and not issubclass(bench_class, GroupedCache)
    )


def test_decodes_go_first_and_a_prefill_takes_the_rest_of_the_budget():
    bench = Bench(budget=8)
    bench.add(make_request("short", [1, 2], max_tokens=9))
    bench.step()
    bench.add(make_request("long", list(range(20))))
    assert [[len(chunk.tokens) for chunk in bench.step().chunks] for _ in range(3)] == [[1, 7], [1, 7], [1, 6]]


@pytest.mark.parametrize("budget", [6, 200])
def test_requests_that_arrive_together_compute_their_prefix_once(budget):
    bench = Bench(budget=budget)
    bench.add(*(make_request(str(n), [*range(32), n], max_tokens=1) for n in range(4)))
    bench.drain()
    assert bench.runner.computed_tokens == 32 + 4


@pytest.mark.parametrize(("second", "cached"), [({}, 8), ({"tenant": "b"}, 0), ({"salt": "x"}, 0)])
def test_the_prefix_cache_is_private_to_a_tenant_and_a_salt(second, cached):
    bench = Bench()
    for request in (make_request("first", list(range(12))), make_request("second", list(range(12)), **second)):
        bench.add(request)
        bench.drain()
    assert bench.finishes["second"].usage.cached_tokens == cached


def test_a_reply_is_cached_for_the_next_turn():
    bench = Bench()
    bench.add(make_request("first", [1, 2, 3], max_tokens=10))
    bench.drain()
    bench.add(make_request("second", [1, 2, 3, *bench.tokens["first"], 4]))
    bench.drain()
    assert bench.finishes["second"].usage.cached_tokens == 12


def test_cached_tokens_are_fixed_at_first_admission_despite_preemption():
    bench = Bench(pages=14)
    bench.add(*(make_request(name, list(range(22)), max_tokens=30, seed=seed) for seed, name in enumerate("xy")))
    bench.drain()
    assert bench.scheduler.stats().preemptions
    assert [bench.finishes[name].usage.cached_tokens for name in "xy"] == [0, 20]


def test_tenants_take_turns_at_admission():
    bench = Bench(rows=1)
    bench.add(*(make_request(f"flood{n}", [n]) for n in range(5)), make_request("quiet", [9], tenant="b"))
    bench.drain()
    assert "quiet" in list(bench.finishes)[:2]


def test_a_request_out_of_credit_gives_up_its_row_at_once_and_its_pages_first():
    bench = Bench(rows=1)
    bench.add(slow := make_request("slow", [1, 2, 3], credit=2, max_tokens=6), make_request("other", [4]))
    bench.drain()
    assert (list(bench.finishes), len(bench.tokens["slow"])) == (["other"], 2)
    assert (bench.scheduler.stats().parked, bench.scheduler.stats().kv_used_tokens) == (1, 4)
    bench.add(make_request("large", [5] * 250))
    bench.drain()
    assert (bench.finishes["large"].reason, bench.scheduler.stats().kv_used_tokens) == ("length", 0)
    bench.scheduler.grant("slow", 4)
    bench.drain()
    assert bench.tokens["slow"] == alone(slow)[0]


@pytest.mark.parametrize(("prompt", "max_tokens"), [([], 1), ([1] * 9, 0), ([1] * 8, 1), ([1], 8)])
def test_a_request_that_could_never_finish_ends_at_once(prompt, max_tokens):
    bench = Bench(pages=2)
    bench.add(make_request("bad", prompt, max_tokens=max_tokens))
    assert bench.finishes["bad"].reason == "error"
    assert not bench.scheduler.has_work


def test_overlap_scheduling_costs_a_step_in_all_and_computes_nothing_past_a_known_end():
    bench = OverlapBench()
    bench.add(make_request("long", [1, 2], max_tokens=9), make_request("parked", [3], max_tokens=9, credit=4))
    assert bench.steps_until(lambda: not bench.has_work) == 9 + 1
    assert bench.runner.computed_tokens == (2 + 8) + (1 + 3)
