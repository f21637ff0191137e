"""Predicts a step's time from its tokens and their context lengths, and learns from every step that runs.

A **cost** is a predicted time in units of one prompt token with no context, which is also the token budget's unit.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import Final

from fairlane.engine.step_plan import StepPlan

_LEARNING_RATE: Final = 0.1
_MAX_ERROR: Final = 1.0  # of the prediction: one stalled step must not change the model much
_MIN_FRACTION: Final = 1 / 8  # of its first value, below which a term is not learned away
_FORGET_IDLE_S: Final = 1.0  # the time constant with which an idle engine forgets that it was slow


@dataclass
class CostModel:
    """A step's time is the sum of these terms. With all of them 0, a cost is a count of tokens."""

    token_s: float = 0.0  # for each token: its GEMMs
    step_s: float = 0.0  # for the step itself, which reads the weights
    sample_s: float = 0.0  # for each position that is sampled: the LM head and the sampler
    pair_s: float = 0.0  # for each pair of a token and one that it attends to
    read_s: float = 0.0  # for each token of a chunk's context, whose keys and values are read once
    score_s: float = 0.0  # for each prompt token that is scored: the LM head and its softmax
    head_s: float = 0.0  # for a step that scores any, and so reads the LM head's weights once more

    def __post_init__(self) -> None:
        self.on_observed: Callable[[Sequence[float], float], None] | None = None  # told each step's counts and time
        self._first = astuple(self)

    @property
    def step_cost(self) -> float:
        """At its best. Allowances are fractions of it, and must not grow when a flood has slowed the steps."""
        return self.cost_of(min(self.step_s, self._first[1]))

    @property
    def decode_s(self) -> float:
        """Of a step with one short sequence."""
        return self.step_s + self.token_s + self.sample_s

    def cost_of(self, duration_s: float) -> float:
        return duration_s / self.token_s if self.token_s else 0.0

    def attention_cost(self, start: int, tokens: int) -> float:
        """Of a chunk that follows `start` tokens of context."""
        return self.cost_of(self.pair_s * tokens * (start + tokens / 2) + self.read_s * (start + tokens))

    def scoring_cost(self, tokens: int) -> float:
        """Of a chunk's prompt logprobs, as if no other chunk shared the reading of the LM head."""
        return self.cost_of(self.head_s + self.score_s * tokens) if tokens else 0.0

    def adapter_cost(self, share_of_weights: float) -> float:
        """Of reading a LoRA adapter, as a step reads the weights."""
        return share_of_weights * self.step_cost if share_of_weights else 0.0

    def prefill_cost(self, start: int, tokens: int, scored_tokens: int) -> float:
        return tokens + self.attention_cost(start, tokens) + self.scoring_cost(scored_tokens)

    def decode_cost(self, context_tokens: int, own_s: float) -> float:
        """Of one sampled token, whose grammar matcher and logits processors take `own_s`."""
        return 1 + self.cost_of(self.sample_s + (self.pair_s + self.read_s) * context_tokens + own_s)

    def tokens_within(self, cost: float, start: int, *, scored: bool = False) -> int:
        """The length of the longest chunk after `start` tokens of context that costs no more than this."""
        room = cost - self.cost_of(self.read_s * start + (self.head_s if scored else 0))
        if room <= 0:
            return 0
        linear = 1 + self.cost_of(self.pair_s * start + self.read_s + (self.score_s if scored else 0))
        return int(2 * room / (linear + math.sqrt(linear**2 + 2 * self.cost_of(self.pair_s) * room)))

    def predict_s(self, plan: StepPlan) -> float:
        return sum(term_s * count for term_s, count in zip(self._terms_s, step_counts(plan), strict=True))

    def observe(self, plan: StepPlan, duration_s: float) -> None:
        """Normalized least mean squares: each term takes the blame for the error by its share of the prediction."""
        counts = step_counts(plan)
        if self.on_observed:
            self.on_observed(counts, duration_s)
        if not self.token_s:  # the runner was not timed at start
            self.token_s = duration_s / 2 / counts[0]
            self.step_s = duration_s / 2
            self._first = astuple(self)
            return
        parts_s = [term_s * count for term_s, count in zip(self._terms_s, counts, strict=True)]
        predicted_s = sum(parts_s)
        error_s = min(duration_s - predicted_s, _MAX_ERROR * predicted_s)
        gain = _LEARNING_RATE * error_s / sum([part_s**2 for part_s in parts_s])
        self._terms_s = [
            max(term_s * (1 + gain * part_s), _MIN_FRACTION * first_s)
            for term_s, part_s, first_s in zip(self._terms_s, parts_s, self._first, strict=True)
        ]

    def observe_idle(self, idle_s: float) -> None:
        """A refused request teaches nothing, so a model that once learned to refuse deadlines could do so for good."""
        kept = math.exp(-idle_s / _FORGET_IDLE_S)
        self._terms_s = [
            min(term_s, first_s + kept * (term_s - first_s))
            for term_s, first_s in zip(self._terms_s, self._first, strict=True)
        ]

    @property
    def _terms_s(self) -> list[float]:
        return [self.token_s, self.step_s, self.sample_s, self.pair_s, self.read_s, self.score_s, self.head_s]

    @_terms_s.setter
    def _terms_s(self, terms_s: list[float]) -> None:
        self.token_s, self.step_s, self.sample_s, self.pair_s, self.read_s, self.score_s, self.head_s = terms_s


def step_counts(plan: StepPlan) -> tuple[float, ...]:
    """How often a plan pays each of the model's terms."""
    tokens = 0
    samples = 0
    pairs = 0.0
    reads = 0
    scored = 0
    for chunk in plan.chunks:
        length = len(chunk.tokens)
        tokens += length
        samples += 1 + chunk.drafts if chunk.samples else 0
        context = chunk.start - chunk.evicted
        pairs += length * (context + length / 2)
        reads += context + length
        if chunk.scoring:
            scored += chunk.scored_tokens
    return tokens, 1, samples, pairs, reads, scored, min(1, scored)
