"""The connection pool that the store's parts share, and the one Lua script through which they write."""

import hashlib
import logging
import re
from collections.abc import Awaitable, Callable, Hashable
from importlib import resources
from string import Template
from typing import Any

import redis
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import SentinelConnectionPool
from redis.backoff import NoBackoff
from redis.client import NEVER_DECODE

from fairlane.tenancy.meter import GRANT_DIVISOR, LIMITS, MIN_GRANT_TOKENS
from fairlane.tenancy.periods import DAY_MS, HOUR_MS
from fairlane.tenancy.records import BATCH_TIER
from fairlane.tenancy.store_api import LEASE_S, BadCursor, StoreUnavailable
from fairlane.tenancy.stores.lanes import Lanes
from fairlane.tenancy.stores.redis import migrations, schema
from fairlane.tenancy.stores.redis.address import async_client
from fairlane.tenancy.stores.redis.failover import FailoverGate
from fairlane.tenancy.stores.redis.watermark import Watermark

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 64
LANE_CONNECTIONS = 16
_WAIT_S = 4  # for a lane, again for a connection, and again for a failover

# Redis refuses only these at its maxmemory. What has been admitted can still be billed, and a key can be revoked.
_NEED_FREE_MEMORY = ("admit", "probe", "import_records")

_LUA_FILES = (
    "prelude.lua",
    "checkpoint.lua",
    "money.lua",
    "rules.lua",
    "meter.lua",
    "directory.lua",
    "rollups.lua",
    "ledger.lua",
    "reports.lua",
    "outbox.lua",
    "locks.lua",
    "moves.lua",
)
_DISPATCH = """
if operations[ARGV[1]] then
  local reply = operations[ARGV[1]](unpack(ARGV, 5)) or false
  return {commits, audit_end, reply}
end
"""
SCRIPT = Template(
    "".join(resources.files(__package__).joinpath(name).read_text() + _DISPATCH for name in _LUA_FILES)
).substitute(
    HOUR_MS=HOUR_MS,
    DAY_MS=DAY_MS,
    LEASE_MS=int(1000 * LEASE_S),
    GRANT_DIVISOR=GRANT_DIVISOR,
    MIN_GRANT_TOKENS=MIN_GRANT_TOKENS,
    BATCH_TIER=BATCH_TIER,
    LIMITS=", ".join(
        f"{name} = {{unit = {kind.unit!r}, counter = {kind.counter!r}, is_quota = {str(kind.is_quota).lower()}}}"
        for name, kind in LIMITS.items()
    ),
)
_SCRIPT = f"#!lua flags=allow-oom\n{SCRIPT}"
_SCRIPT_IF_MEMORY_IS_FREE = f"#!lua\n{SCRIPT}"
_DIGESTS = {
    script: hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()
    for script in (_SCRIPT, _SCRIPT_IF_MEMORY_IS_FREE)
}


class NoReply(StoreUnavailable):
    """Redis could not be reached, or its reply did not arrive."""


class Connection:
    def __init__(
        self, url: str, clock: Callable[[], float] | None, watermark: Watermark, *, accept_data_loss: bool
    ) -> None:
        self._clock = clock
        self._watermark = watermark
        self._accept_data_loss = accept_data_loss
        # One immediate retry replaces a connection that a restart broke, or that leads to a primary which has become
        # a replica. Every operation may safely run twice.
        retry = Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError, redis.ReadOnlyError))
        self._client = async_client(url, max_connections=MAX_CONNECTIONS, decode_responses=True, retry=retry)
        pool = self._client.connection_pool
        self._failover = FailoverGate(pool) if isinstance(pool, SentinelConnectionPool) else None
        self._pool = Lanes(MAX_CONNECTIONS, _WAIT_S)
        self._lanes = Lanes(LANE_CONNECTIONS, _WAIT_S)
        self.audit_end: str | None = None  # the latest that a reply has shown

    async def call(self, operation: str, *arguments: Any, lane: Hashable = None, binary: bool = False) -> Any:
        """Runs one of the script's `operations`, atomically. The calls of one `lane` get only a part of the pool.

        With `binary`, the reply's strings are bytes.
        """
        async with self._lanes.enter(lane):
            try:
                return await self._run(operation, *arguments, binary=binary)
            except StoreUnavailable as error:
                if not str(error).startswith("DATALOSS"):
                    raise
            if not self._accept_data_loss:
                raise StoreUnavailable(self._watermark.loss_message)
            logger.error("Redis has lost usage records or key changes, and that loss has been accepted")
            await self._run("accept_loss")
            return await self._run(operation, *arguments, binary=binary)

    async def read_values(self, key: str) -> list[str]:
        return list(await self._send(lambda: self._client.hvals(key)))

    async def read_hash(self, key: str) -> dict[str, str]:
        return dict(await self._send(lambda: self._client.hgetall(key)))

    async def read_stream(
        self, stream: str, after: str | None, limit: int, newest_first: bool, first: str = "-", last: str = "+"
    ) -> list[tuple[str, dict[str, str]]]:
        """(cursor, fields) of the entries from `first` to `last`, which follow a pagination cursor."""
        if after is not None and not re.fullmatch(r"[0-9]{1,18}-[0-9]{1,18}", after):
            raise BadCursor
        read, start, end = (self._client.xrevrange, last, first) if newest_first else (self._client.xrange, first, last)
        return list(await self._send(lambda: read(schema.PREFIX + stream, f"({after}" if after else start, end, limit)))

    async def follow_sentinels(self) -> None:
        if self._failover:
            await self._failover.follow()

    async def aclose(self) -> None:
        if self._failover:
            await self._failover.aclose()
        await self._client.aclose()

    async def _run(self, operation: str, *arguments: Any, binary: bool = False) -> Any:
        script = _SCRIPT_IF_MEMORY_IS_FREE if operation in _NEED_FREE_MEMORY else _SCRIPT
        now_ms = int(self._clock() * 1000) if self._clock else ""
        header = (operation, now_ms, len(migrations.STEPS), self._watermark.commits)
        commits, audit_end, reply = await self._send(lambda: self._evaluate(script, binary, *header, *arguments))
        if commits >= self._watermark.commits:  # replies may overtake each other
            self._watermark.commits = commits
            self.audit_end = audit_end.decode() if binary and audit_end else audit_end
        return reply

    async def _evaluate(self, script: str, binary: bool, *arguments: Any) -> Any:
        """The client's own Script class cannot leave a reply undecoded."""
        command = ("EVALSHA", _DIGESTS[script], 1, schema.PREFIX, *arguments)
        options = {NEVER_DECODE: True} if binary else {}
        try:
            return await self._client.execute_command(*command, **options)
        except redis.exceptions.NoScriptError:
            await self._client.script_load(script)
            return await self._client.execute_command(*command, **options)

    async def _send(self, command: Callable[[], Awaitable[Any]]) -> Any:
        async with self._pool.enter(None):
            if self._failover:
                await self._failover.wait(_WAIT_S)
            try:
                return await command()
            except (redis.ConnectionError, redis.TimeoutError, OSError) as error:
                raise NoReply(str(error)) from error
            except redis.RedisError as error:
                raise StoreUnavailable(str(error)) from error
