"""Throughput, goodput and latency percentiles, from the results of requests."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairlane.bench.client import RequestResult
from fairlane.bench.documents import is_valid


@dataclass(frozen=True)
class Slo:
    """A request counts toward goodput if it meets both limits."""

    ttft_ms: float
    tpot_ms: float


@dataclass(frozen=True)
class Metrics:
    """Failed requests count toward the duration, but their tokens do not count."""

    completed: int
    errors: dict[str, int]
    duration_s: float
    prompt_tokens: int
    output_tokens: int
    output_tokens_per_s: float
    requests_per_s: float
    goodput_per_s: float
    valid_documents: int
    ttft_ms: dict[str, float]  # from sending to the first text
    tpot_ms: dict[str, float]  # for each request, from its first text to its last, over its tokens after the first
    itl_ms: dict[str, float]  # every gap between two chunks of text


@dataclass(frozen=True)
class Slowdown:
    """Ratios are to the median alone."""

    alone_ms: float
    median: float
    worst: float

    @classmethod
    def of(cls, alone_ms: Sequence[float], flooded_ms: Sequence[float]) -> "Slowdown":
        base_ms = statistics.median(alone_ms or [math.nan])
        flooded_ms = flooded_ms or [math.nan]
        return cls(base_ms, statistics.median(flooded_ms) / base_ms, max(flooded_ms) / base_ms)

    def __str__(self) -> str:
        """As three cells of a table."""
        return f"{self.alone_ms:.1f} | {self.median:.2f}x | {self.worst:.2f}x"


def measure(rounds: Sequence[Sequence[RequestResult]], slo: Slo) -> Metrics:
    """The combined metrics of these rounds."""
    duration_s = sum(max(t.ended_s for t in results) - min(t.sent_s for t in results) for results in rounds)
    results = list(itertools.chain(*rounds))
    done = [result for result in results if result.error is None]
    output_tokens = sum(map(_output_tokens, done))
    good = [t for t in done if meets(t, slo)]
    return Metrics(
        completed=len(done),
        errors=dict(Counter(result.error for result in results if result.error)),
        duration_s=duration_s,
        prompt_tokens=sum(result.prompt_tokens or 0 for result in done),
        output_tokens=output_tokens,
        output_tokens_per_s=output_tokens / duration_s,
        requests_per_s=len(done) / duration_s,
        goodput_per_s=len(good) / duration_s,
        valid_documents=sum(is_valid(result.schema, result.text) for result in done if result.schema),
        ttft_ms=_percentiles([ttft_ms(result) for result in done]),
        tpot_ms=_percentiles([tpot for result in done if (tpot := tpot_ms(result)) is not None]),
        itl_ms=_percentiles(gaps_ms(done)),
    )


def meets(result: RequestResult, slo: Slo) -> bool:
    return not result.error and ttft_ms(result) <= slo.ttft_ms and (tpot_ms(result) or 0) <= slo.tpot_ms


def _output_tokens(result: RequestResult) -> int:
    return len(result.arrivals_s) if result.output_tokens is None else result.output_tokens


def ttft_ms(result: RequestResult) -> float:
    return 1000 * ((result.arrivals_s[0] if result.arrivals_s else result.ended_s) - result.sent_s)


def gaps_ms(results: Sequence[RequestResult]) -> list[float]:
    return [1000 * (b - a) for result in results for a, b in itertools.pairwise(result.arrivals_s)]


def tpot_ms(result: RequestResult) -> float | None:
    if not result.arrivals_s or _output_tokens(result) < 2:
        return None
    return 1000 * (result.arrivals_s[-1] - result.arrivals_s[0]) / (_output_tokens(result) - 1)


def _percentiles(values: Sequence[float]) -> dict[str, float]:
    return {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 90, 99)} if values else {}
