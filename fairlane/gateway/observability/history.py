"""This server's load over the last ten minutes, for the console's charts."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from fairlane.distribution import Distribution
from fairlane.engine_api import EnginePort, EngineStats, StepStats

SAMPLE_EVERY_S = 2.0
_KEPT_SAMPLES = 300


@dataclass(slots=True)
class LiveTotals:
    """Of requests, since the start."""

    first_token_s: Distribution
    output_token_s: Distribution  # each request's mean
    prompt_lengths: Distribution
    output_lengths: Distribution
    output_tokens: int = 0
    cached_tokens: int = 0
    gaps: int = 0
    gaps_s: float = 0


class _Reading(NamedTuple):
    """The totals at one moment."""

    at_s: float
    busy_s: float
    output_tokens: int
    cached_tokens: int
    gaps: int
    gaps_s: float
    prefilled_tokens: int
    preemptions: int
    drafts: int
    accepted_tokens: int
    distributions: dict[str, Distribution]


class History:
    def __init__(self, totals: LiveTotals, engine: EnginePort) -> None:
        self.samples: deque[dict[str, float | None]] = deque(maxlen=_KEPT_SAMPLES)
        self._totals = totals
        self._engine = engine
        self._readings = deque([self._read(engine.stats)], maxlen=_KEPT_SAMPLES)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_EVERY_S)
            stats = self._engine.stats
            self._readings.append(self._read(stats))
            sample = _rates(self._readings[-2], self._readings[-1]) | {
                "at": time.time(),
                "kv_percent": 100 * stats.kv_used_share,
                "kv_waste_percent": 100 * self._engine.kv_waste_share,
                "running": stats.running,
                "waiting": stats.waiting,
            }
            self.samples.append({name: value and round(value, 1) for name, value in sample.items()})

    def distributions(self) -> dict[str, Distribution]:
        """Of the time that the samples cover, and since the latest."""
        return _since(self._readings[0].distributions, self._distributions())

    def _read(self, stats: EngineStats) -> _Reading:
        totals = self._totals
        return _Reading(
            at_s=time.monotonic(),
            busy_s=self._engine.busy_s,
            output_tokens=totals.output_tokens,
            cached_tokens=totals.cached_tokens,
            gaps=totals.gaps,
            gaps_s=totals.gaps_s,
            prefilled_tokens=stats.prefilled_tokens,
            preemptions=stats.preemptions,
            drafts=sum(stats.speculation.accepted_lengths),
            accepted_tokens=stats.speculation.accepted_tokens,
            distributions=self._distributions(),
        )

    def _distributions(self) -> dict[str, Distribution]:
        totals = self._totals
        steps = sum(self._engine.step_stats.values(), StepStats())
        return {
            "first_token_seconds": totals.first_token_s.copy(),
            "output_token_seconds": totals.output_token_s.copy(),
            "prompt_tokens": totals.prompt_lengths.copy(),
            "output_tokens": totals.output_lengths.copy(),
            "step_seconds": steps.seconds,
            "batch_size": steps.rows,
            "step_tokens": steps.tokens,
        }


def _since(before: dict[str, Distribution], now: dict[str, Distribution]) -> dict[str, Distribution]:
    return {name: now[name] - before[name] for name in now}


def _rates(before: _Reading, now: _Reading) -> dict[str, float | None]:
    took_s = now.at_s - before.at_s
    new = _since(before.distributions, now.distributions)
    return {
        "output_tokens_per_second": (now.output_tokens - before.output_tokens) / took_s,
        "prompt_tokens_per_second": (now.prefilled_tokens - before.prefilled_tokens) / took_s,
        "preemptions_per_second": (now.preemptions - before.preemptions) / took_s,
        "first_token_ms": _ratio(1000 * new["first_token_seconds"].total, new["first_token_seconds"].count),
        "token_gap_ms": _ratio(1000 * (now.gaps_s - before.gaps_s), now.gaps - before.gaps),
        "step_ms": _ratio(1000 * new["step_seconds"].total, new["step_seconds"].count),
        "batch_size": new["batch_size"].mean,
        "step_tokens": new["step_tokens"].mean,
        "busy_percent": min(100, 100 * (now.busy_s - before.busy_s) / took_s),
        "hit_percent": _ratio(100 * (now.cached_tokens - before.cached_tokens), new["prompt_tokens"].total),
        "accepted_per_draft": _ratio(now.accepted_tokens - before.accepted_tokens, now.drafts - before.drafts),
    }


def _ratio(amount: float, count: float) -> float | None:
    return amount / count if count else None
