"""A keyed request's HTTP response, which clients read while it is being written, or later from --files-dir.

Only the body's last part is in memory. The others are stored objects, which count against the tenant's file space.
"""

import asyncio
import math
import secrets
import time
from contextlib import suppress
from typing import Self

import msgspec
from starlette.types import Message, Send

from fairlane.gateway.errors import GatewayError
from fairlane.gateway.observability.request_stats import RequestStats
from fairlane.gateway.storage import OutOfRoom
from fairlane.gateway.stored_objects import ObjectLost, StoredObjects
from fairlane.tenancy.store_api import StoreUnavailable

OBJECT_PREFIX = "reply_"
PART_BYTES = 128 << 10


class Failure(msgspec.Struct):
    """A GatewayError, of which each reader raises its own copy."""

    status: int
    message: str
    code: str
    param: str | None
    retryable: bool
    retry_after_ms: int | None
    headers: dict[str, str]

    @classmethod
    def of(cls, error: GatewayError) -> Self:
        return msgspec.convert(error, cls, from_attributes=True)

    def as_error(self, headers: dict[str, str]) -> GatewayError:
        fields = msgspec.structs.asdict(self)
        fields["headers"] = self.headers | headers
        return GatewayError(**fields)


class Response(msgspec.Struct):
    fingerprint: str  # of the request's route and body
    request_id: str
    expires_at: float
    status: int = 0  # stays 0 if the request fails before it has sent headers
    headers: list[tuple[bytes, bytes]] = []
    part_ids: list[str] = []
    tail: bytearray = bytearray()  # the body after those parts
    is_whole: bool = False  # the body has its last byte
    failure: Failure | None = None

    @property
    def size_bytes(self) -> int:
        return len(self.part_ids) * PART_BYTES + len(self.tail)


class Recording:
    def __init__(self, objects: StoredObjects, tenant_id: str, response: Response) -> None:
        self.response = response
        self._objects = objects
        self._tenant_id = tenant_id
        self._readable_bytes = 0
        self._has_ended = False
        self._changed = asyncio.Event()

    @classmethod
    async def load(cls, objects: StoredObjects, tenant_id: str, name: str) -> Self | None:
        """None if it is missing or has expired, or if any part of it is lost."""
        with suppress(ObjectLost):
            if data := await objects.get(tenant_id, OBJECT_PREFIX + name):
                recording = cls(objects, tenant_id, msgspec.msgpack.decode(data, type=Response))
                if recording.response.expires_at > time.time():
                    for part_id in recording.response.part_ids:
                        await recording._part(part_id)
                    recording.end()
                    return recording
        return None

    async def record(self, stats: RequestStats, message: Message) -> None:
        """An ASGI `send`. What comes once the request is billed is never refused, and is held back until `end`."""
        response = self.response
        if message["type"] == "http.response.start":
            response.status = message["status"]
            response.headers = message["headers"]
            return
        response.tail += message["body"]
        response.is_whole = not message["more_body"]
        if stats.outcome or response.is_whole:
            with suppress(OutOfRoom, StoreUnavailable):  # the parts stay in the tail, for `save` to try again
                await self._store_parts(overdraft_bytes=math.inf)
        else:
            self._release()
            await self._store_parts(overdraft_bytes=0)

    async def save(self, name: str) -> None:
        data = msgspec.msgpack.encode(self.response)
        await self._objects.put(self._tenant_id, OBJECT_PREFIX + name, data, overdraft_bytes=math.inf)

    def end(self) -> None:
        self._has_ended = True
        self._release()

    async def play(self, send: Send, *, is_replay: bool) -> None:
        """Sends the response from its start, as it becomes readable. Then raises its failure, if it has one."""
        response = self.response
        marks = {"idempotent-replayed": "true"} if is_replay else {}
        await self._wait_beyond(0)
        if response.status:
            headers = [header for header in response.headers if not (is_replay and b"ratelimit" in header[0])]
            headers += [(name.encode(), value.encode()) for name, value in marks.items()]
            await send({"type": "http.response.start", "status": response.status, "headers": headers})
            await self._play_body(send)
        if response.failure:
            raise response.failure.as_error(marks)

    async def _play_body(self, send: Send) -> None:
        offset = 0
        is_last = False
        while not is_last:
            await self._wait_beyond(offset)
            data = await self._read(offset)
            offset += len(data)
            is_last = self._has_ended and offset == self._readable_bytes
            more = not (is_last and self.response.is_whole)  # a body that was cut short must not look whole
            await send({"type": "http.response.body", "body": data, "more_body": more})

    async def _read(self, offset: int) -> bytes:
        size = min(PART_BYTES, self._readable_bytes - offset)
        part_ids = self.response.part_ids
        index, start = divmod(offset, PART_BYTES)
        if index < len(part_ids):
            return (await self._part(part_ids[index]))[start : start + size]
        start = offset - len(part_ids) * PART_BYTES
        return bytes(self.response.tail[start : start + size])

    async def _part(self, part_id: str) -> bytes:
        if data := await self._objects.get(self._tenant_id, part_id):
            return data
        raise ObjectLost(part_id)

    async def _store_parts(self, overdraft_bytes: float) -> None:
        response = self.response
        while len(response.tail) >= PART_BYTES:
            part_id = OBJECT_PREFIX + secrets.token_hex(16)
            await self._objects.put(self._tenant_id, part_id, bytes(response.tail[:PART_BYTES]), overdraft_bytes)
            response.part_ids.append(part_id)
            del response.tail[:PART_BYTES]

    def _release(self) -> None:
        self._readable_bytes = self.response.size_bytes
        self._changed.set()
        self._changed.clear()

    async def _wait_beyond(self, offset: int) -> None:
        while offset >= self._readable_bytes and not self._has_ended:
            await self._changed.wait()
