import random

import pytest

from fairlane.tuning.requests import Request
from loadtest.inside import batching

MACHINE = batching.h100(pool_tokens=4096, context_tokens=1024)


def test_with_one_request_every_policy_takes_as_long():
    one = [Request(0, 300, 40)]
    duration_s = batching.paged(MACHINE, one).duration_s
    assert batching.static(MACHINE, one).duration_s == duration_s
    assert batching.padded_s(MACHINE, one, 8) == pytest.approx(duration_s, rel=1e-3)
    whole = batching.reserved(MACHINE, one, lambda _: 1024)
    assert whole.duration_s == duration_s
    assert whole.kv_waste == pytest.approx(1 - 320 / 1024, abs=0.02)


def test_reservations_bound_the_rows_and_padding_only_adds_time():
    rng = random.Random(0)
    requests = [Request(0, rng.randint(10, 400), rng.randint(1, 60)) for _ in range(60)]
    assert 3.5 < batching.reserved(MACHINE, requests, lambda _: 1024).mean_rows <= 4
    ours, static = (policy(MACHINE, requests) for policy in (batching.paged, batching.static))
    assert ours.duration_s < static.duration_s < batching.padded_s(MACHINE, requests, 256)
    assert ours.kv_waste < static.kv_waste
