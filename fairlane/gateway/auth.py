"""Checks the key that a request carries: a tenant's, an admin's or the metrics key."""

import hmac
import time
from collections import OrderedDict
from functools import partial
from typing import NamedTuple

from starlette.requests import Request

from fairlane.gateway.errors import GatewayError, forbidden, tenant_suspended
from fairlane.gateway.http.middleware import assign_account, stats_of, tab_of
from fairlane.gateway.http.routing import Guard
from fairlane.gateway.pipeline.limit_errors import tenant_queue_full
from fairlane.tenancy.admin_keys import ROLES, ROOT, AdminKey, AdminKeys, Role
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.pricing import Account
from fairlane.tenancy.records import Actor, Key, KeyScope, Tenant, hash_secret
from fairlane.tenancy.stores.lanes import Lanes

_LOOKUPS_AT_ONCE = 4  # for one tenant's keys, and for all the keys that this process has not seen to be valid
_LOOKUP_WAIT_S = 10
_KEPT_KEYS = 2000  # the most recently used
_REQUEST_ESTIMATE_S = 0.001  # of processor time
_STALE_AFTER_S = 0.005  # of waiting for the throttle, after which the key is checked again


class Caller(NamedTuple):
    account: Account
    key: Key

    @property
    def tenant(self) -> Tenant:
        return self.account.tenant


class Authenticator:
    def __init__(
        self,
        directory: Directory,
        admin_keys: AdminKeys,
        admin_key: str | None,
        metrics_key: str | None,
        max_waiting: int,
    ) -> None:
        """An `admin_key` from the environment is never stored, and while it is set it takes the stored one's place."""
        self.fixed_admin_hash = hash_secret(admin_key) if admin_key else None
        self._metrics_hash = hash_secret(metrics_key) if metrics_key else ""
        self._directory = directory
        self._admin_keys = admin_keys
        self._lookups = Lanes(_LOOKUPS_AT_ONCE, _LOOKUP_WAIT_S)
        self._lane_by_hash: OrderedDict[str, str] = OrderedDict()  # it orders the lookups, and never replaces one
        self._max_waiting = max_waiting  # of a tenant's requests, for the throttle

    def tenant_guard(self, scope: KeyScope | None) -> Guard:
        return partial(self.require_tenant, scope=scope)

    def admin_guard(self, to_change: Role, to_read: Role = "viewer") -> Guard:
        return lambda request: self.require_admin(request, to_read if request.method in ("GET", "HEAD") else to_change)

    async def require_tenant(self, request: Request, scope: KeyScope | None) -> None:
        """Afterwards `caller_of` says who sent the request, and its work is charged to that tenant."""
        await self._identify(request)
        account = assign_account(request, caller_of(request).tenant.id)
        if account.waiting >= self._max_waiting:
            raise tenant_queue_full(self._max_waiting)
        began_s = time.monotonic()
        await tab_of(request).wait_for_turn(_REQUEST_ESTIMATE_S)
        if time.monotonic() > began_s + _STALE_AFTER_S:
            await self._identify(request)
        if scope and scope not in caller_of(request).key.scopes:
            raise forbidden(f"This API key lacks the scope {scope!r}, which this route needs.")

    async def _identify(self, request: Request) -> None:
        if not (caller := await self._look_up(_tenant_key_hash(request))):
            raise _unauthorized("The API key is not valid. Check that it is complete and has not been revoked.")
        tenant = caller.tenant
        key = caller.key
        stats = stats_of(request)
        stats.tenant = tenant.id
        stats.key_id = key.id
        if key.expires_at is not None and key.expires_at <= time.time():
            raise _unauthorized("The API key has expired. Ask for a new one.")
        if tenant.suspended:
            raise tenant_suspended()
        request.state.caller = caller

    async def require_admin(self, request: Request, role: Role) -> None:
        """Afterwards `admin_of` says who sent the request."""
        if not (admin := await self._look_up_admin(_bearer_hash(request))):
            raise _unauthorized("The key is not an admin key, which this route needs.")
        request.scope["is_operator"] = True
        request.state.admin = admin
        if ROLES.index(admin.role) < ROLES.index(role):
            raise forbidden(f"This admin key has the role {admin.role}, and this needs the role {role}.")

    async def require_metrics_key(self, request: Request) -> None:
        """Any admin key works too."""
        if not hmac.compare_digest(_bearer_hash(request), self._metrics_hash):
            await self.require_admin(request, "viewer")
        request.scope["is_operator"] = True

    async def _look_up(self, secret_hash: str) -> Caller | None:
        """A flood of wrong keys, or of one tenant's requests, waits in its own lane."""
        async with self._lookups.enter(self._lane_by_hash.get(secret_hash)):
            key = await self._directory.key(secret_hash)
            # Reading the key has told the store of every change until now, so the recent account is the present one.
            account = await self._directory.account(key.tenant, recent=True) if key and not key.revoked_at else None
        if key and account and not account.tenant.deleted:
            self._give_lane(secret_hash, key.tenant)
            return Caller(account, key)
        self._lane_by_hash.pop(secret_hash, None)
        return None

    async def _look_up_admin(self, given_hash: str) -> AdminKey | None:
        if hmac.compare_digest(given_hash, self.fixed_admin_hash or ""):
            return ROOT
        async with self._lookups.enter(self._lane_by_hash.get(given_hash)):
            is_root = not self.fixed_admin_hash and hmac.compare_digest(
                given_hash, await self._admin_keys.root_hash() or ""
            )
            admin = ROOT if is_root else await self._admin_keys.find(given_hash)
        if admin:
            self._give_lane(given_hash, "(admin)")
        return admin

    def _give_lane(self, secret_hash: str, lane: str) -> None:
        self._lane_by_hash[secret_hash] = lane
        self._lane_by_hash.move_to_end(secret_hash)
        if len(self._lane_by_hash) > _KEPT_KEYS:
            self._lane_by_hash.popitem(last=False)


def caller_of(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


def admin_of(request: Request) -> AdminKey:
    admin: AdminKey = request.state.admin
    return admin


def actor_of(request: Request) -> Actor:
    """For the audit log."""
    if request.scope.get("is_operator"):
        return admin_of(request).actor
    caller = caller_of(request)
    return Actor(f"tenant {caller.tenant.id}", caller.key.id)


def _tenant_key_hash(request: Request) -> str:
    """Authorization comes first: beside it, Anthropic's clients may send an x-api-key that is meant for Anthropic."""
    return _hash(_bearer_token(request) or request.headers.get("x-api-key", "").strip())


def _bearer_hash(request: Request) -> str:
    return _hash(_bearer_token(request))


def _bearer_token(request: Request) -> str:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


def _hash(secret: str) -> str:
    if not secret:
        raise _unauthorized("No API key was sent. Send one in the header 'Authorization: Bearer KEY'.")
    return hash_secret(secret)


def _unauthorized(message: str) -> GatewayError:
    return GatewayError(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})
