"""Each token is billed exactly once, at whichever write the server is killed, the disk fills or the store is lost.

CRASH_SEED picks other samples, tears and lengths of outage. CRASH_FAULTS=all tries every fault at every write point.
"""

import os
import random
import sys
from functools import partial

import pytest

from tests.crash.injector import Fault
from tests.crash.rig import open_rig
from tests.crash.scenarios import Adapters, Admin, Batch, Credits, Requests, Retries
from tests.crash.trials import Trial, every_fault, some_faults

SEED = os.environ.get("CRASH_SEED", "0")
EVERY_FAULT = os.environ.get("CRASH_FAULTS") == "all"
SAMPLED_TRIALS = 3
SAMPLED_RESTARTS = 12
SAMPLED_RETRIES = 12

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="writes are intercepted with LD_PRELOAD"),
    pytest.mark.parametrize("store", ["sqlite", "redis"]),
]
each_scenario = pytest.mark.parametrize("scenario", [Requests, Batch, Admin])


@pytest.fixture(scope="module")
def rig():
    with open_rig() as opened:
        yield opened


@pytest.fixture
def rng(request):
    return random.Random(f"{SEED} {request.node.name}")


@each_scenario
def test_the_books_balance_after_a_fault_at_a_sample_of_writes(rig, rng, scenario, store):
    points = rig.run(scenario, store, Trial()).points
    for point in rng.sample(points, SAMPLED_TRIALS):
        rig.run(scenario, store, rng.choice(every_fault(point, rng)))


@pytest.mark.long
@each_scenario
def test_the_books_balance_after_a_fault_at_any_write(rig, rng, scenario, store):
    """A run without a fault lists the points. Threads race, so a later run may meet, and add, some more."""
    points = rig.run(scenario, store, Trial()).points
    struck = []
    for point in points:
        for trial in (every_fault if EVERY_FAULT else some_faults)(point, rng):
            injector = rig.run(scenario, store, trial)
            points += [met for met in injector.points if met not in points]
            struck.append(injector.struck.is_set())
    assert struck.count(True) > struck.count(False), "most runs never reached their fault"


@pytest.mark.long
def test_a_request_with_an_idempotency_key_is_answered_and_billed_once_after_a_fault(rig, rng, store):
    points = rig.run(Retries, store, Trial()).points
    trials = [trial for point in points for trial in every_fault(point, rng)]
    for trial in trials if EVERY_FAULT else rng.sample(trials, SAMPLED_RETRIES):
        rig.run(Retries, store, trial)


@pytest.mark.long
def test_a_credit_or_a_correction_counts_once_after_a_fault(rig, rng, store):
    points = rig.run(Credits, store, Trial()).points
    trials = [trial for point in points for trial in every_fault(point, rng)]
    for trial in trials if EVERY_FAULT else rng.sample(trials, min(len(trials), SAMPLED_RETRIES)):
        rig.run(Credits, store, trial)


@pytest.mark.long
def test_an_adapter_is_whole_or_absent_and_an_acknowledged_change_is_kept_after_a_fault(rig, rng, store):
    points = rig.run(Adapters, store, Trial()).points
    trials = [trial for point in points for trial in every_fault(point, rng)]
    for trial in trials if EVERY_FAULT else rng.sample(trials, SAMPLED_RETRIES):
        rig.run(Adapters, store, trial)


@pytest.mark.long
def test_a_fault_while_the_server_starts_recovers_or_stops_loses_nothing(rig, rng, store):
    points = rig.run(Requests, store, Trial()).points
    crash = Trial(points[len(points) // 2], Fault("kill", 0), ends_in_kill=True)
    run = partial(rig.run_restarts, Requests, store, crash)
    trials = [trial for point in run(Trial()).points for trial in every_fault(point, rng)]
    trials = [trial for trial in trials if trial.fault.kind != "stall"]  # nothing would end it
    for trial in trials if EVERY_FAULT else rng.sample(trials, SAMPLED_RESTARTS):
        run(trial)
