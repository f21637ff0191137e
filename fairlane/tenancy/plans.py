"""Plans: settings that many tenants share. stores/redis/meter.lua applies them to limits in the same way.

A setting is named by its field, or as `limits.NAME`. A tenant takes each from its plan, unless it has set its own.
"""

import time
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import asdict, replace

from fairlane.prices import PriceTable, TierPrices
from fairlane.tenancy.documents import Documents, differences, encode
from fairlane.tenancy.records import Actor, Tenant
from fairlane.tenancy.store_api import PLAN, Change

LIMIT_PREFIX = "limits."

_NOT_SETTINGS = (
    "id",
    "created_at",
    "deleted",
    "name",
    "plan",
    "overrides",
    "prices",
    "model_prices",
    "limits",
    "past_billing_days",
)
_BLANK = Tenant("", 0)


class Plan(Struct, frozen=True):
    id: str
    created_at: int
    updated_at: float = 0
    name: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    prices: TierPrices = field(default_factory=dict)
    model_prices: PriceTable = field(default_factory=dict)
    deleted: bool = False  # the document stays, for a tenant that a restore puts back on it
    past_billing_days: list[tuple[int, int | None]] = field(default_factory=list)  # as a tenant's


def settings_of(tenant: Tenant) -> dict[str, Any]:
    limits = {LIMIT_PREFIX + name: limit for name, limit in asdict(tenant.limits).items()}
    return {name: value for name, value in asdict(tenant).items() if name not in _NOT_SETTINGS} | limits


DEFAULT_SETTINGS = settings_of(_BLANK)


def overrides_of(tenant: Tenant) -> list[str]:
    """Of a tenant that has no list of them, the settings that differ from the defaults."""
    if tenant.overrides is not None:
        return tenant.overrides
    return [name for name, value in settings_of(tenant).items() if value != DEFAULT_SETTINGS[name]]


def on_plan(tenant: Tenant, plan: Plan | None) -> Tenant:
    """The tenant with the settings that are in force. A plan never lifts a suspension."""
    if plan is None:
        return tenant
    overrides = overrides_of(tenant)
    inherited = {name: value for name, value in plan.settings.items() if name not in overrides}
    limits = {name.removeprefix(LIMIT_PREFIX): inherited.pop(name) for name in list(inherited) if "." in name}
    inherited["suspended"] = tenant.suspended or inherited.get("suspended", False)
    return replace(tenant, **inherited, limits=replace(tenant.limits, **limits))


class Plans(Documents):
    async def get(self, plan_id: str) -> Plan | None:
        _, plan = await self._read(PLAN, plan_id, Plan)
        return None if plan is None or plan.deleted else plan

    async def by_id(self) -> dict[str, Plan]:
        """Includes deleted plans."""
        return {plan.id: plan for plan in sorted(await self._scan(PLAN, Plan), key=lambda plan: plan.id)}

    async def add(self, plan: Plan, by: Actor) -> bool:
        """False if the id is taken."""
        body, old = await self._read(PLAN, plan.id, Plan)
        change = Change(PLAN, plan.id, body, encode(replace(plan, updated_at=time.time())))
        return (old is None or old.deleted) and await self._write("plan.create", None, _audited(plan), by, change)

    async def change(self, plan_id: str, change: Callable[[Plan], Plan], by: Actor) -> Plan | None:
        """None if there is no such plan. `change` is called again if another writer got there first."""
        while True:
            body, old = await self._read(PLAN, plan_id, Plan)
            if old is None or old.deleted:
                return None
            new = change(old)
            if new.settings.get("billing_day") != (day := old.settings.get("billing_day")):
                new = replace(new, past_billing_days=[*old.past_billing_days, (int(1000 * time.time()), day)])
            details = {"id": plan_id} | differences(_audited(old), _audited(new))
            swap = Change(PLAN, plan_id, body, encode(replace(new, updated_at=time.time())))
            if new == old or await self._write(
                "plan.delete" if new.deleted else "plan.update", None, details, by, swap
            ):
                return new


def _audited(plan: Plan) -> dict[str, Any]:
    prices = msgspec.to_builtins({"prices": plan.prices, "model_prices": plan.model_prices})
    return {"id": plan.id, "name": plan.name, **plan.settings, **prices}
