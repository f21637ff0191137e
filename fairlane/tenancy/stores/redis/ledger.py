"""The ledger in Redis. ledger.lua does the billing; this file calls it, and reads records and rollups back.

Older records may have moved to PostgreSQL. Each read learns how far they have with its read of Redis, or after it, so
that a record which moves meanwhile is found exactly once.
"""

from collections.abc import AsyncIterator, Container, Sequence

import msgspec
from msgspec.structs import replace

from fairlane.engine_api import Usage
from fairlane.money import format_money
from fairlane.tenancy.periods import HOUR_MS
from fairlane.tenancy.records import (
    CORRECTION,
    NO_DETAILS,
    Counts,
    Details,
    Labels,
    Lease,
    LedgerRecord,
    Outcome,
    Rollup,
)
from fairlane.tenancy.store_api import EVERY_RECORD, LedgerUnavailable, Posted, Posting, Selection
from fairlane.tenancy.stores.postgres.cursors import MAX_PART, START, Cursor, Moved
from fairlane.tenancy.stores.postgres.reader import PostgresReader
from fairlane.tenancy.stores.redis.connection import Connection
from fairlane.tenancy.stores.redis.directory import call_swap
from fairlane.tenancy.stores.redis.marks import parse_moved, read_moved
from fairlane.tenancy.stores.redis.schema import PREFIX

NEEDS_LEDGER_URL = (
    "this Redis has moved usage records to PostgreSQL; give the --ledger-url that the other replicas have"
)

# Redis serves no one else while a script runs. Each of these takes it about a millisecond.
_RECORDS_PER_SUM = 64
_RECORDS_PER_READ = 128
_ROLLUPS_PER_READ = 64
_SUMS_PER_READ = 192
_LEASES_PER_REAP = 100

_Row = tuple[int, str, str, int, int, int, int, str]  # a period's start, the labels as JSON, outcome, Counts and user


