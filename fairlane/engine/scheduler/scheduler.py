"""Continuous batching: each sequence is owed tokens, and each step hands out one token budget."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Final, NamedTuple

from msgspec.structs import replace

from fairlane.engine.kv_cache.compressing_manager import CompressingManager
from fairlane.engine.kv_cache.manager import KVCacheManager
from fairlane.engine.scheduler.adapter_pager import AdapterPager
from fairlane.engine.scheduler.compression_pacing import CompressionPacer
from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.scheduler.deadlines import min_queue_time_s
from fairlane.engine.scheduler.decode_pacing import DecodePacer
from fairlane.engine.scheduler.fair_queue import FairQueue
from fairlane.engine.scheduler.grammar_pacing import GrammarPacer
from fairlane.engine.scheduler.grammar_workers import SLOW_S, Advance, GrammarWorkers
from fairlane.engine.scheduler.planner import Planner
from fairlane.engine.scheduler.preemption import Preemptor
from fairlane.engine.scheduler.processor_pacing import ProcessorPacer
from fairlane.engine.scheduler.sequence import Sequence, Status
from fairlane.engine.scheduler.sequence_table import SequenceTable
from fairlane.engine.scheduler.step_budget import StepBudget
from fairlane.engine.scheduler.tenant_pacing import TenantPacer
from fairlane.engine.step_plan import PLACEHOLDER, AdapterStore, Masks, StepPlan, StepResult
from fairlane.engine_api import (
    DEFAULT_MAX_SLOWDOWN,
    TIERS,
    Delta,
    EngineRequest,
    EngineStats,
    Finish,
    FinishReason,
    GrammarFailed,
    GrammarMatcher,
    GrammarStats,
    SamplingParams,
    StepBounds,
    StepSettings,
    Tier,
    Token,
)

logger = logging.getLogger(__name__)

MAX_GRAMMAR_S: Final = 0.25  # of processor time for one step of one request


class LaunchedStep(NamedTuple):
    """A step whose tokens are not known yet."""

    plan: StepPlan
    scheduled_at_s: float
    sampling: dict[int, Sequence]  # by the row that each had at the launch
    scoring: dict[int, Sequence]


class Scheduler:
    """A step is `schedule`, `launch` and `commit`. The next step may be scheduled before this one's commit."""

    def __init__(
        self,
        kv_cache: KVCacheManager,
        *,
        rows: int,
        budget_tokens: int,
        most_budget_tokens: int = 0,
        large_step_tokens: int = 0,
        buffer_tokens: int = 0,
        context_tokens: int,
        stages: int = 1,
        queue_depth: float = math.inf,
        max_slowdown: float = DEFAULT_MAX_SLOWDOWN,
        is_decode_replica: bool = False,
        slow_grammar_s: float = SLOW_S,
        cost_model: CostModel | None = None,
        adapter_store: AdapterStore | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.kv_cache = kv_cache
        self.stages = stages  # of the pipeline, which has as many steps in flight
        self.budget = StepBudget(budget_tokens, most_budget_tokens, large_step_tokens)
        self.cost_model = cost_model or CostModel()
        self._context_tokens = kv_cache.longest_sequence(context_tokens)
        self._queue_depth = queue_depth
        self._clock = clock
        rows = min(rows, budget_tokens)  # so that every running sequence can decode
        self.step_bounds = StepBounds(rows, budget_tokens, max(buffer_tokens, budget_tokens))
        self._sequences = SequenceTable(kv_cache, rows, self.cost_model)
        self._queue = self._sequences.queue
        self._running = self._sequences.running
        self.adapter_pager = AdapterPager(self._sequences, adapter_store, clock) if adapter_store else None
        self._preemptor = Preemptor(self._sequences)
        self._grammar_pacer = GrammarPacer(self.cost_model)
        self._grammar_workers = GrammarWorkers(slow_grammar_s)
        tenant_pacer = TenantPacer(self.cost_model, max_slowdown)
        self.processor_pacer = ProcessorPacer(self._queue, self.cost_model, max_slowdown)
        pacers = tenant_pacer, self._grammar_pacer, self.processor_pacer
        self._planner = Planner(self._sequences, self._preemptor, *pacers, self.cost_model, stages)
        self._decode_pacer = DecodePacer(self.cost_model, max_slowdown) if is_decode_replica else None
        self._planner.decode_pacer = self._decode_pacer
        self._compression_pacer = None
        if isinstance(kv_cache, CompressingManager):
            self._compression_pacer = CompressionPacer(self._sequences, kv_cache, self.cost_model)
        self._planner.compression_pacer = self._compression_pacer
        self._grammar_stats = GrammarStats()
        self._prefilled_tokens = 0
        self._scheduled_at_s = 0.0
        self._active_at_s = 0.0  # of the latest commit, or of a later arrival at an idle engine

    @property
    def fair_queue(self) -> FairQueue[Sequence]:
        return self._queue

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._queue)

    @property
    def compression_s(self) -> float:
        """That KV compression took while the latest step was scheduled. That step may have no chunks."""
        return self._compression_pacer.step_s if self._compression_pacer else 0.0

    def stats(self) -> EngineStats:
        used_pages = self.kv_cache.pool.used_pages
        live_pages = sum(tier.pages for tier in self._queue.live)
        return EngineStats(
            steps=self._planner.steps,
            running=len(self._running),
            waiting=self._queue.live_queued,
            parked=len(self._sequences.by_id) - len(self._running) - len(self._queue),
            batch_waiting=self._queue.batch.waiting + self._queue.batch.paging,
            preemptions=self._preemptor.preemptions,
            displacements=self._preemptor.displacements,
            kv_used_tokens=self.kv_cache.tokens_in(used_pages, self._context_tokens),
            kv_live_tokens=self.kv_cache.tokens_in(min(used_pages, live_pages), self._context_tokens),
            kv_used_share=used_pages / self.kv_cache.pool.page_count,
            kv_live_share=min(used_pages, live_pages) / self.kv_cache.pool.page_count,
            kv_bytes=self.kv_cache.share.held_bytes if self.kv_cache.share else 0,
            restored_tokens=self.kv_cache.restored_tokens,
            prefilled_tokens=self._prefilled_tokens,
            queue_wait=self._queue.wait_totals(),
            grammar_stats=self._grammar_stats,
        )

    def kv_waste_share(self) -> float:
        """On any thread, so that no step pays for it. Each copy is atomic, as a sequence hashes by its identity."""
        holders = {*self._running.copy().values(), *self._sequences.idle_with_pages.copy()}
        return self.kv_cache.waste_share(sequence.kv for sequence in holders)

    def waiting_weights(self) -> dict[tuple[str, Tier], float]:
        """Of the flows that have a sequence which is not parked."""
        flows = (
            flow for tier in self._queue.tiers for flow in tier.flows if flow.running or flow.waiting or flow.paging
        )
        return {(flow.tenant.tenant, TIERS[flow.tier.index]): flow.weight for flow in flows}

    def is_light(self) -> bool:
        """Whether the live sequences only decode, and take less time than the step's fixed part."""
        running = [sequence for tier in self._queue.live for sequence in tier.running]
        cost = sum(self.cost_model.decode_cost(sequence.context_tokens, 0) for sequence in running)
        only_decode = not self._queue.live_waiting and all(sequence.is_decoding for sequence in running)
        return only_decode and cost <= self.cost_model.step_cost

    def final_cached_tokens(self, request_id: str) -> int | None:
        """None unless the request is open and has begun to compute its prompt."""
        sequence = self._sequences.by_id.get(request_id)
        return sequence.cached_tokens if sequence and sequence.charged_prompt_tokens else None

    def audit(self) -> None:
        self._sequences.audit()
        if self.adapter_pager:
            self.adapter_pager.audit()

    # Commands from the gateway, between steps.

    def add(self, *requests: EngineRequest) -> list[Delta]:
        """Queues the choices of one API request, or ends them all at once. A full queue sheds a whole request."""
        if not self.has_work:
            self.cost_model.observe_idle(self._clock() - self._active_at_s)
            self._active_at_s = self._clock()
        sequences = self._sequences.add(requests)
        self.budget.note_arrival(requests[0])
        if not all(map(self._fits, requests)):
            return self._finish_all(sequences, "error")
        if any(sequence.request.deadline_s and self._would_miss_deadline(sequence) for sequence in sequences):
            return self._finish_all(sequences, "deadline")
        deltas = []
        # Rows that an admin has withheld count as free, or the sequences that they displaced would have others shed.
        max_waiting = self._queue_depth + self.step_bounds.rows - len(self._running) + len(self._queue.batch.running)
        while self._queue.live_queued > max_waiting and (shed := self._queue.sequence_to_shed()):
            deltas += self._finish_all(shed.siblings, "shed")
        return deltas

    def grant(self, request_id: str, tokens: int) -> None:
        if sequence := self._sequences.by_id.get(request_id):
            self._sequences.grant(sequence, tokens)

    def abort(self, request_id: str) -> list[Delta]:
        sequence = self._sequences.by_id.get(request_id)
        return [self._finish(sequence, "abort")] if sequence else []

    def set_weight(self, tenant: str, weight: float) -> None:
        if state := self._queue.tenants.get(tenant):
            state.set_weight(weight)
        if adapters := self._sequences.adapters.tenants.get(tenant):
            adapters.weight = weight

    def set_step_settings(self, settings: StepSettings) -> None:
        """Sequences beyond the new row limit are displaced at once, and so keep their pages."""
        bounds = self.step_bounds
        self.budget.fix(bounds.budget_under(settings) if settings.max_num_batched_tokens else None)
        self._preemptor.limit_rows(bounds.rows_under(settings))

    def forget(self, tenant: str) -> list[Delta]:
        own = [sequence for sequence in self._sequences.by_id.values() if sequence.request.tenant == tenant]
        deltas = [self._finish(sequence, "abort") for sequence in own]
        self.kv_cache.forget(tenant, self._queue.tenants.pop(tenant, None))
        if self.adapter_pager:
            self.adapter_pager.forget(tenant)
        return deltas

    # A step.

    def page_adapters(self) -> list[Delta]:
        """Before `schedule`: queues the sequences whose adapters have been read, and ends those whose cannot be."""
        return self._finish_all(self.adapter_pager.advance(), "error") if self.adapter_pager else []

    def commit_slow_grammars(self) -> list[Delta]:
        """Before `schedule`: commits the tokens whose grammar matchers have caught up since their own step."""
        finished = self._grammar_workers.finished(self._planner.steps)
        return [delta for sequence, advance in finished if (delta := self._commit_advance(sequence, advance))]

    def end_failed_compressions(self) -> list[Delta]:
        """Before `schedule`."""
        return self._finish_all(self._compression_pacer.take_failed(), "error") if self._compression_pacer else []

    def schedule(self, *, may_be_large: bool = True) -> StepPlan:
        if self._compression_pacer:
            self._compression_pacer.step_s = 0.0
        began_s = self._clock()
        held = self._receive_pages()
        if self.kv_cache.ahead and self.stages == 1:  # a copy waits for every step in flight, and so empties a pipeline
            self.kv_cache.ahead.advance(self.budget.tokens)
        self._scheduled_at_s = self._clock()  # so that the cost model does not learn from the copying
        if self._decode_pacer:
            self._decode_pacer.copy_s = self._scheduled_at_s - began_s
        budget = self.budget
        budget.advance(self.cost_model)
        if not (may_be_large and budget.is_large(self._running.values(), self._sequences.by_id.values())):
            return self._planner.plan(budget.tokens, held)
        return StepPlan(self._planner.plan(budget.large_tokens, held).chunks, interrupt=budget.interrupt)

    def give_up(self, plan: StepPlan) -> None:
        """In place of `launch`, for a plan that was interrupted. Its tokens are scheduled again."""
        for chunk in plan.chunks:
            if chunk.new_request:
                self._sequences.forget_row_setup(self._running[chunk.row])

    def fill_placeholders(self, plan: StepPlan) -> StepPlan:
        """Brings a plan up to date with the last commit. A sequence that got no token from it loses its chunk."""
        chunks = []
        for chunk in plan.chunks:
            if chunk.tokens[0] != PLACEHOLDER:
                if chunk.row in self._running:  # or else the scoring of its previous chunk has failed
                    chunks.append(chunk)
            elif (
                (sequence := self._running.get(chunk.row))
                and len(sequence.tokens) > chunk.start
                and not sequence.has_placeholder
            ):
                start = sequence.kv.computed_tokens  # after any draft tokens that the device has accepted
                samples = len(sequence.tokens) == start + 1  # or else jump-forward tokens follow
                tokens = sequence.tokens[start], *chunk.tokens[1:]
                chunks.append(replace(chunk, start=start, tokens=tokens, samples=samples))
        return StepPlan(chunks)

    def sequences_in(self, plan: StepPlan) -> dict[int, Sequence]:
        """By row, for a plan that has just been scheduled."""
        return {chunk.row: self._running[chunk.row] for chunk in plan.chunks}

    def grammar_masks(self, plan: StepPlan) -> Masks:
        running = self._running
        return {c.row: matcher.mask() for c in plan.chunks if (matcher := running[c.row].request.matcher) and c.samples}

    def launch(self, plan: StepPlan) -> LaunchedStep:
        """For a plan that the runner has taken. Each sequence that samples gets a placeholder until the commit."""
        sampling = {}
        scoring = {}
        for chunk in plan.chunks:
            sequence = self._running[chunk.row]
            self._sequences.launch(sequence, chunk, self._planner.steps)
            if (tokens := len(chunk.tokens) - chunk.drafts) > 1:
                self._prefilled_tokens += tokens
            if chunk.samples:
                sampling[chunk.row] = sequence
            if chunk.scoring:
                scoring[chunk.row] = sequence
        return LaunchedStep(plan, self._scheduled_at_s, sampling, scoring)

    def commit(self, step: LaunchedStep, result: StepResult) -> list[Delta]:
        """A sequence that has been preempted or displaced since the launch still gets its token."""
        if step.plan.chunks and not step.plan.verifies_drafts:
            began_s = max(step.scheduled_at_s, self._active_at_s)
            self._active_at_s = self._clock()
            if self.stages == 1:  # a pipeline's loop knows which of its steps are worth timing
                step_s = self._active_at_s - began_s - self.compression_s - result.processors_s
                self.cost_model.observe(step.plan, max(0.0, step_s))
        self._grammar_stats.pruned_rows += result.pruned_rows
        deltas = self._commit_processors(step, result) if result.processed else []
        for row, sequence in (step.scoring | step.sampling).items():
            if sequence.status is Status.FINISHED:  # aborted since the launch, or ended by a logits processor
                continue
            if row in result.failed_rows:
                logger.error("Request %s failed: its logits are not finite, or all are banned", sequence.request.id)
                deltas.append(self._finish(sequence, "error"))
                continue
            if row in step.scoring:
                self._sequences.append_prompt_logprobs(sequence, result.prompt_logprobs[row])
            if row in step.sampling and (delta := self._commit_tokens(sequence, result.tokens.get(row, []))):
                deltas.append(delta)
        return deltas

    def fail(self, rows: Iterable[int]) -> list[Delta]:
        """Ends the running sequences whose chunks the runner could not compute."""
        return [self._finish(self._running[row], "error") for row in rows]

    # Speculative decoding.

    def decodes_in(self, plan: StepPlan) -> list[Sequence]:
        return [self._running[chunk.row] for chunk in plan.chunks if chunk.samples and len(chunk.tokens) == 1]

    def draft_limits(self, decoding: Iterable[Sequence]) -> dict[Sequence, int]:
        """How many draft tokens each could use."""
        if self._compression_pacer:
            decoding = [sequence for sequence in decoding if not sequence.is_compressing]
        batch_tier = self._queue.batch.running
        excluded = batch_tier if len(batch_tier) < len(self._running) else ()  # its drafts would slow the live rows
        return {s: limit for s in decoding if s not in excluded and (limit := s.allowed_tokens - 1) > 0}

    def reserve_draft_slots(self, sequence: Sequence, tokens: int, spare_slots: int = 0) -> int:
        """Returns how many of the draft tokens have time and KV slots. They get no pages while a live request waits."""
        tokens = self._planner.add_drafts(sequence, tokens)
        if len(sequence.tokens) + tokens + spare_slots > sequence.kv.slots and not self._queue.live_waiting:
            self._sequences.allocate(sequence, extra_tokens=tokens + spare_slots)
        return min(tokens, self.kv_cache.max_drafts(sequence.kv, spare_slots))

    def unverified_drafts(self, plan: StepPlan) -> StepPlan:
        """After a commit: the rest of each chunk whose new tokens, sampled or jumped over, are a path in its drafts."""
        chunks = []
        for chunk in plan.chunks:
            if chunk.drafts and not chunk.max_accepted and (sequence := self._running.get(chunk.row)):
                new = sequence.tokens[chunk.end :]
                if new and (rest := chunk.after(new)):
                    chunks.append(rest)
        return StepPlan(chunks, verifies_drafts=True)

    def _receive_pages(self) -> Collection[Sequence]:
        """Returns the running sequences that get no chunk, as they wait for more pages or for a grammar matcher."""
        pending = self._grammar_workers.pending
        if not (receiving := self._sequences.receiving):
            return pending
        self._sequences.receive()
        return {*pending, *receiving}

    def _fits(self, request: EngineRequest) -> bool:
        if request.adapter and not self.adapter_pager:
            return False
        return 0 < len(request.prompt) <= len(request.prompt) + request.sampling.max_tokens <= self._context_tokens

    def _would_miss_deadline(self, sequence: Sequence) -> bool:
        latest_start_s, _ = sequence.queue_key
        queue_s = min_queue_time_s(self.cost_model, sequence, self._sequences.rows) / self.stages
        return self._clock() + queue_s > latest_start_s

    def _commit_processors(self, step: LaunchedStep, result: StepResult) -> list[Delta]:
        """Charges their time, and ends the sequences that they have left without a token."""
        deltas = []
        for row, (elapsed_s, failure) in result.processed.items():
            if sequence := step.sampling.get(row):
                self._sequences.charge_processors(sequence, elapsed_s)
                self.processor_pacer.charge(sequence, elapsed_s)
                deltas += self._finish_all([sequence], failure) if failure else []
        return deltas

    def _commit_tokens(self, sequence: Sequence, sampled: list[Token]) -> Delta | None:
        if not sequence.request.sampling.max_tokens:
            return self._finish(sequence, "length")
        matcher = sequence.request.matcher
        running = self._running.values()
        if not sampled or (matcher and self._grammar_pacer.is_over_allowance(sequence, running, self.budget.tokens)):
            self._sequences.roll_back(sequence)
            return None
        if not matcher:
            return self._append(sequence, _up_to_end(sequence, sampled))
        work = partial(_advance, matcher, sequence.request.sampling, sampled, sequence.allowed_tokens)
        advance = self._grammar_workers.advance(sequence, work)
        return self._commit_advance(sequence, advance) if advance else None

    def _commit_advance(self, sequence: Sequence, advance: Advance) -> Delta | None:
        tokens, sampled_tokens, grammar_s, is_broken = advance
        self._sequences.charge_grammar(sequence, grammar_s)
        self._grammar_pacer.charge(sequence, grammar_s)
        self._grammar_workers.observe(sequence.request.tenant, grammar_s, self._planner.steps)
        if sequence.status is Status.FINISHED:
            return None
        if is_broken:
            return self._finish(sequence, "error")
        stats = self._grammar_stats
        stats.sampled_rows += 1
        stats.tokens += len(tokens)
        stats.jump_tokens += max(0, len(tokens) - sampled_tokens)
        stats.seconds += grammar_s
        return self._append(sequence, tokens, grammar_failed=not tokens or grammar_s > MAX_GRAMMAR_S)

    def _append(self, sequence: Sequence, tokens: list[Token], *, grammar_failed: bool = False) -> Delta:
        request = sequence.request
        if tokens:
            self._sequences.append_output(sequence, tokens)
            if tokens[-1].id in request.sampling.stop_tokens:
                return self._finish(sequence, "stop", tokens)
            if sequence.output_tokens == request.sampling.max_tokens:
                return self._finish(sequence, "length", tokens)
        if grammar_failed:
            return self._finish(sequence, "grammar_failed", tokens)
        return Delta(
            request.id,
            tokens,
            None,
            sequence.cached_tokens,
            sequence.prompt_logprobs,
            kv_compression=sequence.kv_compression,
        )

    def _finish_all(self, sequences: list[Sequence], reason: FinishReason) -> list[Delta]:
        open_sequences = [sequence for sequence in sequences if sequence.status is not Status.FINISHED]
        return [self._finish(sequence, reason) for sequence in open_sequences]

    def _finish(self, sequence: Sequence, reason: FinishReason, tokens: list[Token] | None = None) -> Delta:
        self._sequences.finish(sequence)
        self._grammar_workers.cancel(sequence)
        finish = Finish(reason, sequence.usage, sequence.scheduled_at_s, sequence.preemptions)
        return Delta(
            sequence.request.id,
            tokens or [],
            finish,
            prompt_logprobs=sequence.prompt_logprobs,
            kv_compression=sequence.kv_compression,
        )


