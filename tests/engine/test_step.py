"""A step that raises is retried, and leaves nothing of the failed attempt behind."""

import pytest

from fairlane.engine.step_plan import RunnerLost
from tests.support.bench import (
    GROUPED_STEPPED_BENCHES,
    OverlapBench,
    OverlapTreeBench,
    SpeculativeBench,
    SteppedBench,
    alone,
)
from tests.support.fake_runner import make_request
from tests.support.matchers import constrained

BENCHES = [SteppedBench, OverlapBench, SpeculativeBench, OverlapTreeBench]


def raise_when(runner, method, condition, error=ZeroDivisionError):
    original = getattr(runner, method)

    def faulty(plan, *masks):
        if condition(plan):
            raise error
        original(plan, *masks)

    setattr(runner, method, faulty)


def mixed_requests():
    legal = [range(40), [7], [8], [1, 2, 3]]
    return [make_request("plain", [1] * 9, max_tokens=30), constrained("grammar", legal, max_tokens=30)]


@pytest.mark.parametrize("bench_class", [*BENCHES, *GROUPED_STEPPED_BENCHES])
@pytest.mark.parametrize("method", ["forward", "sample"])
@pytest.mark.parametrize("period", [2, 3, 5])
def test_passing_faults_change_no_token(bench_class, method, period):
    expected = SteppedBench()
    expected.add(*mixed_requests())
    expected.drain()

    bench, calls = bench_class(), iter(range(1, 10_000))
    raise_when(bench.runner, method, lambda plan: not plan.verifies_drafts and next(calls) % period == 0)
    bench.add(*mixed_requests())
    bench.drain()
    assert bench.tokens == expected.tokens
    assert bench.finishes == expected.finishes


@pytest.mark.parametrize("bench_class", BENCHES)
def test_a_chunk_that_was_never_computed_is_neither_cached_nor_billed(bench_class):
    bench, broken = bench_class(budget=8), [True]
    raise_when(bench.runner, "forward", lambda plan: broken[0] and plan.chunks[0].start == 8)
    bench.add(make_request("failed", list(range(20))))
    bench.drain()
    assert bench.finishes["failed"].reason == "error"
    assert bench.finishes["failed"].usage.prompt_tokens == 8

    broken[0] = False
    bench.add(again := make_request("again", list(range(20))))
    bench.drain()
    assert bench.finishes["again"].usage.cached_tokens == 8
    assert bench.tokens["again"] == alone(again)[0]


def test_a_fault_while_drafts_are_verified_ends_the_request_with_the_tokens_so_far():
    bench = SpeculativeBench(accuracy=1)
    raise_when(bench.runner, "sample", lambda plan: plan.verifies_drafts)
    bench.add(request := make_request("r", [1, 2], max_tokens=9))
    bench.drain()
    assert bench.finishes["r"].reason == "error"
    assert bench.tokens["r"] == alone(request)[0][:2]
    assert bench.finishes["r"].usage.completion_tokens == 2


@pytest.mark.parametrize("bench_class", BENCHES)
def test_a_lost_runner_is_not_retried(bench_class):
    bench, calls = bench_class(), []
    raise_when(bench.runner, "forward", lambda plan: calls.append(plan) or True, RunnerLost)
    bench.add(make_request("r", [1, 2]))
    with pytest.raises(RunnerLost):
        bench.step()
    assert len(calls) == 1


def test_a_runner_that_fails_only_on_large_batches_is_counted_and_logged_ever_less_often(caplog):
    bench = SteppedBench()
    raise_when(bench.runner, "forward", lambda plan: len(plan.chunks) > 2)
    bench.add(*(make_request(str(n), [n], max_tokens=20) for n in range(4)))
    bench.drain()
    assert {finish.reason for finish in bench.finishes.values()} == {"length"}
    assert bench.step_loop.retried_steps == 20
    assert [record.args for record in caplog.records] == [(1,), (2,), (4,), (8,), (16,)]
    assert caplog.records[0].exc_info[0] is ZeroDivisionError
