"""The admin key, and the `default` tenant that a new data folder gets."""

import time
from dataclasses import dataclass

from fairlane.tenancy.records import Tenant, hash_secret, new_key, new_secret
from fairlane.tenancy.store import Store

DEFAULT_TENANT = "default"


@dataclass(frozen=True)
class Credentials:
    admin_hash: str
    new_admin_key: str | None  # secrets made just now, to be shown once
    new_tenant_key: str | None


async def establish(store: Store, admin_key: str | None) -> Credentials:
    """An `admin_key` from the environment is not stored, and while it is set the stored one does not work."""
    new_admin_key = new_tenant_key = None
    if not await store.setting("default_key_issued"):
        await store.add_tenant(Tenant(DEFAULT_TENANT, int(time.time())))
        key, new_tenant_key = new_key(DEFAULT_TENANT)
        await store.add_key(key)
        await store.put_setting("default_key_issued", key.id)
    admin_hash = hash_secret(admin_key) if admin_key else await store.setting("admin_key_hash")
    if admin_hash is None:
        new_admin_key = new_secret("fl-admin-")
        admin_hash = hash_secret(new_admin_key)
        await store.put_setting("admin_key_hash", admin_hash)
    return Credentials(admin_hash, new_admin_key, new_tenant_key)
