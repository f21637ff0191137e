"""Preemption: which sequence loses its pages, or only its row, when there are too few for one that is due to run.

A preempted sequence loses its pages and must recompute those that the prefix cache drops. A displaced one loses only
its row. Batch-tier and parked sequences are the first victims. After them, the fair queue's nodes are compared where
the two flows part: tier against tier, or else tenant against tenant. To admit a sequence, only a node with at
least as much service is a victim, so two flows cannot take turns at preempting each other. When a running sequence
needs a page, the flow with the most pages for its weight pays, even if that is its own.
"""

from collections import Counter
from collections.abc import Container, Iterator
from operator import itemgetter
from typing import Final

from fairlane.engine.kv_cache.prefix import NO_HIT, PrefixHit
from fairlane.engine.scheduler.fair_queue import Flow, Node, TierQueue
from fairlane.engine.scheduler.lending import Lender
from fairlane.engine.scheduler.partial_plan import PartialPlan
from fairlane.engine.scheduler.sequence import Sequence, Status
from fairlane.engine.scheduler.sequence_table import SequenceTable

# With more tenants than rows nobody holds too many, so rows are time-sliced instead: a sequence may be a victim once it
# has generated TIME_SLICE_TOKENS since its admission, and its node is ahead by more than MIN_LEAD units of service.
TIME_SLICE_TOKENS: Final = 128
MIN_LEAD: Final = 256
STARVATION_STEPS: Final = 64  # after which a sequence that is first in the queue, but short of pages, is starving


