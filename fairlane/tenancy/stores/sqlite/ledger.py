"""Billing in SQLite: settling a lease writes the request's record. Triggers in schema.py keep the rollups."""

import asyncio
import sqlite3
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from fairlane.engine_api import Usage
from fairlane.tenancy.meter import Amounts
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
from fairlane.tenancy.store_api import EVERY_RECORD, Posted, Posting, Selection
from fairlane.tenancy.stores.sqlite.database import RECORD_COLUMNS, Database, WriteGroup, cursor_range
from fairlane.tenancy.stores.sqlite.directory import SqliteDirectory
from fairlane.tenancy.stores.sqlite.meter import OpenLease, SqliteMeter

_LABELS = "key_id, model, tier, prices, outcome"
_COUNTS = "requests, prompt_tokens, cached_tokens, completion_tokens"
_FIND = f"SELECT position, {RECORD_COLUMNS} FROM ledger WHERE request_id = ?"
_STORED_ROLLUPS = f"""
    SELECT start_ms, '', {_LABELS}, {_COUNTS} FROM tallies
    WHERE tenant = ? AND period_ms = ? AND start_ms >= ? AND start_ms < ? AND requests
"""
_SUMMED_RECORDS = f"""
    SELECT finished_ms / {HOUR_MS} * {HOUR_MS} AS hour, CASE WHEN ?2 THEN end_user ELSE '' END AS shown_user, {_LABELS},
        count(*), sum(prompt_tokens), sum(cached_tokens), sum(completion_tokens)
    FROM ledger WHERE tenant = ?1 AND finished_ms >= ?3 AND finished_ms < ?4 GROUP BY hour, shown_user, {_LABELS}
"""
_DAILY_SUMS = f"""
    SELECT start_ms, end_user, {_LABELS}, {_COUNTS} FROM daily_sums
    WHERE tenant = '' AND start_ms >= ? AND start_ms < ? AND requests
"""
_USER_SUMS = f"""
    SELECT ?2, end_user, {_LABELS}, sum(requests), sum(prompt_tokens), sum(cached_tokens), sum(completion_tokens)
    FROM daily_sums WHERE tenant = ?1 AND start_ms >= ?2 AND start_ms < ?3 AND requests GROUP BY end_user, {_LABELS}
"""


