"""The event loop's end of the engine: submits requests, and hands each delta to its request's receiver."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from fairlane.engine_api import Delta, EnginePort, Submission

_JOIN_TIMEOUT_S = 5  # that a shutdown waits for the current step


class EngineClient:
    def __init__(self, engine: EnginePort) -> None:
        self.engine = engine
        self.stopped = asyncio.Event()
        self._receivers: dict[str, Callable[[Delta], None]] = {}

    def start(self) -> None:
        loop = asyncio.get_running_loop()

        def deliver(deltas: list[Delta]) -> None:
            with suppress(RuntimeError):  # the loop closed before the last step ended
                loop.call_soon_threadsafe(self._dispatch, deltas)

        self.engine.start(deliver)

    async def stop(self) -> None:
        """Open requests end with an error. A second call does not wait again for a step that is stuck."""
        if not self.stopped.is_set():
            self.engine.stop()
            await asyncio.to_thread(self.engine.join, _JOIN_TIMEOUT_S)
            self.engine.abandon()
            self.stopped.set()

    def submit(self, requests: Sequence[Submission], receiver: Callable[[Delta], None]) -> None:
        for request in requests:
            self._receivers[request.id] = receiver
        self.engine.submit(requests)

    def _dispatch(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            receiver = self._receivers.pop(delta.request_id) if delta.finish else self._receivers[delta.request_id]
            receiver(delta)
