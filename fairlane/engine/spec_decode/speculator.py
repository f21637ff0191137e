"""Adds draft tokens to a step, and learns from how many were accepted.

The layers and the LM head run once over each row's last token and its drafts. The step loop then samples a position at
a time, exactly as it would without drafts, for as long as the sampled tokens agree with them. So the text is the same,
seeded or greedy; and grammar masks, penalties, stops and credit only ever see accepted tokens.
"""

import logging
from typing import NamedTuple

from msgspec.structs import replace

from fairlane.engine.scheduler.scheduler import Scheduler
from fairlane.engine.scheduler.sequence import Sequence
from fairlane.engine.spec_decode.draft_lengths import DraftLengths
from fairlane.engine.spec_decode.drafter import Drafter
from fairlane.engine.step_plan import StepPlan
from fairlane.engine_api import SpecDecodeStats

logger = logging.getLogger(__name__)


class Speculation(NamedTuple):
    """One step's. A drafter that costs nothing proposes for every sequence, whether verified or not."""

    plan: StepPlan  # with the drafts
    starts: dict[Sequence, int]  # the position of each one's first draft token
    proposals: dict[Sequence, list[int]]
    drafts: dict[Sequence, list[int]]


class Speculator:
    def __init__(self, scheduler: Scheduler, drafter: Drafter, lengths: DraftLengths, *, max_outputs: int) -> None:
        """`max_outputs` is the most positions that the runner can compute logits for in one step."""
        self.stats = SpecDecodeStats()
        self._scheduler = scheduler
        self._drafter = drafter
        self._lengths = lengths
        self._max_outputs = max_outputs

    def add_drafts(self, plan: StepPlan) -> Speculation:
        limits = self._scheduler.draft_limits(plan)
        starts = {sequence: len(sequence.tokens) for sequence in limits}
        lengths = self._choose_lengths(plan, limits)
        proposals = self._propose(lengths if self._drafter.step_s else dict.fromkeys(limits, 1) | lengths)
        drafts = {s: proposal[: lengths[s]] for s, proposal in proposals.items() if s in lengths}
        return Speculation(_with_drafts(plan, drafts) if drafts else plan, starts, proposals, drafts)

    def record_acceptance(self, speculation: Speculation) -> None:
        """After the step's commit."""
        for sequence, start in speculation.starts.items():
            proposal = speculation.proposals.get(sequence, [])
            generated = sequence.tokens[start:]
            compared = min(len(proposal), len(generated))
            accepted = next((index for index in range(compared) if proposal[index] != generated[index]), compared)
            self._lengths.observe(sequence, accepted, rejected=accepted < compared)
            if draft := speculation.drafts.get(sequence):
                self.stats.drafted_tokens += len(draft)
                self.stats.accepted_lengths[min(accepted, len(draft))] += 1

    def _choose_lengths(self, plan: StepPlan, limits: dict[Sequence, int]) -> dict[Sequence, int]:
        outputs = len([chunk for chunk in plan.chunks if chunk.samples])
        max_tokens = min(max(0, self._scheduler.budget.tokens - plan.token_count), self._max_outputs - outputs)
        chosen = self._lengths.choose(limits, outputs, max_tokens)
        return {s: tokens for s, wanted in chosen.items() if (tokens := self._scheduler.reserve_draft_slots(s, wanted))}

    def _propose(self, lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        try:
            return self._drafter.propose(lengths)
        except Exception:
            logger.exception("The drafter failed, so this step has no drafts")
            return {}


def _with_drafts(plan: StepPlan, drafts: dict[Sequence, list[int]]) -> StepPlan:
    by_row = {sequence.row: sequence for sequence in drafts}
    chunks = []
    for chunk in plan.chunks:
        if sequence := by_row.get(chunk.row):
            draft = drafts[sequence]
            chunk = replace(chunk, tokens=[*chunk.tokens, *draft], pages=sequence.kv.pages, drafts=len(draft))
        chunks.append(chunk)
    return StepPlan(chunks)
