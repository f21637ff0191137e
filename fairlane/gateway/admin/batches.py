"""An admin's view of tenants' batches."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.batches.steps import Steps
from fairlane.gateway.admin.lookup import account_in_path
from fairlane.gateway.auth import actor_of
from fairlane.gateway.batch.batch_routes import BatchRoutes
from fairlane.gateway.http.responses import json_response
from fairlane.gateway.http.routing import Guard, guarded_route, query_limit
from fairlane.tenancy.directory import Directory

_QUEUE = "/admin"  # of the threads that read files; no tenant has this name


@dataclass(frozen=True)
class AdminBatchRoutes:
    directory: Directory
    batches: BatchRoutes

    def routes(self, guard: Guard) -> list[Route]:
        route = partial(guarded_route, guard)
        return [
            route("/admin/batches", ("limit", "after"), GET=self._list_unfinished),
            route("/admin/tenants/{tenant_id}/batches", ("limit", "after"), GET=self._list),
            route("/admin/tenants/{tenant_id}/batches/{batch_id}/cancel", POST=self._cancel),
        ]

    async def _list_unfinished(self, request: Request) -> Response:
        """Of every tenant, oldest first."""
        limit = query_limit(request, default=20, maximum=100)
        after = request.query_params.get("after", "")
        folder = self.batches.storage.folder

        def find() -> Steps[dict[str, Any]]:
            found = sorted((batch_id, tenant_id) for tenant_id, batch_id in folder.open_batches() if batch_id > after)
            rows = []
            for batch_id, tenant_id in found[:limit]:
                yield
                if job := folder.job(tenant_id, batch_id):
                    rows.append({"tenant": tenant_id} | msgspec.to_builtins(job.batch))
            last_id = found[:limit][-1][0] if found else ""
            return {"object": "list", "data": rows, "last_id": last_id, "has_more": len(found) > limit}

        return json_response(await self.batches.storage.run_steps(_QUEUE, find()))

    async def _list(self, request: Request) -> Response:
        return await self.batches.list_for(request, (await account_in_path(request, self.directory)).tenant.id)

    async def _cancel(self, request: Request) -> Response:
        tenant_id = (await account_in_path(request, self.directory)).tenant.id
        response = await self.batches.cancel_for(request, tenant_id)
        details = {"batch_id": request.path_params["batch_id"]}
        await self.directory.record("batch.cancel", tenant_id, details, actor_of(request))
        return response
