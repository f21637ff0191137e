"""Stored data across versions: what opens, what is refused, and what a migration may not lose."""

import asyncio
import itertools
import json
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
import redis
from msgspec.structs import replace

from fairlane.errors import StartupError
from fairlane.tenancy import reports
from fairlane.tenancy.admin_keys import AdminKeys
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.documents import SERVER
from fairlane.tenancy.records import Limits, hash_secret
from fairlane.tenancy.stores.redis import migrations
from fairlane.tenancy.stores.redis.store import RedisStore
from fairlane.tenancy.stores.sqlite import schema
from fairlane.tenancy.stores.sqlite.schema import FILE_NAME
from fairlane.tenancy.stores.sqlite.store import SqliteStore
from tests.support.data_folders import using

HERE = Path(__file__).parent
FORMAT_1_S = 1_767_225_700  # just after the samples' last request


def execute(folder, script):
    with closing(sqlite3.connect(folder / FILE_NAME)) as database:
        database.executescript(script)


def assert_holds_the_sample(store):
    async def check():
        directory = Directory(store.directory)
        await store.ledger.reap()
        acme, gone = await directory.tenants()
        assert (acme.weight, acme.limits.tokens_per_day, acme.prices["default"].as_label()) == (2, 5000, "0.1/0.1/0.4")
        assert (gone.id, gone.deleted, len(await store.directory.audit_log(None, 99))) == ("gone", True, 7)
        assert [key.name for key in await directory.keys("acme")] == ["ci"]
        assert len(await AdminKeys(store.directory).root_hash()) == len(hash_secret(""))
        records = await store.ledger.records("acme", None, 99)
        assert [(record.outcome, *record.counts) for record in records] == [
            ("completed", 1, 10, 4, 3),
            ("interrupted", 1, 10, 4, 1),
        ]
        assert (await reports.usage(store.ledger, "acme"))[0]["cost"] == "0.0000036"
        assert (await reports.usage(store.ledger, None))[0] == (await reports.usage(store.ledger, "acme"))[0]
        assert (await store.ledger.find("req_1")).counts.total_tokens == 13
        assert (await store.ledger.last_uses("acme")).keys() == {records[0].lease.labels.key_id}
        status = await store.meter.limit_status("acme", records[0].lease.labels.key_id)
        for meter in (scope.meter for scope in status.scopes):
            assert (meter.open_requests, meter.reserved_tokens, meter.reserved_spend, meter.prepaid_spend) == (
                0,
                0,
                0,
                0,
            )
        await store.aclose()

    asyncio.run(check())


@pytest.fixture
def folder(tmp_path):
    execute(tmp_path, (HERE / "format_1.sql").read_text())
    return tmp_path


@pytest.fixture
def filled_redis(redis_server):
    for command in json.loads((HERE / "format_1.redis.json").read_text()):
        redis_server.command(*command)
    return redis_server


def test_a_format_1_file_opens_intact(folder):
    assert_holds_the_sample(SqliteStore(folder))


def test_a_format_1_redis_opens_intact(filled_redis):
    assert_holds_the_sample(RedisStore(filled_redis.url))


def test_format_1s_bills_count_against_new_limits_and_not_against_a_new_balance(folder, filled_redis):
    async def check(store):
        directory = Directory(store.directory)
        (key,) = await directory.keys("acme")
        await store.ledger.reap()
        await directory.change_tenant(
            "acme", lambda old: replace(old, prepaid=True, limits=Limits(spend_per_month="1"))
        )
        await directory.change_key(
            "acme", key.id, lambda _, old: old._replace(limits=Limits(tokens_per_day=100)), SERVER
        )
        status = await store.meter.limit_status("acme", key.id)
        left = {each.title: each.shown(each.remaining) for each in status.allowances()}
        assert left == {"balance": "0", "spend_per_month": "0.9999964", "key.tokens_per_day": 76}
        assert (status.balance, key.scopes) == (0, ("inference", "usage", "adapters"))

    for store in (SqliteStore(folder, lambda: FORMAT_1_S), RedisStore(filled_redis.url, lambda: FORMAT_1_S)):
        using(store, check)


@pytest.mark.parametrize("commands", [1, 4, 9])
def test_a_redis_migration_that_is_cut_short_goes_on_at_the_next_start(filled_redis, monkeypatch, commands):
    def cut_short(client):
        yield from itertools.islice(whole(client), commands)
        raise redis.ConnectionError

    *earlier, whole = migrations.STEPS
    filled_redis.command("DEL", "{fairlane}:settled:req_1")  # as after a week
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "STEPS", [*earlier, cut_short])
        patch.setattr(migrations, "_COMMANDS_PER_CALL", 1)
        with pytest.raises(StartupError):
            RedisStore(filled_redis.url)
    assert_holds_the_sample(RedisStore(filled_redis.url))


def test_a_redis_is_not_upgraded_under_an_older_replica(filled_redis):
    filled_redis.command("HSET", "{fairlane}:replicas", "old", f"{int(1000 * time.time()) + 60_000} {{}}")
    with pytest.raises(StartupError, match="stop all of them"):
        RedisStore(filled_redis.url)
    assert filled_redis.command("GET", "{fairlane}:format") == b"1"


def test_a_migration_that_fails_leaves_the_older_file_intact(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, "DELETE FROM ledger; SELECT nothing"])
        with pytest.raises(StartupError, match="syntax error"):
            SqliteStore(folder)
    assert_holds_the_sample(SqliteStore(folder))


def test_a_redis_migration_runs_once(filled_redis, monkeypatch):
    monkeypatch.setattr(migrations, "STEPS", [*migrations.STEPS, lambda client: [("INCR", "runs")]])
    for _ in range(2):
        assert_holds_the_sample(RedisStore(filled_redis.url))
    assert filled_redis.command("GET", "{fairlane}:runs") == b"1"


@pytest.mark.parametrize(
    ("script", "cause"), [("PRAGMA user_version = 99", "format 99"), ("PRAGMA application_id = 7", "another program")]
)
def test_a_newer_or_foreign_file_is_refused_untouched(folder, script, cause):
    execute(folder, script)
    before = (folder / FILE_NAME).read_bytes()
    with pytest.raises(StartupError, match=cause):
        SqliteStore(folder)
    assert (folder / FILE_NAME).read_bytes() == before


def test_a_newer_redis_is_refused_untouched(redis_server):
    redis_server.command("SET", "{fairlane}:format", 99)
    with pytest.raises(StartupError, match="format 99"):
        RedisStore(redis_server.url)
    assert (redis_server.command("DBSIZE"), redis_server.command("GET", "{fairlane}:format")) == (1, b"99")


def test_a_redis_that_may_evict_or_is_not_there_is_refused(redis_server):
    redis_server.command("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    with pytest.raises(StartupError, match="noeviction"):
        RedisStore(redis_server.url)
    redis_server.kill()
    for url in (redis_server.url.replace("//", "//:secret@"), "not a url"):
        with pytest.raises(StartupError, match="--redis-url") as refusal:
            RedisStore(url)
        assert "secret" not in str(refusal.value)


def test_a_second_server_cannot_open_the_folder(tmp_path):
    first = SqliteStore(tmp_path)
    with pytest.raises(StartupError, match="another server"):
        SqliteStore(tmp_path)
    asyncio.run(first.aclose())


def test_a_file_that_is_no_database_is_named(tmp_path):
    (tmp_path / FILE_NAME).write_text("not a database " * 100)
    with pytest.raises(StartupError, match=FILE_NAME):
        SqliteStore(tmp_path)
