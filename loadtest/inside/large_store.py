"""Fills a SQLite data folder with a business: many tenants, and 90 days of their records up to now."""

import asyncio
import sqlite3
import time
from contextlib import aclosing, closing
from decimal import Decimal
from pathlib import Path

from fairlane.prices import Price
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.documents import SERVER
from fairlane.tenancy.payments import Entry, Payments
from fairlane.tenancy.periods import DAY_MS
from fairlane.tenancy.plans import Plan, Plans
from fairlane.tenancy.pricing import PriceList
from fairlane.tenancy.records import Tenant
from fairlane.tenancy.stores.sqlite.data_folder import create_database
from fairlane.tenancy.stores.sqlite.database import RECORD_COLUMNS
from fairlane.tenancy.stores.sqlite.schema import FILE_NAME
from fairlane.tenancy.stores.sqlite.store import SqliteStore

LARGE_TENANT = "t00000"
END_USERS = 1000

_DAYS = 90
# Nine records in ten are one tenant's, over four keys, two tiers and its end users. The others' have 20 discounts.
_FILL = f"""
    WITH RECURSIVE numbers (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < :count),
    owned AS (SELECT n, CASE WHEN n % 10 THEN 0 ELSE n / 10 % :tenants END AS t FROM numbers)
    INSERT INTO ledger ({RECORD_COLUMNS})
    SELECT printf('req_%032x', n), printf('t%05d', t), printf('key_%05d_%d', t, n / 10 % :tenants % 4), 'a/model',
        CASE WHEN n % 3 THEN 'default' ELSE 'flex' END, printf('0.1/0.01/0.4;discount=%d;prepaid', 1 + t % 20),
        'completed', 500 + n % 99, n % 400, n % 300, :start + n * :span / :count, :start + n * :span / :count,
        CASE WHEN t THEN '' ELSE 'user' || (n / 10 % {END_USERS}) END,
        '{{"finish_reason":"stop","prepare_ms":2,"queue_ms":11,"prefill_ms":180,"decode_ms":2400}}'
    FROM owned
"""


def fill(folder: Path, tenants: int, records: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    create_database(path := folder / FILE_NAME)
    asyncio.run(_add_tenants(folder, tenants))
    span_ms = _DAYS * DAY_MS
    values = {"count": records, "tenants": tenants, "start": int(1000 * time.time()) - span_ms, "span": span_ms}
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript("PRAGMA journal_mode = OFF; PRAGMA cache_size = -2000000")
        database.execute(_FILL, values)


async def _add_tenants(folder: Path, count: int) -> None:
    async with aclosing(SqliteStore(folder)) as store:
        await PriceList(store.directory).apply_settings({"default": Price(Decimal("0.1"), Decimal("0.4"))}, None)
        await Plans(store.directory).add(Plan("pro", 1, settings={"limits.spend_per_month": "100000"}), SERVER)
        for number in range(count):
            tenant = Tenant(f"t{number:05}", 1, name=f"Customer {number}", plan="pro", prepaid=True)
            await Directory(store.directory).add_first_tenant(tenant)
            await Payments(store).post("credit", tenant, Entry("first", "10000", 1), SERVER)
