"""`/v1/files`."""

import asyncio
import time
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.batches.records import FILE_PREFIX, File, new_id
from fairlane.batches.space import MAX_STORED, Tally
from fairlane.config import Settings
from fairlane.gateway.auth import caller_of
from fairlane.gateway.batch.download import Download
from fairlane.gateway.batch.listing import list_page
from fairlane.gateway.batch.storage import BatchStorage
from fairlane.gateway.batch.while_in_use import WhileInUse
from fairlane.gateway.errors import invalid
from fairlane.gateway.http.multipart import FormShape, Upload, least_file_bytes, receive_upload
from fairlane.gateway.http.responses import json_response
from fairlane.gateway.http.routing import Guard, guarded_route, query_limit
from fairlane.gateway.pipeline.admission import TenantQueues
from fairlane.gateway.validation import Strict, convert

_MAX_CONCURRENT_UPLOADS = 4  # of one tenant
_FIELD_BYTES = dict.fromkeys(("purpose", "expires_after[anchor]", "expires_after[seconds]"), 256)


class Expiry(Strict):
    anchor: Literal["created_at"]
    seconds: Annotated[int, msgspec.Meta(ge=3600, le=2_592_000)]


class _NewFile(Strict):
    purpose: Literal["batch"]
    expires_after: Expiry | None = None


def lifetime_s(storage: BatchStorage, requested: Expiry | None) -> int:
    return min(storage.max_lifetime_s, requested.seconds) if requested else storage.max_lifetime_s


class FileRoutes:
    def __init__(self, storage: BatchStorage, queues: TenantQueues, settings: Settings) -> None:
        self._storage = storage
        self._folder = storage.folder
        self._queues = queues
        self._form = FormShape(
            "file", settings.max_file_size, _FIELD_BYTES, "Send a purpose, and a file with a filename."
        )
        self._body_timeout_s = settings.body_timeout
        self._upload_slots = WhileInUse(partial(asyncio.Semaphore, _MAX_CONCURRENT_UPLOADS))

    def routes(self, guard: Guard) -> list[Route]:
        route = partial(guarded_route, guard)
        return [
            route("/v1/files", ("purpose", "limit", "order", "after"), POST=self._create, GET=self._list),
            route("/v1/files/{file_id}", GET=self._get, DELETE=self._delete),
            route("/v1/files/{file_id}/content", GET=self._download),
        ]

    async def _create(self, request: Request) -> Response:
        tenant_id = caller_of(request).tenant.id
        run = partial(self._storage.run, tenant_id)
        needs = Tally(least_file_bytes(request, self._form), files=1)
        with self._queues.reserve(tenant_id):
            async with self._upload_slots[tenant_id]:
                path = await run(self._folder.temp_path, tenant_id)
                await run(self._folder.space(tenant_id).require, needs)
                try:
                    file = await self._receive(request, tenant_id, path)
                    await run(self._folder.add_file, tenant_id, file, path)
                except BaseException:
                    await run(self._folder.remove, tenant_id, path)
                    raise
        return json_response(file)

    async def _receive(self, request: Request, tenant_id: str, path: Path) -> File:
        write = partial(self._storage.run, f"{tenant_id}/transfer", self._folder.append, tenant_id, path)
        upload = await receive_upload(request, self._form, write, self._body_timeout_s)
        lifetime = lifetime_s(self._storage, _parse_fields(upload).expires_after)
        now = int(time.time())
        return File(new_id(FILE_PREFIX), upload.size_bytes, now, now + lifetime, upload.filename, "batch")

    async def _list(self, request: Request) -> Response:
        tenant_id = caller_of(request).tenant.id
        purpose = request.query_params.get("purpose")

        def read(file_id: str) -> File | None:
            file = self._folder.file(tenant_id, file_id)
            return file if file and purpose in (None, file.purpose) else None

        limit = query_limit(request, MAX_STORED, MAX_STORED)
        return json_response(await list_page(request, self._storage, tenant_id, FILE_PREFIX, read, limit))

    async def _get(self, request: Request) -> Response:
        _, file = await self._find(request)
        return json_response(file)

    async def _delete(self, request: Request) -> Response:
        tenant_id, file = await self._find(request)
        await self._storage.run(tenant_id, self._folder.delete_file, tenant_id, file)
        return json_response({"id": file.id, "object": "file", "deleted": True})

    async def _download(self, request: Request) -> Response:
        tenant_id, file = await self._find(request)
        return Download(self._storage, tenant_id, file)

    async def _find(self, request: Request) -> tuple[str, File]:
        tenant_id = caller_of(request).tenant.id
        return tenant_id, await self._storage.find_file(tenant_id, request.path_params["file_id"])


def _parse_fields(upload: Upload) -> _NewFile:
    fields = {name: upload.text(name) for name in upload.fields}
    expiry = {
        name: int(text) if text.isascii() and text.isdigit() else text
        for name in Expiry.__struct_fields__
        if (text := fields.pop(f"expires_after[{name}]", ""))
    }
    body = convert({**fields, "expires_after": expiry or None}, _NewFile)
    if not upload.size_bytes:
        raise invalid("file", "The file is empty.")
    return body
