"""Makes tenants' shares fair over all replicas, off the request's path.

Twice a second each replica adds what it has done for each flow to a total in the store, and so learns what the whole
fleet has done. A flow that has had more, for its weight, than one that is backlogged here has its weight here
**discounted**, a little more each time, until the two are level.

Charging the other replicas' service to the fair queue would be simpler. But it would starve a flow here that is far
ahead elsewhere, and every replica would correct the same imbalance in full, so a large fleet would swing.
"""

import asyncio
import hashlib
import itertools
import math
import secrets
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

import msgspec

from fairlane.engine_api import EnginePort, FlowId, FlowReport, Tier
from fairlane.tenancy.store_api import LockStore, StoreUnavailable

MAX_DISCOUNT: Final = 16  # so every flow keeps some share of every replica

_EXCHANGE_EVERY_S: Final = 0.5
_TOTAL_TTL_S: Final = 30.0
_FLOWS_PER_CALL: Final = 200  # so that a call holds Redis for about a millisecond
# For each exchange. A discount takes two or three of them to show in the totals, so a higher gain would overshoot.
_GAIN: Final = 0.25
_RELEASE: Final = 0.25  # from the logarithm of a discount that is not needed
_SMOOTHING: Final = 0.25
_SHARED_EXCHANGES: Final = 8  # for which a flow counts as served elsewhere, after it last was


@dataclass(slots=True)
class _Standing:
    """A flow's, in the fleet. Rates are service in one exchange, over weight."""

    total: int
    rate: float | None = None  # unknown until its second exchange
    mean_rate: float = 0.0
    shared_exchanges: int = 0
    log_discount: float = 0.0


class Discounts:
    """An integral controller. Flows are compared with the others of their model and tier, as in the fair queue."""

    def __init__(self) -> None:
        self._standings: dict[FlowId, _Standing] = {}

    def update(self, reports: Mapping[FlowId, FlowReport], totals: Mapping[FlowId, int]) -> dict[FlowId, float]:
        """`totals` include these reports' service. A flow that is not reported is forgotten."""
        self._standings = {flow: self._observe(flow, report, totals[flow]) for flow, report in reports.items()}
        rivals: defaultdict[tuple[str, Tier], list[FlowId]] = defaultdict(list)
        for flow, standing in self._standings.items():
            if standing.rate is not None:
                rivals[flow.model, flow.tier].append(flow)
        for flows in rivals.values():
            backlogged = [self._standings[flow] for flow in flows if reports[flow].is_backlogged]
            _adjust([self._standings[flow] for flow in flows], backlogged)
        return {flow: math.exp(each.log_discount) for flow, each in self._standings.items() if each.log_discount}

    def _observe(self, flow: FlowId, report: FlowReport, total: int) -> _Standing:
        standing = self._standings.get(flow)
        if standing is None or total < standing.total:  # new here, or its total has expired
            return _Standing(total)
        service = total - standing.total
        rate = service / report.weight
        standing.mean_rate += (rate - standing.mean_rate) * (1 if standing.rate is None else _SMOOTHING)
        standing.rate = rate
        standing.total = total
        is_shared = service > math.ceil(report.service)
        standing.shared_exchanges = _SHARED_EXCHANGES if is_shared else max(0, standing.shared_exchanges - 1)
        return standing


def _adjust(rivals: list[_Standing], backlogged: list[_Standing]) -> None:
    """With nobody waiting, or nobody served elsewhere, the fair queue needs no help, and discounts fade."""
    release = _RELEASE
    if backlogged and any(standing.shared_exchanges for standing in rivals):
        least = min(backlogged, key=lambda standing: standing.rate or 0)
        for standing in rivals:
            if scale := (standing.mean_rate + least.mean_rate) / 2:
                standing.log_discount += _GAIN * ((standing.rate or 0) - (least.rate or 0)) / scale
        # Only ratios count, so what all backlogged flows have is let go: slowly, as one may have drained for a moment.
        common = min(standing.log_discount for standing in backlogged)
        release = common if len(backlogged) > 1 else min(common, _RELEASE)
    for standing in rivals:
        standing.log_discount = min(max(0, standing.log_discount - release), math.log(MAX_DISCOUNT))


class FleetShares:
    """A replica with no work makes no call. While the store is away, shares are fair within each replica."""

    def __init__(self, engine: EnginePort, store: LockStore) -> None:
        self._engine = engine
        self._store = store
        self._id = secrets.token_hex(6)
        self._calls = itertools.count(1)
        self._discounts = Discounts()

    async def run(self) -> None:
        while True:
            await self.exchange()
            await asyncio.sleep(_EXCHANGE_EVERY_S)

    async def exchange(self) -> None:
        reports = await asyncio.wrap_future(self._engine.report_flows())
        try:
            totals = await self._add_service(reports)
        except StoreUnavailable:
            reports = {}
            totals = {}
        self._engine.discount_flows(self._discounts.update(reports, totals))

    async def _add_service(self, reports: Mapping[FlowId, FlowReport]) -> dict[FlowId, int]:
        flows = list(reports)
        totals = []
        for first in range(0, len(flows), _FLOWS_PER_CALL):
            service = {_key(flow): math.ceil(reports[flow].service) for flow in flows[first : first + _FLOWS_PER_CALL]}
            totals += await self._store.add_service(self._id, next(self._calls), service, _TOTAL_TTL_S)
        return dict(zip(flows, totals, strict=True))


def _key(flow: FlowId) -> str:
    return hashlib.sha256(msgspec.json.encode(flow)).hexdigest()[:24]
