"""Compares a run with a baseline, and tells a change in the server from one in the machine.

A server's time goes to reading memory, to arithmetic and to the interpreter, in shares that we do not know. So the
machine's effect on it lies between the least and the greatest change of the three probes. Each round's speed is
divided by each probe's in turn, and the server's own change lies in the union of the three confidence intervals.

Every change here is the logarithm of a ratio of speeds, so a negative one is a slowdown.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import NormalDist, median
from typing import NamedTuple

import numpy as np

from fairlane.bench.baseline import THROUGHPUT, TPOT, TTFT, Rounds, Run, differences
from fairlane.bench.probes import CORE_SHARE, SPEEDS

_Z = NormalDist().inv_cdf(0.975)
_MAX_DRIFT = math.log(1.5)  # past this, it is in effect another machine
_FIGURE_NAMES = {THROUGHPUT: "Throughput", TTFT: "Median TTFT, ms", TPOT: "Median TPOT, ms"}


class Verdict(StrEnum):
    """A run's verdict is the first of these that any of its figures has."""

    REGRESSION = "regression"
    OTHER_MACHINE = "cannot tell: another machine"
    DRIFTED = "cannot tell: the machine drifted"
    NOISY = "cannot tell: too noisy"
    FASTER = "faster"
    NO_SLOWER = "no slower"  # and perhaps faster
    NO_CHANGE = "no change"

    @property
    def exit_status(self) -> int:
        if self is Verdict.REGRESSION:
            return 3
        return 4 if self in _ADVICE else 0


_ADVICE = {  # for each verdict that cannot tell
    Verdict.OTHER_MACHINE: "Save a baseline on this machine, or give both servers as targets of one run.",
    Verdict.DRIFTED: "Run it again when the machine is quiet, or give both servers as targets of one run.",
    Verdict.NOISY: "Raise --rounds or --requests, for the baseline too.",
}


class Shift(NamedTuple):
    low: float
    estimate: float
    high: float


@dataclass(frozen=True)
class Change:
    """Of one figure. The percentages are changes in speed."""

    workload: str
    figure: str
    before: float
    now: float
    measured_percent: float
    machine_percent: dict[str, float]  # by probe
    server_percent: tuple[float, float]  # the range in which the server's own change lies
    verdict: Verdict


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    baseline_date: str
    tolerance_percent: float
    changes: list[Change]
    notes: list[str]


def shift(old: Sequence[float], new: Sequence[float]) -> Shift:
    """The Hodges-Lehmann estimate, with the Mann-Whitney test's 95% interval. One wild round moves neither much."""
    pairs = np.sort(np.subtract.outer(np.log(new), np.log(old)), axis=None)
    deviation = math.sqrt(len(pairs) * (len(old) + len(new) + 1) / 12)
    outside = max(0, math.floor(len(pairs) / 2 - _Z * deviation - 0.5))
    return Shift(float(pairs[outside]), float(np.median(pairs)), float(pairs[-1 - outside]))


def judge(old: Run, new: Run, tolerance_percent: float) -> Judgement:
    """`new` has only workloads that `old` has too."""
    notes = []
    is_remote = "address" in old.machine and "address" in new.machine
    if changed := differences(old.server, new.server):
        notes.append(f"The server differs: {'; '.join(changed)}.")
    if other_machine := differences(old.machine, new.machine):
        notes.append(f"The machine differs: {'; '.join(other_machine)}.")
    if is_remote:
        notes.append("The server is remote, so nothing was probed. A change may be its machine's or the network's.")
    elif not other_machine and (changed := differences(old.probe_software, new.probe_software)):
        notes.append(f"The probes ran on other software, which may have changed their speed: {'; '.join(changed)}.")
    if skipped := [name for name in old.workloads if name not in new.workloads]:
        notes.append(f"The baseline also has {', '.join(skipped)}, which did not run.")
    scale = _Scale(
        tolerance=-math.log(1 - tolerance_percent / 100),
        is_probed_fully=old.probe_software == new.probe_software and _is_on_cpu(old) and _is_on_cpu(new),
        is_other_machine=bool(other_machine) and not is_remote,
    )
    changes = [
        scale.compare(name, figure, old.workloads[name], rounds)
        for name, rounds in new.workloads.items()
        for figure in rounds.figures
        if figure in old.workloads[name].figures
    ]
    verdicts = {change.verdict for change in changes}
    verdict = next((each for each in Verdict if each in verdicts), Verdict.NOISY)
    return Judgement(verdict, old.date, tolerance_percent, changes, notes)


def _is_on_cpu(run: Run) -> bool:
    return run.server.get("device") == "cpu"


