"""Gathers what a data folder knows, however it is damaged, without changing it."""

import shutil
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from fairlane.backup.directory_merge import overlay
from fairlane.backup.pages import table_rows
from fairlane.engine_api import Usage
from fairlane.tenancy.periods import DAY_MS, HOUR_MS
from fairlane.tenancy.records import Lease
from fairlane.tenancy.stores.sqlite import wal
from fairlane.tenancy.stores.sqlite.change_log import DirectoryCopy, read_change_log
from fairlane.tenancy.stores.sqlite.data_folder import create_database
from fairlane.tenancy.stores.sqlite.database import record_checksum, record_columns_in
from fairlane.tenancy.stores.sqlite.integrity import (
    GROUP_COLUMNS,
    Damage,
    check_folder,
    has_lost_wal,
    has_store,
    is_well_formed,
    reading,
)
from fairlane.tenancy.stores.sqlite.schema import FILE_NAME, connect_briefly, read_version, sibling
from fairlane.tenancy.stores.sqlite.witness import read_witness

Rows = Iterable[Sequence[Any]]

_RECORD_TYPES = [str] * 7 + [int] * 5 + [str] * 2  # of RECORD_COLUMNS
_HEADER_BYTES = 100
_REQUEST_TOTALS = f"""
    SELECT period_ms, start_ms / {HOUR_MS}, start_ms / {DAY_MS}, CAST(requests AS INTEGER), {GROUP_COLUMNS} FROM tallies
"""


@dataclass
class Known:
    """Its rows can be read once."""

    directory: DirectoryCopy = field(default_factory=DirectoryCopy)  # with gaps if a revocation may be missing
    records: Rows = ()  # of `position` and RECORD_COLUMNS; a record may come more than once
    rollups: Rows = ()  # of the table `tallies`
    leases: Rows = ()
    damage: Damage | None = None
    record_count: int | None = None  # how many records a damaged database had, if its witness says


def salvage(folder: Path, scratch: Path) -> Known:
    if not has_store(folder):
        return Known()
    try:
        check_folder(folder, thorough=True)
    except Damage as damage:
        return _salvage_damaged(folder, scratch / "replayed.db", damage)
    return read_intact(folder / FILE_NAME)


def read_intact(path: Path) -> Known:
    def rows(query: str) -> Rows:
        with reading(path) as connection:
            yield from connection.execute(query)

    with reading(path) as connection:
        directory = DirectoryCopy.of(connection)
        columns = record_columns_in(read_version(connection, path))
    records = rows(f"SELECT position, {columns} FROM ledger")
    return Known(directory, records, rows("SELECT * FROM tallies"), rows("SELECT * FROM leases"))


def _salvage_damaged(folder: Path, replayed: Path, damage: Damage) -> Known:
    path = folder / FILE_NAME
    frames = wal.committed_frames(sibling(path, "-wal"))
    _replay(path, frames, replayed)
    stored = _readable_directory(replayed)
    if witnessed := read_witness(folder):
        counts = (count for (count,) in _readable(replayed, "SELECT CAST(count AS INTEGER) FROM commits"))
        stored.has_gaps |= (next(counts, 0) or 0) < witnessed.commits
    else:
        is_gone = not (path.exists() and path.stat().st_size)
        stored.has_gaps |= is_gone or has_lost_wal(path) or any(frame.is_stale for frame in frames)
    return Known(
        _best_directory(stored, read_change_log(folder)),
        _scan_records(path, frames, _Totals(replayed)),
        _readable(replayed, "SELECT * FROM tallies"),
        filter(_is_lease, _readable(replayed, "SELECT * FROM leases")),
        damage,
        witnessed.records if witnessed else None,
    )