class RedisLedger:
    def __init__(self, connection: Connection, reader: PostgresReader | None) -> None:
        self._connection = connection
        self._reader = reader

    async def settle(self, lease: Lease, outcome: Outcome | None, used: Usage) -> bool:
        counts = (used.prompt_tokens, used.cached_tokens, used.completion_tokens)
        lane = ("lease", lease.tenant)
        details = [] if lease.details == NO_DETAILS else [msgspec.json.encode(lease.details)]
        reply = await self._connection.call("settle", lease.request_id, outcome or "", *counts, *details, lane=lane)
        if reply != "moved":
            return bool(reply)
        if outcome == "failed":
            await self._refund_moved(lease.request_id)
            return True
        record = await self._find_moved(await read_moved(self._connection), lease.request_id)
        return outcome == (record.outcome if record else None)

    async def post(self, posting: Posting) -> Posted:
        lease = posting.correction
        record = [msgspec.json.encode(_stored_form(lease, CORRECTION, Counts()))] if lease else []
        arguments = (posting.audit_entry, posting.tenant, format_money(posting.debit), *record)
        posted: Posted = await call_swap(self._connection, "post", posting.changes, *arguments)
        return posted

    async def reap(self) -> None:
        while await self._connection.call("reap", _LEASES_PER_REAP):
            pass

    async def find(self, request_id: str) -> LedgerRecord | None:
        found = await self._connection.call("find_record", request_id)
        if found == "moved":
            return await self._find_moved(await read_moved(self._connection), request_id)
        return _parse_record(*found) if found else None

    async def records(
        self, tenant: str | None, after: str | None, limit: int, selection: Selection = EVERY_RECORD
    ) -> list[LedgerRecord]:
        """A cursor's time is never before its record's, and is after it only if the record is backdated."""
        start_ms, end_ms, newest_first = selection
        last_ms = end_ms
        if end_ms != EVERY_RECORD.end_ms and (backdated := await self._connection.call("last_backdated")):
            last_ms = max(end_ms, Cursor.parse(backdated).ms)
        stream = "ledger" if tenant is None else f"ledger:{tenant}"
        found: list[LedgerRecord] = []
        while len(found) < limit:
            count = min(limit, _RECORDS_PER_READ)
            entries = await self._connection.read_stream(
                stream, after, count, newest_first, str(start_ms), str(last_ms)
            )
            moved = await read_moved(self._connection)
            page = [_parse_record(at, fields["record"]) for at, fields in entries if Cursor.parse(at) > moved.end]
            selected = [record for record in page if start_ms <= record.finished_ms < end_ms]
            if newest_first:
                found += selected
                if len(page) < count:
                    last = Cursor.parse(after).previous if after else Cursor(last_ms, MAX_PART)
                    older = (Cursor(start_ms, 0), last, limit - len(found))
                    found += await self._moved_records(moved, tenant, *older, selection)
                    break
            else:
                first = Cursor.parse(after) if after else Cursor(start_ms, 0)
                older = (first, Cursor(last_ms, MAX_PART), limit - len(found))
                found += (*await self._moved_records(moved, tenant, *older, selection), *selected)
                if len(entries) < count:
                    break
            after = page[-1].cursor if page else str(moved.end)
        return found[:limit]

    async def rollups(
        self, tenant: str, period_ms: int | None, start_ms: int, end_ms: int, by_user: bool = False
    ) -> list[Rollup]:
        if period_ms:
            return await self._stored_rollups(tenant, period_ms, start_ms, end_ms)
        return await self._summed_records(tenant, start_ms, end_ms, by_user)

    async def daily_sums(self, start_ms: int, end_ms: int) -> list[Rollup]:
        return [rollup async for page in self._pages_of_sums("", start_ms, end_ms) for rollup in page]

    async def user_sums(self, tenant: str, start_ms: int, end_ms: int) -> list[Rollup]:
        sums: dict[tuple[Labels, str, str], Counts] = {}
        async for page in self._pages_of_sums(tenant, start_ms, end_ms):
            for _, labels, outcome, counts, user in page:
                earlier = sums.get(group := (labels, outcome, user))
                sums[group] = earlier.plus(counts) if earlier else counts
        return [Rollup(start_ms, labels, outcome, counts, user) for (labels, outcome, user), counts in sums.items()]

    async def last_uses(self, tenant: str) -> dict[str, int]:
        uses = await self._connection.read_hash(f"{PREFIX}last_uses:{tenant}")
        return {key_id: int(at_ms) for key_id, at_ms in uses.items()}

    async def import_records(self, records: Sequence[LedgerRecord], in_sums: Container[str] = ()) -> None:
        """Appends another store's records, keeping their times. The sums have the requests `in_sums` already."""
        rows = [
            (lease.request_id, _stored_form(lease, outcome, counts), finished_ms, lease.request_id in in_sums)
            for _, lease, outcome, counts, finished_ms in records
        ]
        await self._connection.call("import_records", msgspec.json.encode(rows))

    async def unmoved_records(self, after: Cursor, last: Cursor, limit: int) -> list[LedgerRecord]:
        entries = await self._connection.read_stream("ledger", str(after), limit, False, last=str(last))
        return [_parse_record(cursor, fields["record"]) for cursor, fields in entries]

    async def stray_records(self) -> AsyncIterator[list[LedgerRecord]]:
        """Those in PostgreSQL that Redis may have lost."""
        if self._reader:
            async for page in self._reader.strays(await read_moved(self._connection)):
                yield page

    async def verify_database(self) -> None:
        await self._database.verify(await read_moved(self._connection))

    @property
    def _database(self) -> PostgresReader:
        if not self._reader:
            raise LedgerUnavailable(NEEDS_LEDGER_URL)
        return self._reader

    async def _find_moved(self, moved: Moved, request_id: str) -> LedgerRecord | None:
        return await self._database.find(moved, request_id) if moved.end != START else None

    async def _refund_moved(self, request_id: str) -> None:
        """An earlier refund is listed in `moved`, or is in the database, or has changed the count of refunds."""
        while True:
            moved = await read_moved(self._connection)
            record = await self._find_moved(moved, request_id)
            if not record or record.outcome == "failed" or Cursor.parse(record.cursor).number in moved.refunded:
                return
            stored = msgspec.json.encode(_stored_form(record.lease, record.outcome, record.counts))
            arguments = (moved.refund_count, request_id, record.cursor, stored, record.finished_ms)
            if await self._connection.call("refund_moved", *arguments):
                return

    async def _moved_records(
        self, moved: Moved, tenant: str | None, after: Cursor, last: Cursor, limit: int, selection: Selection
    ) -> list[LedgerRecord]:
        after = max(after, Cursor(selection.start_ms, 0))
        last = min(last, moved.end)
        if after >= last or limit <= 0:
            return []
        return await self._database.records(moved, tenant, after, last, limit, selection)

    async def _pages_of_sums(self, tenant: str, start_ms: int, end_ms: int) -> AsyncIterator[list[Rollup]]:
        after = f"{start_ms:015}"
        while after:
            after, rows = await self._connection.call(
                "read_daily_sums", tenant, after, end_ms, _SUMS_PER_READ, lane="reports"
            )
            yield _parse_rollups(rows)

    async def _stored_rollups(self, tenant: str, period_ms: int, start_ms: int, end_ms: int) -> list[Rollup]:
        rollups: list[Rollup] = []
        first = str(start_ms)
        while True:
            last, rows = await self._connection.call(
                "read_rollups", tenant, period_ms, first, f"({end_ms}", _ROLLUPS_PER_READ, lane="reports"
            )
            if not last:
                return rollups
            rollups += _parse_rollups(rows)
            first = f"({last}"

    async def _summed_records(self, tenant: str, start_ms: int, end_ms: int, by_user: bool) -> list[Rollup]:
        """A record is found by its cursor's time, unless it is backdated."""
        ranges = [(Cursor(start_ms, 0), Cursor(end_ms - 1, MAX_PART), 0)]
        for hour_ms in range(start_ms // HOUR_MS * HOUR_MS, end_ms, HOUR_MS):
            if cursors := await self._connection.call("backdated", tenant, hour_ms):
                first, last = map(Cursor.parse, cursors.split())
                ranges.append((first.previous, last, hour_ms))
        sums: dict[Rollup, Counts] = {}
        for after, last, hour_ms in ranges:
            times_ms = range(max(start_ms, hour_ms), min(end_ms, hour_ms + HOUR_MS) if hour_ms else end_ms)
            async for page in self._pages_of_summed_records(tenant, after, last, hour_ms, times_ms, by_user):
                for rollup in page:
                    group = rollup._replace(counts=Counts())
                    sums[group] = sums.get(group, Counts()).plus(rollup.counts)
        return [group._replace(counts=counts) for group, counts in sums.items()]

    async def _pages_of_summed_records(
        self, tenant: str, after: Cursor, last: Cursor, backdated_hour_ms: int, times_ms: range, by_user: bool
    ) -> AsyncIterator[list[Rollup]]:
        """Each server sums its own records. Before each of Redis's pages come those that it no longer had."""
        selected = (backdated_hour_ms, times_ms.start, times_ms.stop, "1" if by_user else "")
        while True:
            marks, (cursor, rows) = await self._connection.call(
                "sum_unmoved_records", tenant, f"({after}", str(last), _RECORDS_PER_SUM, *selected, lane="reports"
            )
            moved = parse_moved(marks)
            if after < (end := min(last, moved.end)):
                async for page in self._database.sums(
                    moved, tenant, after, end, times_ms, by_user=by_user, backdated=backdated_hour_ms > 0
                ):
                    yield page
            yield _parse_rollups(rows)
            if not cursor:
                return
            after = Cursor.parse(cursor)


def _stored_form(lease: Lease, outcome: str, counts: Counts) -> dict[str, str]:
    return {
        "tenant": lease.tenant,
        "lease": msgspec.json.encode(lease).decode(),
        "labels": msgspec.json.encode(lease.labels).decode(),
        "outcome": outcome,
        "prompt": str(counts.prompt_tokens),
        "cached": str(counts.cached_tokens),
        "completion": str(counts.completion_tokens),
    }


def _parse_record(cursor: str, body: str) -> LedgerRecord:
    record = msgspec.json.decode(body)
    counts = Counts(1, int(record["prompt"]), int(record["cached"]), int(record["completion"]))
    lease = msgspec.json.decode(record["lease"], type=Lease)
    if "details" in record:
        lease = replace(lease, details=msgspec.json.decode(record["details"], type=Details))
    finished_ms = int(record.get("finished") or cursor.partition("-")[0])
    return LedgerRecord(cursor, lease, record["outcome"], counts, finished_ms)


def _parse_rollups(rows: str) -> list[Rollup]:
    if rows == "{}":  # how cjson writes an empty list
        return []
    return [
        Rollup(start_ms, msgspec.json.decode(labels, type=Labels), outcome, Counts(*counts), user)
        for start_ms, labels, outcome, *counts, user in msgspec.json.decode(rows, type=list[_Row], strict=False)
        if counts[0]  # a refund may have emptied a rollup
    ]
