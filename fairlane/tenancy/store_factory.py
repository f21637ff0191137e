"""Opens the store that the settings name, and gives it the settings' prices and a new store's initial keys."""

import time
from typing import NamedTuple

from fairlane.config import Settings
from fairlane.tenancy.admin_keys import AdminKeys
from fairlane.tenancy.directory import DEFAULT_TENANT, Directory
from fairlane.tenancy.pricing import PriceList
from fairlane.tenancy.records import Limits, Tenant
from fairlane.tenancy.store_api import Store
from fairlane.tenancy.stores.redis.store import LedgerOptions, RedisStore
from fairlane.tenancy.stores.sqlite.store import SqliteStore


class InitialKeys(NamedTuple):
    """Secrets created by this start, to be shown once. None where the store had the key already."""

    admin: str | None
    tenant: str | None


def open_store(settings: Settings, *, beside_server: bool = False) -> Store:
    if settings.redis_url:
        return RedisStore(
            settings.redis_url,
            accept_data_loss=settings.redis_accept_data_loss,
            watermark_folder=settings.files_folder,
            ledger=ledger_options(settings),
        )
    return SqliteStore(settings.data_folder, beside_server=beside_server)


def ledger_options(settings: Settings) -> LedgerOptions:
    return LedgerOptions(settings.ledger_url, settings.ledger_max_backlog, settings.ledger_accept_data_loss)


def new_tenant(tenant_id: str, settings: Settings) -> Tenant:
    """A tenant with the server's default limits. It keeps them if the defaults change later."""
    limits = Limits(**{name: getattr(settings, f"default_{name}", None) for name in Limits.__struct_fields__})
    return Tenant(tenant_id, int(time.time()), limits=limits, overrides=[])


async def prepare_store(store: Store, settings: Settings, *, has_admin_key: bool) -> InitialKeys:
    """The keys come last, as nothing may fail between their creation and their being shown."""
    await PriceList(store.directory).apply_settings(settings.prices, settings.currency)
    tenant_key = await Directory(store.directory).add_first_tenant(new_tenant(DEFAULT_TENANT, settings))
    admin_key = None if has_admin_key else await AdminKeys(store.directory).replace_root(None, "admin_key.create")
    return InitialKeys(admin_key, tenant_key)
