"""The names of tenants' adapters. The adapters themselves are in --files-dir.

The store has the names so that a replica can tell an adapter that it cannot reach from one that does not exist, and so
that a request for a plain model never waits for that folder.
"""

from typing import Any, Literal

from fairlane.tenancy.documents import Documents
from fairlane.tenancy.records import Actor
from fairlane.tenancy.store_api import Change

_Status = Literal["stored", "deleted"]


def _adapters_of(tenant_id: str) -> str:
    """The kind of document: its name is an adapter's, and its body a status."""
    return f"adapters-of:{tenant_id}"


class AdapterNames(Documents):
    async def has(self, tenant_id: str, name: str) -> bool:
        return await self._store.get(_adapters_of(tenant_id), name) == "stored"

    async def add(self, tenant_id: str, name: str, details: dict[str, Any], by: Actor) -> None:
        await self._set("adapter.upload", tenant_id, name, "stored", details, by)

    async def remove(self, tenant_id: str, name: str, by: Actor) -> None:
        await self._set("adapter.delete", tenant_id, name, "deleted", {}, by)

    async def _set(
        self, action: str, tenant_id: str, name: str, status: _Status, details: dict[str, Any], by: Actor
    ) -> None:
        kind = _adapters_of(tenant_id)
        while True:
            change = Change(kind, name, await self._store.get(kind, name), status)
            if await self._write(action, tenant_id, {"name": name} | details, by, change):
                return
