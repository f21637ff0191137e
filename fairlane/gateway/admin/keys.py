"""Admin keys, and an admin's routes to tenants' keys."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.gateway.account.keys import NO_STORE, KeyHandler, KeyManager
from fairlane.gateway.admin.lookup import account_in_path
from fairlane.gateway.auth import Authenticator, actor_of, admin_of
from fairlane.gateway.errors import GatewayError
from fairlane.gateway.http.body import BodyReader
from fairlane.gateway.http.responses import json_response
from fairlane.gateway.http.routing import Handler, guarded_route
from fairlane.gateway.validation import Strict
from fairlane.tenancy.admin_keys import AdminKey, AdminKeys, Role
from fairlane.tenancy.directory import Directory


class NewAdminKey(Strict):
    name: Annotated[str, Meta(min_length=1, max_length=256)]
    role: Role


@dataclass(frozen=True)
class KeyRoutes:
    auth: Authenticator
    bodies: BodyReader
    directory: Directory
    admin_keys: AdminKeys
    tenant_keys: KeyManager

    def routes(self) -> list[Route]:
        operator = self.auth.admin_guard("operator")
        owner = self.auth.admin_guard("owner", "owner")
        return [
            *self.tenant_keys.routes(operator, "/admin/tenants/{tenant_id}/keys", self._for_tenant),
            guarded_route(operator, "/admin/key", GET=self._own),
            guarded_route(owner, "/admin/key/rotate", POST=self._rotate_root),
            guarded_route(owner, "/admin/keys", POST=self._create, GET=self._list),
            guarded_route(owner, "/admin/keys/{key_id}", DELETE=self._revoke),
        ]

    def _for_tenant(self, handle: KeyHandler) -> Handler:
        async def handler(request: Request) -> Response:
            return await handle(request, (await account_in_path(request, self.directory)).tenant.id, None)

        return handler

    async def _own(self, request: Request) -> Response:
        return json_response(_document(admin_of(request)))

    async def _create(self, request: Request) -> Response:
        body = await self.bodies.read_as(request, NewAdminKey)
        key, secret = await self.admin_keys.add(body.name, body.role, actor_of(request))
        return json_response(_document(key) | {"key": secret}, 201, NO_STORE)

    async def _list(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(_document, await self.admin_keys.named()))})

    async def _revoke(self, request: Request) -> Response:
        if not await self.admin_keys.revoke(key_id := request.path_params["key_id"], actor_of(request)):
            raise GatewayError(404, "There is no named admin key with that id.", code="key_not_found")
        return json_response({"id": key_id, "deleted": True})

    async def _rotate_root(self, request: Request) -> Response:
        keys = self.admin_keys
        if self.auth.fixed_admin_hash:
            message = "The admin key is set by FAIRLANE_ADMIN_KEY. Change that variable and restart the server."
        elif secret := await keys.replace_root(await keys.root_hash(), "admin_key.rotate", actor_of(request)):
            return json_response({"key": secret}, 201, NO_STORE)
        else:
            message = "Someone else rotated the admin key at the same moment."
        raise GatewayError(409, message, code="admin_key_conflict", retryable=False)


def _document(key: AdminKey) -> dict[str, Any]:
    return {name: getattr(key, name) for name in ("id", "name", "role", "last_chars", "created_at")}
