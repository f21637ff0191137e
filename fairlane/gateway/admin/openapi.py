"""GET /admin/openapi.json. The public description names no admin route, so they have one of their own."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.gateway.account.key_fields import KeyFields, Rotation
from fairlane.gateway.admin.aliases import NewAlias
from fairlane.gateway.admin.keys import NewAdminKey
from fairlane.gateway.admin.payments import NewCorrection, NewCredit
from fairlane.gateway.admin.profile import ProfileRequest
from fairlane.gateway.admin.settings import SETTINGS_PATH, SettingsChange
from fairlane.gateway.admin.webhooks import NewWebhook
from fairlane.gateway.http.routing import Guard, GuardedRoute, guarded_route
from fairlane.gateway.openapi import describe

_TENANT = "/admin/tenants/{tenant_id}"
_READ_FIELD_BY_FIELD = (
    "/admin/tenants",
    _TENANT,
    "/admin/plans",
    "/admin/plans/{plan_id}",
    "/admin/prices",
    "/admin/models",
)
_JSON_BODIES: dict[str, Any] = {
    **dict.fromkeys(_READ_FIELD_BY_FIELD, dict[str, Any]),
    f"{_TENANT}/keys": KeyFields,
    f"{_TENANT}/keys/{{key_id}}": KeyFields,
    f"{_TENANT}/keys/{{key_id}}/rotate": Rotation,
    f"{_TENANT}/credits": NewCredit,
    f"{_TENANT}/corrections": NewCorrection,
    "/admin/aliases/{name:path}": NewAlias,
    "/admin/keys": NewAdminKey,
    "/admin/webhooks": NewWebhook,
    "/admin/profile": ProfileRequest,
    SETTINGS_PATH: SettingsChange,
}
_RESPONSES = {
    "2XX": {"description": "The reply."},
    "default": {"description": "An error, whose `error.message` names the cause."},
}


def admin_description_route(admin_routes: Sequence[Route], guard: Guard) -> Route:
    @cache
    def encoded() -> bytes:
        routes = [route for route in admin_routes if isinstance(route, GuardedRoute)]  # and not the console's files
        return msgspec.json.encode(describe(routes, _JSON_BODIES, {}, _RESPONSES) | {"security": [{"bearer": []}]})

    async def openapi(request: Request) -> Response:
        return Response(encoded(), media_type="application/json")

    return guarded_route(guard, "/admin/openapi.json", GET=openapi)
