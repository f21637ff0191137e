"""Searches, in simulation, for the settings that hold the highest request rate within the SLO."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Final

from fairlane.bench.metrics import Metrics, Slo, measure, meets, tpot_ms, ttft_ms
from fairlane.bench.sweep import Sweep
from fairlane.tuning.replica import Candidate, Replica
from fairlane.tuning.requests import Request, at_rate
from fairlane.tuning.simulator import Machine, Simulation, simulate

ATTAINMENT: Final = 0.99  # the share of requests that must meet both limits

_MAX_UTILIZATION: Final = 0.95  # however loose the SLO, as a queue at full load grows for ever
_MIN_UTILIZATION: Final = 0.02
_MIN_GAIN: Final = 1.03  # for which a setting is worth changing
_ROW_FACTORS: Final = (0.75, 0.5, 0.375, 0.25, 0.125, 2)
_BUDGET_FACTORS: Final = (1, 0.7, 0.5, 0.35, 0.25, 1.4, 2, 4, 8)
_MAX_BUDGET_TOKENS: Final = 8192
_RUNNER_UP: Final = 0.9  # of the best rate, below which a candidate is not worth a check
_TWIN_RATIO: Final = 1.015
_STRETCH_GROWTH: Final = (1, 1.5, 2)
_LEAD_SHARE: Final = 0.8
_MAX_STRETCHES: Final = 10
_SHORTLIST: Final = 6  # of stretches
_MARGIN: Final = 1.15  # of the rate, within which a stretch should go from meeting the SLO to missing it


@dataclass(frozen=True)
class Found:
    candidate: Candidate
    rate: float  # 0 if it meets the SLO at none
    max_rate: float  # that its throughput allows


def max_rate(machine: Machine, candidate: Candidate, requests: Sequence[Request]) -> float:
    results = simulate(machine, candidate, at_rate(requests, math.inf))
    return _MAX_UTILIZATION * len(results) / (results[-1].ended_s - results[0].sent_s)


def held_rate(machine: Machine, candidate: Candidate, requests: Sequence[Request], slo: Slo, sweep: Sweep) -> float:
    """Runs the sweep to its end. 0 if no rate of it meets the SLO."""
    while rate := sweep.next_rate():
        sweep.record(rate, _until_missed(machine, candidate, at_rate(requests, rate), slo))
    return sweep.best_rate or 0.0


def new_sweep(first_rate: float, ceiling: float, *, factor: float, resolution: float) -> Sweep:
    return Sweep("", "", min(first_rate, ceiling), ATTAINMENT, factor=factor, resolution=resolution, max_rate=ceiling)


def strain(figures: Metrics, slo: Slo) -> float:
    """The p99 that is nearest to its limit, or furthest beyond it, as a multiple of that limit."""
    return max(figures.ttft_ms.get("p99", math.inf) / slo.ttft_ms, figures.tpot_ms.get("p99", 0) / slo.tpot_ms)


def _until_missed(machine: Machine, candidate: Candidate, requests: Sequence[Request], slo: Slo) -> Metrics:
    """It stops once too many requests have missed the SLO."""
    spare = int((1 - ATTAINMENT) * len(requests))
    results = []
    for _, result in Simulation(machine, candidate).play(requests):
        results.append(result)
        if not meets(result, slo) and (spare := spare - 1) < 0:
            break
    return measure([results], slo)


class Search:
    """Coordinate descent. Most candidates cost one run, which ends early: at the rate that they would have to beat."""

    def __init__(
        self, machine: Machine, sample: Sequence[Request], slo: Slo, base: Candidate, on_tried: Callable[[], object]
    ) -> None:
        self._machine = machine
        self._sample = sample
        self._slo = slo
        self._on_tried = on_tried
        self._max_rate = cache(lambda candidate: max_rate(machine, candidate, sample))
        ceiling = self._max_rate(base)
        self.lowest_rate = _MIN_UTILIZATION * ceiling
        self.base = self._climb(base, 16 * self.lowest_rate, factor=2)

    def best(self, count: int, admits: Callable[[Candidate], bool], to_beat: Found | None = None) -> list[Found]:
        """Up to `count` that beat the base, or `to_beat`, from the best down."""
        start = to_beat or self.base
        found: list[Found] = []
        tried = {self.base.candidate, start.candidate}
        for vary in (_other_budgets, _other_rows) * 2:
            for candidate in vary(self._machine.replica, self.base.candidate, (found or [start])[0].candidate):
                if candidate in tried:
                    continue
                tried.add(candidate)
                if admits(candidate):
                    bar = max(_MIN_GAIN * (found[-1] if len(found) == count else start).rate, self.lowest_rate)
                    bar = max(bar, _RUNNER_UP * found[0].rate) if found else bar
                    own = self._climb(candidate, bar, is_met=True) if self._meets(candidate, bar) else None
                    if own and own.rate >= bar and not any(_is_twin(own, each) for each in found):
                        found = sorted([*found, own], key=lambda each: -each.rate)[:count]
                    self._on_tried()
        return [each for each in found if each.rate >= _RUNNER_UP * found[0].rate]

    def hard_stretch(self, finalists: Sequence[Found], count: int) -> Sequence[Request]:
        """The run of requests that decides the sample's p99, so that a short trial stands for a long one.

        That is the one which most clearly meets the SLO a little below each finalist's rate, and misses it above. It
        has more than `count` requests if a queue takes longer than that to build up. The best finalist comes first.
        """
        best = finalists[0]
        strained = self._most_strained(best)

        @cache
        def log_strain(start: int, length: int, found: Found, factor: float) -> float:
            requests = at_rate(self._sample[start : start + length], factor * found.rate)
            figures = measure([simulate(self._machine, found.candidate, requests)], self._slo)
            return math.log(strain(figures, self._slo))

        def clarity(start: int, length: int) -> float:
            return min(
                min(log_strain(start, length, found, _MARGIN), -log_strain(start, length, found, 1 / _MARGIN))
                for found in finalists
            )

        for growth in _STRETCH_GROWTH:
            length = min(len(self._sample), round(growth * count))
            starts = _starts_around(strained, length)
            hardest = sorted((-log_strain(start, length, best, _MARGIN), start) for start in starts)
            if hardest[0][0] < 0 or best.rate == best.max_rate:
                break
        _, start = max((clarity(start, length), start) for _, start in hardest[:_SHORTLIST])
        return self._sample[start : start + length]

    def _most_strained(self, found: Found) -> list[int]:
        """The sample's indexes, from the request that is furthest beyond the SLO at a rate that is a little high."""
        results = simulate(self._machine, found.candidate, at_rate(self._sample, _MARGIN * found.rate))
        strains = [
            max(ttft_ms(result) / self._slo.ttft_ms, (tpot_ms(result) or 0) / self._slo.tpot_ms)
            for result in sorted(results, key=lambda result: result.sent_s)
        ]
        return sorted(range(len(strains)), key=lambda index: -strains[index])

    def _meets(self, candidate: Candidate, rate: float) -> bool:
        sweep = Sweep("", "", rate, ATTAINMENT)
        sweep.record(rate, _until_missed(self._machine, candidate, at_rate(self._sample, rate), self._slo))
        return bool(sweep.best_rate)

    def _climb(self, candidate: Candidate, rate: float, *, factor: float = 1.12, is_met: bool = False) -> Found:
        ceiling = self._max_rate(candidate)
        if is_met and not self.base.rate:
            factor = 2
        sweep = new_sweep(rate * factor if is_met else rate, ceiling, factor=factor, resolution=_MIN_GAIN)
        held = held_rate(self._machine, candidate, self._sample, self._slo, sweep)
        return Found(candidate, max(held, min(rate, ceiling)) if is_met else held, ceiling)


