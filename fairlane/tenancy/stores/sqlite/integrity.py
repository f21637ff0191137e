"""Finds out whether a data folder's database is damaged or has lost commits, without changing it."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from fairlane.engine_api import Usage
from fairlane.errors import StartupError
from fairlane.tenancy.admin_keys import ADMIN_KEY, AdminKey
from fairlane.tenancy.catalogue import ALIAS, MODEL_ORDER, Alias, ModelOrder
from fairlane.tenancy.payments import Entry
from fairlane.tenancy.periods import DAY_MS, HOUR_MS
from fairlane.tenancy.plans import Plan
from fairlane.tenancy.pricing import Pricing
from fairlane.tenancy.records import Budget, Credited, Key, Lease, Message, Tenant
from fairlane.tenancy.store_api import BUDGET, CREDITED, KEY, PLAN, PRICING, TENANT
from fairlane.tenancy.stores.sqlite import schema, wal
from fairlane.tenancy.stores.sqlite.change_log import CHANGE_LOG_NAME, DirectoryCopy, read_change_log
from fairlane.tenancy.stores.sqlite.database import record_checksum, record_columns_in
from fairlane.tenancy.stores.sqlite.schema import FILE_NAME, connect_briefly, read_version, sibling
from fairlane.tenancy.stores.sqlite.witness import WITNESS_NAME, read_witness
from fairlane.tenancy.webhooks import WEBHOOK, Webhook

# A start checks every page and every sum. Indexes and each record's checksum take four times as long again, so it
# checks those only up to this many records.
THOROUGH_RECORDS = 500_000

GROUP_COLUMNS = "tenant, key_id, model, tier, prices, outcome"
_RECORDS_PER_SUM = 10_000  # so that SQLite sorts them in memory
_SUMMED_RECORDS = f"""
    SELECT finished_ms / {HOUR_MS} * {HOUR_MS} AS hour, {GROUP_COLUMNS},
        count(*), sum(prompt_tokens), sum(cached_tokens), sum(completion_tokens), max(position)
    FROM (SELECT * FROM ledger WHERE position > ? ORDER BY position LIMIT {_RECORDS_PER_SUM})
    GROUP BY hour, {GROUP_COLUMNS}
"""
_STORED_ROLLUPS = f"""
    SELECT start_ms, {GROUP_COLUMNS}, requests, prompt_tokens, cached_tokens, completion_tokens FROM tallies
    WHERE period_ms = ?
"""
_DAILY_TOTALS = "SELECT total(requests), total(prompt_tokens), total(cached_tokens), total(completion_tokens) FROM"
_SHAPES = {
    **{PLAN: Plan, PRICING: Pricing, BUDGET: Budget, ADMIN_KEY: AdminKey, WEBHOOK: Webhook},
    **{CREDITED: Credited, "credit": Entry, "correction": Entry, ALIAS: Alias, MODEL_ORDER: ModelOrder},
}
_NOT_DAMAGE = (
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_PERM),
    *(sqlite3.SQLITE_PROTOCOL, sqlite3.SQLITE_READONLY),
)


class Damage(Exception):
    """Its message completes a sentence whose subject is the database."""


def has_store(folder: Path) -> bool:
    """Whether the folder has a database, or had one."""
    return any((folder / name).exists() for name in (FILE_NAME, f"{FILE_NAME}-wal", WITNESS_NAME, CHANGE_LOG_NAME))


def check_folder(folder: Path, *, thorough: bool = False, copy: Path | None = None) -> bool:
    """Raises Damage, or returns whether the change log is up to date. A server may be writing.

    With `copy`, it copies the database there, and checks that instead.
    """
    path = folder / FILE_NAME
    # These two are read before the database, which is then at least as new.
    witnessed = read_witness(folder)
    logged = read_change_log(folder)
    if not (path.exists() and path.stat().st_size):  # SQLite would delete an empty file's log
        raise Damage("is empty" if path.exists() else "is missing")
    if witnessed is None and has_lost_wal(path):
        raise Damage("has lost its write-ahead log")
    if witnessed is None and wal.hides_durable_commits(sibling(path, "-wal")):
        raise Damage("has a damaged write-ahead log")
    if copy:
        _copy(path, copy)
    with reading(copy or path) as connection:
        if witnessed and connection.execute("PRAGMA application_id").fetchone()[0] != schema.APPLICATION_ID:
            raise Damage("has a damaged header, or is another program's database")
        version = check_database(connection, path, thorough=thorough)
        commits = connection.execute("SELECT max(count) FROM commits").fetchone()[0] if version > 1 else 0
        if witnessed and commits < witnessed.commits:
            raise Damage(f"has lost its last {witnessed.commits - commits:,} commits")
        return _check_directory(DirectoryCopy.of(connection), logged)


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """One snapshot of a database. A read-only connection leaves the write-ahead log as it is when it closes."""
    try:
        with closing(connect_briefly(path, read_only=sibling(path, "-wal").exists())) as connection:
            connection.execute("BEGIN")
            connection.execute("PRAGMA user_version")  # the first read begins the snapshot
            yield connection
    except (sqlite3.Error, ValueError, TypeError) as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _NOT_DAMAGE:
            raise
        raise Damage(f"is damaged ({error})") from error


def check_database(connection: sqlite3.Connection, path: Path, *, thorough: bool) -> int:
    """What a file shows by itself, with no witness. Returns its format."""
    version = read_version(connection, path)
    if version < 1 or not schema.definitions(version) <= schema.definitions_in(connection):
        raise Damage("has lost or changed its tables")
    thorough |= connection.execute("SELECT count(*) FROM ledger").fetchone()[0] <= THOROUGH_RECORDS
    (verdict,) = connection.execute(f"PRAGMA {'integrity_check' if thorough else 'quick_check'}(1)").fetchone()
    if verdict != "ok":
        raise Damage(f"is damaged ({verdict.splitlines()[-1]})")
    hours, days = (_fingerprint(connection.execute(_STORED_ROLLUPS, [period])) for period in (HOUR_MS, DAY_MS))
    if _fingerprint(_summed_records(connection)) != hours or days[DAY_MS] != hours[DAY_MS]:
        raise Damage("has usage records that do not add up to its totals")
    if thorough and version > 1:
        for checksum, *row in connection.execute(f"SELECT checksum, {record_columns_in(version)} FROM ledger"):
            if checksum not in (None, record_checksum(row)):
                raise Damage("has a usage record that fails its checksum")
    if version > 2 and _daily_sums_differ(connection, thorough=thorough):
        raise Damage("has daily totals that its usage records do not add up to")
    for (body,) in connection.execute("SELECT body FROM outbox") if version > 2 else ():
        msgspec.json.decode(body, type=Message)
    for (body,) in connection.execute("SELECT body FROM leases"):
        msgspec.json.decode(body, type=tuple[Lease, Usage])
    return version


def is_well_formed(kind: str, name: str, body: str) -> bool:
    """The only check for a document that has no second copy."""
    try:
        if kind == TENANT:
            return msgspec.json.decode(body, type=Tenant).id == name
        if kind == KEY:
            has_known_fields = set(msgspec.json.decode(body, type=dict)) <= set(Key.__struct_fields__)
            return has_known_fields and msgspec.json.decode(body, type=Key).secret_hash == name
        if shape := _SHAPES.get(kind.partition(":")[0]):
            msgspec.json.decode(body, type=shape)
    except ValueError:
        return False
    return True


def has_lost_wal(path: Path) -> bool:
    """SQLite deletes the log's index before the log, so an index alone shows that the log was lost."""
    if sibling(path, "-wal").exists() or not sibling(path, "-shm").exists():
        return False
    with path.open("rb") as file:
        return file.read(20).endswith(b"\2\2")  # the file is in WAL mode