def _up_to_end(sequence: Sequence, sampled: list[Token]) -> list[Token]:
    """The tokens up to the first that stops the request, or that reaches its credit or `max_tokens`."""
    if len(sampled) == 1:
        return sampled
    allowed = sampled[: sequence.allowed_tokens]
    stop_tokens = sequence.request.sampling.stop_tokens
    return next((allowed[:count] for count, token in enumerate(allowed, 1) if token.id in stop_tokens), allowed)


def _advance(matcher: GrammarMatcher, sampling: SamplingParams, sampled: list[Token], allowed_tokens: int) -> Advance:
    """On any thread."""
    began_s = time.thread_time()
    try:
        tokens = _legal_with_jump_forward(matcher, sampling, sampled, allowed_tokens)
    except GrammarFailed:
        tokens = []
    except Exception:
        logger.exception("A grammar matcher failed, and its request is ended")
        return Advance([], len(sampled), time.thread_time() - began_s, is_broken=True)
    return Advance(tokens, len(sampled), time.thread_time() - began_s)


def _legal_with_jump_forward(
    matcher: GrammarMatcher, sampling: SamplingParams, sampled: list[Token], allowed_tokens: int
) -> list[Token]:
    """The legal tokens, and then those that they force. The matcher advances over no token that is not returned."""
    tokens: list[Token] = []
    while len(tokens) < allowed_tokens:
        if len(tokens) < len(sampled):
            token = sampled[len(tokens)]
        elif matcher.jump_token is not None and sampling.top_logprobs is None:  # a logprob needs a forward pass
            token = Token(matcher.jump_token)
        else:
            break
        if not matcher.advance(token.id):
            break
        tokens.append(token)
        if token.id in sampling.stop_tokens:
            break
    return tokens
