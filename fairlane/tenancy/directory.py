"""Tenants and their keys."""

import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from fairlane.tenancy.documents import SERVER, Documents, decode, differences, encode
from fairlane.tenancy.plans import Plan, on_plan
from fairlane.tenancy.pricing import Account, Pricing
from fairlane.tenancy.records import (
    DEFAULT_SCOPES,
    NO_LIMITS,
    Actor,
    Budget,
    Key,
    KeyScope,
    Limits,
    Tenant,
    hash_secret,
    key_prefix,
    new_secret,
)
from fairlane.tenancy.store_api import BUDGET, KEY, PLAN, PRICING, TENANT, Change

DEFAULT_TENANT = "default"
SHOWN_CHARS = 4  # of a secret's end

_TENANTS_PER_READ = 100


def _keys_of(tenant_id: str) -> str:
    """The kind of document that indexes a tenant's keys: its name is a key's id, and its body the secret's hash."""
    return f"keys-of:{tenant_id}"


class CannotRotate(Exception):
    """The key is in a state from which its successor's expiry cannot be inherited."""


class KeySettings(NamedTuple):
    """What can be chosen of a key."""

    name: str | None = None
    expires_at: int | None = None
    scopes: tuple[KeyScope, ...] = DEFAULT_SCOPES
    models: list[str] | None = None
    limits: Limits = NO_LIMITS

    @classmethod
    def of(cls, key: Key, budget: Budget | None) -> "KeySettings":
        return cls(key.name, key.expires_at, key.scopes, key.models, budget.limits if budget else NO_LIMITS)

    def applied_to(self, key: Key) -> Key:
        return replace(key, name=self.name, expires_at=self.expires_at, scopes=self.scopes, models=self.models)


PLAIN_KEY = KeySettings()


def _new_key(tenant_id: str, settings: KeySettings, budget: Budget, **fields: Any) -> tuple[Key, str, list[Change]]:
    secret = new_secret(key_prefix(tenant_id))
    key_id = f"key_{time.time_ns():016x}{secrets.token_hex(4)}"  # so that keys list in the order they were made
    has_budget = budget != Budget()
    fields = {"last_chars": secret[-SHOWN_CHARS:], "budget_id": key_id if has_budget else None} | fields
    key = settings.applied_to(Key(key_id, tenant_id, hash_secret(secret), None, int(time.time()), None, **fields))
    changes = [
        Change(KEY, key.secret_hash, None, encode(key)),
        Change(_keys_of(tenant_id), key.id, None, key.secret_hash),
        *([Change(BUDGET, key.id, None, encode(budget))] if has_budget else []),
    ]
    return key, secret, changes


