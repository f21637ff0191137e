"""Keeps one flow's logits processors from holding up the other flows in every step.

A call cannot be divided or interrupted. So each flow has an allowance of processor time in a step, and what it takes
beyond that is a debt: its sequences with processors sit out steps until the allowance has repaid it. Unlike
tenant_pacing.py, this also holds for a request's first token, for the batch tier, and beside a neighbour's prompt.
"""

import math
from dataclasses import dataclass
from typing import Final

from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.scheduler.fair_queue import FairQueue, Flow, TierQueue
from fairlane.engine.scheduler.sequence import Sequence

_MIN_ALLOWANCE_S: Final = 0.001
_BATCH_FRACTION: Final = 0.1  # of a step, that a batch's processors may take beside live work
_KEPT_STEPS: Final = 200  # for which an idle flow's time for a token is remembered


@dataclass(slots=True)
class _Account:
    debt_s: float = 0.0
    token_s: float = math.inf  # of its latest token. Until that is known, one of its sequences samples at a time
    planned_s: float = 0.0  # its debt, and what this step's turns are expected to add
    idle_steps: int = 0


class ProcessorPacer:
    def __init__(self, queue: FairQueue[Sequence], cost_model: CostModel, max_slowdown: float) -> None:
        self._queue = queue
        self._cost_model = cost_model
        self._fraction = max_slowdown - 1
        self._accounts: dict[Flow[Sequence], _Account] = {}
        self._unreported_s = 0.0
        # Of the step that is being planned.
        self._turns: set[Sequence] = set()
        self._contests: dict[bool, tuple[list[Flow[Sequence]], float]] = {}  # by whether it is the batch tier's

    def held(self, budget_tokens: int) -> set[Sequence]:
        """Begins a step, and returns the running sequences that sit it out."""
        if not self._accounts:
            return set()
        self._turns.clear()
        self._contests.clear()
        self._repay()
        users = (s for flow in self._accounts for s in flow.running if s.request.sampling.processors)
        held = {s for s in sorted(users, key=lambda s: s.last_step) if not self.takes_turn(s, budget_tokens)}
        if not self._accounts:
            self._contests.clear()
        return held

    def takes_turn(self, sequence: Sequence, max_tokens: int) -> bool:
        """Whether it may have a chunk of up to this many tokens. One that cannot reach its end always may."""
        if not sequence.request.sampling.processors or sequence in self._turns:
            return True
        if sequence.owed_tokens > max_tokens or sequence.kv.is_paused:
            return True
        account = self._accounts.setdefault(sequence.flow, _Account())
        planned_s = account.planned_s + (sequence.processor_s or account.token_s)
        if account.planned_s and planned_s > self._allowance_s(sequence.flow):
            return False
        account.planned_s = planned_s
        self._turns.add(sequence)
        return True

    def max_drafts(self, sequence: Sequence, tokens: int) -> int:
        """Each draft token that is accepted is one more call in the same step."""
        if not sequence.request.sampling.processors:
            return tokens
        return min(tokens, int(self._least_allowance_s / (sequence.processor_s or math.inf)))

    def charge(self, sequence: Sequence, processor_s: float) -> None:
        account = self._accounts.setdefault(sequence.flow, _Account())
        account.debt_s += processor_s
        account.token_s = processor_s
        self._unreported_s += processor_s

    def report_s(self) -> float:
        """The time that has been charged since the last report, which no prediction of a step includes."""
        unreported_s = self._unreported_s
        self._unreported_s = 0.0
        return unreported_s

    def _repay(self) -> None:
        for flow, account in list(self._accounts.items()):
            account.debt_s = max(0, account.debt_s - self._allowance_s(flow))
            account.planned_s = account.debt_s
            account.idle_steps = 0 if account.debt_s or flow.open_requests else account.idle_steps + 1
            if account.idle_steps > _KEPT_STEPS:
                del self._accounts[flow]

    def _allowance_s(self, flow: Flow[Sequence]) -> float:
        is_batch = flow.tier is self._queue.batch
        if is_batch and any(tier.running or tier.waiting for tier in self._queue.live):
            return max(_MIN_ALLOWANCE_S, _BATCH_FRACTION * self._cost_model.decode_s)
        if is_batch not in self._contests:
            self._contests[is_batch] = self._contest([flow.tier] if is_batch else self._queue.live)
        rivals, allowance_s = self._contests[is_batch]
        return allowance_s if any(rival is not flow for rival in rivals) else math.inf

    def _contest(self, tiers: list[TierQueue[Sequence]]) -> tuple[list[Flow[Sequence]], float]:
        """The flows that have work, and their allowance. Nobody is held back for one that takes or owes as much."""
        flows = [flow for tier in tiers for flow in tier.flows if flow.running or flow.waiting]
        taken_s = min((sum(sequence.processor_s for sequence in flow.running) for flow in flows), default=0)
        owed_s = min((self._accounts[flow].debt_s if flow in self._accounts else 0 for flow in flows), default=0)
        return flows, max(self._least_allowance_s, taken_s, owed_s)

    @property
    def _least_allowance_s(self) -> float:
        return max(_MIN_ALLOWANCE_S, self._fraction * self._cost_model.decode_s)
