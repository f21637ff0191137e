"""`/v1/adapters`, and the same list and deletion for an admin."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane import disk
from fairlane.batches.adapters import DamagedAdapter, StoredAdapter, TenantAdapters
from fairlane.batches.steps import Steps
from fairlane.gateway.adapters.access import AdapterAccess, access_of
from fairlane.gateway.adapters.base_models import BaseModel, BaseModels
from fairlane.gateway.adapters.source import unavailable
from fairlane.gateway.adapters.upload import AdapterUploads
from fairlane.gateway.auth import actor_of, caller_of
from fairlane.gateway.errors import GatewayError, shorten
from fairlane.gateway.http.responses import json_response
from fairlane.gateway.http.routing import Guard, guarded_route, query_limit
from fairlane.gateway.pipeline.catalogue import Catalogue
from fairlane.gateway.storage import Storage
from fairlane.tenancy.adapter_names import AdapterNames

LIST_PARAMETERS = ("limit", "after")

_DAMAGED = "Its file is missing or damaged. Upload it again."


@dataclass(frozen=True)
class AdapterRoutes:
    storage: Storage
    names: AdapterNames
    catalogue: Catalogue
    bases: BaseModels
    uploads: AdapterUploads

    def routes(self, guard: Guard) -> list[Route]:
        return [
            guarded_route(guard, "/v1/adapters", LIST_PARAMETERS, POST=self._create, GET=self._list),
            guarded_route(guard, "/v1/adapters/{name}", GET=self._get, DELETE=self._delete),
        ]

    async def list_for(self, request: Request, tenant_id: str, access: AdapterAccess) -> Response:
        """By name. The adapter that `after` names may have been deleted since."""
        limit = query_limit(request, default=100, maximum=1000)
        after = request.query_params.get("after", "")
        adapters = self.storage.folder.adapters(tenant_id)
        bases = self._bases()

        def read_page() -> Steps[dict[str, Any]]:
            names = adapters.names()
            documents = []
            for name in names[bisect_right(names, after) :]:
                yield
                if document := _read_document(adapters, name, bases, access):
                    documents.append(document)
                if len(documents) > limit:
                    break
            page = documents[:limit]
            ends = {"first_id": page[0]["id"] if page else "", "last_id": page[-1]["id"] if page else ""}
            return {"object": "list", "data": page, **ends, "has_more": len(documents) > limit}

        return json_response(await self.storage.run_steps(tenant_id, read_page()))

    async def delete_for(self, request: Request, tenant_id: str, access: AdapterAccess) -> Response:
        """The name goes first, so a crash leaves an adapter that works and can be deleted again."""
        name = request.path_params["name"]
        adapters = self.storage.folder.adapters(tenant_id)
        if not (await self.storage.run(tenant_id, adapters.has, name) or await self.names.has(tenant_id, name)):
            raise _not_found(name)
        if not access.allows(name, await self.storage.run(tenant_id, adapters.get_if_whole, name)):
            raise _not_found(name)
        await self.names.remove(tenant_id, name, actor_of(request))
        await self.storage.run(tenant_id, adapters.delete, name)
        return json_response({"id": name, "object": "adapter", "name": name, "deleted": True})

    async def _create(self, request: Request) -> Response:
        adapter = await self.uploads.receive(request)
        return json_response(_document(adapter.name, adapter, None))

    async def _list(self, request: Request) -> Response:
        return await self.list_for(request, caller_of(request).tenant.id, access_of(request))

    async def _get(self, request: Request) -> Response:
        tenant_id = caller_of(request).tenant.id
        name = request.path_params["name"]
        adapters = self.storage.folder.adapters(tenant_id)
        access = access_of(request)
        if document := await self.storage.run(tenant_id, _read_document, adapters, name, self._bases(), access):
            return json_response(document)
        if access.allows(name, None) and await self.names.has(tenant_id, name):
            raise unavailable(name)
        raise _not_found(name)

    async def _delete(self, request: Request) -> Response:
        return await self.delete_for(request, caller_of(request).tenant.id, access_of(request))

    def _bases(self) -> dict[str, BaseModel]:
        """For a thread, which may not read the catalogue."""
        return {name: self.bases.of(model) for name, model in self.catalogue.models.items()}


def _read_document(
    adapters: TenantAdapters, name: str, bases: Mapping[str, BaseModel], access: AdapterAccess
) -> dict[str, Any] | None:
    """None also for an adapter that the caller may not see."""
    adapter = None
    try:
        if not ((adapter := adapters.get(name)) and access.allows(name, adapter)):
            return None
        weights = adapters.weights_path(adapter)
        if disk.size_of(weights) != adapter.size_bytes:
            return _document(name, adapter, _DAMAGED)
        if adapter.model not in bases:
            return _document(name, adapter, "Its base model is not loaded.")
        return _document(name, adapter, bases[adapter.model].problem_with(adapter, weights))
    except DamagedAdapter:
        return _document(name, adapter, _DAMAGED) if access.allows(name, adapter) else None


def _document(name: str, adapter: StoredAdapter | None, problem: str | None) -> dict[str, Any]:
    """An adapter whose record is damaged is still listed, as it still takes a place."""
    return {
        "id": name,
        "object": "adapter",
        "name": name,
        "model": adapter and adapter.model,
        "rank": adapter and adapter.rank,
        "bytes": adapter and adapter.size_bytes,
        "created_at": adapter and adapter.created_at,
        "status": "unavailable" if problem else "ready",
        "status_details": problem,
    }


def _not_found(name: str) -> GatewayError:
    return GatewayError(404, f"There is no adapter {shorten(name)!r}.", code="adapter_not_found")
