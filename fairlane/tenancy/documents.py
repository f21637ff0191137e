"""Typed documents in a store. Every change is written together with its audit entry."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec

from fairlane.tenancy.records import Actor, AuditEntry
from fairlane.tenancy.store_api import Change, DirectoryStore

SERVER = Actor("server")  # for what a start or a command on the server's own machine does

_DOCUMENTS_PER_READ = 100

Document = TypeVar("Document", bound=msgspec.Struct)


def encode(value: object) -> str:
    return msgspec.json.encode(value).decode()


def decode(body: str | None, shape: type[Document]) -> Document | None:
    return msgspec.json.decode(body, type=shape) if body else None


def audit_entry(action: str, tenant_id: str | None, details: Any, by: Actor = SERVER) -> str:
    return encode(AuditEntry(round(time.time(), 3), action, tenant_id, details, *by))


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """For an audit entry."""
    names = [name for name in old | new if old.get(name) != new.get(name)]
    return {name: {"from": old.get(name), "to": new.get(name)} for name in names}


class Documents:
    """The base of a class that keeps one kind of them."""

    def __init__(self, store: DirectoryStore) -> None:
        self._store = store

    async def record(self, action: str, tenant_id: str | None, details: Any, by: Actor) -> None:
        """Audits a change that was made outside the store."""
        await self._write(action, tenant_id, details, by)

    async def _read(self, kind: str, name: str, shape: type[Document]) -> tuple[str | None, Document | None]:
        body = await self._store.get(kind, name)
        return body, decode(body, shape)

    async def _read_many(self, kind: str, names: Sequence[str], shape: type[Document]) -> dict[str, Document]:
        found: dict[str, Document] = {}
        for first in range(0, len(names), _DOCUMENTS_PER_READ):
            some = names[first : first + _DOCUMENTS_PER_READ]
            bodies = await self._store.get_many([(kind, name) for name in some])
            found |= {name: each for name, body in zip(some, bodies, strict=True) if (each := decode(body, shape))}
            await asyncio.sleep(0)  # a store's cache answers without letting other tasks run
        return found

    async def _scan(self, kind: str, shape: type[Document]) -> list[Document]:
        return [msgspec.json.decode(body, type=shape) for body in await self._store.scan(kind)]

    async def _write(self, action: str, tenant_id: str | None, details: Any, by: Actor, *changes: Change) -> bool:
        return await self._store.swap(changes, audit_entry(action, tenant_id, details, by))
