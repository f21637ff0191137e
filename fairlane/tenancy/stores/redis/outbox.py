"""Webhooks' messages in Redis, by way of outbox.lua."""

from collections.abc import Sequence
from typing import Any

import msgspec

from fairlane.tenancy.documents import encode
from fairlane.tenancy.records import Message
from fairlane.tenancy.stores.redis.connection import Connection

_MESSAGES_PER_PRUNE = 200


class RedisOutbox:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def add(self, webhook: str, messages: Sequence[Message], cursor: str | None) -> None:
        await self._call("add", webhook, cursor or "", *map(encode, messages))

    async def cursor(self, webhook: str) -> str | None:
        cursor: str | None = await self._call("cursor", webhook)
        return cursor

    async def update(self, webhook: str, message: Message) -> None:
        await self._call("update", webhook, encode(message))

    async def due(self, webhook: str, now_ms: int, limit: int) -> list[Message]:
        return [msgspec.json.decode(body, type=Message) for body in await self._call("due", webhook, now_ms, limit)]

    async def latest(self, webhook: str, limit: int) -> list[Message]:
        return [msgspec.json.decode(body, type=Message) for body in await self._call("latest", webhook, limit)]

    async def prune(self, webhook: str, before_ms: int) -> None:
        while await self._call("prune", webhook, before_ms, _MESSAGES_PER_PRUNE):
            pass

    async def _call(self, operation: str, *arguments: object) -> Any:
        return await self._connection.call(f"outbox_{operation}", *arguments, lane="outbox")
