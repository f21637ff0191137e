"""How many tokens to draft for each sequence."""

import heapq
import math
from collections.abc import Mapping
from typing import Final, Protocol
from weakref import WeakKeyDictionary

from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.scheduler.sequence import Sequence
from fairlane.engine.spec_decode.device_head import DeviceHeadDrafter
from fairlane.engine.spec_decode.drafter import Drafter
from fairlane.engine.spec_decode.head_drafter import HeadDrafter
from fairlane.engine_api import MAX_DRAFT_TOKENS

_FIXED_TOKENS: Final = 4
_LEARNING_RATE: Final = 0.15  # of a sequence's acceptance rate, for each draft token that is compared
_RECOVERY_RATE: Final = 0.01  # toward the prior, for each step in which none is
_PRIOR_ACCEPTANCE: Final = 0.7
_PRIOR_ACCEPTANCE_IF_FREE: Final = 0.3  # a free drafter's rate is learned without verifying, so it can start low
_MAX_TREE_TOKENS: Final = 8
_MAX_ROWS_SHARE: Final = 0.45  # of a step's time
_TYPICAL_DRAFT_TOKENS: Final = 2.5  # with a head, for a row and step
_TYPICAL_STEP_TOKENS: Final = 1.8
_MIN_CHANCE: Final = 0.05


class DraftLengths(Protocol):
    def choose(self, limits: Mapping[Sequence, int], rows: int, max_tokens: int) -> dict[Sequence, int]:
        """`limits` is the most for each sequence, and `max_tokens` for all. `rows` is how many sample in the step."""

    def observe(self, sequence: Sequence, accepted: int, *, rejected: bool) -> None:
        """`accepted` draft tokens were right, and then one was wrong if `rejected`."""


class FixedLengths:
    def choose(self, limits: Mapping[Sequence, int], rows: int, max_tokens: int) -> dict[Sequence, int]:
        lengths = {}
        for sequence, limit in limits.items():
            lengths[sequence] = min(limit, _FIXED_TOKENS, max_tokens)
            max_tokens -= lengths[sequence]
        return lengths

    def observe(self, sequence: Sequence, accepted: int, *, rejected: bool) -> None:
        pass


class AdaptiveLengths:
    """Adds the likeliest draft token for as long as that raises the step's expected tokens a second."""

    def __init__(self, cost_model: CostModel, drafter: Drafter) -> None:
        self._cost_model = cost_model
        self._drafter = drafter
        self._prior = _PRIOR_ACCEPTANCE if drafter.step_s else _PRIOR_ACCEPTANCE_IF_FREE
        self._acceptance_rates: WeakKeyDictionary[Sequence, float] = WeakKeyDictionary()

    def choose(self, limits: Mapping[Sequence, int], rows: int, max_tokens: int) -> dict[Sequence, int]:
        verify_s = self._cost_model.token_s + self._cost_model.sample_s
        expected_tokens = float(rows)
        step_s = self._cost_model.step_s + rows * verify_s
        # A max-heap, by the probability that a sequence's next draft token is accepted.
        candidates = [(-self._acceptance_rate(sequence), index, sequence) for index, sequence in enumerate(limits)]
        heapq.heapify(candidates)
        lengths: dict[Sequence, int] = {}
        while candidates and max_tokens and step_s:
            key, index, sequence = heapq.heappop(candidates)
            probability = -key
            cost_s = verify_s + self._drafter.step_s / len(limits)
            if probability * step_s <= expected_tokens * cost_s:
                break
            expected_tokens += probability
            step_s += cost_s
            max_tokens -= 1
            lengths[sequence] = lengths.get(sequence, 0) + 1
            if lengths[sequence] < min(limits[sequence], MAX_DRAFT_TOKENS):
                heapq.heappush(candidates, (key * self._acceptance_rate(sequence), index, sequence))
        return lengths

    def observe(self, sequence: Sequence, accepted: int, *, rejected: bool) -> None:
        rate = self._acceptance_rate(sequence)
        if accepted:
            rate = 1 - (1 - rate) * (1 - _LEARNING_RATE) ** accepted
        if rejected:
            rate *= 1 - _LEARNING_RATE
        if not (accepted or rejected):
            rate += _RECOVERY_RATE * (self._prior - rate)
        self._acceptance_rates[sequence] = rate

    def _acceptance_rate(self, sequence: Sequence) -> float:
        return self._acceptance_rates.get(sequence, self._prior)


class HeadLengths:
    """A head knows each token's chance, so it gets room for a whole tree, and the least chance that pays for a token.

    On the host a leaf needs less: it takes no run of the head, and reading the weights hides some of its arithmetic.
    Once the rows' own tokens take much of a step, no chance pays for the head, and it does not run at all.
    """

    def __init__(self, cost_model: CostModel, drafter: HeadDrafter | DeviceHeadDrafter) -> None:
        self._cost_model = cost_model
        self._drafter = drafter

    def choose(self, limits: Mapping[Sequence, int], rows: int, max_tokens: int) -> dict[Sequence, int]:
        verify_s = self._cost_model.token_s + self._cost_model.sample_s
        plain_s = self._cost_model.step_s + rows * verify_s
        if rows * verify_s > _MAX_ROWS_SHARE * plain_s:
            self._drafter.min_chance = 1.0
            return {}
        drafting_s = plain_s + rows * _TYPICAL_DRAFT_TOKENS * verify_s + _TYPICAL_DRAFT_TOKENS * self._drafter.step_s
        worth = _TYPICAL_STEP_TOKENS * max(1, rows) * verify_s / drafting_s if verify_s else 0.0
        self._drafter.min_chance = min(max(worth, _MIN_CHANCE), _MAX_ROWS_SHARE)
        if isinstance(self._drafter, HeadDrafter):
            arithmetic_s = max(1, rows) * (1 + _TYPICAL_DRAFT_TOKENS) * verify_s
            worth *= arithmetic_s / math.hypot(self._cost_model.step_s, arithmetic_s) if verify_s else 0.0
            self._drafter.min_leaf_chance = min(max(worth, _MIN_CHANCE), _MAX_ROWS_SHARE)
        each = min(_MAX_TREE_TOKENS, max_tokens // max(1, len(limits)))
        return {sequence: min(limit, each) for sequence, limit in limits.items()} if each else {}

    def observe(self, sequence: Sequence, accepted: int, *, rejected: bool) -> None:
        """The drafter keeps its own record, which needs no draft to be verified."""
