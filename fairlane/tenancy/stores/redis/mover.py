"""Moves records from Redis to PostgreSQL, each exactly once, whichever of the three processes dies.

A batch takes three steps, and each leaves a cursor, so that `moved` <= the database's end <= `offered`:

1. Redis notes that the records are `offered`. From then on it lists any refund of them, for the database to apply.
2. One transaction adds the rows beyond the database's end, and advances that end. Its lock makes replicas take turns.
3. One script deletes the records from Redis, and advances `moved`.

Readers take what is up to `moved` from the database, and the rest from Redis. A database whose end is before `moved`
has lost data. If its end is beyond `offered`, Redis has.
"""

import logging
import secrets
from contextlib import AbstractAsyncContextManager

import msgspec

from fairlane.engine_api import Usage
from fairlane.tenancy.records import LedgerRecord
from fairlane.tenancy.request_ids import is_dated
from fairlane.tenancy.store_api import LedgerUnavailable
from fairlane.tenancy.stores.postgres import writer
from fairlane.tenancy.stores.postgres.cursors import START, Cursor, Moved
from fairlane.tenancy.stores.postgres.database import Database
from fairlane.tenancy.stores.postgres.writer import Transaction
from fairlane.tenancy.stores.redis.connection import Connection
from fairlane.tenancy.stores.redis.ledger import RedisLedger
from fairlane.tenancy.stores.redis.marks import parse_refunds, read_moved

logger = logging.getLogger(__name__)

RECORDS_PER_MOVE = 500  # reading and deleting them takes Redis about 3 ms
_RECORDS_PER_RECOVERY = 64


class LedgerMover:
    def __init__(
        self,
        connection: Connection,
        ledger: RedisLedger,
        database: Database,
        *,
        accept_redis_loss: bool,
        accept_database_loss: bool,
    ) -> None:
        self._connection = connection
        self._ledger = ledger
        self._database = database
        self._accept_redis_loss = accept_redis_loss
        self._accept_database_loss = accept_database_loss

    async def last_cursor(self) -> Cursor:
        return Cursor.parse(await self._connection.call("last_cursor"))

    async def align(self, *, take_over: bool = False) -> list[str]:
        """Makes the two ready for moves, or says why they are not. Returns the database's durability warnings.

        With `take_over`, a Redis that has moved nothing gets a database that another has filled.
        """
        while True:
            async with self._transaction() as transaction:
                if await self._offer(transaction, START, take_over=take_over):
                    return await transaction.durability_warnings()

    async def losses(self) -> list[str]:
        """What a restore's `align` would cost. It changes no record."""
        async with self._transaction() as transaction:
            moved = await read_moved(self._connection)
        if transaction.state.is_foreign(moved) and moved.end == START:
            return [
                "The cursors of the records at --ledger-url, which another Redis wrote. They are kept under new "
                "cursors, and that Redis can no longer use the database"
            ]
        transaction.state.require_own(moved)
        if transaction.state.lacks_records(moved):
            return ["Any usage records that both the database at --ledger-url and the backup lack, but not their sums"]
        return []

    async def move_batch(self, last: Cursor) -> bool:
        """Moves the oldest records, up to this cursor at most. Returns whether there is more to do."""
        async with self._transaction() as transaction:
            if not (offer := await self._offer(transaction, last)):
                return True
            moved, last, refunds = offer
            if last <= moved.end:
                return False
            records = await self._ledger.unmoved_records(moved.end, last, RECORDS_PER_MOVE)
            end = Cursor.parse(records[-1].cursor) if len(records) == RECORDS_PER_MOVE else last
            if end > transaction.state.end:
                await transaction.append(records, refunds, end)
        await self._connection.call("drop_moved", moved.ledger_id, str(moved.end), str(end), _index_entries(records))
        return end < last

    async def drain(self) -> None:
        last = await self.last_cursor()
        while await self.move_batch(last):
            pass

    async def finish(self) -> None:
        """For a command that has imported records: leaves none in Redis, and none set aside."""
        await self.drain()
        while await self.recover_batch():
            await self.drain()

    async def recover_batch(self) -> bool:
        """Bills again some of the records that Redis had lost. Returns whether there were any.

        The lock keeps any record from leaving Redis unseen, between the look at the table and the import.
        """
        async with self._transaction() as transaction:
            if not await self._offer(transaction, START):
                return True
            if taken := await transaction.take_set_aside(_RECORDS_PER_RECOVERY):
                await self._ledger.import_records([record for record, has_row in taken if not has_row])
            for record, _ in taken:
                if record.outcome == "failed":
                    await self._ledger.settle(record.lease, "failed", Usage())
        return bool(taken)

    def _transaction(self) -> AbstractAsyncContextManager[Transaction]:
        return writer.transaction(self._database)

    async def _offer(
        self, transaction: Transaction, last: Cursor, *, take_over: bool = False
    ) -> tuple[Moved, Cursor, dict[Cursor, Cursor]] | None:
        """How far the records may be copied, and their refunds. None if this transaction went to rewinding."""
        state = transaction.state
        moved = await read_moved(self._connection)
        if not (take_over and moved.end == START):
            state.require_own(moved)
        if not self._accept_database_loss:
            state.require_whole(moved)
        ledger_id = moved.ledger_id or await self._connection.call("name_ledger", secrets.token_hex(16))
        if state.is_foreign(moved):
            logger.info("Setting aside the records that another Redis wrote, to count them again")
        elif state.lacks_records(moved):
            logger.error("The database at --ledger-url has lost usage records, and that loss has been accepted")
        elif offer := await self._connection.call("offer", str(state.end), str(last)):
            if state.ledger_id != ledger_id:
                await transaction.set_state(ledger_id, START)
            return moved._replace(ledger_id=ledger_id), Cursor.parse(offer[0]), parse_refunds(offer[1])
        elif await self._ledger.unmoved_records(state.end.previous, state.end, 1):
            logger.warning("Redis has forgotten a move, but none of its records; they will be copied again")
        elif self._accept_redis_loss:
            logger.error("Redis has lost usage records; those in the database at --ledger-url will be counted again")
        else:
            await self._connection.call("declare_loss")
            raise LedgerUnavailable(
                "Redis has lost usage records that the database at --ledger-url has; start Redis from its newest data, "
                "run `fairlane restore`, or start one server once with --redis-accept-data-loss true"
            )
        await transaction.rewind(ledger_id, moved.end)
        return None


def _index_entries(records: list[LedgerRecord]) -> bytes:
    """For moves.lua's `drop_moved`, which then need not decode the records."""
    ids = [record.lease.request_id for record in records]
    return msgspec.json.encode(
        {
            "ids": ids,
            "cursors": [record.cursor for record in records],
            "dated_ids": list(filter(is_dated, ids)),
            "tenants": {record.lease.tenant for record in records},
        }
    )
