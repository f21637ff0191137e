"""Checks one candidate on a real server: first a prediction, and then trials at rates around it."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final

from fairlane.bench.metrics import Metrics, Slo, measure
from fairlane.tuning import search
from fairlane.tuning.calibration import Calibration
from fairlane.tuning.requests import Request, at_rate
from fairlane.tuning.search import Found
from fairlane.tuning.simulator import Machine, simulate
from fairlane.tuning.trial_server import TrialServer

_WARM_UP_SHARE: Final = 0.4  # of a trial's time
_FACTORS: Final = (1.1, 1.1, 1.2, 1.5, 2.0)  # from one trial's rate to the next's, until one has passed and one failed
_RESOLUTION: Final = 1.11
_MAX_TRIALS: Final = 6
_MAX_BURST: Final = 2  # times the throughput, up to which a stretch is played


@dataclass(frozen=True)
class Trial:
    rate: float
    attainment: float
    measured: Metrics
    predicted: Metrics
    step_slowdown: float  # its steps' time over the cost model's, which shows the machine's drift

    @property
    def is_met(self) -> bool:
        return self.attainment >= search.ATTAINMENT


@dataclass(frozen=True)
class Check:
    found: Found
    predicted_rate: float  # on the stretch, before any of its trials
    trials: Sequence[Trial]
    sustained_share: float  # of the stretch's rate, that the simulator holds on the whole sample. At most 1

    @property
    def measured_rate(self) -> float:
        return max((trial.rate for trial in self.trials if trial.is_met), default=0.0)

    @property
    def failed_rate(self) -> float | None:
        return min((trial.rate for trial in self.trials if not trial.is_met), default=None)

    @property
    def rate(self) -> float:
        """That one replica holds."""
        return self.measured_rate * self.sustained_share


@dataclass(frozen=True)
class Checker:
    calibration: Calibration
    searched: Machine  # as the search knew it
    sample: Sequence[Request]
    stretch: Sequence[Request]
    slo: Slo
    trial_s: float
    say: Callable[[str], None]

    def check(self, server: TrialServer, found: Found, deadline_s: float, rival: Check | None) -> Check:
        """After the deadline, it goes on only while neither it nor `rival`, the best so far, has met the SLO.

        A candidate that met it at no rate in simulation is tried at the rival's, and no lower.
        """
        known = found if found.rate or not rival else rival.found
        share = self._sustained_share(known)
        server.keep_busy(self.sample, self._concurrency(known), _WARM_UP_SHARE * self.trial_s)
        machine = self.calibration.update(server)
        ceiling = search.max_rate(machine, found.candidate, self.sample) / share
        predicted_rate = self._stretch_rate(machine, found, ceiling) if found.rate else 0.0
        self.say(f"  Predicted: {predicted_rate:.3g} requests a second" if predicted_rate else "  Predicted to miss")
        first_rate = predicted_rate or (rival.measured_rate if rival else known.rate)
        sweep = search.new_sweep(first_rate, ceiling, factor=_FACTORS[0], resolution=_RESOLUTION)
        trials: list[Trial] = []
        while (rate := sweep.next_rate()) and len(trials) < _MAX_TRIALS:
            requests = at_rate(self.stretch, rate)
            predicted = measure([simulate(machine, found.candidate, requests)], self.slo)
            sweep.record(rate, measured := measure([server.play(requests)], self.slo))
            slowdown = self.calibration.slowdown(server, machine)
            sweep.factor = _FACTORS[min(len(trials), len(_FACTORS) - 1)]
            trials.append(trial := Trial(rate, sweep.steps[-1].attainment, measured, predicted, slowdown))
            verdict = "Met" if trial.is_met else "Missed"
            self.say(f"  {verdict} at {rate:.3g} a second: {trial.attainment:.1%} in time, {latencies(measured)}")
            if ((rival or sweep.best_rate) and time.monotonic() > deadline_s) or not (found.rate or sweep.best_rate):
                break
        return Check(found, predicted_rate, trials, share)

    def _sustained_share(self, found: Found) -> float:
        """A rate that throughput bounds, and not the SLO, is bounded alike on the stretch."""
        if found.rate == found.max_rate:
            return 1.0
        return found.rate / max(found.rate, self._stretch_rate(self.searched, found, _MAX_BURST * found.max_rate))

    def _stretch_rate(self, machine: Machine, found: Found, ceiling: float) -> float:
        sweep = search.new_sweep(found.rate, ceiling, factor=1.5, resolution=1.02)
        return search.held_rate(machine, found.candidate, self.stretch, self.slo, sweep)

    def _concurrency(self, found: Found) -> int:
        """On the stretch, by Little's law."""
        results = simulate(self.searched, found.candidate, at_rate(self.stretch, found.rate))
        open_s = sum(result.ended_s - result.sent_s for result in results)
        return math.ceil(open_s / measure([results], self.slo).duration_s)


def latencies(figures: Metrics) -> str:
    if not figures.completed:
        return f"every request failed, with {next(iter(figures.errors))!r}"
    gap = f", token gap {figures.tpot_ms['p99']:,.1f} ms" if figures.tpot_ms else ""
    failed = f", and {sum(figures.errors.values())} requests failed" if figures.errors else ""
    return f"p99 first token {figures.ttft_ms['p99']:,.0f} ms{gap}{failed}"
