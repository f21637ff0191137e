"""Drafts with a head, and by n-gram lookup where that does better: for a reply that copies, and under load."""

from collections.abc import Mapping
from typing import Final

from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.scheduler.sequence import Sequence
from fairlane.engine.spec_decode.draft_lengths import AdaptiveLengths, HeadLengths
from fairlane.engine.spec_decode.drafter import NO_DRAFT, Draft
from fairlane.engine.spec_decode.head_drafter import HeadDrafter
from fairlane.engine.spec_decode.ngram import NgramDrafter

_MIN_LOOKUP_TOKENS: Final = 3  # that must be worth verifying, for lookup to take the head's place


class HeadAndLookup:
    """Both the drafter and its draft lengths. Lookup is free, so its acceptance is learned in every step."""

    def __init__(self, cost_model: CostModel, head: HeadDrafter) -> None:
        self._head = head
        self._head_lengths = HeadLengths(cost_model, head)
        self._lookup = NgramDrafter()
        self._lookup_lengths = AdaptiveLengths(cost_model, self._lookup)
        # Of the latest step.
        self._starts: dict[Sequence, int] = {}
        self._chosen: dict[Sequence, int] = {}  # for lookup
        self._looked_up: dict[Sequence, Draft] = {}

    @property
    def step_s(self) -> float:
        return self._head.step_s

    def choose(self, limits: Mapping[Sequence, int], rows: int, max_tokens: int) -> dict[Sequence, int]:
        self._starts = {sequence: len(sequence.tokens) for sequence in limits}
        for_head = self._head_lengths.choose(limits, rows, max_tokens)
        self._chosen = self._lookup_lengths.choose(limits, rows, max_tokens)
        if not for_head:
            return self._chosen
        self._chosen = {sequence: count for sequence, count in self._chosen.items() if count >= _MIN_LOOKUP_TOKENS}
        if not self._chosen:
            return for_head
        others = {sequence: limit for sequence, limit in limits.items() if sequence not in self._chosen}
        return self._head_lengths.choose(others, rows, max_tokens - sum(self._chosen.values())) | self._chosen

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, Draft]:
        granted = {sequence: count for sequence, count in lengths.items() if sequence in self._chosen}
        self._looked_up = self._lookup.propose(dict.fromkeys(self._starts, 1) | granted)
        self._head.matches = self._lookup.matches
        drafts = {sequence: draft for sequence, draft in self._looked_up.items() if sequence in granted}
        return drafts | self._head.propose({s: count for s, count in lengths.items() if s not in drafts})

    def observe(self, sequence: Sequence, accepted: int, *, rejected: bool) -> None:
        draft = self._looked_up.get(sequence, NO_DRAFT)
        generated = sequence.tokens[self._starts[sequence] :]
        right = len(draft.path(generated))
        self._lookup_lengths.observe(sequence, right, rejected=right < min(len(draft.tokens), len(generated)))
