"""Webhooks' messages in SQLite."""

import sqlite3
from collections.abc import Sequence

import msgspec

from fairlane.tenancy.documents import encode
from fairlane.tenancy.records import Message
from fairlane.tenancy.stores.sqlite.database import Database

_QUEUE = "/outbox"  # of the reading threads; no tenant has this name


class SqliteOutbox:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, webhook: str, messages: Sequence[Message], cursor: str | None) -> None:
        def write(connection: sqlite3.Connection) -> None:
            connection.execute("BEGIN IMMEDIATE")
            rows = [(webhook, each.id, each.created_ms, each.due_ms, encode(each)) for each in messages]
            connection.executemany("INSERT OR IGNORE INTO outbox VALUES (?, ?, ?, ?, ?)", rows)
            if cursor:
                connection.execute("REPLACE INTO outbox_cursors VALUES (?, ?)", (webhook, cursor))

        await self._database.transact(write, fsync=bool(messages))

    async def cursor(self, webhook: str) -> str | None:
        rows = await self._database.read("SELECT cursor FROM outbox_cursors WHERE webhook = ?", webhook)
        return rows[0][0] if rows else None

    async def update(self, webhook: str, message: Message) -> None:
        statement = "UPDATE outbox SET due_ms = ?, body = ? WHERE webhook = ? AND id = ?"
        await self._write(statement, message.due_ms, encode(message), webhook, message.id)

    async def due(self, webhook: str, now_ms: int, limit: int) -> list[Message]:
        return await self._read("AND due_ms <= ? ORDER BY due_ms LIMIT ?", webhook, now_ms, limit)

    async def latest(self, webhook: str, limit: int) -> list[Message]:
        return await self._read("ORDER BY created_ms DESC, id DESC LIMIT ?", webhook, limit)

    async def prune(self, webhook: str, before_ms: int) -> None:
        await self._write("DELETE FROM outbox WHERE webhook = ? AND created_ms < ?", webhook, before_ms)

    async def _read(self, rest: str, *values: object) -> list[Message]:
        query = f"SELECT body FROM outbox WHERE webhook = ? {rest}"
        return await self._database.read_for(
            _QUEUE, lambda row: msgspec.json.decode(row[0], type=Message), query, *values
        )

    async def _write(self, statement: str, *values: object) -> None:
        """If a power cut undoes it, a message is only sent or kept once more."""
        await self._database.transact(lambda connection: connection.execute(statement, values).close(), fsync=False)
