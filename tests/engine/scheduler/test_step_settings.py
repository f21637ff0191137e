"""The step budget and the row limit change while the scheduler has work."""

import random

import pytest

from fairlane.engine.scheduler import preemption
from fairlane.engine_api import TIERS, StepSettings
from tests.engine.scheduler.test_fairness import flood, service_when_backlogged
from tests.support.bench import Bench, OverlapBench, RecurrentOverlapBench, SpeculativeBench, WindowBench, alone
from tests.support.fake_runner import make_request
from tests.support.pipeline_bench import PipelineBench


def rows_of(bench, tenant):
    return sum(sequence.request.tenant == tenant for sequence in bench.sequences.running.values())


@pytest.mark.parametrize(
    "bench_class", [Bench, OverlapBench, SpeculativeBench, PipelineBench, WindowBench, RecurrentOverlapBench]
)
def test_under_any_changes_every_step_keeps_to_them_and_each_request_gets_its_tokens(monkeypatch, bench_class):
    for name in ("TIME_SLICE_TOKENS", "MIN_LEAD", "STARVATION_STEPS"):
        monkeypatch.setattr(preemption, name, 3)
    displaced = 0
    for seed in range(16):
        rng = random.Random(seed)
        bench = bench_class(pages=rng.choice([20, 200]), rows=8, budget=24)
        plans = []
        forward = bench.runner.forward
        bench.runner.forward = lambda plan, plans=plans, forward=forward: plans.append(plan) or forward(plan)
        requests = [
            make_request(
                str(number),
                [rng.randrange(40) for _ in range(rng.randint(1, 30))],
                tenant=rng.choice("aabc"),
                tier=rng.choice([*TIERS, "default", "default"]),
                max_tokens=rng.randint(1, 24),
            )
            for number in range(24)
        ]
        unsent = requests[:]
        rows = 8
        budget = 24
        while unsent or bench.has_work:
            if unsent and rng.random() < 0.6:
                bench.add(unsent.pop())
            if rng.random() < 0.15:
                settings = StepSettings(rng.choice([None, None, 1, 2, 5, 99]), rng.choice([None, None, 1, 4, 9, 99]))
                budget = min(24, settings.max_num_batched_tokens or 24)
                rows = min(8, settings.max_num_seqs or 8, budget)
                displaced += max(0, len(bench.sequences.running) - rows)
                bench.scheduler.set_step_settings(settings)
            if bench.has_work:
                bench.step()
            assert len(bench.sequences.running) <= rows, f"seed {seed}"
            assert all(plan.token_count <= budget for plan in plans), f"seed {seed}"
            plans.clear()
        for request in requests:
            finish = bench.finishes[request.id]
            assert (bench.tokens[request.id], finish.reason) == alone(request), f"seed {seed}"
            assert finish.usage.prompt_tokens == len(request.prompt)
    assert displaced > 50


@pytest.mark.parametrize("seed", range(4))
def test_backlogged_tenants_get_service_by_weight_while_the_row_limit_keeps_changing(seed):
    rng = random.Random(seed)
    bench = Bench(rows=12, budget=64, pages=1000, audits=False)
    step = bench.step

    def change_and_step():
        if rng.random() < 0.03:
            bench.scheduler.set_step_settings(StepSettings(rng.choice([1, 2, 3, 7, None])))
        step()

    bench.step = change_and_step
    sizes = rng.sample([(100, 4), (6, 60), (20, 20)], 3)
    flows = {w: (*size, {"tenant": str(w), "weight": w}) for w, size in zip((1, 2, 4), sizes, strict=True)}
    service = service_when_backlogged(bench, flows, 3000)
    for weight in flows:
        assert service[weight] / service.total() == pytest.approx(weight / 7, rel=0.05)


def test_rows_are_taken_from_batches_and_then_by_weight_and_nothing_is_computed_twice():
    bench = Bench(rows=14, budget=200, pages=1000)
    requests = flood(bench, 2, max_tokens=50, tenant="batches", tier="batch")
    bench.step()
    requests += flood(bench, 7, max_tokens=50, tenant="light") + flood(
        bench, 5, max_tokens=50, tenant="heavy", weight=2
    )
    bench.steps_until(lambda: len(bench.sequences.running) == 14)
    bench.scheduler.set_step_settings(StepSettings(max_num_seqs=6))
    assert [rows_of(bench, tenant) for tenant in ("batches", "light", "heavy")] == [0, 2, 4]
    bench.drain()
    assert bench.runner.computed_tokens == sum(len(request.prompt) + 49 for request in requests)


def test_displaced_sequences_do_not_push_accepted_requests_out_of_a_full_queue():
    bench = Bench(rows=4, budget=64, pages=400, queue_depth=3)
    accepted = flood(bench, 7, max_tokens=20)
    bench.step()
    bench.scheduler.set_step_settings(StepSettings(max_num_seqs=1))
    (late,) = flood(bench, 1)
    bench.drain()
    assert {bench.finishes[request.id].reason for request in accepted} == {"length"}
    assert bench.finishes[late.id].reason == "shed"


def test_a_set_budget_neither_rises_nor_gives_large_steps_until_it_is_put_back():
    bench = Bench(budget=16, most_budget=32, large_step=100, pages=1000)
    flood(bench, 1, prompt_tokens=1000)
    bench.scheduler.set_step_settings(StepSettings(max_num_batched_tokens=8))
    assert [bench.step().token_count for _ in range(3)] == [8, 8, 8]
    bench.scheduler.set_step_settings(StepSettings())
    assert bench.step().token_count > 32
