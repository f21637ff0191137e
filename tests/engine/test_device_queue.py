import random
from collections import Counter

import pytest

from fairlane.engine.device_queue import DeviceQueue
from fairlane.engine.model_loop import Demand


def demand(*tenants, tier="default", weight=1, is_light=False):
    return Demand({(tenant, tier): weight for tenant in tenants}, is_light)


def run(queue, demands, steps_s, total_s=60):
    """Each model's share of the time."""
    used_s = Counter()
    while used_s.total() < total_s:
        name = queue.choose(demands)
        queue.charge(name, steps_s[name])
        used_s[name] += steps_s[name]
    return used_s["b"] / used_s.total()


@pytest.mark.parametrize(
    ("a", "b", "share_of_b"),
    [
        (demand("x"), demand("y"), 1 / 2),
        (demand("x", "y", "z"), demand("w"), 1 / 4),
        (demand("x"), demand("y", weight=3), 3 / 4),
        (demand("x", "y"), demand("x"), 1 / 4),
        (demand("x", "y", "z", tier="flex"), demand("w"), 8 / 9),
        (demand("x", tier="priority"), demand("y"), 1 / 9),
        (demand("x", tier="flex"), demand("y", tier="batch"), 0),
        (demand("x", is_light=True), demand("y", "z", tier="batch"), 1 / 11),
        (demand("x", is_light=True), demand("y", tier="batch", weight=0.001), 0),
        (demand("x", tier="batch"), demand("y", tier="batch"), 1 / 2),
        (demand("x"), demand("y", is_light=True), 1 / 1.6),
    ],
)
def test_time_follows_the_tenants_weights_whatever_the_lengths_of_the_steps(a, b, share_of_b):
    for steps_s in ({"a": 0.1, "b": 0.007}, {"a": 0.003, "b": 0.05}):
        assert run(DeviceQueue(), {"a": a, "b": b}, steps_s) == pytest.approx(share_of_b, abs=0.005)


def test_a_newcomer_goes_next_and_has_saved_nothing_up():
    queue = DeviceQueue()
    both, steps_s = {"a": demand("x"), "b": demand("y")}, {"a": 0.1, "b": 0.1}
    run(queue, {"a": both["a"]}, steps_s)
    assert queue.choose(both) == "b"
    assert run(queue, both, steps_s, total_s=0.95) == pytest.approx(0.5)


def test_a_brief_requests_short_steps_are_not_parted_by_another_models_long_one():
    queue = DeviceQueue()
    both, steps_s = {"a": demand("x"), "b": demand("y")}, {"a": 0.2, "b": 0.02}
    run(queue, {"a": both["a"]}, steps_s)
    assert run(queue, both, steps_s, total_s=0.17) == 1


def test_a_batch_job_earns_its_steps_in_the_pauses_between_another_models_prompts():
    queue, steps_s, turns = DeviceQueue(), {"a": 0.02, "b": 0.1}, []
    for step in range(3000):
        is_light = step % 10 < 5
        turns.append(name := queue.choose({"a": demand("x", is_light=is_light), "b": demand("y", tier="batch")}))
        assert is_light or name == "a"
        queue.charge(name, steps_s[name])
    assert turns.index("b") > 50
    assert 25 < turns.count("b") <= 30


def test_a_priority_request_does_not_wait_for_the_debt_of_its_models_flex_work():
    queue = DeviceQueue()
    busy = demand("x", tier="priority")
    assert queue.choose({"b": demand("y", tier="flex"), "a": busy}) == "b"
    queue.charge("b", 0.1)
    urgent = {"a": busy, "b": demand("z", tier="priority")}
    assert run(queue, urgent, {"a": 0.1, "b": 0.1}, total_s=0.35) > 0


@pytest.mark.parametrize("seed", range(3))
def test_a_model_whose_work_comes_and_goes_gets_no_more_than_its_share(seed):
    rng, queue, used_s = random.Random(seed), DeviceQueue(), Counter()
    is_away = False
    for _ in range(5000):
        name = queue.choose({"a": demand("x")} | ({} if is_away else {"b": demand("y")}))
        queue.charge(name, step_s := rng.uniform(0.05, 0.1) if name == "b" else 0.01)
        used_s[name] += step_s
        is_away = name == "b"
    assert 0.45 < used_s["b"] / used_s.total() <= 0.5  # it earns nothing while it is away
