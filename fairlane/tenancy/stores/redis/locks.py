"""Locks, the replica registry and the counts of service in Redis, by way of locks.lua."""

from collections.abc import Mapping
from itertools import chain

from fairlane.tenancy.stores.redis.connection import Connection


class RedisLocks:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def claim(self, name: str, holder: str, seconds: float) -> bool:
        return bool(await self._connection.call("claim", name, holder, int(1000 * seconds)))

    async def heartbeat(self, replica: str, body: str, seconds: float) -> None:
        await self._connection.call("heartbeat", replica, body, int(1000 * seconds))

    async def replicas(self) -> list[str]:
        return list(await self._connection.call("replicas"))

    async def add_service(self, replica: str, call: int, service: Mapping[str, int], seconds: float) -> list[int]:
        pairs = chain.from_iterable(service.items())
        return list(await self._connection.call("add_service", replica, call, int(1000 * seconds), *pairs))
