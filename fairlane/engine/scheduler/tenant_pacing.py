"""Bounds how much one tenant lengthens a step, which every other tenant in that step has to wait for.

The fair queue shares work out over time, but a stream's token gap is the length of a single step. So the tenants that
only decode, and take the least, are **protected**: each other tenant may add only a fraction of the time that their
step would take without it. What it takes beyond that is a debt, and it may owe one token budget, so that an occasional
prompt is not slowed. With nobody to protect, a tenant may take one budget a step, which bounds a newcomer's wait.

All amounts are costs, as cost_model.py defines them.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Final

from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.scheduler.fair_queue import Flow, TenantState
from fairlane.engine.scheduler.partial_plan import Allowance, PartialPlan
from fairlane.engine.scheduler.sequence import Sequence

# Times its steady rate, that a tenant may take in one step.
_MAX_BURST: Final = 1.5
_MAX_LONE_BURST: Final = 2.25  # for its only request, whose first token would otherwise be slow
_REQUEST_S: Final = 0.001  # about the gateway's overhead
# A tenant that was protected is likely to come back, and will then wait for the running step. So steps stay shorter.
_SHARED_STEPS: Final = 200
_SHARED_FRACTION: Final = 0.8  # of the budget

Tenant = TenantState[Sequence]


@dataclass(slots=True)
class _Demand:
    """What a tenant's running sequences want of this step."""

    decodes: dict[Sequence, float]  # with the cost of each
    has_prefill: bool  # running or waiting
    is_prefilling: bool = False  # running
    decode_cost: float = 0.0


