"""The admin routes: tenants, keys, usage and status."""

import hashlib
import re
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane import __version__
from fairlane.gateway.body import convert, read_object
from fairlane.gateway.errors import ApiError, invalid, json_response, refuse_query, shorten, unsupported
from fairlane.gateway.services import Services, services_of
from fairlane.gateway.wire import Strict
from fairlane.tenancy.records import Key, Tenant, new_key

_SLUG = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_LAST_SECOND = 253_402_300_799  # of the year 9999


class _NewTenant(Strict):
    id: str
    weight: float = 1
    max_service_tier: Literal["priority", "fast", "default", "flex"] = "default"
    limits: dict[str, Any] = msgspec.field(default_factory=dict)


class _NewKey(Strict):
    name: Annotated[str, msgspec.Meta(max_length=256)] | None = None
    expires_at: Annotated[int, msgspec.Meta(le=_LAST_SECOND)] | None = None


async def _create_tenant(request: Request, services: Services) -> Response:
    body = convert(await read_object(request, services.settings), _NewTenant)
    if not _SLUG.fullmatch(body.id):
        raise invalid(
            "id", "id must be 1 to 64 letters, digits, hyphens or underscores, starting with a letter or digit"
        )
    asked = [f"limits.{shorten(name)}" for name, limit in body.limits.items() if limit is not None]
    asked += ["weight"] * (body.weight != 1) + ["max_service_tier"] * (body.max_service_tier != "default")
    if asked:
        raise unsupported(asked[0], "this version would not enforce it, so leave it out")
    tenant = Tenant(body.id, int(time.time()))
    if not await services.store.add_tenant(tenant):
        message = f"The tenant {body.id!r} already exists"
        raise ApiError(409, message, param="id", code="tenant_exists", headers={"x-should-retry": "false"})
    return json_response(_show_tenant(tenant), 201)


async def _list_tenants(request: Request, services: Services) -> Response:
    return json_response({"object": "list", "data": list(map(_show_tenant, await services.store.tenants()))})


async def _get_tenant(request: Request, services: Services) -> Response:
    return json_response(_show_tenant(await _named_tenant(request, services)))


async def _create_key(request: Request, services: Services) -> Response:
    tenant = await _named_tenant(request, services)
    body = convert(await read_object(request, services.settings), _NewKey)
    if body.expires_at is not None and body.expires_at <= time.time():
        raise invalid("expires_at", "expires_at must be a Unix time, in seconds, that is in the future")
    key, secret = new_key(tenant.id, body.name, body.expires_at)
    await services.store.add_key(key)
    return json_response(_show_key(key) | {"key": secret}, 201, {"cache-control": "no-store"})


async def _list_keys(request: Request, services: Services) -> Response:
    keys = await services.store.keys((await _named_tenant(request, services)).id)
    return json_response({"object": "list", "data": list(map(_show_key, keys))})


async def _revoke_key(request: Request, services: Services) -> Response:
    tenant, key_id = await _named_tenant(request, services), request.path_params["key_id"]
    if not await services.store.revoke_key(tenant.id, key_id):
        raise ApiError(404, f"The tenant {tenant.id!r} has no key with that id", code="key_not_found")
    return json_response({"id": key_id, "deleted": True})


async def _usage(request: Request, services: Services) -> Response:
    return json_response(await services.store.usage((await _named_tenant(request, services)).id))


async def _status(request: Request, services: Services) -> Response:
    settings = services.settings
    return json_response(
        {
            "version": __version__,
            "model": services.model.name,
            "backend": settings.backend,
            "kv_capacity_tokens": services.kv_capacity_tokens,
            "load": services.dispatcher.engine.load,
            "settings": settings,
            "settings_hash": hashlib.sha256(msgspec.json.encode(settings)).hexdigest()[:16],
        }
    )


async def _named_tenant(request: Request, services: Services) -> Tenant:
    tenant_id = request.path_params["tenant_id"]
    if tenant := await services.store.tenant(tenant_id):
        return tenant
    raise ApiError(404, f"There is no tenant {shorten(tenant_id)!r}", code="tenant_not_found")


def _show_tenant(tenant: Tenant) -> dict[str, Any]:
    return {"id": tenant.id, "created_at": tenant.created_at, "weight": 1, "max_service_tier": "default", "limits": {}}


def _show_key(key: Key) -> dict[str, Any]:
    return {"id": key.id, "name": key.name, "created_at": key.created_at, "expires_at": key.expires_at}


def _route(path: str, **handlers: Callable[[Request, Services], Awaitable[Response]]) -> Route:
    async def endpoint(request: Request) -> Response:
        services = services_of(request)
        services.require_admin(request)
        refuse_query(request)
        return await handlers["GET" if request.method == "HEAD" else request.method](request, services)

    return Route(f"/admin{path}", endpoint, methods=list(handlers))


ROUTES = [
    _route("/tenants", POST=_create_tenant, GET=_list_tenants),
    _route("/tenants/{tenant_id}", GET=_get_tenant),
    _route("/tenants/{tenant_id}/keys", POST=_create_key, GET=_list_keys),
    _route("/tenants/{tenant_id}/keys/{key_id}", DELETE=_revoke_key),
    _route("/tenants/{tenant_id}/usage", GET=_usage),
    _route("/status", GET=_status),
]
