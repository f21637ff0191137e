"""Hierarchical weighted fair queueing: between tiers, and between the tenants in a tier.

Each node's virtual time is the service that it has had, over its weight, and the node with the least goes next (virtual
token counters, arXiv 2401.00588). A node that becomes backlogged is lifted to its level's clock, the least virtual time
of those that were backlogged already. So being idle earns nothing, and using idle capacity costs nothing later.

In a fleet, a flow that is served well by other replicas has its weight here discounted (gateway/fleet_shares.py).
"""

import bisect
import heapq
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Final, Generic, Protocol, TypeVar

from fairlane.engine.kv_cache.pool import PageOwner
from fairlane.engine_api import SERVICE_TIERS, TIERS, FlowId, FlowReport, QueueWait, Tier

TIER_WEIGHTS: Final[dict[Tier, float]] = {"priority": 64, "default": 8, "flex": 1, "batch": 1}
OUTPUT_COST: Final = 2  # an output token's service before attention, as it holds a row; a prompt token's is 1

_QUEUE_KEY = attrgetter("queue_key")


class Queued(Protocol):
    """What the queue reads of a sequence."""

    queue_key: tuple[float, int]
    prefill_estimate_tokens: int

    @property
    def may_be_shed(self) -> bool: ...


S = TypeVar("S", bound=Queued)


class VirtualClock:
    """The virtual time of one level: the tiers, or the flows of one tier."""

    def __init__(self) -> None:
        self.now = 0.0
        self.peak = 0.0  # the highest virtual time of any node on the level

    def advance(self, backlogged_times: Iterable[float]) -> None:
        self.now = max(self.now, min(backlogged_times, default=self.peak))


class Node(Generic[S]):
    """A tier or a flow, with the service that it has had and the resources that it holds."""

    def __init__(self, weight: float, clock: VirtualClock) -> None:
        self.weight = weight
        self.clock = clock
        self.virtual_time = 0.0
        self.open_requests = 0
        self.pages = 0
        self.running: dict[S, None] = {}  # in order of admission

    def catch_up(self) -> None:
        self.virtual_time = max(self.virtual_time, self.clock.now)


class TierQueue(Node[S]):
    def __init__(self, name: Tier, clock: VirtualClock) -> None:
        super().__init__(TIER_WEIGHTS[name], clock)
        self.index = TIERS.index(name)  # 0 is the highest
        self.flow_clock = VirtualClock()
        self.flows: dict[Flow[S], None] = {}  # those with open requests
        self.flows_weight = 0.0
        self.page_loads: dict[Flow[S], float] = {}  # pages over weight, of the flows that hold any
        self.row_loads: dict[Flow[S], float] = {}  # rows over weight, of the flows that have two or more
        self.waiting = 0
        self.paging = 0
        # Backlogged flows. Virtual time only grows, so an entry is brought up to date when it comes to the top.
        self.heap: list[tuple[float, int, Flow[S]]] = []


class Flow(Node[S]):
    """One tenant's work in one tier."""

    def __init__(self, tier: TierQueue[S], tenant: "TenantState[S]") -> None:
        super().__init__(tenant.weight, tier.flow_clock)
        self.tier = tier
        self.tenant = tenant
        self.waiting: list[S] = []  # in order of `queue_key`
        self.waiting_tokens = 0  # their `prefill_estimate_tokens`
        self.paging: dict[S, None] = {}  # waiting for their adapters, so the flow is not backlogged by them
        self.in_heap = False
        self.discount = 1.0  # by which its tenant's weight is divided
        # Since its last report.
        self.service = 0.0
        self.has_drained = True

    def schedule_key(self) -> tuple[float, int, float]:
        """The flow with the least goes first."""
        return self.tier.virtual_time, self.tier.index, self.virtual_time

    def charge(self, service: float) -> None:
        self.service += service
        for node in (self, self.tier):
            node.virtual_time += service / node.weight
            if node.virtual_time > node.clock.peak:
                node.clock.peak = node.virtual_time

    def add_running(self, sequence: S) -> None:
        self.running[sequence] = None
        self.tier.running[sequence] = None
        self._update_row_load()

    def remove_running(self, sequence: S) -> None:
        del self.running[sequence]
        del self.tier.running[sequence]
        self._update_row_load()

    def add_pages(self, pages: int) -> None:
        self.pages += pages
        self.tier.pages += pages
        self._update_page_load()

    def update_weight(self) -> None:
        weight = self.tenant.weight / self.discount
        if self.open_requests:
            self.tier.flows_weight += weight - self.weight
        self.weight = weight
        self._update_page_load()
        self._update_row_load()

    def _update_row_load(self) -> None:
        if len(self.running) > 1:
            self.tier.row_loads[self] = len(self.running) / self.weight
        else:
            self.tier.row_loads.pop(self, None)

    def _update_page_load(self) -> None:
        if self.pages:
            self.tier.page_loads[self] = self.pages / self.weight
        else:
            self.tier.page_loads.pop(self, None)


