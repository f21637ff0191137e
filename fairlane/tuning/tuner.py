"""The outline of a run: calibrate, search, and check."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Final

from tqdm import tqdm

from fairlane.bench.metrics import Metrics, measure
from fairlane.tuning import settings_file
from fairlane.tuning.calibration import BUDGET_TOKENS, Calibration
from fairlane.tuning.checks import Checker, latencies
from fairlane.tuning.diagnosis import why_unmet
from fairlane.tuning.findings import Findings, Job
from fairlane.tuning.isolation import Isolation, isolation
from fairlane.tuning.replica import Candidate
from fairlane.tuning.requests import Request, at_rate
from fairlane.tuning.search import Found, Search, max_rate
from fairlane.tuning.simulator import simulate
from fairlane.tuning.traffic import renumbered
from fairlane.tuning.trial_server import TrialServer, trial_server

_MIN_SAMPLE: Final = 300  # requests, so that a p99 is not one request's
_MAX_SAMPLE: Final = 4000
_SAMPLE_STRETCHES: Final = 3
_SAMPLE_ROWS: Final = 8  # times the rows, so that filling and draining them is a small part of a sample
_MIN_STRETCH: Final = 8
_CALIBRATION_TENANTS: Final = 8
_FRONTIER_RATES: Final = (0.5, 0.8, 1, 1.15, 1.3)  # times the rate that a candidate holds
_SEARCH_SHARE: Final = 0.4  # of the time limit
_CHECK_TRIALS: Final = 3  # that a check is likely to take the time of

Say = Callable[[str], None]


def tune(job: Job, say: Say) -> Findings:
    began_s = time.monotonic()
    calibration = Calibration()
    say(f"Timing {job.settings.model} on this machine")
    findings = _calibrate(job, calibration)
    sample = _choose_sample(findings)
    say(f"Searching, with {len(sample):,} requests on a simulated clock")
    finalists, stretch = _search(findings, sample, time.monotonic() + _SEARCH_SHARE * job.time_limit_s)
    if finalists:
        checker = Checker(calibration, findings.machine, sample, stretch, job.slo, job.trial_s, say)
        _check(findings, checker, finalists, began_s + job.time_limit_s)
    if chosen := findings.chosen:
        say("Simulating the frontier")
        shown = [found for found in finalists if found.candidate in (job.base, chosen.found.candidate)]
        findings.frontiers = {found.candidate: _frontier(findings, sample, found) for found in shown}
    findings.duration_s = time.monotonic() - began_s
    return findings


def _start(job: Job, candidate: Candidate, tenants: int) -> AbstractContextManager[TrialServer]:
    return trial_server(settings_file.render(settings_file.values_for(job.settings, candidate, job.slo)), tenants)


def _calibrate(job: Job, calibration: Calibration) -> Findings:
    budget_tokens = max(BUDGET_TOKENS, *(setting or 0 for setting in job.base))
    with _start(job, job.base._replace(max_num_batched_tokens=budget_tokens), _CALIBRATION_TENANTS) as server:
        sizes = {"context_tokens": server.replica.context_tokens, "kv_tokens": server.replica.kv_tokens}
        traffic = job.traffic.fitted(size_scale=job.size_scale, **sizes)
        machine = calibration.measure(server, traffic.sample(_MIN_SAMPLE), job.trial_s)
    return Findings(job, machine, traffic, _MIN_SAMPLE)


def _choose_sample(findings: Findings) -> list[Request]:
    """A stretch is what the server computes in a trial's time, and the sample holds several."""
    job = findings.job
    least = max(_MIN_SAMPLE, _SAMPLE_ROWS * findings.machine.replica.rows(job.base))
    rate = max_rate(findings.machine, job.base, findings.traffic.sample(min(least, _MAX_SAMPLE)))
    findings.stretch_requests = min(max(_MIN_STRETCH, round(job.trial_s * rate)), _MAX_SAMPLE // _SAMPLE_STRETCHES)
    findings.sample_requests = min(max(least, _SAMPLE_STRETCHES * findings.stretch_requests), _MAX_SAMPLE)
    return findings.traffic.sample(findings.sample_requests)


def _search(findings: Findings, sample: Sequence[Request], deadline_s: float) -> tuple[list[Found], list[Request]]:
    """Those to check, and the requests to check them with. The base is first, or last if it met the SLO at no rate."""
    job = findings.job
    isolations: dict[Candidate, Isolation] = {}
    findings.isolations = isolations
    with tqdm(desc="  Simulated", unit=" settings", disable=None) as progress:
        search = Search(findings.machine, sample, job.slo, job.base, progress.update)

        def weakens(candidate: Candidate) -> bool:
            if candidate not in isolations:
                isolations[candidate] = isolation(findings.machine, candidate, sample, search.base.max_rate)
            return isolations[candidate].is_weaker_than(isolations[job.base])

        def has_time() -> bool:
            findings.is_search_cut = time.monotonic() > deadline_s
            return not findings.is_search_cut

        weakens(job.base)
        best = search.best(job.candidates, lambda each: has_time() and (not weakens(each) or job.trades_isolation))
        if not (job.trades_isolation or findings.is_search_cut):
            others = search.best(1, lambda each: has_time() and weakens(each), best[0] if best else None)
            findings.passed_over = others[0] if others else None
    findings.candidates_tried = len(isolations)
    if not (finalists := [found for found in (search.base, *best) if found.rate]):
        findings.failure = why_unmet(findings.machine, job.base, sample, job.slo, search.lowest_rate)
        return [], []
    stretch = search.hard_stretch(sorted(finalists, key=lambda found: -found.rate), findings.stretch_requests)
    findings.stretch_requests = len(stretch)
    return finalists if search.base.rate else [*finalists, search.base], renumbered(stretch)


def _check(findings: Findings, checker: Checker, finalists: Sequence[Found], deadline_s: float) -> None:
    """The base and the search's best are checked whatever the time, so the first may take only half of what is left."""
    job = findings.job
    tenants = 1 + max(request.tenant for request in checker.stretch)
    needed = {job.base, max(finalists, key=lambda found: found.rate).candidate}
    for number, found in enumerate(finalists):
        left_s = deadline_s - time.monotonic()
        if found.candidate not in needed and findings.chosen and left_s < _CHECK_TRIALS * job.trial_s:
            findings.unchecked.append(found)
            continue
        if not (found.rate or findings.chosen):
            break
        checker.say(f"Checking {found.candidate} on a real server, with {len(checker.stretch)} requests a trial")
        reserved_s = left_s / 2 if number == 0 and len(finalists) > 1 else 0
        with _start(job, found.candidate, tenants) as server:
            findings.checks.append(checker.check(server, found, deadline_s - reserved_s, findings.chosen))
    if not findings.chosen:
        lowest = min((trial for check in findings.checks for trial in check.trials), key=lambda trial: trial.rate)
        findings.failure = (
            f"The simulator met it, but the real server did not, even at {lowest.rate:.3g} requests a second: "
            f"{latencies(lowest.measured)}. The SLO may be within the machine's own jitter, or other work may be "
            "sharing the machine."
        )


def _frontier(findings: Findings, sample: Sequence[Request], found: Found) -> list[tuple[float, Metrics]]:
    assert findings.chosen
    rates = [factor * (found.rate or findings.chosen.rate) for factor in _FRONTIER_RATES]
    runs = (simulate(findings.machine, found.candidate, at_rate(sample, rate)) for rate in rates)
    return [(rate, measure([results], findings.job.slo)) for rate, results in zip(rates, runs, strict=True)]
