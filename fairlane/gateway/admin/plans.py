"""Plans, and the server's price list."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.engine_api import TIERS
from fairlane.gateway.admin.tenant_fields import MAX_PRICED_MODELS, merged_prices, new_id, patched_plan, plan_document
from fairlane.gateway.auth import actor_of
from fairlane.gateway.errors import GatewayError, invalid, shorten
from fairlane.gateway.http.body import BodyReader
from fairlane.gateway.http.responses import json_response
from fairlane.gateway.http.routing import Guard, guarded_route
from fairlane.gateway.validation import Strict, convert
from fairlane.prices import EVERY_MODEL, TOKEN_KINDS, PriceTable, plain_prices
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.plans import Plan, Plans
from fairlane.tenancy.pricing import PriceList, Pricing


class _Prices(Strict):
    prices: PriceTable


@dataclass(frozen=True)
class PlanRoutes:
    bodies: BodyReader
    directory: Directory
    plans: Plans
    price_list: PriceList

    def routes(self, guard: Guard) -> list[Route]:
        route = partial(guarded_route, guard)
        return [
            route("/admin/plans", POST=self._create, GET=self._list),
            route("/admin/plans/{plan_id}", GET=self._get, PATCH=self._update, DELETE=self._delete),
            route("/admin/prices", GET=self._get_prices, PUT=self._set_prices, PATCH=self._set_prices),
        ]

    async def _create(self, request: Request) -> Response:
        fields = await self.bodies.read_object(request)
        plan = patched_plan(Plan(new_id(fields), int(time.time())), fields)
        if not await self.plans.add(plan, actor_of(request)):
            message = f"There is a plan {plan.id!r} already. Change it, or choose another id."
            raise GatewayError(409, message, param="id", code="plan_exists", retryable=False)
        return json_response(plan_document(plan), 201)

    async def _list(self, request: Request) -> Response:
        plans = (await self.plans.by_id()).values()
        return json_response({"object": "list", "data": [plan_document(plan) for plan in plans if not plan.deleted]})

    async def _get(self, request: Request) -> Response:
        return json_response(plan_document(_found(request, await self.plans.get(request.path_params["plan_id"]))))

    async def _update(self, request: Request) -> Response:
        change = partial(patched_plan, fields=await self.bodies.read_object(request))
        plan = await self.plans.change(request.path_params["plan_id"], change, actor_of(request))
        return json_response(plan_document(_found(request, plan)))

    async def _delete(self, request: Request) -> Response:
        plan_id = request.path_params["plan_id"]
        async for tenant in self.directory.tenants_after(""):
            if tenant.plan == plan_id and not tenant.deleted:
                message = f"The tenant {tenant.id!r} is on this plan. Move every tenant off it first."
                raise GatewayError(409, message, code="plan_in_use", retryable=False)
        _found(request, await self.plans.change(plan_id, lambda old: replace(old, deleted=True), actor_of(request)))
        return json_response({"id": plan_id, "deleted": True})

    async def _get_prices(self, request: Request) -> Response:
        return _prices_response(await self.price_list.get())

    async def _set_prices(self, request: Request) -> Response:
        fields = await self.bodies.read_object(request)

        def change(old: Pricing) -> Pricing:
            if fields.get("currency", old.currency) != old.currency:
                raise invalid("currency", f"The currency is {old.currency}. Only --currency changes it.")
            table = merged_prices(msgspec.to_builtins(old.prices), _by_model(fields), "prices")
            prices = convert({"prices": table}, _Prices).prices
            if len(prices) > MAX_PRICED_MODELS:
                raise invalid("prices", f"prices may name {MAX_PRICED_MODELS} models at most.")
            return replace(old, prices=prices)

        return _prices_response(await self.price_list.change(change, actor_of(request)))


def _found(request: Request, plan: Plan | None) -> Plan:
    if plan is None:
        raise GatewayError(404, f"There is no plan {shorten(request.path_params['plan_id'])!r}.", code="plan_not_found")
    return plan


def _prices_response(pricing: Pricing) -> Response:
    return json_response({"currency": pricing.currency, "prices": plain_prices(pricing.prices)})


def _by_model(fields: dict[str, Any]) -> Any:
    """The table may come bare or as `prices`. One by tier alone, as --prices takes it, is for every model."""
    table = fields.get("prices", {name: value for name, value in fields.items() if name != "currency"})
    if not isinstance(table, dict):
        raise invalid("prices", "prices must be an object, by model and then by tier.")
    is_by_tier = all(
        name in TIERS and (value is None or (isinstance(value, dict) and value.keys() <= set(TOKEN_KINDS)))
        for name, value in table.items()
    )
    return {EVERY_MODEL: table} if is_by_tier else table