def _check_directory(stored: DirectoryCopy, logged: DirectoryCopy) -> bool:
    if any(stored.audit.get(position) != entry for position, entry in logged.audit.items()):
        raise Damage("has lost changes to tenants or keys")
    is_logged = bool(logged.audit) and logged.audit == stored.audit and not logged.has_gaps
    if is_logged:
        is_right = stored.documents == logged.documents
    else:
        is_right = all(is_well_formed(*key, body) for key, body in stored.documents.items())
    if not is_right:
        raise Damage("has a damaged tenant or key")
    return is_logged


def _daily_sums_differ(connection: sqlite3.Connection, *, thorough: bool) -> bool:
    """They are for reports and not for bills, so only their grand totals are compared."""
    pairs = [("daily_sums WHERE tenant = ''", f"tallies WHERE period_ms = {DAY_MS}")]
    if thorough:
        pairs.append(("daily_sums WHERE tenant != ''", "(SELECT 1 AS requests, * FROM ledger WHERE end_user != '')"))
    return any(len({connection.execute(f"{_DAILY_TOTALS} {each}").fetchone() for each in pair}) > 1 for pair in pairs)


def _summed_records(connection: sqlite3.Connection) -> Iterator[Sequence[Any]]:
    """Hourly rollups of the ledger, some of them in several parts."""
    position = -1
    while rows := connection.execute(_SUMMED_RECORDS, [position]).fetchall():
        position = max(row[-1] for row in rows)
        yield from (row[:-1] for row in rows)


def _fingerprint(rollups: Iterable[Sequence[Any]]) -> dict[int, int]:
    """By hour and by day, a number that is linear in the counts, so that it is the same however they are split."""
    by_hour = 0
    by_day = 0
    for rollup in rollups:
        start_ms = rollup[0]
        requests, prompt, cached, completion = rollup[-4:]
        counts = requests + (prompt << 64) + (cached << 128) + (completion << 192)
        by_hour += hash(rollup[:-4]) * counts
        by_day += hash((start_ms // DAY_MS * DAY_MS, rollup[1:-4])) * counts
    return {HOUR_MS: by_hour, DAY_MS: by_day}


def _copy(path: Path, copy: Path) -> None:
    with reading(path) as connection:
        try:
            with closing(connect_briefly(copy)) as target:
                connection.backup(target)
        except sqlite3.OperationalError as error:
            raise StartupError(f"cannot copy {path} into {copy.parent}: {error}; check that it has room") from error
