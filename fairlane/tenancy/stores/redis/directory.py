"""Documents and the audit log in Redis. directory.lua makes the changes."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from fairlane.tenancy.store_api import Change
from fairlane.tenancy.stores.redis.connection import Connection, NoReply
from fairlane.tenancy.stores.redis.document_cache import DocumentCache
from fairlane.tenancy.stores.redis.schema import PREFIX

TENANT_IDS_KEY = PREFIX + "tenant_ids"

_SWAP_TIMEOUT_S = 10.0
_SWAP_RETRY_S = 0.1


def documents_key(kind: str) -> str:
    return f"{PREFIX}documents:{kind}"


async def call_swap(connection: Connection, operation: str, changes: Sequence[Change], *arguments: object) -> Any:
    """Repeats the call until Redis replies: it may have been applied, and a new key's secret is not stored."""
    token = secrets.token_hex(16)
    deadline_s = time.monotonic() + _SWAP_TIMEOUT_S
    while True:
        try:
            return await connection.call(operation, token, msgspec.json.encode(changes), *arguments)
        except NoReply:
            if time.monotonic() >= deadline_s:
                raise
        await asyncio.sleep(_SWAP_RETRY_S)


class RedisDirectory:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._cache = DocumentCache(connection)

    async def get(self, kind: str, name: str) -> str | None:
        """Through the script, so that a Redis which has lost data is an outage, and not a wrong or revived key."""
        body: str | None = await self._connection.call("get", kind, name, lane="documents")
        return body

    async def get_many(self, documents: Sequence[tuple[str, str]]) -> list[str | None]:
        return list(await self._connection.call("get_many", *itertools.chain(*documents), lane="documents"))

    async def get_recent(self, documents: Sequence[tuple[str, str]]) -> list[str | None]:
        return await self._cache.get_many(documents)

    async def tenant_page(self, after: str, limit: int) -> list[str]:
        return list(await self._connection.call("tenant_page", after, limit, lane="reports"))

    async def scan(self, kind: str) -> list[str]:
        return await self._connection.read_values(documents_key(kind))

    async def swap(self, changes: Sequence[Change], audit_entry: str) -> bool:
        return bool(await call_swap(self._connection, "swap", changes, audit_entry))

    async def audit_end(self) -> str | None:
        cursor: str | None = await self._connection.call("audit_end")
        return cursor

    async def audit_log(self, after: str | None, limit: int, newest_first: bool = False) -> list[tuple[str, str]]:
        entries = await self._connection.read_stream("audit", after, limit, newest_first)
        return [(cursor, fields["entry"]) for cursor, fields in entries]
