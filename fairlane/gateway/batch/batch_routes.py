"""`/v1/batches`."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.batches.lines import first_model
from fairlane.batches.records import BATCH_PREFIX, COMPLETION_WINDOW_S, Batch, BatchJob, Endpoint, RequestCounts, new_id
from fairlane.gateway.auth import caller_of
from fairlane.gateway.batch.file_routes import Expiry, lifetime_s
from fairlane.gateway.batch.listing import list_page
from fairlane.gateway.batch.storage import BatchStorage
from fairlane.gateway.errors import GatewayError, invalid, shorten
from fairlane.gateway.http.body import BodyReader
from fairlane.gateway.http.responses import json_response
from fairlane.gateway.http.routing import Guard, guarded_route, query_limit
from fairlane.gateway.pipeline.admission import TenantQueues
from fairlane.gateway.pipeline.offers import Offers
from fairlane.gateway.validation import Strict
from fairlane.tenancy.store_api import StoreUnavailable

_Metadata = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]]

_PEEKED_LINES = 100  # for the model that a batch shows, and waits for


class NewBatch(Strict):
    input_file_id: str
    endpoint: Endpoint
    completion_window: Literal["24h"]
    metadata: Annotated[_Metadata, Meta(max_length=16)] | None = None
    output_expires_after: Expiry | None = None


@dataclass(frozen=True)
class BatchRoutes:
    storage: BatchStorage
    queues: TenantQueues
    bodies: BodyReader
    offers: Offers

    def routes(self, guard: Guard) -> list[Route]:
        route = partial(guarded_route, guard)
        return [
            route("/v1/batches", ("limit", "after"), POST=self._create, GET=self._list),
            route("/v1/batches/{batch_id}", GET=self._get),
            route("/v1/batches/{batch_id}/cancel", POST=self._cancel),
        ]

    async def list_for(self, request: Request, tenant_id: str) -> Response:
        def read(batch_id: str) -> Batch | None:
            job = self.storage.folder.job(tenant_id, batch_id)
            return job.batch if job else None

        limit = query_limit(request, default=20, maximum=100)
        return json_response(await list_page(request, self.storage, tenant_id, BATCH_PREFIX, read, limit))

    async def cancel_for(self, request: Request, tenant_id: str) -> Response:
        batch = await self._find(request, tenant_id)
        if batch.status in ("completed", "failed", "expired"):
            message = f"The batch cannot be cancelled, because it has already {batch.status}."
            raise GatewayError(409, message, code="batch_ended", retryable=False)
        await self.storage.run(tenant_id, self.storage.folder.cancel, tenant_id, batch.id)
        return json_response(await self._find(request, tenant_id))

    async def _create(self, request: Request) -> Response:
        caller = caller_of(request)
        tenant = caller.tenant
        storage = self.storage
        with self.queues.reserve(tenant.id):
            body = await self.bodies.read_as(request, NewBatch)
            file = await storage.find_file(tenant.id, body.input_file_id, "input_file_id")
            if file.purpose != "batch":
                raise invalid("input_file_id", "input_file_id must be a file uploaded with the purpose 'batch'.")
            try:
                content = storage.folder.content_path(tenant.id, file)
                named = await storage.run_steps(tenant.id, first_model(content, self.bodies.max_bytes, _PEEKED_LINES))
                offer = await self.offers.find(named or "", tenant, caller.key)
                batch = self._new_batch(body, offer.name if offer else self.offers.default_name(tenant, caller.key))
                job = BatchJob(batch, caller.key.id, lifetime_s(storage, body.output_expires_after))
                job.base_model = offer.adapter.model if offer and offer.adapter else ""
                await storage.run(tenant.id, storage.folder.add_job, tenant.id, job, file)
            except StoreUnavailable:
                await storage.find_file(tenant.id, file.id, "input_file_id")  # it may have just been deleted
                raise
        storage.batch_created.set()
        return json_response(job.batch)

    def _new_batch(self, body: NewBatch, model: str) -> Batch:
        now = int(time.time())
        return Batch(
            id=new_id(BATCH_PREFIX),
            endpoint=body.endpoint,
            model=model,
            input_file_id=body.input_file_id,
            completion_window=body.completion_window,
            status="validating",
            created_at=now,
            expires_at=now + COMPLETION_WINDOW_S,
            request_counts=RequestCounts(),
            metadata=body.metadata,
        )

    async def _list(self, request: Request) -> Response:
        return await self.list_for(request, caller_of(request).tenant.id)

    async def _get(self, request: Request) -> Response:
        return json_response(await self._find(request, caller_of(request).tenant.id))

    async def _cancel(self, request: Request) -> Response:
        return await self.cancel_for(request, caller_of(request).tenant.id)

    async def _find(self, request: Request, tenant_id: str) -> Batch:
        batch_id = request.path_params["batch_id"]
        if job := await self.storage.run(tenant_id, self.storage.folder.job, tenant_id, batch_id):
            return job.batch
        raise GatewayError(404, f"There is no batch {shorten(batch_id)!r}.", code="batch_not_found")
