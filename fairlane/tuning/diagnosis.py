"""Says why no setting meets an SLO."""

from collections.abc import Sequence
from typing import Final

import numpy as np

from fairlane.bench.metrics import Slo, measure
from fairlane.tuning.calibration import BUDGET_TOKENS
from fairlane.tuning.checks import latencies
from fairlane.tuning.replica import Candidate
from fairlane.tuning.requests import Request, at_rate
from fairlane.tuning.simulator import Machine, simulate

_APART_S: Final = 10**5  # so that no two requests meet
_FASTER: Final = (
    "A faster machine or a smaller model would help. So may --quantization, which the tuner never chooses, as it "
    "changes the model's answers; `fairlane compare` shows by how much."
)


def why_unmet(machine: Machine, base: Candidate, sample: Sequence[Request], slo: Slo, lowest_rate: float) -> str:
    apart = [request._replace(at_s=number * _APART_S) for number, request in enumerate(sample)]
    alone = measure([simulate(machine, Candidate(1, BUDGET_TOKENS), apart)], slo)
    causes = []
    if (ttft_ms := alone.ttft_ms["p99"]) > slo.ttft_ms:
        tokens = np.percentile([request.prompt_tokens - request.cached_tokens for request in sample], 99)
        causes.append(
            f"Even alone on the server, a request waits {ttft_ms:,.1f} ms for its first token at p99, with "
            f"{tokens:,.0f} uncached prompt tokens to compute, and --ttft-ms is {slo.ttft_ms:,g}."
        )
    if (tpot_ms := alone.tpot_ms.get("p99", 0)) > slo.tpot_ms:
        causes.append(
            f"Even alone on the server, a request has {tpot_ms:,.1f} ms between tokens at p99, and --tpot-ms is "
            f"{slo.tpot_ms:,g}."
        )
    if not causes:
        quietest = measure([simulate(machine, base, at_rate(sample, lowest_rate))], slo)
        causes.append(
            f"Alone, a request has {latencies(alone)}, which leaves too little room for requests that overlap. Even at "
            f"{lowest_rate:.3g} requests a second, when the server is nearly idle, they have {latencies(quietest)}."
        )
    return " ".join([*causes, _FASTER])