@dataclass(frozen=True)
class _Scale:
    tolerance: float
    is_probed_fully: bool  # if not, as with a GPU, the probes' change may have had no effect on the server at all
    is_other_machine: bool

    def compare(self, workload: str, figure: str, old: Rounds, new: Rounds) -> Change:
        before, now = (_speeds(rounds, figure) for rounds in (old, new))
        measured = shift(before, now)
        has_probes = bool(old.probes and new.probes)
        drifts = {name: shift(old.probes[name], new.probes[name]).estimate for name in new.probes if has_probes}
        own = [shift(_over(before, old.probes[name]), _over(now, new.probes[name])) for name in SPEEDS if has_probes]
        if not (own and self.is_probed_fully):
            own.append(measured)
        low = min(each.low for each in own)
        high = max(each.high for each in own)
        return Change(
            workload,
            figure,
            median(old.figures[figure]),
            median(new.figures[figure]),
            _percent(measured.estimate),
            {name: _percent(each) for name, each in drifts.items()},
            (_percent(low), _percent(high)),
            self._decide(figure, measured, low, high, drifts),
        )

    def _decide(self, figure: str, measured: Shift, low: float, high: float, drifts: dict[str, float]) -> Verdict:
        margin = self.tolerance / 2  # for what differs between two starts of one server, which no round shows
        drift = max(map(abs, drifts.values()), default=0)
        if self.is_other_machine:
            return Verdict.OTHER_MACHINE
        # A server's threads wait for each other, so it loses more to another program than the probes do.
        if abs(drifts.get(CORE_SHARE, 0)) > margin:
            return Verdict.DRIFTED
        # An open loop's queue magnifies a change in the machine's speed, so its latencies cannot be corrected for one.
        if drift > (_MAX_DRIFT if figure == THROUGHPUT else margin):
            return Verdict.DRIFTED
        # The probes alone never raise an alarm: the server must also have been slower as measured.
        if high < -margin and measured.high < 0:
            return Verdict.REGRESSION
        if low > margin and measured.low > 0:
            return Verdict.FASTER
        if low > -self.tolerance:
            return Verdict.NO_CHANGE if high < self.tolerance else Verdict.NO_SLOWER
        return Verdict.DRIFTED if drift > margin else Verdict.NOISY


def _speeds(rounds: Rounds, figure: str) -> list[float]:
    return [value if figure == THROUGHPUT else 1 / value for value in rounds.figures[figure]]


def _over(speeds: Sequence[float], readings: Sequence[float]) -> list[float]:
    return [speed / reading for speed, reading in zip(speeds, readings, strict=True)]


def _percent(change: float) -> float:
    return 100 * math.expm1(change)


def render_precision(run: Run, tolerance_percent: float) -> str:
    """How closely a new baseline can be compared at all, from comparing it with itself."""
    changes = judge(run, run, tolerance_percent).changes
    widths = ", ".join(
        f"±{-change.server_percent[0]:.0f}% for {change.workload}"
        + ("" if change.figure == THROUGHPUT else f" ({_FIGURE_NAMES[change.figure].removesuffix(', ms')})")
        for change in changes
    )
    text = f"\nSaved as a baseline. A run as steady as this one can be compared with it to about {widths}."
    if any(-change.server_percent[0] > tolerance_percent / 2 for change in changes):
        text += " Over half the tolerance, many runs will be too noisy to tell: raise --rounds or --requests."
    return text


def render(judgement: Judgement) -> str:
    lines = [
        f"\n\n## Against the baseline of {judgement.baseline_date}",
        "",
        "| Workload | Figure | Baseline | Now | Speed, as measured | The machine's speed | The server's own speed "
        "| Verdict |",
        "|---" * 8 + "|",
    ]
    for change in judgement.changes:
        cells = [
            change.workload,
            _FIGURE_NAMES[change.figure],
            f"{change.before:.1f}",
            f"{change.now:.1f}",
            f"{change.measured_percent:+.1f}%",
            ", ".join(f"{name.replace('_', ' ')} {each:+.1f}%" for name, each in change.machine_percent.items())
            or "Unknown",
            " to ".join(f"{percent:+.1f}%" for percent in change.server_percent),
            change.verdict,
        ]
        lines.append(f"| {' | '.join(cells)} |")
    if judgement.notes:
        lines += ["", *(f"- {note}" for note in judgement.notes)]
    verdict = f"Verdict, at a tolerance of {judgement.tolerance_percent:g}%: **{judgement.verdict}**."
    return "\n".join([*lines, "", f"{verdict} {_ADVICE.get(judgement.verdict, '')}".rstrip()])
