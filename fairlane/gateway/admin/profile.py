"""POST /admin/profile: records this replica's engine for some seconds, and answers with the trace."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.engine_api import MAX_PROFILE_S, EnginePort
from fairlane.gateway.auth import actor_of
from fairlane.gateway.errors import GatewayError, RequestAborted, engine_unavailable
from fairlane.gateway.http.body import BodyReader, watch_disconnect
from fairlane.gateway.http.responses import JsonParts
from fairlane.gateway.http.routing import Guard, guarded_route
from fairlane.gateway.state import ServerState
from fairlane.gateway.validation import Strict
from fairlane.tenancy.directory import Directory

_SHUTDOWN_POLL_S = 0.1
_LAST_STEP_TIMEOUT_S = 30


class ProfileRequest(Strict):
    seconds: Annotated[float, Meta(gt=0, le=MAX_PROFILE_S)]


class ProfileRoutes:
    def __init__(
        self, bodies: BodyReader, directory: Directory, engine: EnginePort, state: ServerState, replica_id: str
    ) -> None:
        self._bodies = bodies
        self._directory = directory
        self._engine = engine
        self._state = state
        self._replica_id = replica_id
        self._is_busy = False

    def routes(self, guard: Guard) -> list[Route]:
        return [guarded_route(guard, "/admin/profile", POST=self._profile)]

    async def _profile(self, request: Request) -> Response:
        seconds = (await self._bodies.read_as(request, ProfileRequest)).seconds
        if not self._engine.healthy:
            raise engine_unavailable()
        request.scope["resources"].enter_context(self._one_at_a_time())  # until the trace has been sent, and is freed
        details = {"seconds": seconds, "replica": self._replica_id}
        await self._directory.record("profile.take", None, details, actor_of(request))
        self._engine.start_profile()
        try:
            await self._wait(request, seconds)
        finally:
            trace = self._engine.stop_profile()
        try:
            return JsonParts(await asyncio.wait_for(asyncio.wrap_future(trace), _LAST_STEP_TIMEOUT_S))
        except TimeoutError as error:
            raise engine_unavailable() from error

    @contextmanager
    def _one_at_a_time(self) -> Iterator[None]:
        if self._is_busy:
            message = "This server is already taking or sending a profile. Try again when that has ended."
            raise GatewayError(409, message, code="profile_in_progress")
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    async def _wait(self, request: Request, seconds: float) -> None:
        """A shutdown cuts the profile short, and a disconnect drops it."""
        ends_at_s = time.monotonic() + seconds
        async with watch_disconnect(request, disconnected := asyncio.Event()):
            while (left_s := ends_at_s - time.monotonic()) > 0 and not self._state.stopping:
                with suppress(TimeoutError):
                    await asyncio.wait_for(disconnected.wait(), min(left_s, _SHUTDOWN_POLL_S))
                if disconnected.is_set():
                    raise RequestAborted
