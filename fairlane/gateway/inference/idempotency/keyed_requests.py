"""Decides whether a request with an Idempotency-Key is run, or gets the reply of the one that was.

A reply is kept only if it is billed. The bill is written first, then the reply, and then its last bytes are sent.
A bill that a fault has left without its reply is refunded by the retry that finds it.
"""

import asyncio
import hashlib
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from starlette.requests import Request
from starlette.types import Send

from fairlane.gateway.errors import (
    GatewayError,
    RequestAborted,
    as_gateway_error,
    invalid,
    key_revoked,
    shutting_down,
)
from fairlane.gateway.inference.idempotency.attempts import KEY_LIFETIME_S, Attempts
from fairlane.gateway.inference.idempotency.recording import OBJECT_PREFIX, Failure, Recording, Response
from fairlane.gateway.pipeline.request import RequestContext
from fairlane.gateway.pipeline.revocations import Revocations
from fairlane.gateway.state import ServerState
from fairlane.gateway.storage import OutOfRoom, Storage
from fairlane.gateway.stored_objects import StoredObjects
from fairlane.gateway.tasks import background, run_until
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.store_api import StoreUnavailable

logger = logging.getLogger(__name__)

HEADER = "Idempotency-Key"
MAX_KEY_CHARS = 255

_POLL_S = 0.2  # for a key that another replica is running


class KeyedRequest(NamedTuple):
    key: str
    fingerprint: str
    context: RequestContext
    answer: Callable[[Send], Awaitable[None]]  # runs and bills it, whether or not its client stays
    send: Send
    disconnected: asyncio.Event

    @property
    def tenant_id(self) -> str:
        return self.context.tenant.id

    @property
    def name(self) -> str:
        """The key as it is stored, which differs between tenants."""
        return hashlib.sha256(f"{self.tenant_id}\0{self.key}".encode()).hexdigest()[:32]


def idempotency_key(request: Request) -> str | None:
    keys = set(request.headers.getlist(HEADER))
    if len(keys) > 1:
        raise invalid(HEADER, f"{HEADER} is given more than once.")
    if not all(1 <= len(key) <= MAX_KEY_CHARS for key in keys):
        raise invalid(HEADER, f"{HEADER} must have 1 to {MAX_KEY_CHARS} characters. Use a random UUID.")
    return keys.pop() if keys else None


def fingerprint(route: str, body: bytes) -> str:
    digest = hashlib.sha256(f"{route}\0".encode())
    digest.update(body)
    return digest.hexdigest()


class KeyedRequests:
    def __init__(
        self, storage: Storage, attempts: Attempts, directory: Directory, revocations: Revocations, state: ServerState
    ) -> None:
        self._objects = StoredObjects(storage, OBJECT_PREFIX, KEY_LIFETIME_S)
        self._attempts = attempts
        self._directory = directory
        self._revocations = revocations
        self._state = state
        self._running: dict[str, Recording] = {}  # by the key's name, as is the next
        self._lookups: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def serve(self, request: KeyedRequest) -> None:
        revoked = asyncio.Event()
        async with background(self._revocations.watch(request.context, revoked.set)):
            async with self._lookups.setdefault(request.name, asyncio.Lock()):
                earlier = self._running.get(request.name) or await self._load_or_claim(request)
                recording = earlier or await self._begin(request)
            if earlier:
                await self._replay(request, earlier, revoked)
                return
        await self._run(request, recording)

    async def _load_or_claim(self, request: KeyedRequest) -> Recording | None:
        """The stored reply, or None once the key is claimed. Waits while another replica is running it."""
        while not (stored := await self._load(request)):
            if await self._attempts.claim(request.tenant_id, request.name):
                async with AsyncExitStack() as claim:
                    claim.push_async_callback(self._attempts.release, request.tenant_id, request.name)
                    if not (stored := await self._load(request)):  # the last holder may have ended in between
                        claim.pop_all()
                break
            await asyncio.sleep(_POLL_S)
            if request.disconnected.is_set():
                raise RequestAborted
            if not self._state.accepting:
                raise shutting_down()
        return stored

    async def _load(self, request: KeyedRequest) -> Recording | None:
        return await Recording.load(self._objects, request.tenant_id, request.name)

    async def _begin(self, request: KeyedRequest) -> Recording:
        try:
            await self._objects.require_room(request.tenant_id, 1)
            request_id = await self._attempts.next_request_id(request.name, request.context)
        except Exception:
            await self._attempts.release(request.tenant_id, request.name)
            raise
        response = Response(request.fingerprint, request_id, request.context.stats.arrived_at + KEY_LIFETIME_S)
        self._running[request.name] = Recording(self._objects, request.tenant_id, response)
        return self._running[request.name]

    async def _replay(self, request: KeyedRequest, recording: Recording, revoked: asyncio.Event) -> None:
        if recording.response.fingerprint != request.fingerprint:
            message = (
                f"This {HEADER} has been used with another request body or route. A retry must repeat the body byte "
                "for byte, and a new request needs a new key."
            )
            raise GatewayError(422, message, param=HEADER, code="idempotency_key_reused")
        request.context.stats.request_id = recording.response.request_id
        if revoked.is_set() or not await _play(request, recording, revoked, is_replay=True):
            raise key_revoked() if revoked.is_set() else RequestAborted

    async def _run(self, request: KeyedRequest, recording: Recording) -> None:
        """The client reads the recording as a retry would, so that one which has stalled holds up nobody else."""
        async with background(self._record(request, recording)) as (recorder,):
            try:
                if not await _play(request, recording, is_replay=False):
                    raise RequestAborted
            finally:
                await asyncio.wait([recorder])
                if error := recorder.result():
                    raise error

    async def _record(self, request: KeyedRequest, recording: Recording) -> GatewayError | None:
        stats = request.context.stats
        own_request_id = stats.request_id
        stats.request_id = recording.response.request_id
        failure = None
        try:
            async with background(self._attempts.keep_claim(request.tenant_id, request.name)):
                try:
                    await request.answer(partial(recording.record, stats))
                except Exception as error:
                    failure = as_gateway_error(error, stats.request_id)
                    recording.response.failure = Failure.of(failure)
                if not failure or (stats.usage and stats.usage.prompt_tokens + stats.usage.completion_tokens):
                    await self._save(request, recording)
                elif not stats.outcome:  # it left no record, so the key's next attempt has the same id
                    stats.request_id = own_request_id
            await self._attempts.release(request.tenant_id, request.name)
        finally:
            del self._running[request.name]
            recording.end()
        return failure

    async def _save(self, request: KeyedRequest, recording: Recording) -> None:
        """If this fails, the clients that are waiting still get the reply."""
        try:
            if not (recording.response.failure and await self._is_deleted(request.tenant_id)):
                await recording.save(request.name)
        except (OutOfRoom, StoreUnavailable) as error:
            logger.error("The reply to %s could not be kept for retries: %s", recording.response.request_id, error)

    async def _is_deleted(self, tenant_id: str) -> bool:
        tenant = await self._directory.tenant(tenant_id)
        return tenant is None or tenant.deleted


async def _play(request: KeyedRequest, recording: Recording, *stops: asyncio.Event, is_replay: bool) -> bool:
    """False if the client disconnects first, or one of the events is set."""

    async def play() -> bool:
        await recording.play(request.send, is_replay=is_replay)
        return True

    return bool(await run_until(play(), request.disconnected, *stops))
