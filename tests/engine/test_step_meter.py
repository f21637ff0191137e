import random

import pytest

from fairlane.distribution import Distribution
from fairlane.engine.step_meter import StepMeter


@pytest.mark.parametrize("seed", range(5))
def test_a_distribution_counts_each_value_under_the_first_bound_that_it_does_not_exceed(seed):
    rng = random.Random(seed)
    earlier, later = ([rng.randint(0, 10) for _ in range(50)] for _ in range(2))
    distribution = Distribution.over((1, 4, 8))
    for value in earlier:
        distribution.observe(value)
    before = distribution.copy()
    for value in later:
        distribution.observe(value)
    since = distribution - before
    assert since.counts == [sum(low < n <= high for n in later) for low, high in ((-1, 1), (1, 4), (4, 8), (8, 99))]
    assert since.mean == sum(later) / 50
    assert since + before == distribution


def test_a_turn_that_only_waits_counts_toward_the_step_that_it_waits_for():
    meter = StepMeter()
    meter.add_turn("a", 0.001, 2, 30, is_drained=False)
    meter.add_turn("a", 0.2, 0, 0, is_drained=False)
    meter.add_turn("b", 0.001, 1, 1, is_drained=False)
    meter.add_turn("b", 0.1, 0, 0, is_drained=True)
    meter.add_turn("b", 5, 0, 0, is_drained=True)
    found = {
        name: (s.seconds.count, s.seconds.total, s.rows.total, s.tokens.total) for name, s in meter.by_model.items()
    }
    assert found == {"a": (1, pytest.approx(0.201), 2, 30), "b": (1, pytest.approx(0.101), 1, 1)}
