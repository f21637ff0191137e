import pytest

from fairlane.engine import core
from fairlane.engine.scheduler.scheduler import Scheduler
from fairlane.engine.step import StepLoop
from tests.support import wait_until
from tests.support.bench import alone
from tests.support.fake_runner import FakeAsyncRunner, FakeRunner, fake_kv_cache, hashed_token, make_request


class Running:
    def __init__(self, runner_class, **options):
        self.scheduler = Scheduler(fake_kv_cache(64, 4), rows=8, budget_tokens=64, context_tokens=256)
        self.runner = runner_class(4)
        self.engine = core.Engine({"": StepLoop(self.scheduler, self.runner)}, **options)
        self.deltas = []
        self.engine.start(self.deltas.extend)

    def reasons(self, count):
        wait_until(lambda: sum(bool(delta.finish) for delta in self.deltas) >= count)
        return sorted((delta.request_id, delta.finish.reason) for delta in self.deltas if delta.finish)


@pytest.fixture(params=[FakeRunner, FakeAsyncRunner])
def running(request):
    running = Running(request.param)
    yield running
    running.runner.let_go()
    running.engine.stop()
    running.engine.join(10)


def test_a_request_that_makes_the_runner_raise_fails_alone(running):
    running.runner.next_token = lambda context, s: (
        1 // 0 if s.seed == 2 and len(context) > 3 else hashed_token(context, s)
    )
    running.engine.submit([make_request(str(n), [n, n], seed=n) for n in range(4)])
    assert running.reasons(4) == [("0", "length"), ("1", "length"), ("2", "error"), ("3", "length")]
    assert running.engine.healthy


def test_a_request_that_cannot_be_launched_fails_alone(running):
    forward = running.runner.forward
    running.runner.forward = lambda plan: 1 // 0 if any(c.start == 8 for c in plan.chunks) else forward(plan)
    requests = [make_request("bad", [1] * 7), make_request("good", [2], max_tokens=6)]
    running.engine.submit(requests)
    assert running.reasons(2) == [("bad", "error"), ("good", "length")]
    assert [t.id for d in running.deltas if d.request_id == "good" for t in d.tokens] == alone(requests[1])[0]


@pytest.mark.parametrize("running", [FakeAsyncRunner], indirect=True)
def test_a_broken_device_stops_the_engine(running):
    running.runner.forward = running.runner.synchronize = lambda *_: 1 // 0
    running.engine.submit([make_request("open", [1])])
    assert running.reasons(1) == [("open", "error")]
    assert not running.engine.healthy


def test_if_the_loop_dies_open_and_later_requests_get_an_error(running):
    running.scheduler.schedule = lambda: 1 // 0
    running.engine.submit([make_request("open", [1]), make_request("parked", [1], credit=0)])
    wait_until(lambda: not running.engine.healthy)
    running.engine.submit([make_request("later", [1])])
    assert running.reasons(3) == [("later", "error"), ("open", "error"), ("parked", "error")]


def test_a_stuck_step_is_unhealthy_until_it_ends(running, monkeypatch):
    monkeypatch.setattr(running.engine, "stuck_after_s", 0.01)
    running.runner.hold()
    running.engine.submit([make_request("slow", [1])])
    wait_until(lambda: not running.engine.healthy)
    running.runner.let_go()
    assert running.reasons(1) == [("slow", "length")]
    assert running.engine.healthy


def test_without_the_watchdog_a_long_step_is_healthy():
    running = Running(FakeRunner)
    running.runner.hold()
    running.engine.submit([make_request("slow", [1])])
    wait_until(lambda: running.runner.steps_begun)
    assert running.engine.healthy
    running.runner.let_go()
    running.engine.stop()


def test_calls_about_a_finished_request_are_ignored(running):
    running.engine.submit([make_request("done", [1])])
    running.reasons(1)
    running.engine.abort("done")
    running.engine.grant("done", 5)
    running.engine.submit([make_request("next", [1])])
    assert running.reasons(2) == [("done", "length"), ("next", "length")]
