"""Which faults are tried at a write point."""

from typing import NamedTuple

from fairlane.tenancy.store_api import LEASE_S
from tests.crash.injector import Fault, Point

OUTAGE_STEP_S = 3  # the clock skips through an outage in such steps
_LONG_S = (
    int(LEASE_S) + 2 * OUTAGE_STEP_S
)  # past every timeout of a lease, a batch's claim or a reply that waits for its record


class Trial(NamedTuple):
    point: Point | None = None
    fault: Fault | None = None
    lasts_s: int = 0  # how long the server stays dead, or the store full, away or stalled
    ends_in_kill: bool = False  # the server is killed before the fault is lifted


def faults_at(point, rng):
    if point.call == "redis":
        kinds = ("kill", "blip", "drop", "stall")
        return [Fault("full", 0), *(Fault(kind, percent_done) for kind in kinds for percent_done in (0, 100))]
    faults = [Fault("kill", 0), Fault("kill", 100), Fault("blip", 0), Fault("drop", 0)]
    if point.call != "remove":
        faults.append(Fault("full", 0))
    if point.call == "write":
        faults += [Fault("kill", rng.randrange(1, 100)), Fault("full", rng.randrange(1, 100))]
    return faults


def courses_of(fault):
    """Each (lasts_s, ends_in_kill)."""
    if fault.kind == "kill":
        return [(0, True), (_LONG_S, True)]
    if fault.kind == "blip":
        return [(0, False)]
    return [(3, False), (12, False), (_LONG_S, False), (0, True), (12, True)]


def every_fault(point, rng):
    """Each fault, with one of its courses."""
    return [Trial(point, fault, *rng.choice(courses_of(fault))) for fault in faults_at(point, rng)]


def some_faults(point, rng):
    """One for a system call, of which there are many. A Redis command also gets each that loses its reply."""
    trials = every_fault(point, rng)
    lose_reply = (Fault("kill", 100), Fault("blip", 100), Fault("drop", 100)) if point.call == "redis" else ()
    always = [trial for trial in trials if trial.fault in lose_reply]
    return [*always, rng.choice([trial for trial in trials if trial not in always])]
