"""`POST /v1/adapters`: receives PEFT's two files, checks them, and stores what the engine reads."""

import asyncio
import time
from functools import partial
from pathlib import Path

from starlette.requests import Request

from fairlane.adapters.engine_file import convert
from fairlane.adapters.errors import BadAdapter
from fairlane.adapters.peft_config import MAX_CONFIG_BYTES
from fairlane.batches.adapters import MAX_NAME_CHARS, StoredAdapter, is_adapter_name
from fairlane.batches.space import Tally
from fairlane.config import Settings
from fairlane.gateway.adapters.access import AdapterAccess, access_of, may_not_replace
from fairlane.gateway.adapters.source import StoredAdapters
from fairlane.gateway.auth import Caller, actor_of, caller_of
from fairlane.gateway.batch.while_in_use import WhileInUse
from fairlane.gateway.errors import GatewayError, invalid, missing, shorten
from fairlane.gateway.http.multipart import FormShape, Upload, least_file_bytes, receive_upload
from fairlane.gateway.pipeline.admission import TenantQueues
from fairlane.gateway.pipeline.catalogue import HostedModel
from fairlane.gateway.pipeline.offers import Offers
from fairlane.gateway.pipeline.request import may_use_model
from fairlane.gateway.storage import Storage
from fairlane.tenancy.adapter_names import AdapterNames

_MAX_CONCURRENT_UPLOADS = 4  # of one tenant
_FIELD_BYTES = {"name": 1024, "model": 1024, "config": MAX_CONFIG_BYTES}
_REMEDY = "Send name, model, adapter_config.json as config, and adapter_model.safetensors as weights."


class AdapterUploads:
    def __init__(
        self,
        settings: Settings,
        storage: Storage,
        names: AdapterNames,
        source: StoredAdapters,
        offers: Offers,
        queues: TenantQueues,
    ) -> None:
        self._settings = settings
        self._storage = storage
        self._folder = storage.folder
        self._names = names
        self._source = source
        self._offers = offers
        self._queues = queues
        self._form = FormShape("weights", settings.max_adapter_size, _FIELD_BYTES, _REMEDY)
        self._slots = WhileInUse(partial(asyncio.Semaphore, _MAX_CONCURRENT_UPLOADS))

    async def receive(self, request: Request) -> StoredAdapter:
        """The adapter is durable once this returns. It replaces one of the same name."""
        tenant_id = caller_of(request).tenant.id
        run = partial(self._storage.run, tenant_id)
        needs = Tally(least_file_bytes(request, self._form))
        converted = self._folder.scratch_path()
        with self._queues.reserve(tenant_id):
            async with self._slots[tenant_id]:
                received = await run(self._folder.temp_path, tenant_id)
                await self._storage.run_steps(tenant_id, self._folder.adapters(tenant_id).sweep())
                await run(self._folder.space(tenant_id).require, needs)
                try:
                    write = partial(self._storage.run, _transfers(tenant_id), self._folder.append, tenant_id, received)
                    upload = await receive_upload(request, self._form, write, self._settings.body_timeout)
                    adapter = await self._convert(caller_of(request), upload, received, converted)
                    await run(self._folder.remove, tenant_id, received)  # so that the two need room only once
                    await run(self._store, tenant_id, access_of(request), adapter, converted)
                except BaseException:
                    await run(self._discard, tenant_id, received, converted)
                    raise
        details = {"model": adapter.model, "rank": adapter.rank, "bytes": adapter.size_bytes}
        await self._names.add(tenant_id, adapter.name, details, actor_of(request))
        return adapter

    async def _convert(self, caller: Caller, upload: Upload, received: Path, converted: Path) -> StoredAdapter:
        for field in _FIELD_BYTES:
            if not upload.fields.get(field):
                raise missing(field)
        name = upload.text("name")
        await self._check_name(caller, name)
        replaced = await self._find_replaced(caller, name)
        model = await self._find_model(caller, upload.text("model"), replaced)
        if not upload.size_bytes:
            raise invalid("weights", "weights is empty. Send adapter_model.safetensors.")
        base = self._source.bases.of(model)
        write = partial(self._folder.append_scratch, converted)
        steps = convert(upload.fields["config"], received, write, base.targets, base.max_rank)
        try:
            content_hash, rank, size_bytes = await self._storage.run_steps(_transfers(caller.tenant.id), steps)
        except BadAdapter as error:
            raise invalid(error.part, str(error), error.code) from error
        return StoredAdapter(name, model.name, int(time.time()), rank, size_bytes, content_hash, base.targets_hash)

    async def _check_name(self, caller: Caller, name: str) -> None:
        tenant = caller.tenant
        if self._source.is_shared_name(tenant, name) and not await self._names.has(tenant.id, name):
            message = f"The name {shorten(name)!r} is that of one of this server's models. Choose another."
            raise GatewayError(409, message, param="name", code="model_exists", retryable=False)
        if not is_adapter_name(name):
            raise invalid(
                "name",
                f"name must be 1 to {MAX_NAME_CHARS} ASCII letters, digits, dots, colons, hyphens or underscores, "
                "and begin with a letter or a digit.",
            )
        adapters = self._folder.adapters(tenant.id)
        await self._storage.run(tenant.id, adapters.require_place, name, self._settings.max_tenant_adapters)

    async def _find_replaced(self, caller: Caller, name: str) -> StoredAdapter | None:
        """Refuses the name of an adapter that the key may not use, even one that this replica cannot read."""
        tenant_id = caller.tenant.id
        old = await self._storage.run(tenant_id, self._folder.adapters(tenant_id).get_if_whole, name)
        if not AdapterAccess(caller.key.models).allows(name, old) and (old or await self._names.has(tenant_id, name)):
            raise may_not_replace(name)
        return old

    async def _find_model(self, caller: Caller, name: str, replaced: StoredAdapter | None) -> HostedModel:
        model = self._offers.catalogue.models.get(name)
        key = None if replaced and replaced.model == name else caller.key  # which may have only the adapter's name
        if not (model and may_use_model(caller.tenant, key, name)):
            offer = await self._offers.require(name, caller.tenant, caller.key)
            kind = "an adapter" if offer.adapter else "an alias, which may come to stand for another model"
            message = f"model must be the model that the adapter was trained on, and {shorten(name)!r} is {kind}."
            raise invalid("model", message, "unsupported_model")
        if not model.capacity.adapter_targets:
            raise invalid("model", f"The model {name!r} takes no adapters on this server.", "unsupported_model")
        return model

    def _store(self, tenant_id: str, access: AdapterAccess, adapter: StoredAdapter, converted: Path) -> None:
        """Access is checked again, as another key may have taken the name while the weights were converted."""
        check = partial(access.require_may_store, self._folder.adapters(tenant_id), adapter.name, adapter.model)
        self._folder.add_adapter(tenant_id, adapter, converted, self._settings.max_tenant_adapters, check)

    def _discard(self, tenant_id: str, received: Path, converted: Path) -> None:
        converted.unlink(missing_ok=True)
        self._folder.remove(tenant_id, received)


def _transfers(tenant_id: str) -> str:
    """The queue that the tenant's large files share."""
    return f"{tenant_id}/transfer"
