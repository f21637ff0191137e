"""Several steps in flight. The scheduler's own property tests run on these benches too."""

import random
import statistics
import time

import pytest

from fairlane.engine.step_plan import RunnerLost
from tests.engine.scheduler import test_adapters, test_grammars, test_scheduler
from tests.engine.scheduler.test_fairness import service_when_backlogged
from tests.engine.scheduler.test_tenant_pacing import FLOODS, plain, probe, step_flooded
from tests.engine.test_step import mixed_requests, raise_when
from tests.support.bench import TRUE_COSTS, AttentionBench, SteppedBench, alone
from tests.support.fake_runner import make_request
from tests.support.pipeline_bench import (
    PipelineBench,
    PipelineRecurrentBench,
    PipelineSpeculativeBench,
    PipelineWindowBench,
    TimedPipelineBench,
)

BENCHES = [PipelineBench, PipelineSpeculativeBench]


@pytest.mark.parametrize(
    "bench_class",
    [
        PipelineBench,
        *(
            pytest.param(each, marks=pytest.mark.long)
            for each in (PipelineSpeculativeBench, PipelineWindowBench, PipelineRecurrentBench)
        ),
    ],
)
def test_credit_preemption_and_aborts_change_no_token(monkeypatch, bench_class):
    test_scheduler.test_under_any_mix_each_request_gets_the_tokens_it_gets_alone_and_one_final_delta(
        monkeypatch, bench_class
    )


@pytest.mark.parametrize("bench_class", BENCHES)
def test_grammars_change_no_token(bench_class, monkeypatch):
    for seed in range(30):
        with monkeypatch.context() as patches:
            test_grammars.test_under_any_load_a_constrained_request_gets_the_tokens_that_it_gets_alone_without_jump_forward(
                seed, bench_class, patches
            )
    test_grammars.test_masks_that_are_computed_on_a_thread_change_no_token(bench_class, monkeypatch)


@pytest.mark.parametrize("bench_class", BENCHES)
@pytest.mark.parametrize("seed", range(4))
def test_each_row_has_its_own_adapter(bench_class, seed):
    test_adapters.test_under_any_pressure_each_row_has_its_own_adapter_and_every_request_ends(bench_class, seed)


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_streams_that_start_together_are_parted_evenly_and_then_never_wait(stages):
    bench, sizes = TimedPipelineBench(stages), []
    raise_when(bench.runner, "forward", lambda plan: sizes.append(len(plan.chunks)))
    bench.add(*(make_request(str(n), [n], max_tokens=20) for n in range(12)))
    bench.drain()
    assert sizes == [12, *[12 // stages] * (19 * stages)]


@pytest.mark.parametrize(("prompt_tokens", "max_tokens", "requests"), [(1, 50, 32), (4000, 1, 1), (128, 128, 32)])
def test_two_stages_are_both_busy_with_streams_with_one_prompt_and_with_a_mix(prompt_tokens, max_tokens, requests):
    times_s = []
    for bench in (AttentionBench(), TimedPipelineBench()):
        bench.add(*(plain(prompt_tokens, max_tokens)(str(n)) for n in range(requests)))
        bench.drain()
        times_s.append(bench.now_s - 1)
    assert times_s[0] / times_s[1] > 1.6


@pytest.mark.parametrize("scarce", [{"rows": 4}, {"budget": 12}, {"pages": 40}], ids=["rows", "budget", "pages"])
def test_backlogged_tenants_get_service_by_weight(scarce):
    bench = TimedPipelineBench(**{"rows": 12, "budget": 64, "pages": 400, "page_tokens": 4} | scarce)
    sizes = (100, 4), (6, 60), (20, 20)
    flows = {w: (*size, {"tenant": str(w), "weight": w}) for w, size in zip((1, 2, 4), sizes, strict=True)}
    service = service_when_backlogged(bench, flows, 5000)
    for weight in flows:
        assert service[weight] / service.total() == pytest.approx(weight / 7, rel=0.05)


@pytest.mark.parametrize("flood", FLOODS)
def test_a_quiet_tenant_is_protected_from_the_steps_that_it_is_not_in(flood, monkeypatch):
    bench, rng, (count, maker) = TimedPipelineBench(), random.Random(0), FLOODS[flood]
    monkeypatch.setattr(time, "thread_time", lambda: bench.now_s)
    alone_first_s, (alone_gap_s, *_) = probe(bench, 0, None, rng, 0, 64)
    for _ in range(220):
        step_flooded(bench, count, maker(bench))
    probes = [probe(bench, count, maker(bench), rng, tenths / 10, 64) for tenths in range(11)]
    firsts = [first_s / alone_first_s for first_s, _ in probes]
    gaps = [gap_s / alone_gap_s for _, gaps_s in probes for gap_s in gaps_s]
    assert statistics.median(firsts) <= 2
    assert statistics.median(gaps) <= 2
    assert max(firsts) <= 4
    assert max(gaps) <= 4


def test_the_cost_model_learns_a_steps_own_time_and_not_its_waiting(monkeypatch):
    monkeypatch.setattr(TimedPipelineBench, "costs", TRUE_COSTS | {"token_s": TRUE_COSTS["token_s"] / 2})
    bench, rng = TimedPipelineBench(), random.Random(0)
    for _ in range(1000):
        step_flooded(bench, 8, plain(rng.randint(1, 400), rng.randint(1, 30)))
    assert bench.scheduler.cost_model.token_s == pytest.approx(TRUE_COSTS["token_s"], rel=0.15)


@pytest.mark.parametrize("bench_class", BENCHES)
@pytest.mark.parametrize("period", [2, 3, 5])
def test_passing_faults_of_the_sampler_change_no_token(bench_class, period):
    expected = SteppedBench()
    expected.add(*mixed_requests())
    expected.drain()
    bench, calls = bench_class(), iter(range(1, 10_000))
    raise_when(bench.runner, "sample", lambda plan: not plan.verifies_drafts and next(calls) % period == 0)
    bench.add(*mixed_requests())
    bench.drain()
    assert bench.step_loop.retried_steps
    assert bench.tokens == expected.tokens


def test_a_row_that_cannot_be_set_up_fails_alone_although_its_next_chunk_is_in_flight():
    bench = PipelineBench(budget=8)
    raise_when(
        bench.runner, "sample", lambda plan: any(c.new_request and c.new_request.prompt[0] == 9 for c in plan.chunks)
    )
    bench.add(good := make_request("good", [1, 2]), make_request("bad", [9] * 12))
    bench.drain()
    assert (bench.tokens["bad"], bench.finishes["bad"].reason) == ([], "error")
    assert bench.tokens["good"] == alone(good)[0]


def test_a_lost_rank_stops_the_loop():
    bench = PipelineBench()
    raise_when(bench.runner, "forward", lambda plan: True, RunnerLost)
    bench.add(make_request("r", [1, 2]))
    with pytest.raises(RunnerLost):
        bench.step()


def test_a_pause_commits_every_step_in_flight():
    bench = PipelineBench(budget=2)
    bench.add(make_request("x", [1, 2], max_tokens=1), make_request("y", [3, 4], max_tokens=1))
    bench.step()
    bench.step()
    assert not bench.finishes
    bench.note(bench.step_loop.pause())
    assert (list(bench.finishes), bench.has_work) == (["x", "y"], False)