def _starts_around(indexes: Sequence[int], length: int) -> list[int]:
    """Of unlike stretches that have the first of `indexes` near their ends, after the load that led up to them."""
    starts: list[int] = []
    for index in indexes:
        start = max(0, min(index - int(_LEAD_SHARE * length), len(indexes) - length))
        if all(abs(start - other) > length / 8 for other in starts):
            starts.append(start)
            if len(starts) == _MAX_STRETCHES:
                break
    return starts


def _is_twin(one: Found, other: Found) -> bool:
    """Whether a real server could not tell them apart, so that checking both would waste a check."""
    shares_setting = any(own == others for own, others in zip(one.candidate, other.candidate, strict=True))
    return shares_setting and 1 / _TWIN_RATIO < one.rate / other.rate < _TWIN_RATIO


def _other_rows(replica: Replica, base: Candidate, around: Candidate) -> Iterator[Candidate]:
    """More rows than the budget has tokens would change nothing. With linear attention, each row needs a state."""
    base_rows = replica.rows(base)
    most = min(around.max_num_batched_tokens or math.inf, base_rows if replica.state_slots else math.inf)
    for factor in _ROW_FACTORS:
        if 1 <= (rows := round(factor * base_rows)) <= most:
            yield around._replace(max_num_seqs=rows)


def _other_budgets(replica: Replica, base: Candidate, around: Candidate) -> Iterator[Candidate]:
    """A GPU pads a step to its CUDA graphs' sizes."""
    base_tokens = replica.budgets(base).least_tokens
    grain = 64 if replica.settings.device == "cuda" else 4
    yield around._replace(max_num_batched_tokens=None)
    for factor in _BUDGET_FACTORS:
        if 0 < (tokens := grain * round(factor * base_tokens / grain)) <= _MAX_BUDGET_TOKENS:
            yield around._replace(max_num_batched_tokens=tokens)
