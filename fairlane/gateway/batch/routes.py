"""The routes of files and batches, each behind a tenant's key."""

from collections.abc import Awaitable, Callable, Sequence

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.gateway.batch import batch_routes, file_routes
from fairlane.gateway.services import Services, services_of
from fairlane.gateway.usage import check_query

Handler = Callable[[Request, Services, str], Awaitable[Response]]  # takes the tenant's id


def _route(path: str, query: Sequence[str] = (), **handlers: Handler) -> Route:
    async def endpoint(request: Request) -> Response:
        services = services_of(request)
        _, tenant = await services.authenticate(request)
        check_query(request, query)
        return await handlers["GET" if request.method == "HEAD" else request.method](request, services, tenant.id)

    return Route(f"/v1{path}", endpoint, methods=list(handlers))


ROUTES = [
    _route("/files", ("purpose", "limit", "order", "after"), POST=file_routes.create, GET=file_routes.list_all),
    _route("/files/{file_id}", GET=file_routes.get, DELETE=file_routes.delete),
    _route("/files/{file_id}/content", GET=file_routes.content),
    _route("/batches", ("limit", "after"), POST=batch_routes.create, GET=batch_routes.list_all),
    _route("/batches/{batch_id}", GET=batch_routes.get),
    _route("/batches/{batch_id}/cancel", POST=batch_routes.cancel),
]
