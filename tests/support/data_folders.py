"""A data folder with a history: a backup, then bills and every kind of revocation, then a crash or a clean stop."""

import asyncio
import itertools
import shutil
import sqlite3
from contextlib import aclosing, closing
from pathlib import Path
from typing import NamedTuple

from click.testing import CliRunner
from msgspec.structs import replace

from fairlane.cli import main
from fairlane.engine_api import Usage
from fairlane.tenancy import reports
from fairlane.tenancy.admin_keys import AdminKeys
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.records import Labels, Lease, Tenant
from fairlane.tenancy.store_api import KEY
from fairlane.tenancy.stores.sqlite.schema import FILE_NAME
from fairlane.tenancy.stores.sqlite.store import SqliteStore

TENANTS = ("acme", "suspended", "deleted")
OLD_RECORDS = 80
NEW_RECORDS = 30

_ids = itertools.count()


class State(NamedTuple):
    tenants: list
    keys: list
    admin_hash: str
    usage: dict
    records: list


class History(NamedTuple):
    backup: Path
    older_copy: Path  # of the database, from when the backup was made
    crashed: Path  # the folder as kill -9 would leave it
    stopped: Path
    state: State


def fairlane(*arguments, answer=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input=answer, catch_exceptions=False)


async def bill(store, tenant, count):
    for number in range(count):
        lease = Lease(f"req_{next(_ids):032}", tenant, Labels("key", "model", "default", "1/1/1"), 1)
        await store.meter.admit(lease, 1, 1)
        await store.ledger.settle(lease, "completed", Usage(1000 + number, 0, 7))


async def fill(store):
    directory = Directory(store.directory)
    await AdminKeys(store.directory).replace_root(None, "admin_key.create")
    for name in TENANTS:
        await directory.add_first_tenant(Tenant(name, 1))
    await directory.add_key("acme")
    await bill(store, "acme", OLD_RECORDS)


async def change_everything(store):
    directory = Directory(store.directory)
    revoked, rotated = await directory.keys("acme")
    await directory.revoke_key("acme", revoked.id)
    await directory.rotate_key("acme", rotated.id, 60, None)
    admin_keys = AdminKeys(store.directory)
    await admin_keys.replace_root(await admin_keys.root_hash(), "admin_key.rotate")
    await directory.change_tenant("suspended", lambda old: replace(old, suspended=True))
    await directory.change_tenant("deleted", lambda old: replace(old, deleted=True))
    await directory.add_first_tenant(Tenant("newer", 2))
    await bill(store, "acme", NEW_RECORDS)


async def state_of(store):
    directory = Directory(store.directory)
    records = await store.ledger.records(None, None, 10_000)
    return State(
        await directory.tenants(),
        sorted(await store.directory.scan(KEY)),
        await AdminKeys(store.directory).root_hash(),
        (await reports.usage(store.ledger, "acme"))[0],
        sorted((record.lease.request_id, *record[2:]) for record in records),
    )


def using(store, work=state_of):
    """Does the work on a store, or on a data folder's, and closes it."""

    async def run():
        async with aclosing(SqliteStore(store) if isinstance(store, Path) else store) as opened:
            return await work(opened)

    return asyncio.run(run())


def make_history(root):
    folder = root / "stopped"
    using(folder, fill)
    assert fairlane("backup", root / "backup", "--data-dir", folder).exit_code == 0
    shutil.copy(folder / FILE_NAME, root / "older.db")

    async def go_on(store):
        await change_everything(store)
        shutil.copytree(folder, root / "crashed")
        return await state_of(store)

    return History(root / "backup", root / "older.db", root / "crashed", folder, using(folder, go_on))


def format_1(folder):
    """A connection to a new folder as the first release left it: no witness, no change log and no checksums."""
    folder.mkdir()
    with closing(sqlite3.connect(folder / FILE_NAME)) as database:
        database.executescript((Path(__file__).parents[1] / "tenancy/stores/format_1.sql").read_text())
    database = sqlite3.connect(folder / FILE_NAME, isolation_level=None)
    database.execute("PRAGMA journal_mode = WAL")
    return closing(database)


def contents(folder):
    """Without the lock, and the log's index, which SQLite rebuilds."""
    paths = (path for path in folder.rglob("*") if path.is_file() and not path.name.endswith(("lock", "-shm")))
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def flip(path, offset):
    overwrite(path, offset, bytes([path.read_bytes()[offset] ^ 1]))
