"""Spends one step's token budget: a token for every decode, then chunked prefills in the fair queue's order.

A token counts for more the longer its context is (cost_model.py), and each tenant is held to an allowance
(tenant_pacing.py).

The batch tier is planned in the same way afterwards, out of what the live tiers have left. With pipeline stages, a step
has only its share of the decodes (micro_batches.py).
"""

from collections.abc import Collection
from typing import Final

from fairlane.engine.scheduler.compression_pacing import CompressionPacer
from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.scheduler.decode_pacing import DecodePacer
from fairlane.engine.scheduler.fair_queue import Flow, TierQueue
from fairlane.engine.scheduler.grammar_pacing import GrammarPacer
from fairlane.engine.scheduler.micro_batches import charge_bursts, surplus_decodes
from fairlane.engine.scheduler.partial_plan import PartialPlan
from fairlane.engine.scheduler.preemption import Preemptor
from fairlane.engine.scheduler.processor_pacing import ProcessorPacer
from fairlane.engine.scheduler.sequence import Sequence, Status
from fairlane.engine.scheduler.sequence_table import SequenceTable
from fairlane.engine.scheduler.tenant_pacing import TenantPacer
from fairlane.engine.step_plan import PLACEHOLDER, Chunk, StepPlan

_MAX_SKIPS: Final = 3  # flows of one tier that a step fails to admit before it gives up on that tier
_MIN_PREFILL_FRACTION: Final = 0.25  # of the budget, that prompts have however much the decodes cost
# A chunk may cost so many times the reading of its context, even past the budget: beside other flows, and alone.
_SHARED_READINGS: Final = 1.25
_LONE_READINGS: Final = 2.0
BATCH_FRACTION: Final = 0.1  # by which the batch tier may lengthen a step in which a live request decodes


