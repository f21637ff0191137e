"""Issuing, changing, rotating and revoking a tenant's keys: by an admin, or by one of the tenant's own keys."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.gateway.account.key_fields import Rotation, inherited_from, patched, require_future, require_within
from fairlane.gateway.account.tables import encoded
from fairlane.gateway.auth import actor_of
from fairlane.gateway.errors import GatewayError, forbidden, invalid
from fairlane.gateway.http.body import BodyReader
from fairlane.gateway.http.responses import json_response
from fairlane.gateway.http.routing import Guard, Handler, guarded_route, query_choice
from fairlane.gateway.pipeline.revocations import Revocations
from fairlane.gateway.validation import without_nulls
from fairlane.tenancy.directory import PLAIN_KEY, CannotRotate, Directory, KeySettings
from fairlane.tenancy.records import NO_LIMITS, Budget, Key
from fairlane.tenancy.reports import Row
from fairlane.tenancy.store_api import LedgerStore

NO_STORE = {"cache-control": "no-store"}
MAX_KEYS = 10_000  # that a tenant may have had, revoked ones included, and still make one itself
MAX_DAILY_UPDATES = 1000  # by one tenant on one replica, as each stays in the audit log
MAX_BUDGET_DEPTH = 4  # of keys with limits, each made by the one before

# It takes the tenant's id, and the tenant's key that is calling, or None for an admin.
KeyHandler = Callable[[Request, str, Key | None], Awaitable[Response]]


@dataclass(frozen=True)
class KeyManager:
    bodies: BodyReader
    directory: Directory
    ledger: LedgerStore
    revocations: Revocations
    _updates: dict[int, Counter[str]] = field(init=False, default_factory=dict)  # by tenant, for today alone

    def routes(self, guard: Guard, path: str, handler: Callable[[KeyHandler], Handler]) -> list[Route]:
        return [
            guarded_route(guard, path, ("revoked",), POST=handler(self._create), GET=handler(self._list)),
            guarded_route(guard, path + "/{key_id}", PATCH=handler(self._update), DELETE=handler(self._revoke)),
            guarded_route(guard, path + "/{key_id}/rotate", POST=handler(self._rotate)),
        ]

    async def document(self, key: Key) -> Row:
        return _document(key, await self.directory.budgets([key]))

    async def _list(self, request: Request, tenant_id: str, caller: Key | None) -> Response:
        keys = await self.directory.keys(tenant_id, query_choice(request, "revoked", ("false", "true")) == "true")
        budgets = await self.directory.budgets(keys)
        last_uses = {key_id: at_ms // 1000 for key_id, at_ms in (await self.ledger.last_uses(tenant_id)).items()}
        rows = (_document(key, budgets) | {"last_used_at": last_uses.get(key.id)} for key in keys)
        return json_response({"object": "list", "data": await encoded(rows)})

    async def _create(self, request: Request, tenant_id: str, caller: Key | None) -> Response:
        fields = without_nulls(await self.bodies.read_object(request))
        if caller:
            own = await self._settings_of(caller)
            require_within(settings := patched(inherited_from(own), fields), own)
            await self._require_room(tenant_id)
            if len(await self.directory.budget_chain(caller)) >= MAX_BUDGET_DEPTH:
                raise forbidden(
                    f"Keys with limits may be nested {MAX_BUDGET_DEPTH} deep. Use the key that made this one."
                )
        else:
            settings = patched(PLAIN_KEY, fields)
        key, secret = await self.directory.add_key(tenant_id, settings, actor_of(request), caller)
        return json_response(await self.document(key) | {"key": secret}, 201, NO_STORE)

    async def _update(self, request: Request, tenant_id: str, caller: Key | None) -> Response:
        fields = await self.bodies.read_object(request)
        target = await self._target(request, tenant_id, caller)
        own = caller and await self._settings_of(caller)
        if caller:
            self._count_update(tenant_id)

        def change(key: Key, old: KeySettings) -> KeySettings:
            new = patched(old, fields)
            if key.replaced_by and new.expires_at != old.expires_at:
                raise invalid("expires_at", "This key has been rotated, so it ends with its grace period.")
            if own:
                require_within(new, own)
            return new

        if not (key := await self.directory.change_key(tenant_id, target.id, change, actor_of(request))):
            raise _not_found(tenant_id)
        return json_response(await self.document(key))

    async def _revoke(self, request: Request, tenant_id: str, caller: Key | None) -> Response:
        target = await self._target(request, tenant_id, caller)
        if not await self.directory.revoke_key(tenant_id, target.id, actor_of(request)):
            raise _not_found(tenant_id)
        self.revocations.revoke(target.id)
        return json_response({"id": target.id, "deleted": True})

    async def _rotate(self, request: Request, tenant_id: str, caller: Key | None) -> Response:
        body = await self.bodies.read_as(request, Rotation)
        require_future(body.expires_at)
        target = await self._target(request, tenant_id, caller)
        if caller:
            own = await self._settings_of(caller)
            require_within(own._replace(expires_at=body.expires_at or own.expires_at), own)
            await self._require_room(tenant_id)
        try:
            rotated = await self.directory.rotate_key(
                tenant_id, target.id, body.grace_seconds, body.expires_at, actor_of(request)
            )
        except CannotRotate as error:
            raise GatewayError(409, str(error), code="key_not_current", retryable=False) from error
        if not rotated:
            raise _not_found(tenant_id)
        key, secret = rotated
        return json_response(await self.document(key) | {"key": secret}, 201, NO_STORE)

    async def _target(self, request: Request, tenant_id: str, caller: Key | None) -> Key:
        """A rotation hands over a key's secret, so a tenant's key reaches only keys that it could have made."""
        key = await self.directory.key_by_id(tenant_id, request.path_params["key_id"])
        if key is None or key.revoked_at:
            raise _not_found(tenant_id)
        if caller:
            require_within(await self._settings_of(key), await self._settings_of(caller))
            own_chain = await self.directory.budget_chain(caller)
            limiting = {name for name, budget in own_chain.items() if budget.limits != NO_LIMITS}
            if not limiting <= (await self.directory.budget_chain(key)).keys():
                raise forbidden("A key with limits can change only itself, and the keys that count against its limits.")
        return key

    async def _settings_of(self, key: Key) -> KeySettings:
        return KeySettings.of(key, (await self.directory.budgets([key])).get(key.budget_id or ""))

    def _count_update(self, tenant_id: str) -> None:
        if (today := int(time.time()) // 86_400) not in self._updates:
            self._updates.clear()
        updates = self._updates.setdefault(today, Counter())
        updates[tenant_id] += 1
        if updates[tenant_id] > MAX_DAILY_UPDATES:
            message = f"An account may change its keys {MAX_DAILY_UPDATES:,} times a UTC day. Revoking one still works."
            raise GatewayError(429, message, code="rate_limit_exceeded", retryable=False)

    async def _require_room(self, tenant_id: str) -> None:
        if await self.directory.count_keys(tenant_id) >= MAX_KEYS:
            raise forbidden(f"This account has had {MAX_KEYS:,} keys. Only the operator of this service can make more.")


def _not_found(tenant_id: str) -> GatewayError:
    return GatewayError(404, f"The tenant {tenant_id!r} has no key with that id.", code="key_not_found")


def _document(key: Key, budgets: dict[str, Budget]) -> Row:
    shown = ("created_at", "last_chars", "revoked_at", "replaced_by", "created_by")
    settings = KeySettings.of(key, budgets.get(key.budget_id or ""))._asdict()
    return {"id": key.id, **settings, **{name: getattr(key, name) for name in shown}, "status": _status(key)}


def _status(key: Key) -> str:
    if key.revoked_at:
        return "revoked"
    if key.expires_at is not None and key.expires_at <= time.time():
        return "expired"
    return "replaced" if key.replaced_by else "active"
