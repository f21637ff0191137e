import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from fairlane.errors import StartupError
from fairlane.messages import Usage
from fairlane.tenancy import schema
from fairlane.tenancy.first_start import establish
from fairlane.tenancy.records import Key, LedgerRecord, Tenant, UsageTotals, hash_secret, new_key
from fairlane.tenancy.sqlite import FILE_NAME, SqliteStore
from fairlane.tenancy.store import StoreUnavailable


def with_store(folder, work):
    with closing(SqliteStore(folder)) as store:
        return asyncio.run(work(store))


def execute(folder, script):
    with closing(sqlite3.connect(folder / FILE_NAME)) as database:
        database.executescript(script)


def record(request_id, tenant="a"):
    return LedgerRecord(request_id, tenant, "key", "model", "completed", Usage(10, 4, 3), 1.0, 2.0)


def test_tenants_keys_and_usage_outlive_a_restart_and_secrets_are_not_stored(tmp_path):
    (kept, secret), (revoked, _) = new_key("a", "'; DROP TABLE keys; --", 99), new_key("a")

    async def write(store):
        assert [await store.add_tenant(Tenant("a", 1)), await store.add_tenant(Tenant("a", 2))] == [True, False]
        await store.add_key(kept)
        await store.add_key(revoked)
        assert [await store.revoke_key(tenant, revoked.id) for tenant in "baa"] == [False, True, False]
        await store.record(record("1"))

    async def read(store):
        return (
            await store.tenants(),
            await store.keys("a"),
            await store.key(hash_secret(secret)),
            await store.usage("a"),
        )

    with_store(tmp_path, write)
    assert with_store(tmp_path, read) == ([Tenant("a", 1)], [kept], kept, UsageTotals(1, 10, 4, 3))
    assert secret.encode() not in (tmp_path / FILE_NAME).read_bytes()


def test_concurrent_records_are_each_there_once_when_their_call_returns(tmp_path):
    async def work(store):
        async def one(number):
            await asyncio.sleep(number / 10_000)
            await store.record(record(str(number // 2), tenant=str(number // 2)))
            return await store.usage(str(number // 2))

        return await asyncio.gather(*map(one, range(200)))

    assert with_store(tmp_path, work) == [UsageTotals(1, 10, 4, 3)] * 200


def test_a_failed_commit_is_reported_and_the_next_one_works(tmp_path):
    async def work(store):
        execute(tmp_path, "CREATE TRIGGER fault BEFORE INSERT ON ledger BEGIN SELECT RAISE(ABORT, 'disk full'); END")
        with pytest.raises(StoreUnavailable, match="disk full"):
            await store.record(record("1"))
        execute(tmp_path, "DROP TRIGGER fault")
        await store.record(record("2"))
        return await store.usage("a")

    assert with_store(tmp_path, work).requests == 1


def test_a_second_server_cannot_open_the_folder(tmp_path):
    with closing(SqliteStore(tmp_path)), pytest.raises(StartupError, match="another server"):
        SqliteStore(tmp_path)


@pytest.mark.parametrize(
    ("script", "cause"), [("PRAGMA user_version = 99", "format 99"), ("PRAGMA application_id = 7", "another program")]
)
def test_a_newer_or_foreign_file_is_refused_untouched(tmp_path, script, cause):
    SqliteStore(tmp_path).close()
    execute(tmp_path, script)
    before = (tmp_path / FILE_NAME).read_bytes()
    with pytest.raises(StartupError, match=cause):
        SqliteStore(tmp_path)
    assert (tmp_path / FILE_NAME).read_bytes() == before


def test_a_file_that_is_no_database_is_named(tmp_path):
    (tmp_path / FILE_NAME).write_text("not a database " * 100)
    with pytest.raises(StartupError, match=FILE_NAME):
        SqliteStore(tmp_path)


def test_a_migration_that_fails_leaves_the_older_format_whole(tmp_path, monkeypatch):
    with_store(tmp_path, lambda store: store.record(record("1")))
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, "DELETE FROM ledger; SELECT nothing"])
        with pytest.raises(StartupError, match="syntax error"):
            SqliteStore(tmp_path)
    assert with_store(tmp_path, lambda store: store.usage("a")).requests == 1


def test_a_format_1_file_opens_whole(tmp_path):
    execute(tmp_path, Path(__file__).with_name("format_1.sql").read_text())

    async def read(store):
        return await establish(store, None), await store.keys("acme"), await store.usage("acme")

    credentials, keys, usage = with_store(tmp_path, read)
    assert (credentials.admin_hash, credentials.new_tenant_key) == (hash_secret("admin-secret"), None)
    assert keys == [Key("key_live", "acme", hash_secret("live-secret"), "ci", 1798156800, 1898156800)]
    assert usage == UsageTotals(2, 20, 8, 6)


def test_keys_are_made_on_the_first_start_only_and_a_given_admin_key_wins(tmp_path):
    given, first, second = (with_store(tmp_path, lambda s, key=key: establish(s, key)) for key in ("mine", None, None))
    assert (given.admin_hash, given.new_admin_key, given.new_tenant_key[:3]) == (hash_secret("mine"), None, "fl-")
    assert (first.admin_hash, first.new_tenant_key) == (hash_secret(first.new_admin_key), None)
    assert (second.admin_hash, second.new_admin_key) == (first.admin_hash, None)
    assert with_store(tmp_path, lambda store: establish(store, "other")).admin_hash == hash_secret("other")
