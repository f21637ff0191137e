"""Constrained requests in the scheduler, and pruning on every backend."""

import itertools
import math
import random
import threading
import time
from collections import Counter
from dataclasses import replace

import pytest
import torch

from fairlane.engine.backends.cpu.backend import CpuBackend
from fairlane.engine.backends.head_costs import HeadCosts
from fairlane.engine.scheduler.grammar_workers import SLOW_S, GrammarWorkers
from fairlane.engine.step_plan import Chunk, NewRequestData, StepPlan, run_plan
from fairlane.engine_api import GrammarFailed, SamplingParams
from tests.support.bench import AttentionBench, Bench, OverlapBench, OverlapTreeBench, SpeculativeBench, SteppedBench
from tests.support.fake_runner import make_request
from tests.support.matchers import VOCAB, constrained, mask_of
from tests.support.tiny_models import build, run_to_end, save_tiny

RUNS = [[1, 2], *[[7]] * 9]  # a choice, and nine forced tokens


def test_jump_forward_tokens_are_computed_as_one_chunk_and_cut_to_credit_and_max_tokens():
    bench = Bench(budget=32)
    bench.add(constrained("r", RUNS, credit=14, max_tokens=23))
    assert [len(bench.step().chunks[0].tokens) for _ in range(2)] == [3, 10]
    assert (len(bench.tokens["r"]), bench.scheduler.has_work) == (14, False)
    bench.scheduler.grant("r", 100)
    bench.drain()
    assert [token == 7 for token in bench.tokens["r"]] == [bool(index % 10) for index in range(23)]
    totals = bench.scheduler.stats().grammar_stats
    assert (bench.finishes["r"].reason, totals.tokens, totals.jump_tokens) == ("length", 23, 19)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("bench_class", [Bench, OverlapBench, SpeculativeBench, OverlapTreeBench])
def test_under_any_load_a_constrained_request_gets_the_tokens_that_it_gets_alone_without_jump_forward(
    seed, bench_class, monkeypatch
):
    clock = [0.0]  # in every other case some masks are slow, so that draws are dropped and rows skip steps
    monkeypatch.setattr(time, "thread_time", lambda: clock[0])

    def spend(position):
        clock[0] += 0.02 * (seed % 2 and position % 5 == 0)

    def requests(jump_forward):
        rng = random.Random(seed)
        for number in range(12):
            legal = [rng.sample(range(40), rng.choice([1, 1, 1, 5])) for _ in range(17)]
            prompt, most = rng.choices(range(40), k=rng.randint(1, 20)), rng.randint(1, 30)
            fields = {
                "tenant": rng.choice("abc"),
                "max_tokens": most,
                "credit": rng.randint(1, 9) + 99 * (not jump_forward),
            }
            request = constrained(str(number), legal, prompt, jump_forward=jump_forward, on_advance=spend, **fields)
            yield replace(request, matcher=None) if number % 4 == 0 else request

    rng, crowded = random.Random(seed), bench_class(pages=20, rows=4, budget=12)
    crowded.add(*requests(True))
    while len(crowded.finishes) < 12:
        crowded.scheduler.grant(str(rng.randrange(12)), rng.randint(1, 9))
        if crowded.has_work:
            crowded.step()
    for request in requests(False):
        alone = Bench()
        alone.add(request)
        alone.drain()
        assert crowded.tokens[request.id] == alone.tokens[request.id]


@pytest.mark.parametrize("bench_class", [SteppedBench, OverlapBench, SpeculativeBench, OverlapTreeBench])
def test_masks_that_are_computed_on_a_thread_change_no_token(bench_class, monkeypatch):
    monkeypatch.setattr(bench_class, "slow_grammar_s", -1)
    for seed in range(4):

        def requests(on_advance, seed=seed):
            rng = random.Random(seed)
            for number in range(10):
                legal = [rng.sample(range(40), rng.choice([1, 1, 5])) for _ in range(17)]
                fields = {"tenant": rng.choice("ab"), "tier": rng.choice(["default", "batch"]), "max_tokens": 12}
                yield constrained(str(number), legal, [number] * rng.randint(1, 20), on_advance=on_advance, **fields)

        crowded, expected = bench_class(pages=20, rows=4, budget=12), Bench()
        crowded.add(*requests(lambda position: time.sleep(0.002 * (position % 5 == 0))))
        crowded.drain()
        expected.add(*requests(lambda position: None))
        expected.drain()
        assert crowded.tokens == expected.tokens