class TenantState(PageOwner, Generic[S]):
    """A tenant's pages, and its flow in each tier."""

    def __init__(self, tenant: str, tiers: Iterable[TierQueue[S]]) -> None:
        super().__init__(tenant)
        self.flows = [Flow(tier, self) for tier in tiers]
        self.live_flows = self.flows[: len(SERVICE_TIERS)]
        self.live_waiting = 0

    @property
    def live_weight(self) -> float:
        """Its weight, times that of the highest live tier in which it has work."""
        return self.weight * next((flow.tier.weight for flow in self.live_flows if flow.open_requests), 1)

    @property
    def live_queued(self) -> int:
        return self.live_waiting + sum(len(flow.paging) for flow in self.live_flows)

    def set_weight(self, weight: float) -> None:
        self.weight = weight
        for flow in self.flows:
            flow.update_weight()


class FairQueue(Generic[S]):
    """The one waiting queue. The batch tier has a clock of its own, and no share against the live tiers."""

    def __init__(self) -> None:
        clock = VirtualClock()
        self.live = [TierQueue[S](name, clock) for name in SERVICE_TIERS]
        self.batch = TierQueue[S]("batch", VirtualClock())
        self.tiers = [*self.live, self.batch]
        self.tenants: dict[str, TenantState[S]] = {}
        self._pushes = itertools.count()
        self._closed: dict[Flow[S], None] | None = None  # since the last report, if reports are made at all
        self._discounted: list[Flow[S]] = []
        self._waited_s = 0.0
        self._waited_until_s = 0.0
        self._departures = 0

    def __len__(self) -> int:
        return sum(tier.waiting + tier.paging for tier in self.tiers)

    @property
    def live_waiting(self) -> int:
        return sum(tier.waiting for tier in self.live)

    @property
    def live_queued(self) -> int:
        """Waiting or paging."""
        return sum(tier.waiting + tier.paging for tier in self.live)

    def open_request(self, tenant: str, tier: Tier, weight: float) -> Flow[S]:
        """Counts a new request, and returns its flow."""
        if tenant not in self.tenants:
            self.tenants[tenant] = TenantState(tenant, self.tiers)
        state = self.tenants[tenant]
        if weight != state.weight:
            state.set_weight(weight)
        flow = state.flows[TIERS.index(tier)]
        if not flow.open_requests:
            flow.tier.flows[flow] = None
            flow.tier.flows_weight += flow.weight
        flow.open_requests += 1
        flow.tier.open_requests += 1
        return flow

    def close_request(self, flow: Flow[S]) -> None:
        flow.open_requests -= 1
        flow.tier.open_requests -= 1
        if not flow.open_requests:
            del flow.tier.flows[flow]
            flow.tier.flows_weight = flow.tier.flows_weight - flow.weight if flow.tier.flows else 0
            if self._closed is not None:
                self._closed[flow] = None

    def push(self, flow: Flow[S], sequence: S) -> None:
        if not flow.waiting:
            flow.catch_up()
        if not flow.tier.waiting:
            flow.tier.catch_up()
        bisect.insort(flow.waiting, sequence, key=_QUEUE_KEY)
        flow.waiting_tokens += sequence.prefill_estimate_tokens
        self._count_waiting(flow, 1)
        self.unskip(flow)

    def remove(self, flow: Flow[S], sequence: S) -> None:
        del flow.waiting[bisect.bisect_left(flow.waiting, sequence.queue_key, key=_QUEUE_KEY)]
        flow.waiting_tokens -= sequence.prefill_estimate_tokens
        self._count_waiting(flow, -1)
        if not flow.waiting:
            flow.has_drained = True

    def add_paging(self, flow: Flow[S], sequence: S) -> None:
        flow.paging[sequence] = None
        flow.tier.paging += 1

    def remove_paging(self, flow: Flow[S], sequence: S) -> None:
        del flow.paging[sequence]
        flow.tier.paging -= 1

    def advance_clocks(self, tiers: list[TierQueue[S]], prefilling: list[Flow[S]]) -> None:
        """Once a step. A flow in the middle of a prefill is backlogged too, as it waits for token budget."""
        backlogged_tiers = []
        for tier in tiers:
            flows = [*self._heads([tier]), *(flow for flow in prefilling if flow.tier is tier)]
            tier.flow_clock.advance(flow.virtual_time for flow in flows)
            if flows:
                backlogged_tiers.append(tier)
        tiers[0].clock.advance(tier.virtual_time for tier in backlogged_tiers)

    def next_flow(self, tiers: Iterable[TierQueue[S]]) -> Flow[S] | None:
        return min(self._heads(tiers), key=Flow.schedule_key, default=None)

    def skip(self, flow: Flow[S]) -> None:
        """Hides the flow that `next_flow` just gave, until `unskip`."""
        above = []  # victims that were queued again since may have put other flows above it
        while (entry := heapq.heappop(flow.tier.heap))[2] is not flow:
            above.append(entry)
        flow.in_heap = False
        for entry in above:
            heapq.heappush(flow.tier.heap, entry)

    def unskip(self, flow: Flow[S]) -> None:
        if flow.waiting and not flow.in_heap:
            flow.in_heap = True
            heapq.heappush(flow.tier.heap, (flow.virtual_time, -next(self._pushes), flow))  # a newcomer wins a tie

    def sequence_to_shed(self) -> S | None:
        """Of the tenant with the most waiting for its weight: the newest in its lowest tier that may be shed."""
        tenants = dict.fromkeys(flow.tenant for tier in self.live for flow in tier.flows)
        heaviest = max(tenants, key=lambda tenant: tenant.live_queued / tenant.weight)
        flows = reversed(heaviest.live_flows)
        waiting = (s for flow in flows for s in itertools.chain(reversed(flow.paging), reversed(flow.waiting)))
        return next((sequence for sequence in waiting if sequence.may_be_shed), None)

    def report(self, model: str) -> dict[FlowId, FlowReport]:
        """Of the flows that have had a request open since the last call."""
        flows = dict.fromkeys(itertools.chain(self._closed or (), *(tier.flows for tier in self.tiers)))
        self._closed = {}
        reports = {}
        for flow in flows:
            name = FlowId(model, TIERS[flow.tier.index], flow.tenant.tenant)
            reports[name] = FlowReport(flow.service, flow.tenant.weight, is_backlogged=not flow.has_drained)
            flow.service = 0.0
            flow.has_drained = not flow.waiting
        return reports

    def discount(self, model: str, discounts: Mapping[FlowId, float]) -> None:
        """Replaces all earlier discounts with those that are this model's."""
        given = {
            self.tenants[name.tenant].flows[TIERS.index(name.tier)]: discount
            for name, discount in discounts.items()
            if name.model == model and name.tenant in self.tenants
        }
        for flow, discount in (dict.fromkeys(self._discounted, 1.0) | given).items():
            flow.discount = discount
            flow.update_weight()
        self._discounted = list(given)

    def wait_totals(self) -> QueueWait:
        self._count_wait()
        return QueueWait(self._waited_s, self._departures)

    def _count_wait(self) -> None:
        now_s = time.monotonic()
        self._waited_s += self.live_waiting * (now_s - self._waited_until_s)
        self._waited_until_s = now_s

    def _count_waiting(self, flow: Flow[S], change: int) -> None:
        if flow.tier is not self.batch:
            self._count_wait()
            self._departures += max(0, -change)
            flow.tenant.live_waiting += change
        flow.tier.waiting += change

    def _heads(self, tiers: Iterable[TierQueue[S]]) -> Iterator[Flow[S]]:
        """Each tier's backlogged flow with the least virtual time."""
        for tier in tiers:
            while tier.heap:
                virtual_time, order, flow = tier.heap[0]
                if not flow.waiting:
                    heapq.heappop(tier.heap)
                    flow.in_heap = False
                elif virtual_time != flow.virtual_time:
                    heapq.heapreplace(tier.heap, (flow.virtual_time, order, flow))
                else:
                    yield flow
                    break