class Preemptor:
    """Finds rows and pages for sequences. A victim's decode is taken out of the plan; scheduled prefills are spared."""

    def __init__(self, sequences: SequenceTable) -> None:
        self.preemptions = 0  # neither count includes the batch tier
        self.displacements = 0
        self._sequences = sequences
        self._kv_cache = sequences.kv_cache
        self._batch_tier = sequences.queue.batch
        self._lender = Lender(sequences, self._take_pages, TIME_SLICE_TOKENS)
        if self._kv_cache.share:
            self._kv_cache.share.holder = self._lender

    def allocate_running(self, plan: PartialPlan, running: list[Sequence]) -> bool:
        """Gives running sequences slots for their new tokens. True if that preempted any in the plan's tiers."""
        preempted = False
        for sequence in [s for s in running if len(s.tokens) > s.kv.slots]:
            while sequence.status is Status.RUNNING and not self._allocate(plan, sequence, NO_HIT):
                victim = self._cheap_victim(plan) or _victim_in_largest_flow(plan.tiers)
                self._preempt(plan, victim)
                preempted |= victim.flow.tier in plan.tiers
        return preempted

    def admit(self, plan: PartialPlan, sequence: Sequence, hit: PrefixHit, row_victim: Sequence | None) -> bool:
        """Gives a waiting sequence pages and a row. False if it cannot have the pages, or will soon share them."""
        if self._sequences.is_arriving(sequence, hit):
            return False
        while not self._allocate(plan, sequence, hit):
            lacks_state = self._kv_cache.lacks_state(sequence.kv, hit)
            if (victim := self._state_victim(sequence) if lacks_state else self._page_victim(plan, sequence)) is None:
                self._sequences.mark_blocked(sequence, plan.step)
                return False
            self._preempt(plan, victim)
        if row_victim and not self._sequences.free_rows:
            self._displace(plan, row_victim)
        self._sequences.admit(sequence)
        return True

    def row_victim(self, plan: PartialPlan, flow: Flow[Sequence]) -> Sequence | None:
        """A running sequence whose row would leave the rows more evenly shared, or whose time slice is over."""
        if self._batch_tier.running and flow.tier is not self._batch_tier:
            return next(reversed(self._batch_tier.running))
        for tier in reversed(plan.tiers):
            if (widest := _flow_with_most_rows(tier, 2 if tier is flow.tier else 1)) is None:
                continue
            own, other = (flow, widest) if tier is flow.tier else (flow.tier, tier)
            if (len(own.running) + 1) / own.weight < _row_load(other) and _lead(other, own) >= 0:
                return next(_newest_running(widest, plan.prefills), None)
        return _time_slice_victim(plan, flow)

    def limit_rows(self, rows: int) -> None:
        """Between steps. The batch tier loses its rows first, and then whoever has the most for its weight."""
        sequences = self._sequences
        while len(sequences.running) > rows:
            tier = self._batch_tier if self._batch_tier.running else max(sequences.queue.live, key=_row_surplus)
            flow = max((sequence.flow for sequence in tier.running), key=_row_surplus)
            self._take_row(next(reversed(flow.running)))
        sequences.rows = rows

    def may_overtake(self, plan: PartialPlan, sequence: Sequence, skipped: list[Sequence]) -> bool:
        """Whether a sequence may take pages that skipped ones, which are ahead of it in the queue, are waiting for."""
        flow = sequence.flow
        return all(
            _lead(flow, blocked.flow) <= MIN_LEAD
            if flow.tier is blocked.flow.tier
            else flow.tier.index < blocked.flow.tier.index and not _is_starving(blocked, plan.step)
            for blocked in skipped
            if blocked.blocked_at_step
        )

    def _preempt(self, plan: PartialPlan, victim: Sequence) -> None:
        plan.decodes.pop(victim, None)
        self._take_pages(victim)

    def _take_pages(self, victim: Sequence) -> None:
        self._sequences.preempt(victim)
        if victim.flow.tier is not self._batch_tier:
            self.preemptions += 1

    def _displace(self, plan: PartialPlan, victim: Sequence) -> None:
        plan.decodes.pop(victim, None)
        self._take_row(victim)

    def _take_row(self, victim: Sequence) -> None:
        self._sequences.displace(victim)
        if victim.flow.tier is not self._batch_tier:
            self.displacements += 1

    def _allocate(self, plan: PartialPlan, sequence: Sequence, hit: PrefixHit) -> bool:
        batch_tier = self._batch_tier
        if sequence.flow.tier is batch_tier and batch_tier.pages > sequence.kv.held_pages:
            held_pages = min(batch_tier.pages, self._kv_cache.pool.used_pages)  # shared ones count once
            if held_pages + self._kv_cache.missing_pages(sequence.kv, hit) > self._usable_pages(plan):
                return False
        if self._kv_cache.pool.capacity < self._kv_cache.pool.page_count:
            claim = self._lender.claim_of(sequence, is_starving=_is_starving(sequence, plan.step))
            self._kv_cache.make_room(sequence.kv, hit, claim)
        return self._sequences.allocate(sequence, hit)

    def _usable_pages(self, plan: PartialPlan) -> int:
        """The batch tier leaves half the pool to other tenants' cached prefixes."""
        pool = self._kv_cache.pool
        if self._batch_tier not in plan.tiers:
            return pool.capacity
        is_shared = len(self._sequences.queue.tenants) > 1 or pool.capacity < pool.page_count
        return pool.page_count // (2 if is_shared else 1)

    def _page_victim(self, plan: PartialPlan, sequence: Sequence) -> Sequence | None:
        if victim := self._cheap_victim(plan):
            return victim
        if not self._sequences.running:  # so no page will ever be freed by waiting
            return next(self._idle_victims(sequence), None)
        missing_pages = self._kv_cache.missing_pages(sequence.kv)
        if victim := _victim_over_fair_share(plan, sequence.flow, missing_pages, self._usable_pages(plan)):
            return victim
        # A starving sequence may need more than its fair share, and takes from whoever is well ahead in service.
        return _time_slice_victim(plan, sequence.flow) if _is_starving(sequence, plan.step) else None

    def _state_victim(self, sequence: Sequence) -> Sequence | None:
        """There are more state slots than rows, so idle sequences hold the rest. The tenant with the most loses one."""
        idle = list(self._idle_victims(sequence))
        counts = Counter(other.flow for other in idle)
        return max(idle, key=lambda other: counts[other.flow] / other.flow.weight, default=None)

    def _idle_victims(self, sequence: Sequence) -> Iterator[Sequence]:
        is_live = sequence.flow.tier is not self._batch_tier
        for other in reversed(self._sequences.idle_with_pages):
            if other is not sequence and (is_live or other.flow.tier is self._batch_tier):
                yield other

    def _cheap_victim(self, plan: PartialPlan) -> Sequence | None:
        """Who loses pages before fair shares are looked at: the batch tier to the live tiers, and parked sequences."""
        batch_tier = self._batch_tier
        parked = self._sequences.parked_with_pages
        if not batch_tier.pages and batch_tier not in plan.tiers:
            return next(iter(parked), None)
        if victim := next((sequence for sequence in parked if sequence.flow.tier is batch_tier), None):
            return victim
        return None if batch_tier in plan.tiers else _victim_in_largest_flow([batch_tier])