class SqliteLedger:
    def __init__(self, database: Database, directory: SqliteDirectory, meter: SqliteMeter) -> None:
        self._database = database
        self._directory = directory
        self._meter = meter

    async def settle(self, lease: Lease, outcome: Outcome | None, used: Usage) -> bool:
        if opened := self._meter.leases.get(lease.request_id):
            async with opened.settling:
                if lease.request_id in self._meter.leases:
                    await self._bill(opened, outcome, used, lease.details)
                    return True
        return await self._settle_again(lease, outcome)

    async def _bill(self, opened: OpenLease, outcome: Outcome | None, used: Usage, details: Details) -> None:
        """The record and the lease's deletion share a transaction. The meters change only once that is committed."""
        lease = opened.lease if details == NO_DETAILS else replace(opened.lease, details=details)
        labels = lease.labels
        meters, status = await self._meter.current(lease.tenant, labels.key_id)
        finished_ms = status.meter.at_ms
        counts = Counts(1, used.prompt_tokens, used.cached_tokens, used.completion_tokens) if outcome else Counts()
        with meters.billing():
            if outcome:
                self._database.pending.records.append(record_row(lease, outcome, used, finished_ms))
            self._database.pending.released.append(lease.request_id)
            await self._database.commit(fsync=outcome is not None)
            self._meter.release(opened, Amounts(counts.requests, counts.total_tokens))
            meters.add_billed(labels.key_id, labels.prices, finished_ms, counts)

    async def _settle_again(self, lease: Lease, outcome: Outcome | None) -> bool:
        """For a lease that is released already. Only `failed` changes anything: it refunds the earlier record."""
        meters, status = await self._meter.current(lease.tenant, "")
        now_ms = status.meter.at_ms

        def find_or_refund(connection: sqlite3.Connection) -> LedgerRecord | None:
            if not (row := connection.execute(_FIND, [lease.request_id]).fetchone()):
                return None
            record = parse_record(row)
            if outcome == "failed" != record.outcome:
                connection.execute("BEGIN IMMEDIATE")
                connection.execute("DELETE FROM ledger WHERE request_id = ?", [lease.request_id])
                WriteGroup(records=[record_row(record.lease, "failed", Usage(), now_ms)]).write(connection)
            return record

        with meters.billing():
            record = await self._database.transact(find_or_refund)
            if record and outcome == "failed":
                labels = record.lease.labels
                meters.add_billed(labels.key_id, labels.prices, record.finished_ms, record.counts, sign=-1)
        return outcome in (record.outcome if record else None, "failed")

    async def post(self, posting: Posting) -> Posted:
        """Shielded, so that a caller's cancellation cannot leave the meter behind the file."""
        return await asyncio.shield(self._post(posting))

    async def _post(self, posting: Posting) -> Posted:
        """The debit is reserved while the file is written, so that no request is granted the same money."""
        meters, status = await self._meter.current(posting.tenant, "")
        meter = status.meter
        finished_ms = meter.at_ms
        debit = max(0, posting.debit)
        if debit and status.balance - meter.reserved_spend < debit:
            return "insufficient"
        lease = posting.correction
        records = [record_row(lease, CORRECTION, Usage(), finished_ms)] if lease else []
        meter.reserved_spend += debit
        try:
            with meters.billing():
                if not await self._directory.swap(posting.changes, posting.audit_entry, records):
                    return "conflict"
                if lease:
                    meters.add_billed("", lease.labels.prices, finished_ms, Counts(1))
        finally:
            meter.reserved_spend -= debit
        return "done"

    async def reap(self) -> None:
        expired = self._meter.expired_leases()
        await asyncio.gather(
            *(self.settle(opened.lease, opened.lease.outcome_if_expired, opened.checkpoint) for opened in expired)
        )

    async def records(
        self, tenant: str | None, after: str | None, limit: int, selection: Selection = EVERY_RECORD
    ) -> list[LedgerRecord]:
        source = "ledger WHERE ?1 IS NULL" if tenant is None else "ledger INDEXED BY ledger_by_tenant WHERE tenant = ?1"
        query = f"""
            SELECT position, {RECORD_COLUMNS} FROM {source}
                AND position > ?2 AND position < ?3 AND finished_ms >= ?4 AND finished_ms < ?5
            ORDER BY 1 {"DESC" if selection.newest_first else "ASC"} LIMIT ?6
        """
        bounds = (*cursor_range(after, selection.newest_first), selection.start_ms, selection.end_ms)
        return await self._database.read_for(tenant or "", parse_record, query, tenant, *bounds, limit)

    async def find(self, request_id: str) -> LedgerRecord | None:
        rows = await self._database.read(_FIND, request_id)
        return parse_record(rows[0]) if rows else None

    async def rollups(
        self, tenant: str, period_ms: int | None, start_ms: int, end_ms: int, by_user: bool = False
    ) -> list[Rollup]:
        query = (_STORED_ROLLUPS, tenant, period_ms) if period_ms else (_SUMMED_RECORDS, tenant, by_user)
        return await self._database.read_for(tenant, _parse_rollup, *query, start_ms, end_ms)

    async def daily_sums(self, start_ms: int, end_ms: int) -> list[Rollup]:
        return await self._database.read_for("/sums", _parse_rollup, _DAILY_SUMS, start_ms, end_ms)

    async def user_sums(self, tenant: str, start_ms: int, end_ms: int) -> list[Rollup]:
        return await self._database.read_for(tenant, _parse_rollup, _USER_SUMS, tenant, start_ms, end_ms)

    async def last_uses(self, tenant: str) -> dict[str, int]:
        query = "SELECT key_id, at_ms FROM last_uses WHERE tenant = ?"
        return dict(await self._database.read_for(tenant, lambda row: (row[0], row[1]), query, tenant))

    def settle_orphaned_leases(self) -> None:
        """For startup. The caller has the data folder's lock, so the server that opened these leases is dead."""
        now_ms = self._meter.now_ms()
        group = WriteGroup()
        for (body,) in self._database.writer.execute("SELECT body FROM leases").fetchall():
            lease, checkpoint = msgspec.json.decode(body, type=tuple[Lease, Usage])
            if outcome := lease.outcome_if_expired:
                group.records.append(record_row(lease, outcome, checkpoint, now_ms))
            group.released.append(lease.request_id)
        if group.released:
            self._database.write_now(group)


def parse_record(row: Sequence[Any]) -> LedgerRecord:
    """From a row of `position` and RECORD_COLUMNS."""
    position, request_id, tenant, *labels, outcome, prompt, cached, completion, started_ms, finished_ms = row[:-2]
    user, details = row[-2:]
    parsed = msgspec.json.decode(details, type=Details) if details else NO_DETAILS
    lease = Lease(request_id, tenant, Labels(*labels), started_ms, user, parsed)
    return LedgerRecord(str(position), lease, outcome, Counts(1, prompt, cached, completion), finished_ms)


def record_row(lease: Lease, outcome: str, used: Usage, finished_ms: int) -> Sequence[object]:
    counts = (used.prompt_tokens, used.cached_tokens, used.completion_tokens)
    details = "" if lease.details == NO_DETAILS else msgspec.json.encode(lease.details).decode()
    times_ms = (lease.started_ms, finished_ms)
    return (lease.request_id, lease.tenant, *lease.labels, outcome, *counts, *times_ms, lease.user, details)


def _parse_rollup(row: Sequence[Any]) -> Rollup:
    start_ms, user, key_id, model, tier, prices, outcome, *counts = row
    return Rollup(start_ms, Labels(key_id, model, tier, prices), outcome, Counts(*counts), user)