class Planner:
    def __init__(
        self,
        sequences: SequenceTable,
        preemptor: Preemptor,
        tenant_pacer: TenantPacer,
        grammar_pacer: GrammarPacer,
        processor_pacer: ProcessorPacer,
        cost_model: CostModel,
        stages: int = 1,
    ) -> None:
        self.steps = 0
        self.decode_pacer: DecodePacer | None = None  # on a decode replica
        self.compression_pacer: CompressionPacer | None = None
        self._stages = stages
        self._was_bubble = (
            False  # the latest plan was empty, beside others in flight. It is no step, and repays no debt
        )
        self._sequences = sequences
        self._queue = sequences.queue
        self._kv_cache = sequences.kv_cache
        self._preemptor = preemptor
        self._tenant_pacer = tenant_pacer
        self._grammar_pacer = grammar_pacer
        self._processor_pacer = processor_pacer
        self._cost_model = cost_model
        self._incoming_hashes: set[bytes] = set()  # of the pages that this step fills, or that are being restored
        # The latest step's two parts, to which drafts may still be added.
        self._live = PartialPlan(0, self._queue.live, 0)
        self._batch = self._live

    def plan(self, budget_tokens: int, held: Collection[Sequence]) -> StepPlan:
        """`held` sequences keep their rows, and get no chunk."""
        if not self._was_bubble:
            self.steps += 1
            charge_bursts(self._live, self._stages)
            self._tenant_pacer.settle(self._live, budget_tokens)
        if paced := self._processor_pacer.held(budget_tokens):
            held = {*held, *paced}
        self._incoming_hashes.clear()
        batch_tier = self._queue.batch
        running: Collection[Sequence] = self._sequences.running.values()
        if batch_tier.running or held:
            running = [
                sequence for sequence in running if sequence.flow.tier is not batch_tier and sequence not in held
            ]
        self._live = PartialPlan(self.steps, self._queue.live, budget_tokens)
        skipping = self._tenant_pacer.pace(self._live, running, self._queue.next_flow(self._queue.live))
        chunks = self._fill(self._live, running, skipping)
        if skipping and not chunks and not any(map(self._is_in_flight, running)):  # those they made way for cannot run
            self._live = PartialPlan(self.steps, self._queue.live, budget_tokens)
            chunks = self._fill(self._live, running, self._tenant_pacer.pace_together(self._live, running))
        if batch_tier.open_requests and (tokens := self._batch_tier_budget(self._live)):
            ready = [sequence for sequence in batch_tier.running if sequence not in held]
            in_order = sorted(ready, key=lambda s: (self._is_in_flight(s), s.flow.virtual_time))[:tokens]
            self._batch = PartialPlan(self.steps, [batch_tier], tokens)
            chunks += self._fill(self._batch, in_order, self._tenant_pacer.pace_together(self._batch, in_order))
        self._was_bubble = not chunks and any(map(self._is_in_flight, running))
        if not (chunks or self._was_bubble):
            self._kv_cache.wait_for_restores({sequence.kv for sequence in self._sequences.running.values()})
        return StepPlan(chunks)

    def add_drafts(self, sequence: Sequence, tokens: int) -> int:
        """Spends what is left of the latest step's budget on a decode's draft tokens. Returns how many fit."""
        plan = self._batch if sequence.flow.tier is self._queue.batch else self._live
        return self._extend(plan, sequence, self._processor_pacer.max_drafts(sequence, tokens))

    def _batch_tier_budget(self, live: PartialPlan) -> int:
        """All that is left, a little beside live decodes, or nothing while a live request waits or prefills."""
        if self._queue.live_waiting or any(len(chunk.tokens) > 1 for chunk in live.prefills.values()):
            return 0
        if not any(tier.running for tier in live.tiers):
            return live.free_tokens
        affordable = int(BATCH_FRACTION * (self._cost_model.step_cost + live.cost))
        return min(live.free_tokens, max(1, affordable))  # a decode step is memory-bound, so one token is nearly free

    def _fill(self, plan: PartialPlan, running: Collection[Sequence], skipping: set[Sequence]) -> list[Chunk]:
        """The pacer has spent the cost of the decodes that are not skipping."""
        own = self._micro_batch(plan, running, skipping) if self._stages > 1 else None
        budget = plan.budget_fraction * plan.budget_tokens
        plan.max_cost = max(budget, plan.cost + _MIN_PREFILL_FRACTION * budget)
        if skipping:
            running = [sequence for sequence in running if sequence not in skipping]
        others = self._add_simple_decodes(plan, running if own is None else own)
        preempted = self._preemptor.allocate_running(plan, others)
        prefilling = [s for s in others if s.status is Status.RUNNING and not s.is_decoding]
        for sequence in prefilling:
            del plan.decodes[sequence]
        if self.decode_pacer and plan is self._live:
            self.decode_pacer.limit(plan, prefilling)
        self._queue.advance_clocks(plan.tiers, [sequence.flow for sequence in prefilling])
        if self.compression_pacer:
            self.compression_pacer.advance_streams(plan, prefilling)

        constrained = [s for s in others if s.request.matcher and s in plan.decodes]
        max_jump_tokens = self._pace_grammars(plan, constrained, running)
        # Jump-forward has first call on half of what is left, and then on what prefills did not use.
        plan.jump_tokens = min(max_jump_tokens, plan.free_tokens // 2, int(plan.max_cost - plan.cost) // 2)
        plan.max_cost -= plan.jump_tokens
        self._add_prefills(plan, prefilling, admitting=not (preempted and self._sequences.running))
        plan.max_cost += plan.jump_tokens
        self._add_jump_tokens(plan, constrained, max_jump_tokens)

        decodes = [chunk or self._sequences.next_chunk(sequence, 1) for sequence, chunk in plan.decodes.items()]
        return [*decodes, *plan.prefills.values()]

    def _is_in_flight(self, sequence: Sequence) -> bool:
        """Whether its last token has yet to leave the pipeline."""
        return self._stages > 1 and sequence.has_placeholder

    def _micro_batch(self, plan: PartialPlan, running: Collection[Sequence], skipping: set[Sequence]) -> list[Sequence]:
        """Those that belong in this step. The pacer has seen them all, as every step delays those in flight too."""
        in_flight = [sequence for sequence in running if sequence.has_placeholder]
        ready = [s for s in running if s.is_decoding and not (s.has_placeholder or s in skipping)]
        elsewhere = dict.fromkeys([*in_flight, *surplus_decodes(ready, len(in_flight), self._stages)])
        for sequence in elsewhere:
            if sequence not in skipping:
                plan.spend(sequence.flow.tenant, -self._tenant_pacer.decode_cost(sequence))
        return [sequence for sequence in running if not (sequence in elsewhere or sequence in skipping)]

    def _add_simple_decodes(self, plan: PartialPlan, running: Collection[Sequence]) -> list[Sequence]:
        """Most rows are owed one token and have its slot, and are looked at only here. Returns the others."""
        others = []
        has_states = self._kv_cache.states is not None
        for sequence in running:
            kv = sequence.kv
            last_token = sequence.tokens[-1]
            if sequence.row is None or (last_token == PLACEHOLDER and sequence.allowed_tokens <= 1):
                continue  # the token that is being sampled will finish or park it
            # A decode may need its row set up, as when all its pages have arrived from another replica.
            if kv.computed_tokens + 1 == len(sequence.tokens) <= kv.slots and not (
                sequence.request.matcher or has_states or kv.compression or sequence.needs_row_setup
            ):
                plan.decodes[sequence] = Chunk(sequence.row, kv.computed_tokens, (last_token,), kv.pages, True)
            else:
                plan.decodes[sequence] = None
                others.append(sequence)
        return others

    def _pace_grammars(self, plan: PartialPlan, constrained: list[Sequence], running: Collection[Sequence]) -> int:
        """Takes deferred sequences out of the plan, and returns how many jump-forward tokens the rest may have."""
        if not constrained:
            return 0
        beside_unconstrained = len(constrained) < len(plan.decodes)
        for sequence in self._grammar_pacer.deferred(constrained, running):
            del plan.decodes[sequence]
            constrained.remove(sequence)
            plan.spend(sequence.flow.tenant, -self._tenant_pacer.decode_cost(sequence))
        return self._grammar_pacer.max_jump_tokens(constrained, plan.cost, beside_unconstrained=beside_unconstrained)

    def _add_jump_tokens(self, plan: PartialPlan, constrained: list[Sequence], max_tokens: int) -> None:
        plan.jump_tokens = 0
        for sequence in sorted(constrained, key=lambda s: (s.flow.schedule_key(), s.owed_tokens)):
            if sequence in plan.decodes:
                wanted = min(sequence.owed_tokens - 1, max_tokens - plan.jump_tokens, plan.free_tokens)
                extra = self._extend(plan, sequence, wanted)
                plan.decodes[sequence] = self._sequences.next_chunk(sequence, 1 + extra)
                plan.jump_tokens += extra
                self._grammar_pacer.charge_jump(extra, samples=sequence.owed_tokens == 1 + extra)

    def _extend(self, plan: PartialPlan, sequence: Sequence, tokens: int) -> int:
        """Pays for up to this many more tokens in a decode's chunk, and returns how many."""
        token_cost = 1 + self._cost_model.cost_of(self._cost_model.pair_s * len(sequence.tokens))
        tokens = max(0, min(tokens, int(plan.room(sequence.flow.tenant) / token_cost)))
        plan.spend(sequence.flow.tenant, tokens * token_cost)
        return tokens

    def _add_prefills(self, plan: PartialPlan, prefilling: list[Sequence], *, admitting: bool) -> None:
        tiers = plan.tiers if admitting else []
        skipped: list[Sequence] = []  # each was next in the queue, but could not be admitted
        paced: list[Flow[Sequence]] = []  # each was next in the queue, but its tenant has spent its allowance
        first_token_flow: Flow[Sequence] | None = None
        # Even with no budget left, the first in the queue may displace a decode and take its token.
        while (plan.has_room or not plan.prefills) and (sequence := self._next_to_prefill(plan, tiers, prefilling)):
            # A tenant's only request is not made to share the step of its first token with another's backlog.
            if first_token_flow not in (None, sequence.flow) and self._is_backlog(plan, sequence):
                break
            if plan.room(sequence.flow.tenant) <= 0 and sequence.status is Status.WAITING:
                self._queue.skip(sequence.flow)
                paced.append(sequence.flow)
                continue
            is_new = sequence.status is Status.WAITING and not sequence.has_run
            if sequence.status is Status.WAITING and not self._admit(plan, sequence, skipped):
                self._queue.skip(sequence.flow)
                skipped.append(sequence)
                tiers = [tier for tier in tiers if len([s for s in skipped if s.flow.tier is tier]) < _MAX_SKIPS]
                continue
            if sequence in prefilling:
                prefilling.remove(sequence)
            if self._add_prefill(plan, sequence) and sequence.flow.open_requests == 1 and not sequence.output_tokens:
                first_token_flow = sequence.flow
            if is_new:
                self._tenant_pacer.charge_start(plan, sequence.flow.tenant)
        for flow in [*paced, *(sequence.flow for sequence in skipped)]:
            self._queue.unskip(flow)
        if skipped:
            self._resume_idle(plan)

    def _next_to_prefill(
        self, plan: PartialPlan, tiers: list[TierQueue[Sequence]], prefilling: list[Sequence]
    ) -> Sequence | None:
        """Running prefills and waiting sequences compete in one order. A running one wins a tie.

        The last chunk of a flow's only prompt goes ahead of its turn, or a few tokens could wait for a whole step.
        """
        candidates = [sequence for sequence in prefilling if sequence.status is Status.RUNNING]
        if finishing := [s for s in candidates if not (s.output_tokens or self._is_backlog(plan, s))]:
            candidates = finishing
        elif flow := self._queue.next_flow(tiers):
            candidates.append(flow.waiting[0])
        return min(candidates, key=lambda sequence: sequence.flow.schedule_key(), default=None)

    def _admit(self, plan: PartialPlan, sequence: Sequence, skipped: list[Sequence]) -> bool:
        """Makes a waiting sequence run, if this step has a row, pages and a token for it."""
        if sequence.has_placeholder:
            return False  # preempted this step: its last sampled token is still on the device
        if not self._preemptor.may_overtake(plan, sequence, skipped):
            return False
        row_victim = None
        if not self._sequences.free_rows and not (row_victim := self._preemptor.row_victim(plan, sequence.flow)):
            return False
        if not (plan.free_tokens or row_victim in plan.decodes):
            return False
        hit = self._kv_cache.find_prefix(sequence.kv)
        if not self._incoming_hashes.isdisjoint(hit.missing):
            return False  # this step computes that page for another sequence, so in the next step it is a hit
        return self._preemptor.admit(plan, sequence, hit, row_victim)

    def _resume_idle(self, plan: PartialPlan) -> None:
        """Fills rows that the queue's order left empty with waiting sequences that have all their pages."""
        if not (self._sequences.free_rows and plan.free_tokens):
            return
        for sequence in list(self._sequences.idle_with_pages):
            is_ready = not sequence.has_placeholder and len(sequence.tokens) <= sequence.kv.slots
            is_due = sequence.status is Status.WAITING and sequence.flow.tier in plan.tiers
            if is_ready and is_due and plan.room(sequence.flow.tenant) > 0:
                self._sequences.admit(sequence)
                self._add_prefill(plan, sequence)
                if not (self._sequences.free_rows and plan.free_tokens):
                    return

    def _add_prefill(self, plan: PartialPlan, sequence: Sequence) -> bool:
        """Schedules what the sequence is owed, within the budget. True if it will sample."""
        if awaited := self._sequences.restore(sequence):
            self._incoming_hashes.update(awaited)
            return False
        tenant = sequence.flow.tenant
        if self.compression_pacer and sequence.kv.is_paused:
            self.compression_pacer.advance(plan, sequence, plan.room(tenant))
            return False
        if not plan.free_tokens or (room := plan.room(tenant)) <= 0 or self._tenant_pacer.is_saving_up(plan, sequence):
            return False
        if not self._processor_pacer.takes_turn(sequence, plan.free_tokens):
            return False
        cost_model = self._cost_model
        context_tokens = sequence.kv.computed_tokens - sequence.kv.evicted_tokens
        if not (plan.prefills or plan.allowance(tenant).is_paced):
            room = self._room_to_advance(sequence, context_tokens, room)
        affordable = max(1, cost_model.tokens_within(room, context_tokens, scored=sequence.is_scoring))
        chunk = self._sequences.next_chunk(sequence, min(plan.free_tokens, affordable))
        plan.spend(tenant, cost_model.prefill_cost(context_tokens, len(chunk.tokens), chunk.scored_tokens))
        plan.prefills[sequence] = chunk
        plan.prefill_tokens += len(chunk.tokens)
        self._incoming_hashes.update(self._kv_cache.hashes_filled(sequence.kv, chunk.end))
        self._sequences.charge_prefill(sequence, chunk)
        if len(chunk.tokens) == affordable:  # the remainder would buy the next prompt only a sliver
            plan.spend(tenant, max(0, plan.room(tenant)))
        return chunk.samples

    def _room_to_advance(self, sequence: Sequence, context_tokens: int, room: float) -> float:
        """Reading a very long context can take all of the room, and each step would then pay that for one token."""
        reading = self._cost_model.attention_cost(context_tokens, 0)
        if _LONE_READINGS * reading <= room:
            return room
        is_alone = all(other.flow is sequence.flow for other in self._sequences.running.values())
        return max(room, reading * (_LONE_READINGS if is_alone else _SHARED_READINGS))

    def _is_backlog(self, plan: PartialPlan, sequence: Sequence) -> bool:
        """Whether its flow has other requests, or its prompt could not be finished in this step anyway."""
        if sequence.flow.open_requests > 1:
            return True
        tokens = sequence.owed_tokens if sequence.has_run else sequence.prefill_estimate_tokens
        cost = self._cost_model.prefill_cost(
            len(sequence.tokens) - tokens, tokens, tokens if sequence.is_scoring else 0
        )
        return cost > plan.room(sequence.flow.tenant)
