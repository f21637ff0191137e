"""Keeps a decode replica's steps near the length that its decodes alone would give them.

Once long prompts run elsewhere, the longest token gaps are the steps that take a whole short prompt, or many drafts.
So these get only a share of a step, even if they are the streams' own tenant's. A backlog of prompts raises that share,
up to the usual budget, so the replica loses no capacity when it is short of it, or when no prefill replica answers.
"""

from collections.abc import Iterable
from itertools import islice
from typing import Final

from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.scheduler.partial_plan import PartialPlan
from fairlane.engine.scheduler.sequence import Sequence

_MIN_TOKENS: Final = 4
_MAX_WAITING: Final = 128  # sequences, which are a backlog whatever their lengths
_BACKLOG_STEPS: Final = 16  # over which the prompt tokens that wait are spread, at most


class DecodePacer:
    def __init__(self, cost_model: CostModel, max_slowdown: float) -> None:
        self.copy_s = 0.0  # that this step has spent on pages from other replicas, which comes out of the share
        self._cost_model = cost_model
        self._fraction = max_slowdown - 1

    def limit(self, plan: PartialPlan, prefilling: Iterable[Sequence]) -> None:
        """For a plan that has its decodes, and nothing else yet."""
        if not plan.decodes:
            return
        waiting = list(islice((s for tier in plan.tiers for flow in tier.flows for s in flow.waiting), _MAX_WAITING))
        if len(waiting) == _MAX_WAITING:
            return
        backlog_tokens = sum(sequence.owed_tokens for sequence in prefilling)
        backlog_tokens += sum(s.prefill_estimate_tokens for s in waiting if not s.request.kv_source)
        share = self._fraction * (self._cost_model.step_cost + plan.cost) - self._cost_model.cost_of(self.copy_s)
        plan.max_cost = min(plan.max_cost, plan.cost + max(_MIN_TOKENS, share, backlog_tokens / _BACKLOG_STEPS))
