"""Group commit, with one row and with several."""

import asyncio
import json
from contextlib import closing

import pytest

from fairlane.tenancy.store_api import StoreUnavailable
from fairlane.tenancy.stores.sqlite.database import RECORD_COLUMNS, Database
from fairlane.tenancy.stores.sqlite.schema import migrate

pytestmark = pytest.mark.parametrize("count", [1, 3])


@pytest.fixture
def database(tmp_path):
    migrate(tmp_path / "db")
    with closing(Database(tmp_path / "db")) as database:
        yield database


def records(count):
    rest = ("7", "key", 'm "é"', "default", "", "completed", 3, 2, 1, 10**12, 10**12, "007", '{"limit":"é"}')
    return [(f"r{n}", *rest) for n in range(count)]


async def lease(database, count):
    database.pending.leases.update({f"r{n}": ["é", n] for n in range(count)})
    await database.commit(fsync=False)


async def end(database, count):
    database.pending.records += records(count)
    database.pending.released += [f"r{n}" for n in range(count)]
    await database.commit(fsync=True)


def test_rows_are_stored_alike_and_a_record_only_once(database, count):
    async def run():
        await lease(database, count)
        leases = await database.read("SELECT request_id, body, typeof(body) FROM leases")
        assert [(name, json.loads(body), kind) for name, body, kind in leases] == [
            (f"r{n}", ["é", n], "text") for n in range(count)
        ]
        for _ in range(2):
            await end(database, count)
        assert await database.read(f"SELECT {RECORD_COLUMNS} FROM ledger") == records(count)
        assert await database.read("SELECT * FROM leases") == []

    asyncio.run(run())


def test_a_group_is_written_atomically(database, count):
    async def run():
        await lease(database, count)
        database.writer.execute("CREATE TRIGGER refuse BEFORE DELETE ON leases BEGIN SELECT raise(ABORT, 'no'); END")
        with pytest.raises(StoreUnavailable):
            await end(database, count)
        await lease(database, count)  # which would commit whatever had been left open
        assert await database.read("SELECT (SELECT count(*) FROM ledger), count(*) FROM leases") == [(0, count)]

    asyncio.run(run())