def _victim_in_largest_flow(tiers: list[TierQueue[Sequence]]) -> Sequence:
    return next(_page_holders(_flow_with_most_pages(max(tiers, key=_page_load)), ()))


def _victim_over_fair_share(
    plan: PartialPlan, flow: Flow[Sequence], missing_pages: int, pool_pages: int
) -> Sequence | None:
    """A sequence of a node that holds more than its fair share of the pool, if `flow` would stay within its own."""
    tier_share = pool_pages / sum(tier.weight for tier in plan.tiers if tier.open_requests)  # for a weight of 1
    other_tiers_pages = sum(tier.pages for tier in plan.tiers if tier is not flow.tier)
    flow_share = max(pool_pages - other_tiers_pages, tier_share * flow.tier.weight) / flow.tier.flows_weight
    for tier in reversed(plan.tiers):
        own, share = (flow, flow_share) if tier is flow.tier else (flow.tier, tier_share)
        if not tier.pages or (own.pages + missing_pages) / own.weight > share:
            continue
        largest = _flow_with_most_pages(tier)
        other = largest if tier is flow.tier else tier
        if _page_load(other) > share and _lead(other, own) >= 0:
            holders = _page_holders(largest, plan.prefills)
            victim = next((s for s in holders if s.tokens_since_admission or s.is_receiving), None)
            # A tenant's only sequence keeps its pages for its time slice, or a long one would be recomputed each token.
            if victim and (tier is not flow.tier or victim.kv.held_pages < largest.pages):
                return victim
    return None


def _time_slice_victim(plan: PartialPlan, flow: Flow[Sequence]) -> Sequence | None:
    for tier in reversed(plan.tiers):
        if tier is not flow.tier and _lead(tier, flow.tier) <= MIN_LEAD:
            continue
        for sequence in tier.running:
            if sequence.tokens_since_admission < TIME_SLICE_TOKENS:
                if sequence.is_decoding:
                    break  # the rest were admitted later, and have generated still less
            elif sequence not in plan.prefills and (tier is not flow.tier or _lead(sequence.flow, flow) > MIN_LEAD):
                return sequence
    return None


def _is_starving(sequence: Sequence, step: int) -> bool:
    return step - (sequence.blocked_at_step or step) > STARVATION_STEPS


def _lead(ahead: Node[Sequence], behind: Node[Sequence]) -> float:
    """In units of service. A node that has not been backlogged counts as level with its clock."""
    return (max(ahead.virtual_time, ahead.clock.now) - behind.virtual_time) * ahead.weight


def _row_load(node: Node[Sequence]) -> float:
    return len(node.running) / node.weight


def _row_surplus(node: Node[Sequence]) -> tuple[float, float]:
    """Of two with as many rows, the one that has had more service."""
    return _row_load(node), node.virtual_time


def _page_load(node: Node[Sequence]) -> float:
    return node.pages / node.weight


def _flow_with_most_rows(tier: TierQueue[Sequence], min_rows: int) -> Flow[Sequence] | None:
    if min_rows > 1:
        return max(tier.row_loads, key=tier.row_loads.__getitem__, default=None)
    return max([sequence.flow for sequence in tier.running], key=_row_load, default=None)


def _flow_with_most_pages(tier: TierQueue[Sequence]) -> Flow[Sequence]:
    return max(tier.page_loads.items(), key=itemgetter(1))[0]


def _newest_running(flow: Flow[Sequence], spared: Container[Sequence]) -> Iterator[Sequence]:
    return (sequence for sequence in reversed(flow.running) if sequence not in spared)


def _page_holders(flow: Flow[Sequence], spared: Container[Sequence]) -> Iterator[Sequence]:
    """A flow's sequences that hold pages, in the order in which they lose them."""
    yield from (sequence for sequence in reversed(flow.waiting) if sequence.kv.pages)
    yield from _newest_running(flow, spared)
