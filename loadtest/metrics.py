"""From traces to figures."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from loadtest.client import Trace
from loadtest.documents import is_valid


@dataclass(frozen=True)
class Slo:
    """A request counts toward goodput if it completes within both."""

    ttft_ms: float
    tpot_ms: float


@dataclass(frozen=True)
class Figures:
    """Failed requests add their time, and none of their tokens."""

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
    itl_ms: dict[str, float]  # every gap between two pieces of text


def measure(rounds: Sequence[Sequence[Trace]], slo: Slo) -> Figures:
    """The figures of these rounds taken together."""
    duration_s = sum(max(t.ended_s for t in traces) - min(t.sent_s for t in traces) for traces in rounds)
    traces = list(itertools.chain(*rounds))
    done = [trace for trace in traces if trace.error is None]
    output_tokens = sum(map(_output_tokens, done))
    good = [t for t in done if ttft_ms(t) <= slo.ttft_ms and (_tpot_ms(t) or 0) <= slo.tpot_ms]
    return Figures(
        completed=len(done),
        errors=dict(Counter(trace.error for trace in traces if trace.error)),
        duration_s=duration_s,
        prompt_tokens=sum(trace.prompt_tokens or 0 for trace in done),
        output_tokens=output_tokens,
        output_tokens_per_s=output_tokens / duration_s,
        requests_per_s=len(done) / duration_s,
        goodput_per_s=len(good) / duration_s,
        valid_documents=sum(is_valid(trace.text) for trace in done if trace.text),
        ttft_ms=_percentiles([ttft_ms(trace) for trace in done]),
        tpot_ms=_percentiles([tpot for trace in done if (tpot := _tpot_ms(trace)) is not None]),
        itl_ms=_percentiles([1000 * (b - a) for trace in done for a, b in itertools.pairwise(trace.arrivals_s)]),
    )


def _output_tokens(trace: Trace) -> int:
    return len(trace.arrivals_s) if trace.output_tokens is None else trace.output_tokens


def ttft_ms(trace: Trace) -> float:
    return 1000 * ((trace.arrivals_s[0] if trace.arrivals_s else trace.ended_s) - trace.sent_s)


def _tpot_ms(trace: Trace) -> float | None:
    if not trace.arrivals_s or _output_tokens(trace) < 2:
        return None
    return 1000 * (trace.arrivals_s[-1] - trace.arrivals_s[0]) / (_output_tokens(trace) - 1)


def _percentiles(values: Sequence[float]) -> dict[str, float]:
    return {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 90, 99)} if values else {}