@pytest.mark.parametrize("bench_class", [SteppedBench, OverlapBench, SpeculativeBench, OverlapTreeBench])
def test_once_a_tenants_mask_was_slow_others_go_on_during_its_next(bench_class, monkeypatch):
    monkeypatch.setattr(bench_class, "slow_grammar_s", SLOW_S)
    release, calls = threading.Event(), itertools.count()

    def advance(position):
        end_s = time.thread_time() + 2 * SLOW_S
        if next(calls):
            assert release.wait(30)
        while time.thread_time() < end_s and not release.is_set():
            pass

    bench = bench_class()
    bench.add(*(constrained(name, [[1, 2]], on_advance=advance, max_tokens=5) for name in ("x", "y", "aborted")))
    bench.add(make_request("plain", [1], tenant="b", max_tokens=50))
    bench.steps_until(lambda: "plain" in bench.finishes, most=60)
    assert sum(len(bench.tokens[name]) for name in ("x", "y", "aborted")) == 1
    bench.note(bench.scheduler.abort("aborted"))
    release.set()
    bench.drain()
    assert [len(bench.tokens[name]) for name in "xy"] == [5, 5]


def test_after_one_slow_mask_a_tenants_quicker_ones_cost_it_no_step():
    bench, workers = Bench(), GrammarWorkers(slow_s=30)
    bench.add(constrained("x", [[1, 2]]))
    workers.observe("a", 31, step=0)
    advance = workers.advance(bench.sequences.by_id["x"], lambda: time.sleep(0.02) or threading.current_thread().name)
    assert advance.startswith("fairlane-masks")


@pytest.mark.parametrize(("documents", "least_gain"), [(1, 1.6), (3, 1.3)])
def test_beside_a_plain_stream_jump_forward_gains_and_hardly_lengthens_the_steps(documents, least_gain):
    def run(neighbour):
        bench = AttentionBench()
        bench.add(make_request("plain", [1], tenant="b", max_tokens=900), *map(neighbour, "xyz"[:documents]))
        steps_s = [bench.step_s(bench.step()) for _ in range(100)]
        return steps_s[1:], len(bench.tokens["x"]) / sum(steps_s)

    plain_s, plain_rate = run(lambda name: make_request(name, [1], max_tokens=900))
    jumping_s, jumping_rate = run(lambda name: constrained(name, RUNS, [1], max_tokens=900))
    assert sum(jumping_s) <= 1.05 * sum(plain_s)
    assert max(jumping_s) <= 1.25 * max(plain_s)
    assert jumping_rate >= least_gain * plain_rate


def test_endless_jump_forward_leaves_half_the_budget_to_anothers_prompt():
    bench = Bench(budget=32, pages=512)
    bench.add(constrained("forced", [[7]], max_tokens=1000))
    bench.step()
    bench.add(make_request("other", [5] * 60, tenant="b"))
    assert bench.steps_until(lambda: bench.tokens["other"]) <= 4


def test_a_tenant_with_slow_masks_skips_steps_and_pays_for_them(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "thread_time", lambda: clock[0])

    def spend(position):
        clock[0] += 0.01

    bench = Bench(budget=64, pages=256)
    bench.add(*(constrained(n, [[1, 2]], on_advance=spend, max_tokens=500) for n in "xyz"))
    bench.steps_until(lambda: len(bench.tokens["z"]) == 5, most=6)  # alone, it is not held back
    bench.add(make_request("plain", [1], tenant="b", max_tokens=100))
    bench.step()
    clock[0], before = 0.0, Counter({name: len(bench.tokens[name]) for name in "xyz"})
    bench.steps_until(lambda: "plain" in bench.finishes, most=101)
    assert clock[0] <= 100 * 0.0021
    assert all(len(bench.tokens[name]) >= before[name] + 5 for name in "xyz")
    made = sum(len(bench.tokens[name]) for name in "xyz")
    assert bench.scheduler._queue.tenants["a"].flows[1].virtual_time >= made * (2 + 0.01 / 0.0011)


def test_a_burst_of_new_requests_with_slow_masks_costs_a_step_one_of_them(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "thread_time", lambda: clock[0])

    def spend(position):
        clock[0] += 0.1

    bench = Bench(rows=8, budget=64, pages=256)
    bench.add(make_request("plain", [1], tenant="b", max_tokens=500))
    bench.add(*(constrained(str(n), [[1, 2]], on_advance=spend, max_tokens=1) for n in range(7)))
    while len(bench.finishes) < 7:
        before_s = clock[0]
        bench.step()
        assert clock[0] - before_s < 0.15
    assert "plain" not in bench.finishes


