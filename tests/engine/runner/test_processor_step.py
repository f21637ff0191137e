"""Logits processors in the real step loop, on each runner, with a tiny model."""

import itertools
import math
import random
import sys
import time
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from fairlane.engine.backends.head_costs import HeadCosts
from fairlane.engine.backends.reference import ReferenceBackend
from fairlane.engine.scheduler.scheduler import Scheduler
from fairlane.engine.spec_decode.draft_lengths import FixedLengths
from fairlane.engine.spec_decode.drafter import Draft
from fairlane.engine.spec_decode.speculator import Speculator
from fairlane.engine.step import StepLoop
from fairlane.engine.step_plan import Chunk, NewRequestData, Processing, StepPlan, run_plan
from fairlane.engine_api import SamplingParams
from tests.support.fake_runner import fake_kv_cache, make_request
from tests.support.gpu import gpu_runner, needs_fake_device, new_device
from tests.support.matchers import constrained
from tests.support.processors import Scripted, by_history, from_token, install, unchanged, using
from tests.support.tiny_models import SHAPE, build, random_tokens, save_tiny

VOCAB = SHAPE["vocab_size"]
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32, "num_hidden_layers": 1}
PAGE_TOKENS, ROWS, BUDGET = 4, 8, 32
LIMITS = {"block_size": PAGE_TOKENS, "max_num_seqs": ROWS, "max_num_batched_tokens": BUDGET}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save_tiny(folder, "Llama", **SMALL)


@pytest.fixture(scope="module")
def runners(saved):
    made = {}

    def runner(backend):
        if backend not in made:
            made[backend] = (
                gpu_runner(saved[0], pages=64, **LIMITS)
                if backend == "gpu"
                else build(saved[0], backend=backend, **LIMITS).runner
            )
        return made[backend]

    return runner


class Served:
    def __init__(self, runner, requests, *, drafter=None, pages=64, rows=ROWS):
        scheduler = Scheduler(fake_kv_cache(pages, PAGE_TOKENS), rows=rows, budget_tokens=BUDGET, context_tokens=256)
        limits = {"max_outputs": runner.max_outputs, "takes_trees": True}
        speculator = drafter and Speculator(scheduler, drafter, FixedLengths(), **limits)
        self.loop = StepLoop(scheduler, runner, speculator)
        self.tokens, self.logprobs, self.reasons = defaultdict(list), defaultdict(list), {}
        for request in requests:
            assert not scheduler.add(request)
        while self.loop.has_work:
            for delta in self.loop.step():
                self.tokens[delta.request_id] += [token.id for token in delta.tokens]
                self.logprobs[delta.request_id] += [token.logprob for token in delta.tokens]
                self.reasons |= {delta.request_id: delta.finish.reason} if delta.finish else {}
            scheduler.audit()
        self.stats = self.loop.stats()
        assert self.stats.retried_steps == 0


class Drafter:
    """A tree whose first branch is wrong, and whose second has two tokens that are right."""

    step_s = 0

    def __init__(self, expected):
        self.expected = expected

    def propose(self, wanted):
        drafts = {}
        for sequence, count in wanted.items():
            first, second, *_ = *self.expected[sequence.request.id][sequence.output_tokens :], 0, 0
            drafts[sequence] = Draft([(first + 1) % VOCAB, first, second, 0], [-1, -1, 1, 2]).cut(count)
        return drafts


