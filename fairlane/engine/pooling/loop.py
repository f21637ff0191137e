"""The `ModelLoop` of an embedding or reranking model. A step is planned, run and pooled, and then it is over."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from fairlane.engine.model_loop import Demand
from fairlane.engine.pooling.jobs import Job, JobTable, ScratchPages
from fairlane.engine.pooling.piece import Piece, PoolingRunner
from fairlane.engine.pooling.planner import PoolingPlanner, StepLimits
from fairlane.engine.pooling.pooler import Array, Pooler
from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.scheduler.fair_queue import FairQueue
from fairlane.engine.step_plan import Chunk, StepPlan
from fairlane.engine.step_timer import StepTimer
from fairlane.engine_api import Delta, EngineStats, Finish, FinishReason, PoolingRequest, StepSettings, Tier, Usage

logger = logging.getLogger(__name__)


class PoolingLoop:
    is_blocked = False
    step_bounds = None

    def __init__(
        self,
        runner: PoolingRunner,
        pooler: Pooler,
        cost_model: CostModel,
        limits: StepLimits,
        *,
        context_tokens: int,
        queue_depth: int,
        pages: ScratchPages | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`queue_depth` counts requests, whatever their number of inputs."""
        self.timer = StepTimer()
        self.last_step_s = 0.0
        self._runner = runner
        self._pooler = pooler
        self._cost_model = cost_model
        self._context_tokens = context_tokens
        self._queue_depth = queue_depth
        self._pages = pages
        self._clock = clock
        self._jobs = JobTable()
        self._queue = self._jobs.queue
        self._planner = PoolingPlanner(self._jobs, pooler, cost_model, limits, pages)
        self._steps = 0
        self._retried_steps = 0
        self._active_at_s = 0.0

    @property
    def fair_queue(self) -> FairQueue[Job]:
        return self._queue

    @property
    def has_work(self) -> bool:
        return bool(self._jobs.by_id)

    def demand(self) -> Demand:
        flows = (flow for tier in self._queue.tiers for flow in tier.flows)
        return Demand({(flow.tenant.tenant, flow.waiting[0].request.tier): flow.weight for flow in flows})

    def stats(self) -> EngineStats:
        waiting = [job.request.tier for job in self._jobs.by_id.values() if job.may_be_shed]
        return EngineStats(
            steps=self._steps,
            retried_steps=self._retried_steps,
            running=len(self._jobs.by_id) - len(waiting),
            waiting=len(waiting) - waiting.count("batch"),
            batch_waiting=waiting.count("batch"),
            prefilled_tokens=self._jobs.planned_tokens,
            queue_wait=self._queue.wait_totals(),
            phases_s=self.timer.totals_s,
        )

    def kv_waste_share(self) -> float:
        """Its scratch pages are not in that memory."""
        return 0.0

    def announce(self, tenant: str, tier: Tier, *, is_own: bool) -> None:
        """No step is long enough to be worth interrupting."""

    def add(self, *requests: PoolingRequest) -> list[Delta]:
        if not self.has_work:
            self._cost_model.observe_idle(self._clock() - self._active_at_s)
            self._active_at_s = self._clock()
        return [delta for request in requests for delta in self._add(request)]

    def grant(self, request_id: str, tokens: int) -> None:
        """Nothing is generated, so nothing needs credit."""

    def abort(self, request_id: str) -> list[Delta]:
        job = self._jobs.by_id.get(request_id)
        return [self._finish(job, "abort")] if job else []

    def set_weight(self, tenant: str, weight: float) -> None:
        if state := self._queue.tenants.get(tenant):
            state.set_weight(weight)

    def set_step_settings(self, settings: StepSettings) -> None:
        """They are for models that generate."""

    def forget(self, tenant: str) -> list[Delta]:
        deltas = [self._finish(job, "abort") for job in list(self._jobs.by_id.values()) if job.request.tenant == tenant]
        self._queue.tenants.pop(tenant, None)
        return deltas

    def audit(self) -> None:
        jobs = self._jobs.by_id.values()
        if len(self._queue) != len(jobs):
            raise RuntimeError(f"{len(jobs)} pooling requests are open, but {len(self._queue)} are queued")
        if self._pages and self._pages.free_pages + sum(len(job.pages) for job in jobs) != self._pages.count:
            raise RuntimeError("the pooling model's KV pages are not all free or held by an input")

    def step(self, *, is_shared: bool = False) -> list[Delta]:
        plan = self._planner.plan(is_shared=is_shared)
        self.last_step_s = self._cost_model.step_s + plan.cost * self._cost_model.token_s
        by_job = defaultdict[Job, list[Piece]](list)
        for job, piece in plan.pieces:
            job.scheduled_at_s = job.scheduled_at_s or self._clock()
            by_job[job].append(piece)
        self.timer.lap("plan")
        deltas = self._run(list(by_job.items())) if by_job else []
        for _, piece in plan.pieces:
            if self._pages and piece.is_last:
                self._pages.release(piece.pages)
        self._steps += 1
        self._active_at_s = self._clock()
        return deltas

    def pause(self) -> list[Delta]:
        return []

    def close(self) -> None:
        """Frees the model, whoever still holds the loop."""
        del self._runner

    def _add(self, request: PoolingRequest) -> list[Delta]:
        job = self._jobs.open(request, sum(self._planner.cost(0, len(each.tokens)) for each in request.inputs))
        fits = all(each.first_pooled < len(each.tokens) <= self._context_tokens for each in request.inputs)
        if not (fits and request.inputs):
            return [self._finish(job, "error")]
        if request.deadline_s and self._clock() + self._min_latency_s(job) > request.deadline_s:
            return [self._finish(job, "deadline")]
        deltas = []
        while self._queue.live_waiting > self._queue_depth and (shed := self._queue.sequence_to_shed()):
            deltas.append(self._finish(shed, "shed"))
        return deltas

    def _min_latency_s(self, job: Job) -> float:
        """Counts only work that is certain: its flow's up to itself, and what other tenants get beside that."""
        flow = job.flow
        own = sum(other.cost for other in flow.waiting if other.queue_key <= job.queue_key)
        rivals = (rival for rival in flow.tier.flows if rival is not flow)
        shares = sum(min(sum(other.cost for other in r.waiting), own * r.weight / flow.weight) for r in rivals)
        return self._cost_model.step_s + (own + shares) * self._cost_model.token_s

    def _run(self, work: Sequence[tuple[Job, list[Piece]]]) -> list[Delta]:
        """If the runner raises, the work is retried in halves until only the requests at fault fail."""
        pieces = [piece for _, own in work for piece in own]
        self.timer.note_chunks(pieces)
        began_s = self._clock()
        try:
            hidden = self._runner.run(pieces)
        except Exception:
            logger.exception("A step of %d pooling requests failed", len(work))
            self._retried_steps += 1
            if len(work) == 1:
                return [self._finish(work[0][0], "error")]
            return self._run(work[: len(work) // 2]) + self._run(work[len(work) // 2 :])
        self.timer.lap("forward")
        ends = np.cumsum([sum(len(piece.outputs) for piece in own) for _, own in work])
        deltas = [self._commit(*each, rows) for each, rows in zip(work, np.split(hidden, ends[:-1]), strict=True)]
        chunks = [Chunk(0, piece.span.start, piece.span, (), samples=False) for piece in pieces]
        self._cost_model.observe(StepPlan(chunks), self._clock() - began_s)
        self.timer.lap("commit")
        return deltas

    def _commit(self, job: Job, pieces: list[Piece], hidden: Array) -> Delta:
        results = []
        for piece in pieces:
            job.computed_tokens += len(piece.span)
            if piece.outputs:
                self._pooler.add(job.partials, hidden[: len(piece.outputs)], piece.outputs)
                hidden = hidden[len(piece.outputs) :]
            if piece.is_last:
                positions = self._pooler.wanted(piece.input.first_pooled, len(piece.input.tokens))
                results.append(self._pooler.finish(job.partials, positions, job.request.dimensions))
                job.partials = {}
        numbers = np.array(results, dtype="<f4")
        if not np.isfinite(numbers).all():
            logger.error("Request %s has a result that is not finite", job.request.id)
            return self._finish(job, "error")
        if job.is_queued:
            return Delta(job.request.id, pooled=numbers.tobytes())
        return self._finish(job, "stop", numbers.tobytes())

    def _finish(self, job: Job, reason: FinishReason, pooled: bytes = b"") -> Delta:
        self._jobs.close(job)
        if self._pages:
            self._pages.release(job.pages)
        finish = Finish(reason, Usage(job.computed_tokens), job.scheduled_at_s)
        return Delta(job.request.id, finish=finish, pooled=pooled)
