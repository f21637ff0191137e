"""Adds draft tokens to a step, and learns from how many were accepted.

The layers and the LM head run once over each row's last token and its drafts. The step loop then samples a position at
a time, exactly as it would without drafts, for as long as the sampled tokens agree with them. So the text is the same,
seeded or greedy; and grammar masks, penalties, stops and credit only ever see accepted tokens. In a tree, each
sampled token chooses the branch.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from fairlane.engine.scheduler.scheduler import LaunchedStep, Scheduler
from fairlane.engine.scheduler.sequence import Sequence
from fairlane.engine.spec_decode.draft_lengths import DraftLengths
from fairlane.engine.spec_decode.drafter import NO_DRAFT, Draft, Drafter
from fairlane.engine.step_plan import ROOT, StepPlan, StepResult
from fairlane.engine_api import MAX_DRAFT_TOKENS, SpecDecodeStats

logger = logging.getLogger(__name__)


class Speculation(NamedTuple):
    """One step's. A drafter that costs nothing proposes for every sequence, whether verified or not."""

    plan: StepPlan  # with the drafts
    starts: dict[Sequence, int]  # the position of each one's first draft token
    proposals: dict[Sequence, Draft]
    drafts: dict[Sequence, Draft]
    sequences: Mapping[int, Sequence] = {}  # by row, if the drafter reads the forward pass


class Speculator:
    def __init__(
        self,
        scheduler: Scheduler,
        drafter: Drafter,
        lengths: DraftLengths,
        *,
        max_outputs: int,
        takes_trees: bool = False,
        read_pass: Callable[[StepPlan, Mapping[int, Sequence]], None] | None = None,
    ) -> None:
        """`max_outputs` is the most positions that the runner can compute logits for in one step.

        Unless the runner `takes_trees`, a tree is cut to its first path. `read_pass` is told of each forward pass
        whose hidden states are still on the device.
        """
        self.stats = SpecDecodeStats()
        self._scheduler = scheduler
        self._drafter = drafter
        self._lengths = lengths
        self._max_outputs = max_outputs
        self._takes_trees = takes_trees
        self._read_pass = read_pass

    def add_drafts(self, plan: StepPlan, *, is_overlapped: bool = False) -> Speculation:
        """A plan that `is_overlapped` follows a step that is not committed, and gets no drafts."""
        limits = self._limits(plan)
        starts = {sequence: len(sequence.tokens) for sequence in limits}
        sequences = self._scheduler.sequences_in(plan) if self._read_pass else {}
        if is_overlapped:
            self._propose({})
            return Speculation(plan, starts, {}, {}, sequences)
        lengths = self._choose_lengths(plan, limits)
        proposals = self._propose(lengths if self._drafter.step_s else dict.fromkeys(limits, 1) | lengths)
        drafts = {s: proposal.cut(lengths[s]) for s, proposal in proposals.items() if s in lengths}
        return Speculation(_with_drafts(plan, drafts) if drafts else plan, starts, proposals, drafts, sequences)

    def awaits(self, step: LaunchedStep) -> bool:
        """Whether the step must be committed before the next is planned: to verify its drafts, or to draft from it."""
        if any(chunk.drafts for chunk in step.plan.chunks):
            return True
        rows = len(step.sampling)
        limits = self._scheduler.draft_limits(step.sampling.values())
        max_tokens = max(0, min(self._scheduler.budget.tokens, self._max_outputs) - rows)
        return any(self._lengths.choose(limits, rows, max_tokens).values())

    def record_acceptance(self, speculation: Speculation) -> None:
        """After the step's commit, or after its launch if nothing awaits that."""
        if self._read_pass and speculation.sequences:
            self._read_pass(speculation.plan, speculation.sequences)
        for sequence, start in speculation.starts.items():
            proposal = speculation.proposals.get(sequence, NO_DRAFT)
            generated = sequence.tokens[start : -1 if sequence.has_placeholder else None]
            path = proposal.path(generated)
            rejected = len(path) < len(generated) and proposal.has_children(path[-1] if path else ROOT)
            self._lengths.observe(sequence, len(path), rejected=rejected)
            if drafted := len(speculation.drafts.get(sequence, NO_DRAFT).tokens):
                self.stats.drafted_tokens += drafted
                self.stats.accepted_lengths[bisect_left(path, drafted)] += 1

    def record_commit(self, step: LaunchedStep, result: StepResult) -> None:
        """For drafts whose outcome only the runner's result has."""

    def _limits(self, plan: StepPlan) -> dict[Sequence, int]:
        return self._scheduler.draft_limits(self._scheduler.decodes_in(plan))

    def _spare_slots(self, sequence: Sequence) -> int:
        """That a sequence needs beside its draft's."""
        return 0

    def _choose_lengths(self, plan: StepPlan, limits: dict[Sequence, int]) -> dict[Sequence, int]:
        outputs = len([chunk for chunk in plan.chunks if chunk.samples])
        max_tokens = min(max(0, self._scheduler.budget.tokens - plan.token_count), self._max_outputs - outputs)
        chosen = self._lengths.choose(limits, outputs, max_tokens)
        reserve = self._scheduler.reserve_draft_slots
        return {s: tokens for s, wanted in chosen.items() if (tokens := reserve(s, wanted, self._spare_slots(s)))}

    def _propose(self, lengths: dict[Sequence, int]) -> dict[Sequence, Draft]:
        try:
            proposals = self._drafter.propose(lengths)
            return {s: _checked(d).cut(MAX_DRAFT_TOKENS, to_chain=not self._takes_trees) for s, d in proposals.items()}
        except Exception:
            logger.exception("The drafter failed, so this step has no drafts")
            return {}


def _checked(draft: Draft) -> Draft:
    """A wrong token is harmless, but a wrong tree would put wrong keys and values in the cache."""
    tokens, parents = draft
    if parents is not None and (len(parents) != len(tokens) or not all(ROOT <= p < n for n, p in enumerate(parents))):
        raise ValueError(f"each of a draft's {len(tokens)} tokens needs a parent before it, and they have {parents}")
    return draft


def _with_drafts(plan: StepPlan, drafts: dict[Sequence, Draft]) -> StepPlan:
    by_row = {sequence.row: sequence for sequence in drafts}
    chunks = []
    for chunk in plan.chunks:
        if sequence := by_row.get(chunk.row):
            draft, parents = drafts[sequence]
            tokens = [*chunk.tokens, *draft]
            chunk = replace(chunk, tokens=tokens, pages=sequence.kv.pages, drafts=len(draft), parents=parents)
        chunks.append(chunk)
    return StepPlan(chunks)
