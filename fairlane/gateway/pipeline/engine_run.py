"""What may end a request while it is in the engine, and what each cause means for the caller and the bill."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from fairlane.engine_api import Delta, FinishReason, Submission
from fairlane.gateway.errors import GatewayError, RequestAborted, key_revoked, tenant_suspended
from fairlane.gateway.pipeline.billing import COMPLETED, Ending
from fairlane.gateway.pipeline.credit import CreditManager
from fairlane.gateway.pipeline.engine_client import EngineClient
from fairlane.gateway.pipeline.limit_errors import BUSY_RETRY_MS
from fairlane.gateway.pipeline.request import RequestContext
from fairlane.gateway.pipeline.revocations import Revocations
from fairlane.gateway.tasks import background

logger = logging.getLogger(__name__)


class EngineRun(ABC):
    """A subclass says what is submitted, and takes the deltas. After `submitted`, always call `finish`."""

    def __init__(
        self, context: RequestContext, credit: CreditManager, engine_client: EngineClient, deadline_param: str
    ) -> None:
        self._context = context
        self._stats = context.stats
        self._credit = credit
        self._engine_client = engine_client
        self._engine = engine_client.engine
        self._deadline_param = deadline_param
        self._ending = COMPLETED
        self._request_ids: list[str] = []
        self._in_engine = 0  # parts whose last delta has not arrived
        self._changed = asyncio.Event()

    @property
    @abstractmethod
    def running(self) -> bool: ...

    @asynccontextmanager
    async def submitted(self, revocations: Revocations) -> AsyncIterator[None]:
        """The tasks end the request through `_interrupt` and never raise, so they never cancel the caller."""
        self._stats.submitted_s = time.monotonic()
        requests = self._submissions()
        self._request_ids = [request.id for request in requests]
        self._engine_client.submit(requests, self._receive)
        self._in_engine = len(requests)
        watchers = (self._watch_caller(self._stats.submitted_s), self._watch_key(revocations))
        async with background(self._supply_credit(), *watchers):
            yield

    async def finish(self) -> Ending:
        """Aborts what still runs, and waits for each part's last delta, which has its final token counts."""
        if self.running:
            self._interrupt(Ending("cancelled", RequestAborted()))
        while self._in_engine:
            self._changed.clear()
            await self._changed.wait()
        return self._ending

    @abstractmethod
    def _submissions(self) -> Sequence[Submission]: ...

    @abstractmethod
    def _receive(self, delta: Delta) -> None:
        """For a last delta, it counts `_in_engine` down and sets `_changed`."""

    async def _supply_credit(self) -> None:
        try:
            self._interrupt(await self._credit.run())
        except Exception as error:
            self._interrupt(Ending("failed", error))

    async def _watch_caller(self, submitted_s: float) -> None:
        """Waits for an abort or the deadline. A deadline that had passed at submission is the scheduler's to refuse."""
        deadline_s = self._context.deadline_s
        timeout_s = deadline_s - time.monotonic() if deadline_s is not None and deadline_s > submitted_s else None
        try:
            async with asyncio.timeout(timeout_s):
                await self._context.aborted.wait()
        except TimeoutError:
            error = self._deadline_error(504, "The deadline passed before the reply was complete.")
            self._interrupt(Ending("deadline_exceeded", error))
        else:
            self._interrupt(Ending("cancelled", RequestAborted()))

    async def _watch_key(self, revocations: Revocations) -> None:
        """A batch's worker reads its key itself."""
        if not self._stats.is_batch:
            await revocations.watch(self._context, lambda: self._interrupt(Ending("cancelled", key_revoked())))

    def _abnormal_ending(self, reason: FinishReason | None) -> Ending:
        if reason == "shed":
            message = "The server is overloaded, and this account has the most requests waiting. Try again shortly."
            return Ending(None, GatewayError(429, message, code="queue_full", retry_after_ms=BUSY_RETRY_MS))
        if reason == "deadline":
            message = "At the server's current load, this request cannot finish by its deadline. Allow more time."
            return Ending(None, self._deadline_error(429, message))
        if reason == "abort":  # an abort that this request did not ask for means that its tenant was deleted
            return Ending("cancelled", tenant_suspended())
        if not self._engine.healthy:
            message = "The server stopped before the reply was complete. The request is not billed. Try again."
            return Ending("failed", GatewayError(503, message, code="engine_unavailable"))
        logger.error("Request %s failed in the engine", self._stats.request_id)
        message = "The server could not finish the reply. The request is not billed. Try again."
        return Ending("failed", GatewayError(500, message, code="engine_error"))

    def _deadline_error(self, status: int, message: str) -> GatewayError:
        return GatewayError(status, message, param=self._deadline_param, code="deadline_exceeded", retryable=False)

    def _interrupt(self, ending: Ending) -> None:
        """Aborts every part. The first interruption decides the ending."""
        if not self._ending.error:
            self._ending = ending
            for request_id in self._request_ids:
                self._engine.abort(request_id)
            self._changed.set()