@pytest.mark.parametrize("backend", ["cpu", "reference", "gpu"])
def test_tokens_are_those_of_a_plain_loop_over_transformers_and_logprobs_stay_the_models(saved, runners, backend):
    first, second, prompt = install(order=0), install(order=1), random_tokens(7)
    bias = dict.fromkeys(range(0, VOCAB, 3), 1.5)
    uses = *using(second, lambda logits, row: logits.roll(1)), *using(first, by_history)
    sampling = {"temperature": 0, "logit_bias": bias, "frequency_penalty": 2.0, "top_logprobs": 0, "max_tokens": 6}
    served = Served(runners(backend), [make_request("one", prompt, processors=uses, **sampling)])
    output, logprobs = [], []
    for _ in range(6):
        with torch.no_grad():
            logits = saved[1](torch.tensor([prompt + output])).logits[0, -1]
        scores = by_history(logits, type("Row", (), {"prompt": prompt, "output": output})).roll(1)
        scores[list(bias)] += 1.5
        scores -= 2 * torch.bincount(torch.tensor(output, dtype=torch.long), minlength=VOCAB)
        output.append(int(scores.argmax()))
        logprobs.append(float(logits.log_softmax(0)[output[-1]]))
    assert served.tokens["one"] == output
    assert served.logprobs["one"] == pytest.approx(logprobs, abs=1e-3)


def mixed_requests(seed, processor, count=6, most_tokens=20):
    """With and without processors, grammars, biases and penalties; the first two are one request's choices."""
    rng, requests = random.Random(seed), []
    for number in range(count):
        fields = {"seed": seed, "choice": number, "max_tokens": rng.randint(6, most_tokens)}
        fields |= rng.choice([{}, {"temperature": 0}, {"top_k": 9, "repetition_penalty": 1.3}])
        fields |= rng.choice([{}, {"logit_bias": dict.fromkeys(range(40), 2.0)}])
        fields |= {"processors": using(processor, by_history)} if number != 2 else {}
        fields |= {"tenant": rng.choice("ab")} if number > 1 else {}
        prompt = random_tokens(rng.randint(1, 14), seed + number) if number > 1 else random_tokens(9, seed)
        if number % 3 == 2 or number == 3:
            legal = [rng.sample(range(VOCAB), size) for size in (5, 1, 1, 150, 1, 3)]
            requests.append(constrained(str(number), legal, prompt, vocab_size=VOCAB, **fields))
        else:
            stops = rng.choice([{}, {"min_tokens": 4, "stop_tokens": frozenset(range(0, VOCAB, 5))}])
            requests.append(make_request(str(number), prompt, **fields | stops))
    return requests


@pytest.mark.parametrize("seed", range(8))
def test_batching_preemption_drafts_and_jump_forward_change_no_token(runners, monkeypatch, seed):
    monkeypatch.setattr(time, "perf_counter", itertools.count(0, 1e-6).__next__)  # so that pacing leaves every draft in
    runner, processor = runners("cpu"), install()
    expected = {}
    for request in mixed_requests(seed, processor):
        if request.matcher:
            request.matcher.jump_forward = False
        expected |= Served(runner, [request]).tokens
    processor.instance.calls.clear()
    preempted = Served(runner, mixed_requests(seed, processor), pages=12, rows=4)
    drafted = Served(runner, mixed_requests(seed, processor), drafter=Drafter(expected))
    assert preempted.tokens == expected
    assert drafted.tokens == expected
    assert preempted.stats.preemptions > 0
    assert preempted.stats.grammar_stats.jump_tokens > 0
    assert drafted.stats.speculation.accepted_lengths[2] > 0
    seen = {tuple(row.output) for rows in processor.instance.calls for row in rows}
    assert seen <= {tuple(tokens[:end]) for tokens in expected.values() for end in range(len(tokens))}


