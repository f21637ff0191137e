"""How far the records have moved to PostgreSQL, as moves.lua tells it."""

from collections.abc import Sequence
from typing import Any

from fairlane.tenancy.stores.postgres.cursors import Cursor, Moved
from fairlane.tenancy.stores.redis.connection import Connection
from fairlane.tenancy.stores.redis.schema import MOVES_KEY, PREFIX


async def read_moved(connection: Connection) -> Moved:
    """With plain reads, which a restore can make although Redis has lost data. The list of refunds may be newer."""
    moves = await connection.read_hash(MOVES_KEY)
    refunded = await connection.read_hash(PREFIX + "refunded") if "refunds" in moves else {}
    numbers = [Cursor.parse(old).number for old in refunded]
    return Moved(moves.get("id"), Cursor.parse(moves.get("moved")), numbers, int(moves.get("refunds", 0)))


def parse_moved(reply: Sequence[Any]) -> Moved:
    ledger_id, end, refund_count, refunded = reply
    return Moved(ledger_id, Cursor.parse(end), [old.number for old in parse_refunds(refunded)], int(refund_count))


def parse_refunds(fields: Sequence[str]) -> dict[Cursor, Cursor]:
    """By the cursor of the record that each replaces."""
    cursors = list(map(Cursor.parse, fields))
    return dict(zip(cursors[::2], cursors[1::2], strict=True))