@pytest.mark.parametrize(("error", "reason"), [(GrammarFailed, "grammar_failed"), (AttributeError, "error")])
def test_a_matcher_that_fails_ends_only_its_request(error, reason):
    def fail(position):
        raise error

    bench = Bench()
    bench.add(constrained("bad", RUNS, on_advance=fail), constrained("good", RUNS))
    bench.drain()
    assert {name: finish.reason for name, finish in bench.finishes.items()} == {
        "bad": reason,
        "good": "length",
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny(path := tmp_path_factory.mktemp("model"), "Llama", vocab_size=VOCAB)
    return path


@pytest.fixture(autouse=True)
def prune_whatever_it_costs(monkeypatch):
    monkeypatch.setattr(CpuBackend, "head_costs", HeadCosts())


def draw(runner, sampling_by_row, masks):
    chunks = [Chunk(row, 0, [5], [row], True, NewRequestData(s, [5], [9])) for row, s in enumerate(sampling_by_row)]
    return run_plan(runner, StepPlan(chunks), masks)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_pruned_rows_have_the_masked_softmaxs_probabilities_exactly(folder, backend, monkeypatch):
    """The sampler's number is set just inside each end of each token's share, so the shares are the whole test."""
    runner, legal = build(folder, backend=backend).runner, [0, 31, 32, 700, 701, 1500, VOCAB - 1]
    draw(runner, [SamplingParams(1)], {})
    ends = (runner.logits()[0, legal].double() / 0.7).softmax(0).cumsum(0).tolist()
    numbers = [n for low, high in zip([0, *ends], ends, strict=False) for n in (low + 1e-5, high - 1e-5)]
    monkeypatch.setattr("fairlane.engine.runner.sampling_state.uniform", lambda seed, choice, position: numbers[seed])
    rows = [SamplingParams(1, temperature=0.7, seed=seed) for seed in range(len(numbers))]
    result = draw(runner, rows, dict.fromkeys(range(len(rows)), mask_of(legal)))
    assert result.pruned_rows == len(rows)
    assert [tokens[0].id for tokens in result.tokens.values()] == [token for token in legal for _ in range(2)]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("pruning", [True, False])
def test_seeded_draws_follow_the_masked_softmax(folder, backend, pruning):
    runner, legal = build(folder, backend=backend, candidate_pruning=pruning).runner, range(3, VOCAB, 210)
    draw(runner, [SamplingParams(1)], {})
    shares, counts = runner.logits()[0, legal].softmax(0).tolist(), Counter()
    for first in range(0, 1600, 32):
        result = draw(
            runner, [SamplingParams(1, seed=first + row) for row in range(32)], dict.fromkeys(range(32), mask_of(legal))
        )
        counts.update(tokens[0].id for tokens in result.tokens.values())
        assert result.pruned_rows == 32 * pruning
    assert counts.keys() <= set(legal)
    chi_square = sum((counts[t] - 1600 * share) ** 2 / (1600 * share) for t, share in zip(legal, shares, strict=True))
    assert chi_square < 27.9  # the 99.9th percentile, with 9 degrees of freedom


def test_a_batch_of_free_masked_and_pruned_rows_samples_alike_on_every_backend_pruned_or_not(folder):
    rng = random.Random(0)
    options = [{}, {"temperature": 0}, {"top_k": 3}, {"top_p": 0.5}, {"min_p": 0.3}, {"top_logprobs": 2}]
    options += [{"repetition_penalty": 3, "presence_penalty": 2, "logit_bias": {9: 4, 11: 3}}]
    rows = [SamplingParams(1, seed=row, **options[row % 7]) for row in range(28)]
    legal = [None, *({9, 11, *rng.sample(range(12, VOCAB), size)} for size in (1, 1022, 1023))]
    masks = {row: mask_of(legal[row // 7]) for row in range(7, 28)}
    results = [
        draw(build(folder, backend=backend, candidate_pruning=pruning).runner, rows, masks)
        for backend in ("cpu", "reference")
        for pruning in (True, False)
    ]
    chosen = [[result.tokens[row][0].id for row in range(28)] for result in results]
    assert [result.pruned_rows for result in results] == [12, 0, 12, 0]
    assert chosen[1:] == [chosen[0]] * 3
    assert all(chosen[0][row] in legal[row // 7] for row in masks)
    free, masked = (results[0].tokens[row][0] for row in (5, 12))
    assert masked.top_logprobs == free.top_logprobs  # the unmasked model's


def test_jump_forward_tokens_count_toward_penalties_and_logprobs_change_no_token(folder):
    def tokens(**fields):
        parts = build(folder)
        request = constrained("r", [[3, 4, 5], [3], [3], [4]], max_tokens=60, frequency_penalty=0.05, **fields)
        return run_to_end(parts.scheduler, parts.runner, [request])["r"]

    forced, stepped, scored = tokens(), tokens(jump_forward=False), tokens(top_logprobs=0)
    assert [t.id for t in forced] == [t.id for t in stepped] == [t.id for t in scored]
    assert all(-math.inf < token.logprob < -1 for token in scored)
    assert torch.tensor([t.id for t in forced[::4]]).unique().numel() > 1
