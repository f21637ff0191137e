"""Creating, finding, changing and deleting tenants."""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.config import Settings
from fairlane.gateway.account.statements import used_document
from fairlane.gateway.account.tables import MAX_PAGE_ROWS
from fairlane.gateway.admin.lookup import tenant_not_found
from fairlane.gateway.admin.tenant_fields import new_id, patched, tenant_document
from fairlane.gateway.auth import actor_of
from fairlane.gateway.batch.storage import BatchStorage
from fairlane.gateway.errors import GatewayError, invalid, shorten
from fairlane.gateway.http.body import BodyReader
from fairlane.gateway.http.responses import json_response
from fairlane.gateway.http.routing import Guard, guarded_route, query_choice, query_limit
from fairlane.gateway.observability.refusals import Refused
from fairlane.gateway.pipeline.pipeline import Pipeline
from fairlane.gateway.replica_registry import ReplicaRegistry
from fairlane.tenancy.billing_months import with_past_days
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.plans import Plan, Plans
from fairlane.tenancy.records import Tenant
from fairlane.tenancy.store_api import MeterStore
from fairlane.tenancy.store_factory import new_tenant

_LIST_PARAMETERS = ("deleted", "used", "search", "plan", "refused", "after", "limit")


@dataclass(frozen=True, kw_only=True)
class TenantRoutes:
    settings: Settings
    bodies: BodyReader
    directory: Directory
    plans: Plans
    meter: MeterStore
    registry: ReplicaRegistry
    pipeline: Pipeline
    storage: BatchStorage

    def routes(self, guard: Guard) -> list[Route]:
        route = partial(guarded_route, guard)
        return [
            route("/admin/tenants", _LIST_PARAMETERS, POST=self._create, GET=self._list),
            route(
                "/admin/tenants/{tenant_id}",
                ("deleted", "used"),
                GET=self._get,
                PATCH=self._update,
                DELETE=self._delete,
            ),
        ]

    async def _create(self, request: Request) -> Response:
        fields = await self.bodies.read_object(request)
        tenant = patched(new_tenant(new_id(fields), self.settings), fields)
        plans = await self.plans.by_id()
        _require_plan(tenant.plan, plans)
        if not await self.directory.add_tenant(tenant, actor_of(request)):
            message = f"The id {tenant.id!r} is taken, by an existing tenant or a deleted one. Choose another."
            raise GatewayError(409, message, param="id", code="tenant_exists", retryable=False)
        return json_response(await self._document(tenant, plans), 201)

    async def _list(self, request: Request) -> Response:
        """Without a limit, all of them."""
        query = request.query_params
        limit = query_limit(request, 1, MAX_PAGE_ROWS) if "limit" in query else None
        with_deleted, with_usage, only_refused = (_is_set(request, name) for name in ("deleted", "used", "refused"))
        search = query.get("search", "").strip().casefold()
        plans = await self.plans.by_id()
        _require_plan(query.get("plan"), plans)
        refusals = await self.registry.refusals() if with_usage or only_refused else {}

        def is_wanted(tenant: Tenant) -> bool:
            return (
                (with_deleted or not tenant.deleted)
                and query.get("plan") in (None, tenant.plan)
                and search in f"{tenant.id}\n{tenant.name or ''}".casefold()
            )

        page: dict[str, Any] = {"object": "list", "data": [], "next": None, "has_more": False}
        async for tenant in self.directory.tenants_after(query.get("after", ""), refusals if only_refused else None):
            if not is_wanted(tenant):
                continue
            if len(page["data"]) == limit:
                page["has_more"] = True
                break
            document = await self._document(tenant, plans, refusals if with_usage else None)
            page["data"].append(msgspec.Raw(msgspec.json.encode(document)))
            page["next"] = tenant.id
            await asyncio.sleep(0)  # a meter in memory answers without letting other tasks run
        return json_response(page)

    async def _get(self, request: Request) -> Response:
        tenant = await self.directory.tenant(tenant_id := request.path_params["tenant_id"])
        if tenant is None or (tenant.deleted and not _is_set(request, "deleted")):
            raise tenant_not_found(tenant_id)
        refusals = await self.registry.refusals() if _is_set(request, "used") else None
        return json_response(await self._document(tenant, await self.plans.by_id(), refusals))

    async def _update(self, request: Request) -> Response:
        tenant_id = request.path_params["tenant_id"]
        fields = await self.bodies.read_object(request)
        plans = await self.plans.by_id()

        def change(old: Tenant) -> Tenant:
            old_plan = plans.get(old.plan or "")
            new = with_past_days(old, old_plan, patched(old, fields, old_plan))
            if new.plan != old.plan:
                _require_plan(new.plan, plans)
            return new

        if not (tenant := await self.directory.change_tenant(tenant_id, change, actor_of(request))):
            raise tenant_not_found(tenant_id)
        document = await self._document(tenant, plans)
        self.pipeline.engine_client.engine.set_weight(tenant_id, document["weight"])
        return json_response(document)

    async def _delete(self, request: Request) -> Response:
        tenant_id = request.path_params["tenant_id"]
        if not await self.directory.change_tenant(tenant_id, lambda old: replace(old, deleted=True), actor_of(request)):
            raise tenant_not_found(tenant_id)
        self.pipeline.forget(tenant_id)
        await self.storage.run(tenant_id, self.storage.folder.delete_tenant, tenant_id)
        return json_response({"id": tenant_id, "deleted": True})

    async def _document(
        self, tenant: Tenant, plans: dict[str, Plan], refusals: dict[str, Refused] | None = None
    ) -> dict[str, Any]:
        """With `refusals`, it also has the tenant's present use."""
        document = tenant_document(tenant, plans.get(tenant.plan or ""))
        if refusals is None:
            return document
        used = used_document(await self.meter.limit_status(tenant.id))
        return document | {"used": used, "refused": refusals.get(tenant.id)}


def _is_set(request: Request, name: str) -> bool:
    return query_choice(request, name, ("false", "true")) == "true"


def _require_plan(plan_id: str | None, plans: dict[str, Plan]) -> None:
    if plan_id is not None and (plan_id not in plans or plans[plan_id].deleted):
        raise invalid("plan", f"There is no plan {shorten(plan_id)!r}.")
