"""Which model takes the next step. Each model's own fair queue then divides that step between its tenants.

The device's time is shared as one model's is: between tiers, and then between tenants by weight. A model is owed the
shares of the tenants that wait for it, so a tenant gains nothing by flooding it, or by using several models.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping

from fairlane.engine.model_loop import Demand
from fairlane.engine.scheduler.fair_queue import TIER_WEIGHTS
from fairlane.engine.scheduler.planner import BATCH_FRACTION
from fairlane.engine.scheduler.step_budget import MAX_STEP_S
from fairlane.engine_api import DEFAULT_MAX_SLOWDOWN, Tier


class DeviceQueue:
    """During a step every waiting model earns its share of the time, and the one that runs pays all of it.

    The model that will soonest have earned a step as long as its last goes next. So a few short steps, such as a brief
    request's, are not parted by another model's long one.
    """

    def __init__(self, max_slowdown: float = DEFAULT_MAX_SLOWDOWN) -> None:
        self._backlog_factor = min(1, max_slowdown - 1)
        self._shares: dict[str, float] = {}  # of the waiting models, and of idle ones that are still in debt
        self._owed_s: dict[str, float] = {}
        self._last_step_s: dict[str, float] = {}

    def choose(self, demands: Mapping[str, Demand]) -> str:
        shares = self._shares_of(demands)
        kept = {name: owed_s for name, owed_s in self._owed_s.items() if name in shares or owed_s < 0}
        mean_s = sum(kept.values()) / max(1, len(kept))  # what idle models were owed is dropped, and nobody owes it
        newcomers = {name: 0.0 for name in shares if name not in kept}
        self._owed_s = newcomers | {name: owed_s - mean_s for name, owed_s in kept.items()}  # a newcomer wins a tie
        self._shares = {name: shares[name] if name in shares else self._shares[name] for name in self._owed_s}
        # A newcomer goes at once, unless it has only batch work, which must first earn its step.
        self._last_step_s = {
            name: self._last_step_s[name] if name in kept else 0 if _is_live(demands[name]) else MAX_STEP_S
            for name in self._owed_s
        }
        waiting = (name for name in self._owed_s if shares.get(name))
        return min(waiting, key=lambda name: (self._last_step_s[name] - self._owed_s[name]) / shares[name])

    def charge(self, model: str, step_s: float) -> None:
        """Follows `choose`."""
        total = sum(self._shares.values())
        for name, share in self._shares.items():
            self._owed_s[name] += step_s * share / total
        self._owed_s[model] -= step_s
        self._last_step_s[model] = step_s

    def _shares_of(self, demands: Mapping[str, Demand]) -> dict[str, float]:
        """Beside live work the batch tier has a little, as within a model, and only while all of that is light."""
        flows = {flow: weight for demand in demands.values() for flow, weight in demand.weights.items()}
        flows = {flow: weight for flow, weight in flows.items() if flow[1] != "batch"} or flows
        if not flows:  # only steps that are still on the device
            return dict.fromkeys(demands, 1.0)
        tier_totals: defaultdict[Tier, float] = defaultdict(float)
        for (_, tier), weight in flows.items():
            tier_totals[tier] += weight
        model_counts = Counter(flow for demand in demands.values() for flow in demand.weights)
        parts = {
            flow: TIER_WEIGHTS[flow[1]] * weight / tier_totals[flow[1]] / model_counts[flow]
            for flow, weight in flows.items()
        }
        shares = {}
        for name, demand in demands.items():
            share = sum(parts.get(flow, 0) for flow in demand.weights)
            # So that beside a flood, a few streams' mean token gap grows by no more than --max-slowdown.
            shares[name] = share if demand.is_light else share * self._backlog_factor
        left_out = {name: sum(demands[name].weights.values()) for name, share in shares.items() if not share}
        if left_out and all(demand.is_light for name, demand in demands.items() if name not in left_out):
            spare = BATCH_FRACTION * sum(shares.values()) / max(1, sum(left_out.values()))
            shares |= {name: spare * weight for name, weight in left_out.items()}
        return shares


def _is_live(demand: Demand) -> bool:
    return any(tier != "batch" for _, tier in demand.weights)
