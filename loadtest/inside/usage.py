"""Usage queries on a large SQLite ledger."""

import asyncio
import sqlite3
import tempfile
import time
from collections.abc import Awaitable
from contextlib import closing
from pathlib import Path

import click

from fairlane.tenancy import reports
from fairlane.tenancy.periods import DAY_MS
from fairlane.tenancy.stores.sqlite.database import RECORD_COLUMNS
from fairlane.tenancy.stores.sqlite.schema import FILE_NAME, migrate
from fairlane.tenancy.stores.sqlite.store import SqliteStore

_START_MS = 20_000 * DAY_MS
_DAYS = 90
# Nine records in ten are one tenant's, over four keys and two tiers.
_FILL = f"""
    WITH RECURSIVE numbers (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < :count)
    INSERT INTO ledger ({RECORD_COLUMNS})
    SELECT printf('req_%032x', n), CASE WHEN n % 10 THEN 'large' ELSE 'small' || (n % 1000) END, 'key' || (n % 4),
        'model', CASE WHEN n % 3 THEN 'default' ELSE 'flex' END, '0.1/0.01/0.4', 'completed', 500 + n % 99, n % 400,
        n % 300, :start + n * :span / :count, :start + n * :span / :count
    FROM numbers
"""


async def _time(name: str, query: Awaitable[object]) -> None:
    began = time.perf_counter()
    await query
    click.echo(f"{name}: {1000 * (time.perf_counter() - began):.1f} ms")


async def _query(folder: Path, records: int) -> None:
    store = SqliteStore(folder)
    start_ms = _START_MS + 10 * DAY_MS + 1
    end_ms = _START_MS + 41 * DAY_MS - 1
    await _time("all time", reports.usage(store.ledger, "large"))
    await _time(
        "31 days, by day and key, both ends in mid-hour",
        reports.usage(store.ledger, "large", start_ms, end_ms, ["day", "key"]),
    )
    await _time("all time, by hour", reports.usage(store.ledger, "large", group_by=["hour"]))
    await _time("a page of 1,000 records of a small tenant", store.ledger.records("small10", str(records // 2), 1000))
    click.echo(f"the large tenant has {(await reports.usage(store.ledger, 'large'))[0]['requests']} requests")
    await store.aclose()


@click.command(context_settings={"show_default": True})
@click.option("--records", type=click.IntRange(min=1), default=10_000_000, help="Records in the ledger.")
def usage(records: int) -> None:
    """Usage queries on a ledger of this many records, over 90 days. It takes some GB of temporary space."""
    with tempfile.TemporaryDirectory() as name:
        migrate(path := Path(name) / FILE_NAME)
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("PRAGMA journal_mode = OFF")
            database.execute(_FILL, {"count": records, "start": _START_MS, "span": _DAYS * DAY_MS})
        click.echo(f"{records} records in {path.stat().st_size >> 20} MiB")
        asyncio.run(_query(path.parent, records))
