"""An admin's view of a tenant's adapters."""

from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.gateway.adapters.access import EVERY_ADAPTER
from fairlane.gateway.adapters.routes import LIST_PARAMETERS, AdapterRoutes
from fairlane.gateway.admin.lookup import account_in_path
from fairlane.gateway.http.routing import Guard, guarded_route
from fairlane.tenancy.directory import Directory


@dataclass(frozen=True)
class AdminAdapterRoutes:
    directory: Directory
    adapters: AdapterRoutes

    def routes(self, guard: Guard) -> list[Route]:
        return [
            guarded_route(guard, "/admin/tenants/{tenant_id}/adapters", LIST_PARAMETERS, GET=self._list),
            guarded_route(guard, "/admin/tenants/{tenant_id}/adapters/{name}", DELETE=self._delete),
        ]

    async def _list(self, request: Request) -> Response:
        account = await account_in_path(request, self.directory)
        return await self.adapters.list_for(request, account.tenant.id, EVERY_ADAPTER)

    async def _delete(self, request: Request) -> Response:
        account = await account_in_path(request, self.directory)
        return await self.adapters.delete_for(request, account.tenant.id, EVERY_ADAPTER)