@pytest.mark.parametrize("has_drafts", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_gpu_runner_gives_the_references_tokens_with_overlap_or_drafts(runners, has_drafts):
    def requests():
        return mixed_requests(1, install(), count=4, most_tokens=8)

    expected = Served(runners("reference"), requests())
    drafter = Drafter(expected.tokens) if has_drafts else None
    served = Served(runners("gpu"), requests(), drafter=drafter, pages=64 if has_drafts else 8)
    assert served.loop.overlaps
    assert served.stats.speculation.accepted_lengths[2] if has_drafts else served.stats.preemptions
    assert (served.tokens, served.reasons) == (expected.tokens, expected.reasons)


def test_a_processor_sees_the_grammars_mask_cannot_lift_it_and_cannot_ban_a_forced_token(saved, monkeypatch):
    monkeypatch.setattr(ReferenceBackend, "head_costs", HeadCosts())  # so small a vocabulary is not worth pruning
    runner, processor = build(saved[0], backend="reference", **LIMITS).runner, install()
    legal, visible = [[3, 9, 200], [9], [50, 51]], []

    def hostile(logits, row):
        visible.append(logits.isfinite().nonzero().flatten().tolist())
        wanted = torch.where(logits.isfinite(), torch.arange(VOCAB) * -9.0, 1e9)
        wanted[[9, 100, 101]] = torch.tensor([-math.inf, math.nan, math.inf])
        return wanted

    fields = {"vocab_size": VOCAB, "max_tokens": 3, "jump_forward": False}
    requests = constrained("hostile", legal, processors=using(processor, hostile), **fields)
    served = Served(runner, [requests, constrained("plain", legal, **fields)])
    assert served.tokens["hostile"] == [3, 9, 50]
    assert visible == [legal[0], legal[2]]
    assert served.stats.grammar_stats.pruned_rows == 3


class Faulty(Scripted):
    """The whole call's result is spoilt by any row whose argument is a list of a function."""

    def apply(self, logits, rows):
        logits = super().apply(
            logits, [row if callable(row.arguments) else replace(row, arguments=unchanged) for row in rows]
        )
        for row in rows:
            if not callable(row.arguments) and len(row.output) == 2:
                logits.zero_()
                return row.arguments[0](logits)
        return logits


FAULTS = {
    "raises": ([lambda logits: 1 / 0], "processor_failed"),
    "exits": ([lambda logits: sys.exit(1)], "processor_failed"),
    "returns nothing": ([lambda logits: None], "processor_failed"),
    "too narrow": ([lambda logits: logits[:, 1:]], "processor_failed"),
    "one dimension": ([lambda logits: logits[0]], "processor_failed"),
    "integers": ([lambda logits: logits.long()], "processor_failed"),
    "one NaN": (from_token(2, lambda logits: logits.index_fill(0, torch.tensor([7]), math.nan)), "processor_failed"),
    "one +inf": (from_token(2, lambda logits: logits.index_fill(0, torch.tensor([7]), math.inf)), "processor_failed"),
    "all banned": (from_token(2, lambda logits: logits - math.inf), "no_token_left"),
}


@pytest.mark.parametrize(
    ("backend", "names"),
    [("cpu", list(FAULTS)[:5]), ("cpu", list(FAULTS)[5:]), ("gpu", ["raises", "one NaN", "all banned"])],
)
def test_a_fault_ends_only_its_own_request(runners, backend, names):
    first, second = install(Faulty()), install(order=1)

    def request(name, arguments):
        uses = *using(first, arguments), *using(second, lambda logits, row: logits.log_softmax(0))
        return make_request(name, [5, 6], temperature=0, processors=uses)

    good = [request("good", by_history), make_request("plain", [5, 6], temperature=0)]
    served = Served(runners(backend), [*(request(name, FAULTS[name][0]) for name in names), *good])
    assert served.reasons == {name: FAULTS[name][1] for name in names} | {"good": "length", "plain": "length"}
    assert [len(served.tokens[name]) for name in names] == [2] * len(names)
    assert Served(runners("cpu"), good).tokens == {name: served.tokens[name] for name in ("good", "plain")}


def test_a_row_is_clean_for_the_request_that_follows_a_failed_one(runners):
    def request(name, **fields):
        return make_request(name, [5, 6], temperature=0, frequency_penalty=1.0, **fields)

    failing = request("failing", processors=using(install(), FAULTS["all banned"][0]))
    served = Served(runners("cpu"), [failing, request("after")], rows=1)
    assert served.tokens["after"] == Served(runners("cpu"), [request("after")]).tokens["after"]
    assert served.reasons == {"failing": "no_token_left", "after": "length"}


def test_a_ban_of_all_but_the_stop_token_before_min_tokens_leaves_no_token(runners):
    only_stop = using(install(), lambda logits, row: logits.masked_fill(torch.arange(VOCAB) != 2, -math.inf))
    requests = [
        make_request(str(least), [5], processors=only_stop, stop_tokens=frozenset([2]), min_tokens=least)
        for least in (0, 1)
    ]
    assert Served(runners("cpu"), requests).reasons == {"0": "stop", "1": "no_token_left"}


def test_each_choice_and_position_has_its_own_seed_which_the_requests_seed_fixes(runners):
    def seeds(seed):
        uses = using(processor := install(), unchanged)
        Served(runners("cpu"), [make_request(str(n), [5], seed=seed, choice=n, processors=uses) for n in range(2)])
        return {row.seed for rows in processor.instance.calls for row in rows}

    assert len(seeds(1)) == 8
    assert seeds(1) == seeds(1)
    assert not seeds(1) & seeds(2)


def first_step(*rows):
    """Each row is a tenant and its processors."""
    chunks = []
    for row, (tenant, uses) in enumerate(rows):
        processing = Processing(tenant, [5]) if uses else None
        new_request = NewRequestData(SamplingParams(9, processors=uses), [5], (), processing=processing)
        chunks.append(Chunk(row, 0, [5], [row], True, new_request))
    return StepPlan(chunks)


def test_tenants_share_one_call_while_they_are_quick_and_a_slow_one_pays_for_itself(runners, monkeypatch):
    now_s, costs_s = [0.0], {"a": 1e-4, "b": 1e-4, "c": 1e-4}
    monkeypatch.setattr(time, "perf_counter", lambda: now_s[0])
    runner, processor = runners("cpu"), install()

    def taking(tenant):
        def spend(logits, row):
            now_s[0] += costs_s[tenant]
            return logits

        return tenant, using(processor, spend)

    def step(plan):
        processor.instance.calls.clear()
        processed = run_plan(runner, plan).processed
        return [len(rows) for rows in processor.instance.calls], [each.elapsed_s for each in processed.values()]

    plan = first_step(taking("a"), taking("a"), taking("b"), taking("c"), ("d", ()))
    again = StepPlan([Chunk(chunk.row, 0, [5], chunk.pages, True) for chunk in plan.chunks])
    assert step(plan) == ([2, 1, 1], pytest.approx([1e-4] * 4))
    assert step(again) == ([4], pytest.approx([1e-4] * 4))
    costs_s["c"] = 0.1
    assert step(again)[0] == [4]
    assert step(again) == ([2, 1, 1], pytest.approx([1e-4, 1e-4, 1e-4, 0.1]))
    assert step(again) == ([3, 1], pytest.approx([1e-4, 1e-4, 1e-4, 0.1]))


def test_logits_that_the_model_has_spoilt_are_not_blamed_on_the_processor(saved):
    runner, processor = build(saved[0], backend="reference", **LIMITS).runner, install()
    runner.model.norm.params.weight.fill_(math.nan)
    result = run_plan(runner, first_step(("a", using(processor, unchanged))))
    assert (result.failed_rows, result.processed[0].failure, processor.failures) == ({0}, None, 0)


@needs_fake_device
def test_on_a_gpu_the_host_waits_only_to_collect_and_a_step_with_no_processor_replays_its_graphs(saved):
    runner = gpu_runner(
        saved[0], device := new_device(), graphs=True, **LIMITS | {"max_num_seqs": 2, "max_num_batched_tokens": 2}
    )
    waits, plan = device.waits, first_step(("a", using(install(), by_history)), ("b", ()))
    runner.forward(plan)
    runner.sample(plan, {})
    assert (device.replays, device.waits) == (1, waits)
    assert runner.collect().processed == {0: (pytest.approx(3 * device.work_s), None)}
    result = run_plan(runner, StepPlan([Chunk(1, 1, [5], [1], True)]))
    assert (device.replays, result.processed) == (3, {})
