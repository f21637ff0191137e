"""The admin key that a server starts with, and further ones with names and roles."""

import secrets
import time
from typing import Final, Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from fairlane.tenancy.directory import SHOWN_CHARS
from fairlane.tenancy.documents import SERVER, Documents, encode
from fairlane.tenancy.records import Actor, hash_secret, new_secret
from fairlane.tenancy.store_api import Change

Role = Literal["viewer", "operator", "owner"]
ROLES: tuple[Role, ...] = get_args(Role)  # each may do all that the earlier ones may

ADMIN_KEY: Final = "admin-key"  # the kind of a named key's document, by the hash of its secret
ROOT_HASH: Final = ("setting", "admin_key_hash")

_PREFIX = "fl-admin-"


class AdminKey(Struct, frozen=True):
    id: str
    name: str
    role: Role
    secret_hash: str = ""
    last_chars: str = ""
    created_at: int = 0
    revoked_at: int | None = None

    @property
    def actor(self) -> Actor:
        return Actor(self.name, self.id)


ROOT = AdminKey("admin_root", "admin", "owner")


class AdminKeys(Documents):
    async def root_hash(self) -> str | None:
        return await self._store.get(*ROOT_HASH)

    async def replace_root(self, old_hash: str | None, action: str, by: Actor = SERVER) -> str | None:
        """Returns the new secret, or None if the stored hash differs from `old_hash`."""
        secret = new_secret(_PREFIX)
        change = Change(*ROOT_HASH, old_hash, hash_secret(secret))
        return secret if await self._write(action, None, {}, by, change) else None

    async def find(self, secret_hash: str) -> AdminKey | None:
        _, key = await self._read(ADMIN_KEY, secret_hash, AdminKey)
        return None if key is None or key.revoked_at else key

    async def named(self) -> list[AdminKey]:
        return sorted((key for key in await self._scan(ADMIN_KEY, AdminKey) if not key.revoked_at), key=lambda k: k.id)

    async def add(self, name: str, role: Role, by: Actor) -> tuple[AdminKey, str]:
        secret = new_secret(_PREFIX)
        key_id = f"admin_{time.time_ns():016x}{secrets.token_hex(4)}"
        key = AdminKey(key_id, name, role, hash_secret(secret), secret[-SHOWN_CHARS:], int(time.time()))
        details = {"key_id": key_id, "name": name, "role": role}
        await self._write("admin.create", None, details, by, Change(ADMIN_KEY, key.secret_hash, None, encode(key)))
        return key, secret

    async def revoke(self, key_id: str, by: Actor) -> bool:
        for key in await self.named():
            if key.id == key_id:
                body = await self._store.get(ADMIN_KEY, key.secret_hash)
                change = Change(ADMIN_KEY, key.secret_hash, body, encode(replace(key, revoked_at=int(time.time()))))
                return await self._write("admin.revoke", None, {"key_id": key_id, "name": key.name}, by, change)
        return False
