"""Fills a step with inputs in fair order, up to a predicted time."""

import math
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from fairlane.engine.pooling.jobs import Job, JobTable, ScratchPages
from fairlane.engine.pooling.piece import Piece
from fairlane.engine.pooling.pooler import Pooler
from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.scheduler.fair_queue import TierQueue
from fairlane.engine.scheduler.step_budget import MAX_STEP_S

# Of a step that something else waits for: another model's stream, or a tenant whose last input is in it.
SHORT_STEP_S: Final = 0.025

_MIN_STEP_COSTS: Final = 3  # times a step's fixed cost, or a large model would mostly read its weights
_MIN_CHUNK_TOKENS: Final = 16


class StepLimits(NamedTuple):
    tokens: int  # that the runner's buffers hold
    pieces: int
    budget_tokens: int | None = None  # the operator's, in place of a time


@dataclass
class Plan:
    pieces: list[tuple[Job, Piece]] = field(default_factory=list)
    tokens: int = 0
    cost: float = 0.0


class PoolingPlanner:
    """An encoder, which has no `pages`, takes whole inputs. A decoder takes a long one in chunks."""

    def __init__(
        self, jobs: JobTable, pooler: Pooler, cost_model: CostModel, limits: StepLimits, pages: ScratchPages | None
    ) -> None:
        self._jobs = jobs
        self._queue = jobs.queue
        self._pooler = pooler
        self._cost_model = cost_model
        self._limits = limits
        self._pages = pages

    def cost(self, start: int, tokens: int) -> float:
        return self._cost_model.prefill_cost(start, tokens, 0)

    def plan(self, *, is_shared: bool) -> Plan:
        """The batch tier has a step only when no other has work."""
        tiers = self._queue.live if self._queue.live_waiting else [self._queue.batch]
        budget = self._budget(SHORT_STEP_S if is_shared else MAX_STEP_S)
        plan = Plan()
        while len(plan.pieces) < self._limits.pieces and (job := self._next_job(tiers, plan)):
            if not (piece := self._next_piece(job, plan, budget)):
                break
            self._add(plan, job, piece)
            if not piece.is_last:
                break
            if not job.flow.waiting:
                budget = min(budget, self._budget(SHORT_STEP_S))
        self._queue.advance_clocks(tiers, [])
        return plan

    def _budget(self, duration_s: float) -> float:
        model = self._cost_model
        in_time = max(model.cost_of(duration_s - model.step_s), _MIN_STEP_COSTS * model.step_cost)
        return self._limits.budget_tokens or in_time or math.inf

    def _next_job(self, tiers: list[TierQueue[Job]], plan: Plan) -> Job | None:
        """If the next input finds too few pages, no other begins, and those that hold pages are finished."""
        if not (flow := self._queue.next_flow(tiers)):
            return None
        job = flow.waiting[0]
        if self._pages is None or job.pages or self._pages.has_room(len(job.request.inputs[job.next_input].tokens)):
            return job
        holders = (other for other in self._jobs.by_id.values() if other.pages)
        return None if plan.pieces else min(holders, key=lambda other: other.flow.schedule_key())

    def _next_piece(self, job: Job, plan: Plan, budget: float) -> Piece | None:
        """A step's first piece may go over the budget."""
        given = job.request.inputs[job.next_input]
        start, length = job.next_position, len(given.tokens)
        room_tokens, room = self._limits.tokens - plan.tokens, budget - plan.cost
        tokens = length - start
        if self._pages:
            affordable = self._cost_model.tokens_within(min(room, self.cost(start, tokens) + 1), start)
            tokens = min(tokens, room_tokens, max(affordable, _MIN_CHUNK_TOKENS))
        if plan.pieces and not (0 < tokens <= room_tokens and self.cost(start, tokens) <= room):
            return None
        if self._pages and not job.pages:
            job.pages = self._pages.take(length)
        wanted = self._pooler.wanted(given.first_pooled, length)
        outputs = range(max(wanted.start, start), min(wanted.stop, start + tokens))
        return Piece(given, range(start, start + tokens), outputs, job.pages)

    def _add(self, plan: Plan, job: Job, piece: Piece) -> None:
        cost = self.cost(piece.span.start, len(piece.span))
        plan.pieces.append((job, piece))
        plan.tokens += len(piece.span)
        plan.cost += cost
        self._jobs.planned_tokens += len(piece.span)
        job.flow.charge(cost)
        job.cost -= cost
        job.next_position = piece.span.stop
        if piece.is_last:
            job.next_input += 1
            job.next_position = 0
            job.pages = []  # the piece holds them until the step has run
        if job.next_input == len(job.request.inputs):
            self._jobs.dequeue(job)
