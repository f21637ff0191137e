"""Applies here the changes that were made on other replicas, by following the audit log."""

import asyncio
from contextlib import suppress

import msgspec

from fairlane.gateway.live_settings import LiveSettings
from fairlane.gateway.model_keeper import ModelKeeper
from fairlane.gateway.pipeline.pipeline import Pipeline
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.records import AuditEntry
from fairlane.tenancy.store_api import DirectoryStore, StoreUnavailable

_POLL_S = 0.25
_ENTRIES_PER_READ = 32


class AuditFollower:
    """Applying an entry twice does no harm, so this replica's own changes need no special case."""

    def __init__(self, store: DirectoryStore, pipeline: Pipeline, models: ModelKeeper, settings: LiveSettings) -> None:
        self._store = store
        self._directory = Directory(store)
        self._pipeline = pipeline
        self._models = models
        self._settings = settings
        self._cursor: str | None = None

    async def skip_to_end(self) -> None:
        """For startup, when this replica holds nothing that an earlier change could concern."""
        with suppress(StoreUnavailable):
            self._cursor = await self._store.audit_end()

    async def run(self) -> None:
        while True:
            with suppress(StoreUnavailable):
                while entries := await self._store.audit_log(self._cursor, _ENTRIES_PER_READ):
                    for cursor, entry in entries:
                        await self._apply(msgspec.json.decode(entry, type=AuditEntry))
                        self._cursor = cursor
            await asyncio.sleep(_POLL_S)

    async def _apply(self, entry: AuditEntry) -> None:
        match entry:
            case AuditEntry(action="key.revoke", details={"key_id": key_id}):
                self._pipeline.revocations.revoke(key_id)
            case AuditEntry(action="alias.set" | "alias.delete" | "model.load" | "model.unload"):
                await self._models.refresh()
            case AuditEntry(action="settings.update"):
                await self._settings.refresh()
            case AuditEntry(action="tenant.delete", tenant=str(tenant_id)):
                self._pipeline.forget(tenant_id)
            case AuditEntry(action="tenant.update", tenant=str(tenant_id), details={"weight": _}):
                if (account := await self._directory.account(tenant_id)) and not account.tenant.deleted:
                    self._pipeline.engine_client.engine.set_weight(tenant_id, account.tenant.weight)
