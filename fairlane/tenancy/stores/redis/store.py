"""Checks the Redis server, upgrades its data, and assembles the store's parts."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

import redis

from fairlane.errors import StartupError
from fairlane.tenancy.stores.redis import checks
from fairlane.tenancy.stores.redis.address import blocking_client
from fairlane.tenancy.stores.redis.connection import Connection
from fairlane.tenancy.stores.redis.directory import RedisDirectory
from fairlane.tenancy.stores.redis.ledger import RedisLedger
from fairlane.tenancy.stores.redis.locks import RedisLocks
from fairlane.tenancy.stores.redis.meter import RedisMeter
from fairlane.tenancy.stores.redis.migrations import migrate
from fairlane.tenancy.stores.redis.outbox import RedisOutbox
from fairlane.tenancy.stores.redis.schema import MOVING_KEY
from fairlane.tenancy.stores.redis.watermark import Watermark

logger = logging.getLogger(__name__)


class RedisStore:
    def __init__(
        self,
        url: str,
        clock: Callable[[], float] | None = None,
        *,
        moving: bool = False,
        accept_data_loss: bool = False,
        watermark_folder: Path | None = None,
    ) -> None:
        """Without a `clock`, the time is Redis's own, so that replicas agree on it. `moving` is for move-to-redis."""
        self._watermark = Watermark(url, watermark_folder)
        try:
            with blocking_client(url) as client:
                self._warnings = _check_and_migrate(
                    client, self._watermark, moving=moving, accept_data_loss=accept_data_loss
                )
        except (redis.RedisError, OSError, ValueError, TypeError) as error:
            raise StartupError(f"cannot use the Redis at --redis-url: {error}") from error
        self._connection = Connection(url, clock, self._watermark, accept_data_loss=accept_data_loss)
        self._saving: asyncio.Task[None] | None = None
        self.directory = RedisDirectory(self._connection)
        self.meter = RedisMeter(self._connection)
        self.ledger = RedisLedger(self._connection)
        self.outbox = RedisOutbox(self._connection)
        self.locks = RedisLocks(self._connection)

    async def probe(self) -> None:
        """Also saves the watermark, without waiting for its folder, which requests do not need."""
        if not self._watermark.is_saved and (self._saving is None or self._saving.done()):
            self._saving = asyncio.create_task(asyncio.to_thread(self._watermark.save))
        await self._connection.follow_sentinels()
        await self._connection.call("probe")

    async def check(self) -> list[str]:
        await self.probe()
        return self._warnings

    async def aclose(self) -> None:
        await self._connection.aclose()
        if self._saving:
            await self._saving
        self._watermark.save()


def _check_and_migrate(client: redis.Redis, watermark: Watermark, *, moving: bool, accept_data_loss: bool) -> list[str]:
    """Returns the durability warnings, which it has also logged."""
    checks.require_version(client)
    checks.require_permissions(client, moving=moving)
    checks.require_no_eviction(client)
    if not (accept_data_loss or moving):
        checks.require_no_loss(client, watermark)
    warnings = checks.require_durability(client, accept_data_loss=accept_data_loss)
    for warning in warnings:
        logger.warning(warning)
    unfinished = None if moving else client.get(MOVING_KEY)
    if unfinished == b"restore":
        raise StartupError("a restore into this Redis has not finished; run `fairlane restore` again")
    if unfinished:
        raise StartupError("a move into this Redis has not finished; run `fairlane move-to-redis` again")
    if migrate(client) == 0:
        checks.require_no_eviction(client)  # without INFO this needs a key, and an empty Redis had none
    return warnings