class Directory(Documents):
    """A secret is returned once, by the call that creates it. Only its hash is stored."""

    async def tenant(self, tenant_id: str) -> Tenant | None:
        """As it is stored, without its plan's settings. Finds a deleted tenant too."""
        return (await self._read(TENANT, tenant_id, Tenant))[1]

    async def account(self, tenant_id: str, *, recent: bool = False) -> Account | None:
        """Finds a deleted tenant too. With `recent`, it is as `DirectoryStore.get_recent` has it."""
        read = self._store.get_recent if recent else self._store.get_many
        body, pricing = await read([(TENANT, tenant_id), (PRICING, "")])
        if not (tenant := decode(body, Tenant)):
            return None
        plan = decode((await read([(PLAN, tenant.plan)]))[0], Plan) if tenant.plan else None
        return Account(on_plan(tenant, plan), plan, decode(pricing, Pricing) or Pricing())

    async def tenants(self) -> list[Tenant]:
        return [tenant async for tenant in self.tenants_after("")]

    async def tenants_after(self, tenant_id: str, among: Iterable[str] | None = None) -> AsyncIterator[Tenant]:
        """As they are stored, by id. Includes deleted tenants."""
        if among is not None:
            for name in sorted(name for name in among if name > tenant_id):
                if tenant := await self.tenant(name):
                    yield tenant
            return
        while bodies := await self._store.tenant_page(tenant_id, _TENANTS_PER_READ):
            for body in bodies:
                tenant = msgspec.json.decode(body, type=Tenant)
                tenant_id = tenant.id
                yield tenant

    async def add_tenant(self, tenant: Tenant, by: Actor = SERVER) -> bool:
        """False if the id is, or ever was, taken."""
        change = Change(TENANT, tenant.id, None, encode(tenant))
        return await self._write("tenant.create", tenant.id, tenant, by, change)

    async def add_first_tenant(self, tenant: Tenant) -> str | None:
        """Creates the tenant with one key. Returns the key's secret, or None if the id is, or ever was, taken."""
        key, secret, changes = _new_key(tenant.id, PLAIN_KEY, Budget())
        details = msgspec.to_builtins(tenant) | {"key_id": key.id}
        changes.insert(0, Change(TENANT, tenant.id, None, encode(tenant)))
        return secret if await self._write("tenant.create", tenant.id, details, SERVER, *changes) else None

    async def change_tenant(
        self, tenant_id: str, change: Callable[[Tenant], Tenant], by: Actor = SERVER
    ) -> Tenant | None:
        """None if there is no such tenant. `change` is called again if another writer got there first."""
        while True:
            body, old = await self._read(TENANT, tenant_id, Tenant)
            if old is None or old.deleted:
                return None
            new = change(old)
            details = differences(asdict(old), asdict(new))
            details.pop("past_billing_days", None)
            if len(details) > 1:
                details.pop("overrides", None)
            action = "tenant.delete" if new.deleted else "tenant.update"
            swap = Change(TENANT, tenant_id, body, encode(new))
            if not details or await self._write(action, tenant_id, details, by, swap):
                return new

    async def key(self, secret_hash: str) -> Key | None:
        """Finds a revoked or expired key too."""
        return (await self._read(KEY, secret_hash, Key))[1]

    async def key_by_id(self, tenant_id: str, key_id: str) -> Key | None:
        """Finds a revoked or expired key too."""
        return (await self._read_key(tenant_id, key_id))[1]

    async def keys(self, tenant_id: str, include_revoked: bool = False) -> list[Key]:
        keys = (await self._read_many(KEY, await self._store.scan(_keys_of(tenant_id)), Key)).values()
        kept = (key for key in keys if include_revoked or not key.revoked_at)
        return sorted(kept, key=lambda key: (key.created_at, key.id))

    async def count_keys(self, tenant_id: str) -> int:
        """All that it has ever had."""
        return len(await self._store.scan(_keys_of(tenant_id)))

    async def budgets(self, keys: Sequence[Key]) -> dict[str, Budget]:
        """By `budget_id`."""
        return await self._read_many(BUDGET, [key.budget_id for key in keys if key.budget_id], Budget)

    async def budget_chain(self, key: Key) -> dict[str, Budget]:
        """By id, the key's own budget and then each that it counts against."""
        chain: dict[str, Budget] = {}
        budget_id = key.budget_id
        while budget_id and (budget := (await self._read(BUDGET, budget_id, Budget))[1]):
            chain[budget_id] = budget
            budget_id = budget.parent
        return chain

    async def add_key(
        self, tenant_id: str, settings: KeySettings = PLAIN_KEY, by: Actor = SERVER, maker: Key | None = None
    ) -> tuple[Key, str]:
        """The new key counts against the limits of `maker`, the tenant's key that asks for it."""
        budget = Budget(settings.limits, maker.budget_id if maker else None)
        key, secret, changes = _new_key(tenant_id, settings, budget, created_by=maker.id if maker else None)
        await self._write("key.create", tenant_id, {"key_id": key.id} | settings._asdict(), by, *changes)
        return key, secret

    async def change_key(
        self, tenant_id: str, key_id: str, change: Callable[[Key, KeySettings], KeySettings], by: Actor
    ) -> Key | None:
        """None if there is no such key. `change` is called again if another writer got there first."""
        while found := await self._unrevoked_key(tenant_id, key_id):
            body, key = found
            budget_id = key.budget_id or key.id
            budget_body, budget = await self._read(BUDGET, budget_id, Budget)
            old = KeySettings.of(key, budget)
            new = change(key, old)
            changes = []
            if new.limits != old.limits:
                key = replace(key, budget_id=budget_id)
                new_budget = replace(budget or Budget(), limits=new.limits)
                changes.append(Change(BUDGET, budget_id, budget_body, encode(new_budget)))
            key = new.applied_to(key)
            changes.append(Change(KEY, key.secret_hash, body, encode(key)))
            details = {"key_id": key_id} | differences(old._asdict(), new._asdict())
            if new == old or await self._write("key.update", tenant_id, details, by, *changes):
                return key
        return None

    async def revoke_key(self, tenant_id: str, key_id: str, by: Actor = SERVER) -> bool:
        while found := await self._unrevoked_key(tenant_id, key_id):
            body, key = found
            change = Change(KEY, key.secret_hash, body, encode(replace(key, revoked_at=int(time.time()))))
            if await self._write("key.revoke", tenant_id, {"key_id": key_id}, by, change):
                return True
        return False

    async def rotate_key(
        self, tenant_id: str, key_id: str, grace_s: int, expires_at: int | None, by: Actor = SERVER
    ) -> tuple[Key, str] | None:
        """A new key with the old one's settings and budget. The old one keeps working for at most `grace_s` seconds."""
        while found := await self._unrevoked_key(tenant_id, key_id):
            body, old = found
            now = int(time.time())
            if old.replaced_by:
                raise CannotRotate(f"This key has been rotated already. Rotate its replacement, {old.replaced_by}.")
            if not expires_at and old.expires_at and old.expires_at <= now:
                raise CannotRotate("This key has expired. Give its replacement an expires_at, or create a new key.")
            settings = KeySettings.of(old, None)._replace(expires_at=expires_at or old.expires_at)
            key, secret, changes = _new_key(
                tenant_id, settings, Budget(parent=old.budget_id), budget_id=old.budget_id, created_by=old.created_by
            )
            grace_ends_at = min(now + grace_s, old.expires_at or now + grace_s)
            retired = replace(old, expires_at=grace_ends_at, revoked_at=None if grace_s else now, replaced_by=key.id)
            details = {"key_id": key_id, "new_key_id": key.id, "grace_seconds": grace_s}
            changes.insert(0, Change(KEY, old.secret_hash, body, encode(retired)))
            if await self._write("key.rotate", tenant_id, details, by, *changes):
                return key, secret
        return None

    async def _unrevoked_key(self, tenant_id: str, key_id: str) -> tuple[str | None, Key] | None:
        body, key = await self._read_key(tenant_id, key_id)
        return (body, key) if key and not key.revoked_at else None

    async def _read_key(self, tenant_id: str, key_id: str) -> tuple[str | None, Key | None]:
        return await self._read(KEY, await self._store.get(_keys_of(tenant_id), key_id) or "", Key)
