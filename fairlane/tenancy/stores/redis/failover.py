"""Holds calls back while Sentinel fails over, and then sends them to the new primary.

A primary that is still up takes writes for seconds after its replica is promoted, and those writes are lost. Sentinel
announces a failover about 0.1 s before it promotes, which is time enough for the last writes to be replicated.
"""

import asyncio
import time
from contextlib import suppress
from typing import Any

import redis

from fairlane.tenancy.store_api import StoreUnavailable

_MAX_HOLD_S = 30.0
_POLL_S = 0.05
_LISTEN_S = 1.0  # and the pause before a Sentinel that failed is tried again


class FailoverGate:
    def __init__(self, pool: Any) -> None:
        """`pool` is a SentinelConnectionPool."""
        self._pool = pool
        self._watchers: list[asyncio.Task[None]] = []
        self._failing_over: set[object] = set()  # the Sentinels that say so

    async def wait(self, timeout_s: float) -> None:
        if not self._watchers:
            self._watchers = [asyncio.create_task(self._watch(each)) for each in self._pool.sentinel_manager.sentinels]
        deadline_s = time.monotonic() + timeout_s
        while self._failing_over:
            if time.monotonic() > deadline_s:
                raise StoreUnavailable("Sentinel is failing over to another Redis")
            await asyncio.sleep(_POLL_S)

    async def follow(self) -> None:
        """Drops the connections to a former primary, in case its failover was not heard of."""
        with suppress(redis.RedisError, OSError):  # the primary may well be up while the Sentinels are not
            await self._pool.get_master_address()

    async def aclose(self) -> None:
        while running := [watcher for watcher in self._watchers if watcher.cancel()]:
            await asyncio.wait(running, timeout=_POLL_S)  # the Redis client can lose a cancellation
        for sentinel in self._pool.sentinel_manager.sentinels:
            await sentinel.aclose()

    async def _watch(self, sentinel: Any) -> None:
        while True:
            with suppress(redis.RedisError, OSError):
                async with sentinel.pubsub() as events:
                    await events.subscribe("+try-failover")
                    while True:
                        if await events.get_message(timeout=_LISTEN_S):  # the first is the subscription's own reply
                            await self._hold_while_failing_over(sentinel)
            await asyncio.sleep(_LISTEN_S)

    async def _hold_while_failing_over(self, sentinel: Any) -> None:
        """Until the pool, which may ask another Sentinel, has the primary that this one has."""
        self._failing_over.add(sentinel)
        try:
            deadline_s = time.monotonic() + _MAX_HOLD_S
            while time.monotonic() < deadline_s:
                state = await sentinel.sentinel_master(self._pool.service_name)
                is_over = "failover_in_progress" not in state["flags"]
                if is_over and (state["ip"], state["port"]) == await self._pool.get_master_address():
                    return
                await asyncio.sleep(_POLL_S)
        finally:
            self._failing_over.discard(sentinel)
