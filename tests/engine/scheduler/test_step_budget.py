"""A budget that follows the machine, and large steps that another tenant interrupts."""

import threading

import pytest

from fairlane.engine.core import Engine
from fairlane.engine.scheduler.step_budget import StepBudget
from tests.support import wait_until
from tests.support.bench import TRUE_COSTS, AttentionBench, true_step_s
from tests.support.fake_runner import make_request
from tests.support.tiny_models import build, random_tokens, run_to_end, save_tiny


def prompt(name, tokens, **fields):
    return make_request(name, [len(name)] * tokens, **{"max_tokens": 1} | fields)


def sizes(bench, steps):
    return [bench.step().token_count for _ in range(steps)]


@pytest.mark.parametrize(("slowness", "expected"), [(1, 96), (3, 48)])
def test_a_budget_from_a_slow_start_rises_if_the_machine_turns_out_faster(slowness, expected):
    class SlowStart(AttentionBench):
        costs = {term: 3 * seconds for term, seconds in TRUE_COSTS.items()}  # noqa: RUF012

        def step_s(self, plan):
            return slowness * super().step_s(plan)

    bench = SlowStart(budget=48, most_budget=96)
    for number in range(20):
        bench.add(make_request(str(number), [number] * 200, max_tokens=8))
        bench.drain()
    assert bench.scheduler.budget.tokens == expected


def test_a_lone_tenants_long_prompt_takes_large_steps_until_one_of_its_streams_waits():
    bench = AttentionBench(large_step=384)
    bench.add(prompt("a", 700, max_tokens=50), prompt("bb", 3000))
    first, second, *_ = sizes(bench, 3)
    assert first <= 96 < 300 < second
    assert bench.tokens["a"]
    assert max(sizes(bench, 10)) <= 96


def test_a_prompt_that_is_scored_takes_no_large_step():
    bench = AttentionBench(large_step=384)
    bench.add(prompt("a", 3000), prompt("bb", 3000, prompt_logprobs=0))
    assert max(sizes(bench, 10)) <= 96


@pytest.mark.parametrize("stays", [False, True])
def test_steps_are_small_beside_another_tenant_and_for_a_while_after_it(stays):
    bench = AttentionBench(large_step=384)
    bench.add(prompt("other", 4, tenant="b", max_tokens=9, credit=1 if stays else 9))
    bench.add(*(make_request(str(n), [n] * 2000, max_tokens=1) for n in range(12)))
    assert max(sizes(bench, 190)) <= 96
    assert (max(sizes(bench, 30)) <= 96) == stays


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("model"), "Llama", max_position_embeddings=2048)
    return folder


def test_an_interrupted_forward_pass_computes_nothing_more(folder):
    parts = build(folder, max_num_batched_tokens=None)
    assert parts.scheduler.budget.tokens < 1000
    parts.scheduler.add(make_request("long", random_tokens(2000)))
    parts.step_loop.step()
    pool = parts.runner.model.cache.pools[0]
    before = pool.clone()
    parts.scheduler.budget.announce(("a", "default"))
    assert not parts.scheduler.budget.interrupt.is_set()
    parts.scheduler.budget.announce(("a", "priority"))
    assert parts.step_loop.step() == []
    assert pool.equal(before)
    parts.scheduler.budget.interrupt.clear()
    parts.step_loop.step()
    assert not pool.equal(before)


def test_a_newcomer_interrupts_a_large_step_and_no_reply_changes(folder, monkeypatch):
    def requests():
        options = {"max_tokens": 5, "top_logprobs": 1, "repetition_penalty": 1.5}
        lengths = {"long": 200, "next": 900, "new": 9}
        return [
            make_request(name, random_tokens(count, count), tenant="b" if name == "new" else "a", seed=count, **options)
            for name, count in lengths.items()
        ]

    parts, plain = build(folder, speculative="off"), build(folder)
    parts.scheduler.budget = StepBudget(48, large_tokens=512)
    engine, deltas, plans, forward = Engine({"": parts.step_loop}), [], [], parts.runner.forward
    *early, new = requests()

    def forward_while_one_arrives(plan):
        plans.append(plan)
        if plan.interrupt and len([each for each in plans if each.interrupt]) == 1:
            threading.Timer(0.001, engine.submit, [[new]]).start()
            forward(plan)
            wait_until(plan.interrupt.is_set)
        else:
            forward(plan)

    monkeypatch.setattr(parts.runner, "forward", forward_while_one_arrives)
    for request in early:
        parts.scheduler.add(request)
    engine.start(deltas.extend)
    wait_until(lambda: sum(bool(delta.finish) for delta in deltas) == 3)
    assert engine.audit().result(10) is None
    engine.stop()
    assert [bool(plan.interrupt) for plan in plans] == [False, True] + [False] * (len(plans) - 2)
    assert [bool(chunk.new_request) for chunk in plans[1].chunks] == [False, True]
    assert any(chunk.tokens == new.prompt for chunk in plans[2].chunks)
    replies = {r.id: [token for d in deltas if d.request_id == r.id for token in d.tokens] for r in requests()}
    assert replies == run_to_end(plain.scheduler, plain.runner, requests())


@pytest.mark.parametrize(("neighbour", "most_readings"), [(None, 2.2), ("a", 2.2), ("b", 1.5)])
def test_a_prompt_whose_context_takes_a_budget_to_read_still_advances_by_many_tokens(neighbour, most_readings):
    class SlowReads(AttentionBench):
        costs = TRUE_COSTS | {"read_s": 8e-5, "pair_s": 1e-9, "step_s": 0.1}

        def step_s(self, plan):
            return true_step_s(plan, self.costs)

    bench = SlowReads(budget=64)
    if neighbour:
        bench.add(prompt("stream", 2, max_tokens=1000, tenant=neighbour))
    bench.add(prompt("long", 2000, tenant="a"))
    chunks = [chunk for _ in range(100) if bench.scheduler.has_work for chunk in bench.step().chunks]
    chunks = [chunk for chunk in chunks if chunk.start > 700]
    assert max(chunk.end for chunk in chunks) == 2000
    for chunk in chunks:
        reading = chunk.start / 10  # in tokens' worth
        assert reading + len(chunk.tokens) <= most_readings * reading
