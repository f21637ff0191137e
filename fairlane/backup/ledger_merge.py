"""Adds bills to a ledger from wherever they are still known, each of them once."""

import hashlib
import sqlite3
from collections.abc import Sequence
from typing import Any

from fairlane.backup.report import Report, counted, listed
from fairlane.backup.salvage import Rows
from fairlane.tenancy.periods import DAY_MS, HOUR_MS
from fairlane.tenancy.stores.sqlite.database import RECORD_COLUMNS, record_checksum
from fairlane.tenancy.stores.sqlite.integrity import GROUP_COLUMNS

_STAND_IN_PREFIX = "recovered_"
_COUNTS = "requests, prompt_tokens, cached_tokens, completion_tokens"
_IN_GROUP = f"({GROUP_COLUMNS}) = (?, ?, ?, ?, ?, ?)"
_INSERT = f"INSERT OR IGNORE INTO ledger (position, {RECORD_COLUMNS}, checksum) VALUES ({', '.join('?' * 16)})"
# Known hourly rollups that differ from the ledger's. One counts only if its day's hours add up to the daily rollup.
_DIFFERING_HOURS = f"""
    WITH sound AS (
        SELECT {GROUP_COLUMNS}, start_ms / {DAY_MS} * {DAY_MS},
            sum(requests), sum(prompt_tokens), sum(cached_tokens), sum(completion_tokens)
        FROM known WHERE period_ms = {HOUR_MS} GROUP BY {GROUP_COLUMNS}, start_ms / {DAY_MS}
        INTERSECT SELECT {GROUP_COLUMNS}, start_ms, {_COUNTS} FROM known WHERE period_ms = {DAY_MS}
    ), sound_days (tenant, key_id, model, tier, prices, outcome, day_ms, a, b, c, d) AS (SELECT * FROM sound)
    SELECT {GROUP_COLUMNS}, start_ms, {_COUNTS} FROM known JOIN sound_days USING ({GROUP_COLUMNS})
    WHERE period_ms = {HOUR_MS} AND day_ms = start_ms / {DAY_MS} * {DAY_MS}
    EXCEPT SELECT {GROUP_COLUMNS}, start_ms, {_COUNTS} FROM tallies WHERE period_ms = {HOUR_MS}
"""


def add_records(connection: sqlite3.Connection, rows: Rows) -> int:
    """A record keeps its cursor if that is free, and a refund replaces its record. Returns how many were new."""
    added = 0
    for position, *row in rows:
        request_id, outcome = row[0], row[6]
        found = connection.execute("SELECT outcome FROM ledger WHERE request_id = ?", [request_id]).fetchone()
        if found is None:
            added += 1
        elif outcome == "failed" != found[0]:
            connection.execute("DELETE FROM ledger WHERE request_id = ?", [request_id])
        else:
            continue
        if not connection.execute(_INSERT, (position, *row, record_checksum(row))).rowcount:
            connection.execute(_INSERT, (None, *row, record_checksum(row)))
    return added


def advance_cursors(connection: sqlite3.Connection, position: int) -> None:
    connection.execute("DELETE FROM sqlite_sequence WHERE name = 'ledger'")
    connection.execute("INSERT INTO sqlite_sequence VALUES ('ledger', ?)", [position])


def add_stand_ins(connection: sqlite3.Connection, rollups: Rows, report: Report) -> None:
    """Where records are lost but their hour's totals are not, adds as many records that make up those totals.

    It replaces the stand-ins of an earlier repair, as a backup may have brought back the records that they stood for.
    """
    connection.execute("CREATE TEMP TABLE known AS SELECT * FROM tallies WHERE false")
    connection.executemany(f"INSERT INTO known VALUES ({', '.join('?' * 12)})", rollups)
    added = 0
    in_doubt = set()
    for row in connection.execute(_DIFFERING_HOURS).fetchall():
        requests, *tokens = missing = _missing_counts(connection, row[:6], row[6], row[7:])
        if requests > 0:
            added += add_records(connection, _stand_ins(row[:6], row[6], requests, tokens))
        elif requests == 0 and any(missing):
            in_doubt.add(row[0])
    if added:
        report.notes.append(f"Made {counted(added, 'usage record')} from the hourly totals, in place of lost ones")
    if in_doubt:
        report.losses.append(f"The right token counts in a usage record of these tenants: {listed(in_doubt)}")


def _missing_counts(
    connection: sqlite3.Connection, group: Sequence[str], hour_ms: int, known: Sequence[int]
) -> list[int]:
    stand_ins = f"{_IN_GROUP} AND finished_ms = ? AND request_id GLOB '{_STAND_IN_PREFIX}*'"
    connection.execute(f"DELETE FROM ledger WHERE {stand_ins}", (*group, hour_ms))
    query = f"SELECT {_COUNTS} FROM tallies WHERE {_IN_GROUP} AND period_ms = {HOUR_MS} AND start_ms = ?"
    recorded = connection.execute(query, (*group, hour_ms)).fetchone() or (0, 0, 0, 0)
    return [total - part for total, part in zip(known, recorded, strict=True)]


def _stand_ins(group: Sequence[str], hour_ms: int, requests: int, tokens: Sequence[int]) -> Rows:
    """The first has all the tokens."""
    name = hashlib.sha256(repr((group, hour_ms)).encode()).hexdigest()[:24]
    for number in range(requests):
        counts: list[Any] = [max(0, count) if number == 0 else 0 for count in tokens]
        yield None, f"{_STAND_IN_PREFIX}{name}_{number}", *group, *counts, hour_ms, hour_ms, "", ""
