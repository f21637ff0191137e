"""Checks the Redis server, upgrades its data, and assembles the store's parts."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import redis

from fairlane.errors import StartupError
from fairlane.tenancy.meter import Grant
from fairlane.tenancy.records import Lease
from fairlane.tenancy.stores.postgres.database import Database
from fairlane.tenancy.stores.postgres.reader import PostgresReader
from fairlane.tenancy.stores.redis import checks
from fairlane.tenancy.stores.redis.address import blocking_client
from fairlane.tenancy.stores.redis.connection import Connection
from fairlane.tenancy.stores.redis.directory import RedisDirectory
from fairlane.tenancy.stores.redis.keeper import RedisLedgerKeeper
from fairlane.tenancy.stores.redis.ledger import RedisLedger
from fairlane.tenancy.stores.redis.locks import RedisLocks
from fairlane.tenancy.stores.redis.meter import RedisMeter
from fairlane.tenancy.stores.redis.migrations import migrate
from fairlane.tenancy.stores.redis.mover import LedgerMover
from fairlane.tenancy.stores.redis.outbox import RedisOutbox
from fairlane.tenancy.stores.redis.schema import MOVING_KEY
from fairlane.tenancy.stores.redis.watermark import Watermark

logger = logging.getLogger(__name__)


class LedgerOptions(NamedTuple):
    """Where records go from Redis."""

    url: str | None = None
    max_backlog: int = 0  # no limit
    accept_data_loss: bool = False


LEDGER_IN_REDIS = LedgerOptions()


class _BoundedMeter(RedisMeter):
    """Admits no request while too many records wait for PostgreSQL. Open ones go on, and are billed."""

    def __init__(self, connection: Connection, keeper: RedisLedgerKeeper) -> None:
        super().__init__(connection)
        self._keeper = keeper

    async def admit(self, lease: Lease, prompt_tokens: int, wanted_tokens: int) -> Grant:
        self._keeper.require_room()
        return await super().admit(lease, prompt_tokens, wanted_tokens)


class RedisStore:
    def __init__(
        self,
        url: str,
        clock: Callable[[], float] | None = None,
        *,
        moving: bool = False,
        accept_data_loss: bool = False,
        watermark_folder: Path | None = None,
        ledger: LedgerOptions = LEDGER_IN_REDIS,
    ) -> None:
        """Without a `clock`, the time is Redis's own, so that replicas agree on it. `moving` is for move-to-redis."""
        self._watermark = Watermark(url, watermark_folder)
        self._database = Database(ledger.url) if ledger.url else None
        try:
            with blocking_client(url) as client:
                self._warnings = _check_and_migrate(
                    client, self._watermark, moving=moving, trimming=bool(ledger.url), accept_data_loss=accept_data_loss
                )
        except (redis.RedisError, OSError, ValueError, TypeError) as error:
            raise StartupError(f"cannot use the Redis at --redis-url: {error}") from error
        self._connection = Connection(url, clock, self._watermark, accept_data_loss=accept_data_loss)
        self._saving: asyncio.Task[None] | None = None
        self.directory = RedisDirectory(self._connection)
        reader = PostgresReader(self._database, accept_data_loss=ledger.accept_data_loss) if self._database else None
        self.ledger = RedisLedger(self._connection, reader)
        self.outbox = RedisOutbox(self._connection)
        self.locks = RedisLocks(self._connection)
        self.mover: LedgerMover | None = None
        if self._database:
            self.mover = LedgerMover(
                self._connection,
                self.ledger,
                self._database,
                accept_redis_loss=accept_data_loss or moving,  # a move that is run again starts by emptying Redis
                accept_database_loss=ledger.accept_data_loss,
            )
        self.keeper = RedisLedgerKeeper(self._connection, self.ledger, self.locks, self.mover, ledger.max_backlog)
        self.meter = _BoundedMeter(self._connection, self.keeper)

    async def probe(self) -> None:
        """Also saves the watermark, without waiting for its folder, which requests do not need."""
        if not self._watermark.is_saved and (self._saving is None or self._saving.done()):
            self._saving = asyncio.create_task(asyncio.to_thread(self._watermark.save))
        await self._connection.follow_sentinels()
        await self.keeper.measure()
        await self._connection.call("probe")
        self.keeper.require_room()

    async def check(self) -> list[str]:
        await self.probe()
        return self._warnings

    async def aclose(self) -> None:
        if self._database:
            self._database.close()
        await self._connection.aclose()
        if self._saving:
            await self._saving
        self._watermark.save()


def _check_and_migrate(
    client: redis.Redis, watermark: Watermark, *, moving: bool, trimming: bool, accept_data_loss: bool
) -> list[str]:
    """Returns the durability warnings, which it has also logged."""
    checks.require_version(client)
    checks.require_permissions(client, moving=moving, trimming=trimming)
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
