"""Settles leases for gateway/pipeline/billing.py, with retries while the store is down.

The record itself is written by stores/sqlite/ledger.py or stores/redis/ledger.lua.
"""

import asyncio
import logging
import time
from contextlib import suppress

from fairlane.engine_api import Usage
from fairlane.tenancy.records import Lease, Outcome
from fairlane.tenancy.store_api import LedgerStore, LedgerUnavailable, StoreUnavailable

logger = logging.getLogger(__name__)

SETTLE_TIMEOUT_S = 10.0  # for a completed request, whose reply is lost if its record is not written
_INCOMPLETE_TIMEOUT_S = 1.0
_RETRY_INTERVAL_S = 0.1
_FLUSH_INTERVAL_S = 1.0


class LedgerWriter:
    def __init__(self, store: LedgerStore) -> None:
        self._store = store
        self._deferred: dict[str, tuple[Lease, Outcome | None, Usage]] = {}  # by request id

    async def settle(self, lease: Lease, outcome: Outcome | None, used: Usage) -> bool:
        """Whether the record is durable. If not, a completed reply must end with an error, and will cost nothing."""
        timeout_s = SETTLE_TIMEOUT_S if outcome == "completed" else _INCOMPLETE_TIMEOUT_S
        deadline_s = time.monotonic() + timeout_s
        # The last attempt starts early enough to finish, so that a record is seldom written after its client's error.
        last_attempt_s = deadline_s - 0.25 * timeout_s
        while (now_s := time.monotonic()) < last_attempt_s:
            attempt = self._start_attempt(lease, outcome, used)
            await asyncio.wait([attempt], timeout=deadline_s - now_s)
            try:
                if attempt.done() and attempt.result():
                    return True
                break
            except StoreUnavailable:
                await asyncio.sleep(_RETRY_INTERVAL_S)
        logger.error("The usage of request %s could not be written to the ledger; retrying", lease.request_id)
        if outcome == "completed":
            self.settle_later(lease, "failed", Usage())
        else:
            self.settle_later(lease, outcome, used)
        return False

    def settle_later(self, lease: Lease, outcome: Outcome | None, used: Usage) -> None:
        """Leaves a lease to be settled when the store is back."""
        self._deferred[lease.request_id] = (lease, outcome, used)

    async def settle_deferred(self, request_id: str) -> None:
        """Settles a lease now, if it was left for later. Raises StoreUnavailable."""
        if deferred := self._deferred.get(request_id):
            try:
                await self._store.settle(*deferred)
            except LedgerUnavailable:  # so the lease is gone, and only a refund could still change anything
                if deferred[1] == "failed":
                    raise
            self._deferred.pop(request_id, None)

    async def run(self) -> None:
        while True:
            await self.flush()
            await asyncio.sleep(_FLUSH_INTERVAL_S)

    async def flush(self) -> None:
        """Settles the deferred leases, and then the expired ones, such as those of a replica that has died."""
        with suppress(StoreUnavailable):
            for request_id in list(self._deferred):
                with suppress(LedgerUnavailable):  # the other leases need only Redis
                    await self.settle_deferred(request_id)
            await self._store.reap()

    def _start_attempt(self, lease: Lease, outcome: Outcome | None, used: Usage) -> asyncio.Task[bool]:
        """A task that nothing cancels, so that a store's call is never cut off halfway."""
        task = asyncio.create_task(self._store.settle(lease, outcome, used))
        task.add_done_callback(lambda done: done.cancelled() or done.exception())  # marks a late error as retrieved
        return task
