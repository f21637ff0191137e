"""Finds a tenant's adapters for the pipeline."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from fairlane.batches.adapters import DamagedAdapter, Hold, StoredAdapter, is_adapter_name, log_damage
from fairlane.batches.steps import Steps
from fairlane.engine_api import Adapter
from fairlane.gateway.adapters.base_models import BaseModels
from fairlane.gateway.errors import GatewayError
from fairlane.gateway.pipeline.catalogue import Catalogue, HostedModel
from fairlane.gateway.pipeline.offers import NamedAdapter
from fairlane.gateway.pipeline.request import may_use_model
from fairlane.gateway.storage import Storage
from fairlane.tenancy.adapter_names import AdapterNames
from fairlane.tenancy.records import Tenant

_REMEMBER_S = 5.0
_RETRY_MS = 1000

Result = TypeVar("Result")


def unavailable(name: str) -> GatewayError:
    message = (
        f"This server cannot read the adapter {name!r}: its file is missing or damaged. "
        "If that lasts, upload it again, or tell the operator of this service."
    )
    return GatewayError(503, message, param="model", code="adapter_unavailable", retry_after_ms=_RETRY_MS)


class StoredAdapters:
    """Each request reads its adapter's record, so an upload or a deletion applies at once on every replica."""

    def __init__(self, storage: Storage, names: AdapterNames, catalogue: Catalogue, max_rank: int) -> None:
        self.bases = BaseModels(max_rank)
        self._storage = storage
        self._names = names
        self._catalogue = catalogue
        self._plain: set[tuple[str, str]] = set()  # a tenant, and a shared name that is not one of its adapters
        self._forget_at_s = 0.0
        self._holds: dict[str, Hold] = {}  # by content hash
        self._users: Counter[str] = Counter()

    def is_shared_name(self, tenant: Tenant, name: str) -> bool:
        """Whether it is a model's or an alias's. One that is hidden from the tenant does not count."""
        catalogue = self._catalogue
        is_known = name in catalogue.models or name in catalogue.aliases or name in catalogue.loading
        return is_known and may_use_model(tenant, None, name)

    async def find(self, tenant: Tenant, name: str) -> StoredAdapter | None:
        if not is_adapter_name(name) or (self.is_shared_name(tenant, name) and await self._is_plain(tenant.id, name)):
            return None
        adapter = await self._read(tenant.id, name, self._storage.folder.adapters(tenant.id).get, name)
        if not adapter and await self._names.has(tenant.id, name):
            raise unavailable(name)
        return adapter

    async def list(self, tenant_id: str) -> Sequence[StoredAdapter]:
        adapters = self._storage.folder.adapters(tenant_id)

        def read_all() -> Steps[Sequence[StoredAdapter]]:
            found = []
            for name in adapters.names():
                yield
                if adapter := adapters.get_if_whole(name):
                    found.append(adapter)
            return found

        return await self._storage.run_steps(tenant_id, read_all())

    @asynccontextmanager
    async def open(self, tenant_id: str, adapter: NamedAdapter, model: HostedModel) -> AsyncIterator[Adapter]:
        """The requests that use an adapter share one hold on its weights, and so one file descriptor."""
        assert isinstance(adapter, StoredAdapter)
        hold = self._holds.get(adapter.content_hash) or await self._take_hold(tenant_id, adapter)
        stored = hold.adapter
        self._users[stored.content_hash] += 1
        try:
            base = self.bases.of(model)
            if not base.is_as_at_upload(stored) and (
                problem := await self._read(tenant_id, stored.name, base.problem_with, stored, hold.path)
            ):
                message = f"The adapter {stored.name!r} cannot run. {problem}"
                raise GatewayError(409, message, param="model", code="adapter_incompatible", retryable=False)
            yield Adapter(stored.content_hash, hold.path, stored.rank)
        finally:
            self._users[stored.content_hash] -= 1
            if not self._users[stored.content_hash]:
                del self._users[stored.content_hash]
                self._holds.pop(stored.content_hash).release()

    async def _take_hold(self, tenant_id: str, adapter: StoredAdapter) -> Hold:
        """Of the latest upload, if there has been one since `find`."""
        name = adapter.name
        hold = await self._read(tenant_id, name, self._storage.folder.adapters(tenant_id).hold, name)
        if not hold:
            raise GatewayError(404, f"The adapter {name!r} has been deleted.", param="model", code="model_not_found")
        if hold.adapter.model != adapter.model:
            hold.release()
            message = f"The adapter {name!r} has just been replaced. Try again."
            raise GatewayError(503, message, param="model", code="adapter_unavailable", retry_after_ms=1)
        if (shared := self._holds.setdefault(hold.adapter.content_hash, hold)) is not hold:
            hold.release()
        return shared

    async def _read(self, tenant_id: str, name: str, function: Callable[..., Result], *arguments: Any) -> Result:
        """In a queue of its own, so that a request does not wait behind its tenant's uploads."""
        try:
            return await self._storage.run(f"{tenant_id}/adapters", function, *arguments)
        except DamagedAdapter as path:
            log_damage(str(path))
            raise unavailable(name) from None

    async def _is_plain(self, tenant_id: str, name: str) -> bool:
        """No upload may take a shared name, so only an adapter that had it first can have it, and a no stays true."""
        if (now_s := time.monotonic()) >= self._forget_at_s:
            self._plain.clear()
            self._forget_at_s = now_s + _REMEMBER_S
        if (tenant_id, name) not in self._plain:
            if await self._names.has(tenant_id, name):
                return False
            self._plain.add((tenant_id, name))
        return True
