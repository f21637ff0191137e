"""Searches for the highest request rate at which a server meets the SLO."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from fairlane.bench.metrics import Metrics

_RESOLUTION = 1.1  # the final ratio of the lowest failing rate to the highest passing one
_MAX_DOUBLINGS = 12
_MAX_HALVINGS = 4


@dataclass(frozen=True)
class Step:
    rate: float
    attainment: float  # the share of its requests that met the SLO
    figures: Metrics


@dataclass
class Sweep:
    """Doubles or halves the rate until one rate has passed and one has failed, then bisects."""

    workload: str
    target: str
    first_rate: float
    wanted_attainment: float
    steps: list[Step] = field(default_factory=list)
    factor: float = 2  # in place of doubling
    resolution: float = _RESOLUTION
    max_rate: float = math.inf

    @property
    def best_rate(self) -> float | None:
        return max((step.rate for step in self.steps if step.attainment >= self.wanted_attainment), default=None)

    @property
    def failed_rate(self) -> float | None:
        return min((step.rate for step in self.steps if step.attainment < self.wanted_attainment), default=None)

    def next_rate(self) -> float | None:
        best = self.best_rate
        failed = self.failed_rate
        if best and failed:
            return math.sqrt(best * failed) if failed / best > self.resolution else None
        if best:
            may_rise = best < self.max_rate and len(self.steps) <= _MAX_DOUBLINGS
            return min(self.factor * best, self.max_rate) if may_rise else None
        if failed:
            return failed / self.factor if len(self.steps) <= _MAX_HALVINGS else None
        return self.first_rate

    def record(self, rate: float, figures: Metrics) -> None:
        requests = figures.completed + sum(figures.errors.values())
        self.steps.append(Step(rate, round(figures.goodput_per_s * figures.duration_s) / requests, figures))


def render(sweeps: Sequence[Sweep]) -> str:
    lines = []
    for sweep in sweeps:
        lines += [
            f"\n\n## {sweep.workload}: rates on {sweep.target}, where {sweep.wanted_attainment:.0%} must meet the SLO",
            "",
            "| Requests/s | Met the SLO | Tokens/s | TTFT ms, p90 | TPOT ms, p90 | Failed |",
            "|---" * 6 + "|",
        ]
        for step in sorted(sweep.steps, key=lambda step: step.rate):
            figures = step.figures
            ttft, tpot = (f"{spread['p90']:.1f}" if spread else "-" for spread in (figures.ttft_ms, figures.tpot_ms))
            cells = f"{step.attainment:.0%} | {figures.output_tokens_per_s:.1f} | {ttft} | {tpot}"
            lines.append(f"| {step.rate:.3g} | {cells} | {sum(figures.errors.values())} |")
        verdict = f"**{sweep.best_rate:.3g} requests a second**" if sweep.best_rate else "No tested rate met the SLO"
        lines += ["", verdict + ("" if sweep.failed_rate else ", or more: no tested rate failed")]
        if error := next((error for step in sweep.steps for error in step.figures.errors), None):
            lines += ["", f"The first failure: {error!r}"]
    return "\n".join(lines)