def _replay(path: Path, frames: Sequence[wal.Frame], target: Path) -> None:
    """Copies the database with all of its log applied, bad frames too, under a header that is sound."""
    create_database(target)
    header = bytearray(target.read_bytes()[:_HEADER_BYTES])
    header[18:20] = b"\1\1"  # no write-ahead log
    header[28:32] = bytes(4)  # as many pages as the file has
    with suppress(FileNotFoundError):
        if path.stat().st_size >= wal.PAGE_BYTES:  # or else only the new database has the schema's page
            shutil.copyfile(path, target)
    with target.open("r+b") as file:
        for frame in frames:
            if frame.is_intact or (not frame.is_stale and 0 < frame.page_number <= frames[-1].pages_after_commit):
                file.seek((frame.page_number - 1) * wal.PAGE_BYTES)
                file.write(frame.page)
        file.seek(0)
        file.write(header)


def _readable(path: Path, query: str) -> Iterator[Any]:
    """The rows before the first that cannot be read."""
    with suppress(sqlite3.DatabaseError, UnicodeError), closing(connect_briefly(path)) as connection:
        yield from connection.execute(query)


def _readable_directory(path: Path) -> DirectoryCopy:
    copy = DirectoryCopy()
    for kind, name, body in _readable(path, "SELECT * FROM documents"):
        if all(isinstance(text, str) for text in (kind, name, body)) and is_well_formed(kind, name, body):
            copy.documents[kind, name] = body
    copy.audit = dict(_readable(path, "SELECT * FROM audit WHERE typeof(entry) = 'text' AND json_valid(entry)"))
    copy.has_gaps = list(_readable(path, "SELECT count(*) FROM documents")) != [(len(copy.documents),)]
    return copy


def _best_directory(stored: DirectoryCopy, logged: DirectoryCopy) -> DirectoryCopy:
    """The change log's lines have checksums, so it alone counts if it has every change."""
    if logged.audit and not logged.has_gaps and stored.audit.keys() <= logged.audit.keys():
        return logged
    older, newer = (stored, logged) if logged.end > stored.end else (logged, stored)
    return DirectoryCopy(overlay(older.documents, newer.documents), stored.audit | logged.audit, stored.has_gaps)


class _Totals:
    """The rollups, as the only check on the labels and the time of a record that has no checksum."""

    def __init__(self, path: Path) -> None:
        self._hours = set()
        self._surplus: Counter[tuple[Any, ...]] = Counter()  # by day: its hours' requests, less its own
        rows = 0
        for period_ms, hour, day, requests, *group in _readable(path, _REQUEST_TOTALS):
            rows += 1
            self._surplus[day, *group] += (requests or 0) * (1 if period_ms == HOUR_MS else -1)
            if period_ms == HOUR_MS:
                self._hours.add((hour, *group))
        self._is_whole = list(_readable(path, "SELECT count(*) FROM tallies")) == [(rows,)]

    def rule_out(self, row: Sequence[Any]) -> bool:
        group = row[1:7]
        finished_ms = row[11]
        is_counted = (finished_ms // HOUR_MS, *group) in self._hours
        return self._is_whole and not is_counted and not self._surplus[finished_ms // DAY_MS, *group]


def _scan_records(path: Path, frames: Sequence[wal.Frame], totals: _Totals) -> Rows:
    """From every version of every page. A bad frame's rows count only if they have a checksum."""
    for page, is_intact in chain(
        _pages(path), ((frame.page, frame.is_intact) for frame in frames if not frame.is_stale)
    ):
        for position, values in table_rows(page):
            row = [*values[1:13], *(values[14:] or ("", ""))]  # an older format's row ends at its checksum, or before
            checksum = values[13] if len(values) > 13 else None
            if list(map(type, row)) != _RECORD_TYPES:
                continue
            if checksum == record_checksum(row) or (checksum is None and is_intact and not totals.rule_out(row)):
                yield position, *row


def _pages(path: Path) -> Iterator[tuple[bytes, bool]]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        while page := file.read(wal.PAGE_BYTES):
            yield page, True


def _is_lease(row: Sequence[Any]) -> bool:
    with suppress(ValueError, TypeError):
        return bool(msgspec.json.decode(row[1], type=tuple[Lease, Usage])[0].request_id == row[0])
    return False
