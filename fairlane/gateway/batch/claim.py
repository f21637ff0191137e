"""Which replica runs a batch."""

import asyncio
import time
from contextlib import suppress
from functools import partial

from fairlane.tenancy.store_api import LockStore, StoreUnavailable

CLAIM_S = 15.0  # after which another replica takes over the batch of one that has died
_TRUSTED_SHARE = 0.7  # of that time, for which this replica keeps writing without a renewal


class BatchClaim:
    """A lock with a timeout, which keeps two replicas from running one batch."""

    def __init__(self, locks: LockStore, batch_id: str, holder: str) -> None:
        self._claim = partial(locks.claim, batch_id, holder)
        self._claimed_at_s = -CLAIM_S

    def is_held(self) -> bool:
        return time.monotonic() < self._claimed_at_s + _TRUSTED_SHARE * CLAIM_S

    async def acquire(self) -> bool:
        asked_at_s = time.monotonic()
        claimed = await self._claim(CLAIM_S)
        self._claimed_at_s = asked_at_s if claimed else -CLAIM_S
        return claimed

    async def keep(self) -> None:
        """A claim that has once lapsed is not renewed, as another replica may have written meanwhile."""
        while True:
            await asyncio.sleep(CLAIM_S / 10)
            if not self.is_held():
                return
            with suppress(StoreUnavailable):
                await self.acquire()

    async def release(self) -> None:
        with suppress(StoreUnavailable):
            await self._claim(0)
