"""Keeps the ledger from filling Redis: runs the moves to PostgreSQL, and refuses new requests if they fall behind."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from fairlane.errors import StartupError
from fairlane.tenancy.store_api import LedgerStatus, LedgerUnavailable, LockStore, StoreUnavailable
from fairlane.tenancy.stores.postgres.cursors import START, Cursor
from fairlane.tenancy.stores.postgres.database import TIMEOUT_S, Unreachable
from fairlane.tenancy.stores.redis.connection import Connection
from fairlane.tenancy.stores.redis.ledger import NEEDS_LEDGER_URL, RedisLedger
from fairlane.tenancy.stores.redis.marks import read_moved
from fairlane.tenancy.stores.redis.mover import LedgerMover

logger = logging.getLogger(__name__)

ROUND_S = 2.0  # a record stays in Redis for about this long or more, in which its retries, refunds and webhooks come
_FLUSH_S = 2.0
_CLAIM = "ledger_mover"


class RedisLedgerKeeper:
    def __init__(
        self, connection: Connection, ledger: RedisLedger, locks: LockStore, mover: LedgerMover | None, max_backlog: int
    ) -> None:
        """Without a mover, it only reports the ledger's size."""
        self._connection = connection
        self._ledger = ledger
        self._locks = locks
        self._mover = mover
        self._holder = secrets.token_hex(8)
        self.status = LedgerStatus(max_backlog=max_backlog if mover else None)

    async def start(self) -> list[str]:
        """A replica must be able to restart while PostgreSQL is down, unless that URL has never worked."""
        try:
            moved = await read_moved(self._connection)
            if not self._mover:
                if moved.end != START:
                    raise StartupError(NEEDS_LEDGER_URL)
                return []
            try:
                warnings = await self._mover.align()
            except Unreachable as error:
                if moved.ledger_id is None:
                    raise
                self._note_fault(str(error))
                return [f"{error}; until it is back, usage records stay in Redis"]
        except StoreUnavailable as error:
            raise StartupError(str(error)) from error
        for warning in warnings:
            logger.warning(warning)
        return warnings

    async def run(self) -> None:
        due = START
        while self._mover:
            next_round_s = time.monotonic() + ROUND_S
            with suppress(StoreUnavailable):  # the probe reports Redis's own faults
                last = await self._mover.last_cursor()
                await self._run_round(self._mover, due)
                due = last
            await asyncio.sleep(next_round_s - time.monotonic())

    async def flush(self) -> None:
        if self._mover and not self.status.fault:
            with suppress(StoreUnavailable, TimeoutError):
                async with asyncio.timeout(_FLUSH_S):
                    await self._mover.drain()

    async def measure(self) -> None:
        """The backlog counts from the fewest records, so that a large ledger's first drain does not stop serving."""
        records, fewest, report = await self._connection.call("ledger_size")
        memory = {name: int(value) for name, value in re.findall(r"^(\w+):(\d+)\r?$", report, re.MULTILINE)}
        self.status = replace(
            self.status,
            records_in_redis=records,
            backlog=max(0, records - int(fewest or records)) if self._mover else None,
            redis_used_bytes=memory.get("used_memory"),
            redis_max_bytes=memory.get("maxmemory") or memory.get("total_system_memory"),
        )

    def require_room(self) -> None:
        backlog, max_backlog = self.status.backlog, self.status.max_backlog
        if backlog and max_backlog and backlog >= max_backlog:
            raise LedgerUnavailable(
                f"{backlog:,} usage records are waiting for the database at --ledger-url, and --ledger-max-backlog is "
                f"{max_backlog:,}"
            )

    async def _run_round(self, mover: LedgerMover, due: Cursor) -> None:
        """The claim only saves work: any number of replicas could move records together."""
        try:
            await self._repeat(partial(mover.move_batch, due))
            await self._repeat(mover.recover_batch, until_s=time.monotonic() + ROUND_S)
        except LedgerUnavailable as error:
            self._note_fault(str(error))
            await self._locks.claim(_CLAIM, self._holder, 0)

    async def _repeat(self, step: Callable[[], Awaitable[bool]], until_s: float = float("inf")) -> None:
        """It rests between steps, so that a long drain leaves the event loop to requests."""
        has_more = True
        while has_more and time.monotonic() < until_s:
            began_s = time.monotonic()
            if await self._locks.claim(_CLAIM, self._holder, TIMEOUT_S):
                has_more = await step()
            else:
                has_more = False
                await self._ledger.verify_database()
            self._note_fault(None)
            if has_more:
                await asyncio.sleep((time.monotonic() - began_s) / 2)

    def _note_fault(self, fault: str | None) -> None:
        if fault and fault != self.status.fault:
            logger.error("Usage records are staying in Redis: %s", fault)
        elif self.status.fault and not fault:
            logger.warning("The database at --ledger-url can be used again")
        self.status = replace(self.status, fault=fault)
