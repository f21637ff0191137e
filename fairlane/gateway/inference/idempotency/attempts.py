"""What the store knows of a key: which replica is running it, and what its attempts have been billed.

An attempt's request id follows from the key, the day and the attempt's number. So the ledger alone tells whether a key
has been billed, whatever has happened to --files-dir.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec.structs import replace

from fairlane.gateway.errors import GatewayError
from fairlane.gateway.pipeline.billing import Billing
from fairlane.gateway.pipeline.request import RequestContext
from fairlane.tenancy.records import Lease, LedgerRecord
from fairlane.tenancy.request_ids import dated_request_id
from fairlane.tenancy.store_api import LockStore, StoreUnavailable
from fairlane.tenancy.stores.lanes import Lanes

logger = logging.getLogger(__name__)

KEY_LIFETIME_S = 86_400
CLAIM_S = 15.0  # after which another replica takes over the key from one that has died
MAX_ATTEMPTS = 100  # of one key in a day, that were admitted and then failed

_CALLS_AT_ONCE = 4  # to the store, for one tenant
_CALL_WAIT_S = 10


class Attempts:
    """A key's `name` is a hash of the key and its tenant. Methods that return a value may raise StoreUnavailable."""

    def __init__(self, locks: LockStore, billing: Billing, replicas_share_files: Callable[[], Awaitable[bool]]) -> None:
        self._locks = locks
        self._billing = billing
        self._replicas_share_files = replicas_share_files
        self._holder = secrets.token_hex(8)
        self._lanes = Lanes(_CALLS_AT_ONCE, _CALL_WAIT_S)

    async def claim(self, tenant_id: str, name: str) -> bool:
        """False while another replica has the key."""
        return await self._claim(tenant_id, name, CLAIM_S)

    async def keep_claim(self, tenant_id: str, name: str) -> None:
        while True:
            await asyncio.sleep(CLAIM_S / 5)
            with suppress(StoreUnavailable):
                await self.claim(tenant_id, name)

    async def release(self, tenant_id: str, name: str) -> None:
        with suppress(StoreUnavailable):
            await self._claim(tenant_id, name, 0)

    async def next_request_id(self, name: str, context: RequestContext) -> str:
        """For a key that is claimed and has no stored reply. Refunds what its earlier attempts were billed."""
        now = time.time()
        today = int(now // KEY_LIFETIME_S)
        lease = self._billing.new_lease(context)
        async with self._lanes.enter(lease.tenant):
            await self._close_attempts(name, today - 1, lease, now)
            if request_id := await self._close_attempts(name, today, lease, now):
                return request_id
        message = f"Requests with this Idempotency-Key have failed {MAX_ATTEMPTS} times, for no charge. Use a new key."
        raise GatewayError(409, message, param="Idempotency-Key", code="idempotency_key_exhausted", retryable=False)

    async def _close_attempts(self, name: str, day: int, lease: Lease, now: float) -> str | None:
        """Returns the day's first request id that has no record."""
        for number in range(MAX_ATTEMPTS):
            request_id = dated_request_id(day, f"{name}/{day}/{number}")
            if not (record := await self._billing.close_abandoned(replace(lease, request_id=request_id))):
                return request_id
            if record.counts.total_tokens and record.lease.started_ms / 1000 + KEY_LIFETIME_S > now:
                await self._refund(record)
        return None

    async def _refund(self, record: LedgerRecord) -> None:
        """Not if the reply may be in another replica's folder: a tenant could then have both it and the refund."""
        request_id = record.lease.request_id
        if record.outcome != "interrupted" and not await self._replicas_share_files():
            logger.error("The reply to %s cannot be replayed, as the replicas do not share --files-dir", request_id)
            message = (
                f"The request with this Idempotency-Key was answered, as {request_id}, by another replica of this "
                "server, and this one cannot read the reply. Try again, or tell the server's operator."
            )
            raise GatewayError(409, message, code="idempotent_reply_unavailable", retry_after_ms=1000)
        logger.warning("The reply to %s was lost, so it is refunded and its retry is run", request_id)
        await self._billing.refund_record(record)

    async def _claim(self, tenant_id: str, name: str, seconds: float) -> bool:
        async with self._lanes.enter(tenant_id):
            return await self._locks.claim(f"idempotency_{name}", self._holder, seconds)
