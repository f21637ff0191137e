"""How much a tenant that floods the server with the traffic would slow a quiet one, in simulation."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from fairlane.bench.client import RequestResult
from fairlane.bench.metrics import tpot_ms, ttft_ms
from fairlane.tuning.replica import Candidate
from fairlane.tuning.requests import Request
from fairlane.tuning.simulator import Machine, Simulation, simulate

_QUIET: Final = 1
_PROBES: Final = 24
_PROBE_PROMPT_TOKENS: Final = 48
_PROBE_OUTPUT_TOKENS: Final = 12
_PROBE_EVERY: Final = 4.7  # times its time alone
_TOLERANCE: Final = 1.15  # the mean of so few probes varies by nearly this much with the steps that they meet


@dataclass(frozen=True)
class Isolation:
    """The quiet tenant's mean times beside the flood, over its times alone."""

    ttft_slowdown: float
    tpot_slowdown: float

    def is_weaker_than(self, other: "Isolation") -> bool:
        return max(self.ttft_slowdown / other.ttft_slowdown, self.tpot_slowdown / other.tpot_slowdown) > _TOLERANCE

    def __str__(self) -> str:
        return f"first token {self.ttft_slowdown:.2f}x, token gap {self.tpot_slowdown:.2f}x"


def isolation(machine: Machine, candidate: Candidate, sample: Sequence[Request], max_rate: float) -> Isolation:
    """`max_rate` is about what the server can take of the sample."""
    half_context = machine.replica.context_tokens // 2
    probe = Request(0, min(_PROBE_PROMPT_TOKENS, half_context), min(_PROBE_OUTPUT_TOKENS, half_context), 0, _QUIET)
    (alone,) = simulate(machine, candidate, [probe])
    every_s = _PROBE_EVERY * (alone.ended_s - alone.sent_s)
    probes = [probe._replace(at_s=every_s * (number + 1)) for number in range(_PROBES)]
    backlog = 2 * machine.replica.rows(candidate)
    count = backlog + int(1.5 * max_rate * probes[-1].at_s)
    flood = [
        request._replace(at_s=max(0, number - backlog) / (1.5 * max_rate), tenant=0)
        for number, request in enumerate(itertools.islice(itertools.cycle(sample), count))
    ]
    ended = Simulation(machine, candidate).play(sorted([*flood, *probes]))
    flooded = list(itertools.islice((result for request, result in ended if request.tenant == _QUIET), _PROBES))
    return Isolation(statistics.mean(map(ttft_ms, flooded)) / ttft_ms(alone), _mean_gap(flooded) / _mean_gap([alone]))


def _mean_gap(results: Sequence[RequestResult]) -> float:
    return statistics.mean(tpot_ms(result) or 1 for result in results)
