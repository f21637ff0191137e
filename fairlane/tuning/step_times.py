"""The simulated clock's cost model, fitted to the steps that a real server has run.

It has the terms of the scheduler's own (engine/scheduler/cost_model.py), except that a token's time depends on how many
the step has: the first few hide behind the reading of the weights, and large GEMMs are cheaper by the token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np
from numpy.typing import NDArray

from fairlane.engine.scheduler.cost_model import step_counts
from fairlane.engine.step_plan import StepPlan

# The columns of a log of steps. The end is on the monotonic clock, and the last four are counts.
ENDED_S, DURATION_S, TOKENS, SAMPLES, PAIRS, READS = range(LOG_COLUMNS := 6)
Log = NDArray[np.float64]

_KNOTS: Final = (4, 16, 64, 256)  # tokens in a step, from which a further token may take another time
_MIN_STEPS_BEYOND_KNOT: Final = 4
_MAX_GAP_S: Final = 0.01  # between two steps, beyond which the engine was idle
_MEMORY_S: Final = 30.0  # of steps, over which a step's weight falls by e, as the machine's speed drifts
_MIN_WEIGHT: Final = 0.02  # so that old steps still decide the terms that recent ones do not exercise


@dataclass(frozen=True)
class StepTimes:
    step_s: float
    token_s: Sequence[tuple[int, float]]  # from so many tokens in a step on, what each further one takes
    sample_s: float
    pair_s: float
    read_s: float

    def of(self, plan: StepPlan) -> float:
        tokens, _, samples, pairs, reads, *_ = step_counts(plan)
        return self.of_counts(tokens, samples, pairs, reads)

    def of_counts(self, tokens: float, samples: float, pairs: float, reads: float) -> float:
        total_s = self.step_s + self.sample_s * samples + self.pair_s * pairs + self.read_s * reads
        for knot, token_s in reversed(self.token_s):
            if tokens > knot:
                total_s += token_s * (tokens - knot)
                tokens = knot
        return total_s


def fit(log: Log) -> StepTimes:
    """Weighted least squares with no negative term. A step's time includes the engine's work up to the next."""
    tokens = log[:, TOKENS]
    knots = [0, *(knot for knot in _KNOTS if (tokens >= 1.5 * knot).sum() >= _MIN_STEPS_BEYOND_KNOT)]
    segments = [np.clip(tokens, low, high) - low for low, high in zip(knots, [*knots[1:], np.inf], strict=True)]
    counts = np.column_stack([np.ones(len(log)), log[:, SAMPLES], log[:, PAIRS], log[:, READS], *segments])
    times_s = _cycle_times_s(log)
    age_s = times_s[::-1].cumsum()[::-1]
    scales = np.sqrt(np.maximum(np.exp(-age_s / _MEMORY_S), _MIN_WEIGHT))
    terms_s = _non_negative_least_squares(counts * scales[:, None], times_s * scales)
    # A long step's time varies more. Weighting by the fitted time, and not the measured, keeps the sum unbiased.
    scales /= np.sqrt(np.maximum(counts @ terms_s, times_s.min()))
    terms_s = _non_negative_least_squares(counts * scales[:, None], times_s * scales)
    step_s, sample_s, pair_s, read_s, *token_s = terms_s.tolist()
    return StepTimes(step_s, tuple(zip(knots, token_s, strict=True)), sample_s, pair_s, read_s)


def slowdown(times: StepTimes, log: Log) -> float:
    """How long these steps took, over what the model says."""
    predicted_s = sum(times.of_counts(*step) for step in log[:, TOKENS:].tolist())
    return float(_cycle_times_s(log).sum() / predicted_s) if len(log) else 1.0


def _cycle_times_s(log: Log) -> NDArray[np.float64]:
    gaps_s = np.append(log[1:, ENDED_S] - log[1:, DURATION_S] - log[:-1, ENDED_S], np.inf)
    times_s: NDArray[np.float64] = log[:, DURATION_S] + np.where(gaps_s < _MAX_GAP_S, np.maximum(gaps_s, 0), 0)
    return times_s


def _non_negative_least_squares(matrix: NDArray[np.float64], wanted: NDArray[np.float64]) -> NDArray[np.float64]:
    """Drops the most negative term until none is left. Columns are normalized, as counts differ by a factor of 1e6."""
    norms = np.linalg.norm(matrix, axis=0)
    kept = norms > 0
    while True:
        solution = np.zeros(len(norms))
        solution[kept] = np.linalg.lstsq(matrix[:, kept] / norms[kept], wanted)[0]
        if solution.min() >= 0:
            solution[kept] /= norms[kept]
            return solution
        kept[solution.argmin()] = False