class TenantPacer:
    def __init__(self, cost_model: CostModel, max_slowdown: float) -> None:
        self._cost_model = cost_model
        self._fraction = max_slowdown - 1
        self._debts: dict[Tenant, float] = {}
        self._last_express_step = -1
        self._last_express_arrival = -1
        self._shared_until_step = 0

    def pace(self, plan: PartialPlan, running: Collection[Sequence], next_flow: Flow[Sequence] | None) -> set[Sequence]:
        """Sets the live plan's allowances, and spends them on decodes. Returns the decodes that skip this step."""
        demands = self._demands(running)
        protected = self._protected(demands)
        self._set_allowances(plan, protected)
        if protected and len(demands) > 1:
            self._shared_until_step = plan.step + _SHARED_STEPS
        elif plan.step < self._shared_until_step:
            plan.budget_fraction = _SHARED_FRACTION
        if next_flow and self._is_express(plan, next_flow):
            plan.budget_fraction = 1
            self._make_way(plan, demands, next_flow.tenant)
        skipping: set[Sequence] = set()
        prefilling = [tenant for tenant, demand in demands.items() if demand.is_prefilling]
        for tenant, demand in demands.items():
            allowance = plan.allowance(tenant)
            is_split = demand.has_prefill and allowance.is_paced
            limit = allowance.limit / 2 if is_split else allowance.limit
            if others := [other.live_weight for other in prefilling if other is not tenant]:
                share = tenant.live_weight / (tenant.live_weight + max(others))
                limit = min(limit, share * plan.budget_fraction * plan.budget_tokens)
            if demand.decode_cost <= limit:
                plan.spend(tenant, demand.decode_cost)
            else:
                skipping.update(_take_turns(plan, tenant, demand, limit))
        return skipping

    def pace_together(self, plan: PartialPlan, running: Collection[Sequence]) -> set[Sequence]:
        """As `pace`, for a plan whose tenants have no allowances, and share its budget in the order given."""
        skipping = set()
        for sequence in running:
            if sequence.is_decoding:
                cost = self.decode_cost(sequence)
                if plan.cost and plan.cost + cost > plan.budget_tokens:
                    skipping.add(sequence)
                else:
                    plan.spend(sequence.flow.tenant, cost)
        return skipping

    def settle(self, plan: PartialPlan, max_debt: int) -> None:
        """Updates the debts for a live plan to which nothing more will be added."""
        debts = {}
        for tenant in self._debts.keys() | plan.allowances.keys():
            allowance = plan.allowance(tenant)
            debt = self._debts.get(tenant, 0) + allowance.spent - allowance.rate
            if debt > 0:
                debts[tenant] = debt if allowance.is_paced else min(debt, max_debt)
        self._debts = debts

    def charge_start(self, plan: PartialPlan, tenant: Tenant) -> None:
        """A request that starts will end too, and the gateway's work for that takes the GIL and a core."""
        plan.allowance(tenant).spent += self._cost_model.cost_of(_REQUEST_S)

    def is_saving_up(self, plan: PartialPlan, sequence: Sequence) -> bool:
        """Whether a tenant's only prompt waits for a full burst, as reading its context takes most of the steady rate.

        It would otherwise pay that in nearly every step, for a token or two.
        """
        allowance = plan.allowance(sequence.flow.tenant)
        if not (allowance.is_paced and _is_lone(sequence.flow.tenant)):
            return False
        least_cost = self._cost_model.prefill_cost(sequence.kv.computed_tokens, 1, 1 if sequence.is_scoring else 0)
        return least_cost > allowance.rate / 2 and allowance.limit < _MAX_LONE_BURST * allowance.rate

    def decode_cost(self, sequence: Sequence) -> float:
        cost = self._cost_model.decode_cost(sequence.context_tokens, sequence.grammar_s + sequence.processor_s)
        return cost + self._cost_model.adapter_cost(sequence.adapter_share) if sequence.adapter else cost

    def _demands(self, running: Collection[Sequence]) -> dict[Tenant, _Demand]:
        demands: dict[Tenant, _Demand] = {}
        for sequence in running:
            tenant = sequence.flow.tenant
            if (demand := demands.get(tenant)) is None:
                demand = demands[tenant] = _Demand({}, has_prefill=tenant.live_waiting > 0)
            if sequence.is_decoding:
                cost = self.decode_cost(sequence)
                demand.decodes[sequence] = cost
                demand.decode_cost += cost
            else:
                demand.has_prefill = True
                demand.is_prefilling = True
        return demands

    def _protected(self, demands: dict[Tenant, _Demand]) -> dict[Tenant, float]:
        """The lightest tenant that only decodes, and each further one that adds little to those before it."""
        protected: dict[Tenant, float] = {}
        step_cost = self._cost_model.step_cost
        decoding = [(tenant, demand.decode_cost) for tenant, demand in demands.items() if not demand.has_prefill]
        for tenant, cost in sorted(decoding, key=lambda item: item[1]) if step_cost else ():
            if protected and cost > self._fraction * step_cost:
                break
            protected[tenant] = cost
            step_cost += cost
        return protected

    def _set_allowances(self, plan: PartialPlan, protected: dict[Tenant, float]) -> None:
        budget = plan.budget_tokens
        own_rate = self._fraction * self._cost_model.step_cost
        if not protected:
            plan.new_allowance = lambda tenant: Allowance(budget, own_rate)
            return
        # Nobody gets less than a protected tenant itself takes.
        rate = max(own_rate + self._fraction * sum(protected.values()), *protected.values())
        weight = max(tenant.live_weight for tenant in protected)

        def within_budget(limit: float, rate: float) -> Allowance:
            return Allowance(min(limit, budget), rate, is_paced=limit < budget)

        def new_allowance(tenant: Tenant) -> Allowance:
            if tenant in protected:
                return within_budget(budget if len(protected) == 1 else rate, own_rate)
            weighted = rate * max(1, tenant.live_weight / weight)
            burst = _MAX_LONE_BURST if _is_lone(tenant) else _MAX_BURST
            return within_budget(min(burst * weighted, weighted + budget - self._debts.get(tenant, 0)), weighted)

        plan.new_allowance = new_allowance

    def _is_express(self, plan: PartialPlan, flow: Flow[Sequence]) -> bool:
        """Whether the flow has new prompts that two steps could finish. At most every other step is kept for those."""
        _, arrival = flow.waiting[0].queue_key
        if arrival <= self._last_express_arrival or plan.step == self._last_express_step + 1:
            return False
        allowance = plan.allowance(flow.tenant)
        if flow.waiting[0].has_run or flow.waiting_tokens > allowance.limit * (1 if allowance.is_paced else 2):
            return False
        self._last_express_arrival = arrival
        return True

    def _make_way(self, plan: PartialPlan, demands: dict[Tenant, _Demand], newcomer: Tenant) -> None:
        """Tenants whose decodes would much lengthen the newcomer's first step sit that step out."""
        own_cost = demands[newcomer].decode_cost if newcomer in demands else 0
        step_cost = self._cost_model.step_cost
        for tenant, demand in demands.items():
            is_wide = step_cost and demand.decode_cost > own_cost + self._fraction * (step_cost + own_cost)
            if is_wide and tenant.live_weight <= newcomer.live_weight:
                plan.allowances[tenant] = Allowance(0, 0, is_paced=True)
                self._last_express_step = plan.step


def _is_lone(tenant: Tenant) -> bool:
    return sum(flow.open_requests for flow in tenant.live_flows) == 1


def _take_turns(plan: PartialPlan, tenant: Tenant, demand: _Demand, limit: float) -> list[Sequence]:
    """Returns the decodes that do not fit. The first may pass the limit, as it cannot be divided."""
    in_turn = sorted(demand.decodes, key=lambda sequence: sequence.last_step)
    spent = 0.0
    for index, sequence in enumerate(in_turn):
        cost = demand.decodes[sequence]
        if limit <= 0 or (index and spent + cost > limit):
            break
        spent += cost
    else:
        index = len(in_turn)
    plan.spend(tenant, spent)
    return in_turn[index:]
