"""What the gateway needs of a store."""

from typing import Protocol

from fairlane.tenancy.records import Key, LedgerRecord, Tenant, UsageTotals


class StoreUnavailable(Exception):
    """The store could not do it, and changed nothing."""


class Store(Protocol):
    """A write is durable when its call returns. Any call may raise StoreUnavailable."""

    async def add_tenant(self, tenant: Tenant) -> bool:
        """False if the id is taken."""

    async def tenant(self, tenant_id: str) -> Tenant | None: ...

    async def tenants(self) -> list[Tenant]: ...

    async def add_key(self, key: Key) -> None: ...

    async def key(self, secret_hash: str) -> Key | None:
        """The key with this secret, unless it was revoked. Every request calls this."""

    async def keys(self, tenant_id: str) -> list[Key]: ...

    async def revoke_key(self, tenant_id: str, key_id: str) -> bool:
        """False if the tenant has no such key."""

    async def record(self, record: LedgerRecord) -> None:
        """Adds to the ledger. A request id is recorded once, however often it is given."""

    async def usage(self, tenant_id: str) -> UsageTotals: ...

    async def setting(self, name: str) -> str | None: ...

    async def put_setting(self, name: str, value: str) -> None: ...
