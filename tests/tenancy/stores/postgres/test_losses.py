"""A wrong URL, or lost data on either side, is never a short answer. Backups, restores and the move from SQLite."""

import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import asyncpg
import pytest

from fairlane.cli import doctor_checks
from fairlane.config import Settings
from fairlane.engine_api import Usage
from fairlane.errors import StartupError
from fairlane.tenancy.store_api import LedgerStatus, LedgerUnavailable, StoreUnavailable
from fairlane.tenancy.stores.postgres import writer
from fairlane.tenancy.stores.redis.ledger import RedisLedger
from fairlane.tenancy.stores.redis.mover import LedgerMover
from fairlane.tenancy.stores.redis.schema import MOVES_KEY
from fairlane.tenancy.stores.redis.store import LedgerOptions, RedisStore
from loadtest.inside.postgres_server import PASSWORD
from tests.support.data_folders import NEW_RECORDS, OLD_RECORDS, change_everything, fairlane, fill, using
from tests.support.postgres import LedgerDatabase
from tests.support.process import clean_environment
from tests.support.redis_server import free_port

USED = Usage(10, 2, 5)
MANUAL = Path(__file__).parents[4] / "docs/ledger.md"


def start(replica):
    return replica.run(replica.store.keeper.start())


def assert_reads_fail(replica, lease, match):
    now_ms = int(1000 * replica.now)
    for read, *arguments in [
        (replica.billed,),
        (replica.ledger.find, lease.request_id),
        (replica.ledger.settle, lease, "failed", Usage()),
        (replica.usage, now_ms - 1, now_ms + 1),
    ]:
        with pytest.raises(LedgerUnavailable, match=match):
            read(*arguments)
    with pytest.raises(StartupError, match=match):
        start(replica)


def test_a_replica_without_the_url_starts_only_until_a_record_has_moved(replica, open_replica):
    lease = replica.spend(USED)
    start(replica)
    without = open_replica(None)
    assert start(without) == []
    replica.drain()
    assert_reads_fail(without, lease, "give the --ledger-url")
    assert without.usage()[0]["requests"] == 1


def test_the_server_refuses_to_start_without_the_url_before_it_loads_a_model(replica, redis_server, tmp_path):
    replica.spend(USED)
    replica.drain()
    flags = ["--redis-url", redis_server.url, "--data-dir", tmp_path, "--port", "0", "--device", "cpu"]
    command = [sys.executable, "-m", "fairlane", "serve", tmp_path, *flags]
    run = subprocess.run(command, capture_output=True, text=True, env=clean_environment())
    assert run.returncode == 1
    assert "give the --ledger-url" in run.stderr


@pytest.mark.parametrize("damage", ["TRUNCATE fairlane_ledger", "DELETE FROM fairlane_ledger WHERE cursor_number = 1"])
def test_deleted_rows_are_noticed(replica, database, damage):
    lease = replica.spend(USED)
    replica.spend(USED)
    replica.drain()
    database.query(damage)
    assert_reads_fail(replica, lease, "rows were deleted")


def test_the_documented_way_to_delete_old_rows_keeps_the_ledger_in_use(replica, database):
    async def prune():
        connection = await asyncpg.connect(database.url)
        await connection.execute(re.search(r"BEGIN;.*?COMMIT;", MANUAL.read_text(), re.DOTALL)[0])
        await connection.close()

    replica.now = 0
    replica.spend(USED)
    replica.now = time.time()
    kept = replica.spend(USED)
    replica.drain()
    replica.run(prune())
    assert [record.lease for record in replica.ledger.records(None, None, 9)] == [kept]
    assert replica.usage()[0]["requests"] == 2


def test_the_manual_lists_each_column(replica, database):
    start(replica)
    columns = database.query("SELECT column_name FROM information_schema.columns WHERE table_name = 'fairlane_ledger'")
    assert len(columns) > 10
    assert [name for (name,) in columns if f"`{name}`" not in MANUAL.read_text()] == []


@pytest.mark.parametrize("kept", [0, 1])
def test_a_new_or_older_database_is_refused_until_its_loss_is_accepted(replica, open_replica, database, kept):
    leases = [replica.spend(USED)]
    replica.drain()
    older = database.copy() if kept else LedgerDatabase(database.server)
    leases.append(replica.spend(USED))
    open_replica().drain()
    leases.append(replica.spend(USED))
    wrong = open_replica(older.url)
    with pytest.raises(LedgerUnavailable, match="from an older backup"):
        wrong.drain()
    assert_reads_fail(wrong, leases[1], "--ledger-url")
    start(open_replica(older.url, accepts_ledger_loss=True))
    wrong.drain()
    assert [record.lease for record in wrong.ledger.records(None, None, 9)] == [*leases[:kept], leases[2]]
    assert wrong.usage()[0]["requests"] == 3


def test_another_redis_s_database_is_refused_whatever_is_accepted(replica, open_replica, redis_server, database):
    lease = replica.spend(USED)
    replica.drain()
    redis_server.command("FLUSHALL")
    with pytest.raises(StartupError, match="the ledger of another Redis"):
        start(open_replica(accept_data_loss=True, accepts_ledger_loss=True))
    assert database.request_ids() == [lease.request_id]


def test_an_older_redis_stops_and_once_that_is_accepted_counts_the_databases_records_again(
    replica, open_replica, redis_server, database, tmp_path, monkeypatch
):
    monkeypatch.setattr(writer, "_ROWS_PER_REWIND", 2)
    refunded, _ = (replica.spend(USED) for _ in range(2))
    replica.drain()
    refunded_in_redis, _ = (replica.spend(USED) for _ in range(2))
    replica.meter.admit(was_open := replica.lease(), 10, 5)
    shutil.copytree(tmp_path / "appendonlydir", tmp_path / "older")
    replica.ledger.settle(was_open, "completed", USED)
    for lease in (refunded, refunded_in_redis, replica.spend(USED)):
        replica.ledger.settle(lease, "failed", Usage())
    replica.spend(USED)
    replica.drain()
    bills = "SELECT request_id, outcome, prompt_tokens FROM fairlane_ledger ORDER BY 1"
    expected = (database.query(bills), replica.usage())
    redis_server.kill()
    shutil.rmtree(tmp_path / "appendonlydir")
    (tmp_path / "older").rename(tmp_path / "appendonlydir")
    redis_server.start()

    with pytest.raises(StartupError, match="Redis has lost usage records that the database"):
        start(unaware := open_replica())
    with pytest.raises(StoreUnavailable, match="Redis has lost"):
        unaware.usage()
    start(accepting := open_replica(accept_data_loss=True))
    accepting.run(accepting.store.mover.finish())
    assert (database.query(bills), unaware.usage()) == expected
    meter = unaware.meter.limit_status("a").meter
    assert (meter.open_requests, meter.day_tokens) == (0, 4 * 15)
    assert database.query("SELECT FROM fairlane_ledger_set_aside") == []


def test_a_failover_that_loses_only_the_note_of_a_move_stops_nothing(replica, redis_server, database):
    refunded, kept = (replica.spend(USED) for _ in range(2))
    replica.copy_only()
    redis_server.command("HDEL", MOVES_KEY, "offered")
    replica.ledger.settle(refunded, "failed", Usage())
    replica.run(replica.store.mover.finish())
    rows = database.query("SELECT request_id, outcome FROM fairlane_ledger ORDER BY cursor_number")
    assert rows == [(kept.request_id, "completed"), (refunded.request_id, "failed")]
    assert replica.usage()[0]["requests"] == 2


def test_records_from_before_the_first_move_are_no_backlog(replica):
    start(replica)
    replica.spend(USED)
    start(replica)
    replica.run(replica.store.probe())
    assert (replica.store.keeper.status.records_in_redis, replica.store.keeper.status.backlog) == (1, 0)


def test_a_redis_without_the_info_command_is_still_ready(redis_server, open_replica):
    redis_server.kill()
    redis_server.start("--rename-command", "INFO", "")
    replica = open_replica(None)
    replica.run(replica.store.probe())
    assert replica.store.keeper.status == LedgerStatus(records_in_redis=0)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("mysql://u:hunter2@127.0.0.1:{free}/db", "must be postgresql://"),
        ("postgresql://u:hun@ter2@127.0.0.1:{free}/db", "must be postgresql://"),
        ("postgresql://u:hun/ter2@127.0.0.1:{free}/db", "must be postgresql://"),
        ("postgresql://127.0.0.1:hunter2/db", "must be postgresql://"),
        ("postgresql://127.0.0.1:{free}/db?hunter2", "must be postgresql://"),
        ("postgresql://u:hunter2@127.0.0.1:{free}/db", "cannot reach"),
        ("postgresql://fairlane:hunter2@127.0.0.1:{port}/postgres", "password authentication failed"),
        ("postgresql://fairlane@127.0.0.1:{port}/postgres", "password"),
        (f"postgresql://fairlane:{PASSWORD}@127.0.0.1:{{port}}/absent", '"absent" does not exist'),
    ],
)
def test_a_bad_url_stops_the_start_with_its_cause_and_without_its_password(open_replica, database, url, cause):
    with pytest.raises(StartupError, match=cause) as raised:
        start(open_replica(url.format(free=free_port(), port=database.server.port)))
    assert "ter2" not in str(raised.value)
    assert PASSWORD not in str(raised.value)


def test_a_database_that_cannot_hold_every_name_is_refused(open_replica, postgres_server):
    latin = LedgerDatabase(postgres_server, "TEMPLATE template0 ENCODING LATIN1")
    with pytest.raises(StartupError, match="create one with UTF8"):
        start(open_replica(latin.url))


def test_a_replica_starts_while_a_database_that_has_worked_is_down_and_the_doctor_says_so(
    replica, open_replica, redis_server, database, tmp_path
):
    def doctor(ledger_url):
        settings = Settings(data_dir=str(tmp_path), redis_url=redis_server.url, ledger_url=ledger_url)
        return doctor_checks._ledger(settings)

    replica.spend(USED)
    assert doctor(None)[1].startswith("Redis holds 1 usage record")
    assert doctor(database.url)[0] == "ok"
    down = f"postgresql://127.0.0.1:{free_port()}/db"
    assert "records stay in Redis" in start(open_replica(down))[0]
    assert doctor(down)[0] == "FAIL"
    redis_server.command("CONFIG", "SET", "maxmemory", int(1.5 * redis_server.command("INFO")["used_memory"]))
    assert doctor(None)[0] == "warn"


class Deployment:
    """A Redis whose records have all moved, a backup of it, and then more records and revocations."""

    def __init__(self, redis_server, database, folder):
        self._redis_url = redis_server.url
        self._folder = folder
        self.database = database
        self.backup = folder / "backup"
        self._work_and_drain(fill)
        assert self.command("backup", self.backup).exit_code == 0
        self.backed_up = self.state()
        self._work_and_drain(change_everything)

    def command(self, *arguments, **options):
        where = ("--redis-url", self._redis_url, "--ledger-url", self.database.url, "--data-dir", self._folder / "data")
        return fairlane(*arguments, *where, **options)

    def state(self):
        return using(self._store())

    def _store(self):
        return RedisStore(self._redis_url, ledger=LedgerOptions(self.database.url))

    def _work_and_drain(self, work):
        using(self._store(), work)
        using(self._store(), lambda store: store.mover.drain())


@pytest.fixture
def deployment(redis_server, database, tmp_path):
    return Deployment(redis_server, database, tmp_path)


def test_a_backup_has_the_moved_records_and_needs_the_url(deployment, redis_server, tmp_path):
    assert fairlane("restore", deployment.backup, "--data-dir", tmp_path / "sqlite").exit_code == 0
    assert using(tmp_path / "sqlite") == deployment.backed_up
    assert len(deployment.backed_up.records) == OLD_RECORDS
    for command in (("backup", tmp_path / "short"), ("restore", deployment.backup, "--yes")):
        result = fairlane(*command, "--redis-url", redis_server.url, "--data-dir", tmp_path / "data")
        assert (result.exit_code, "give the --ledger-url" in result.output) == (1, True)
    assert not (tmp_path / "short").exists()


def test_a_restore_over_a_whole_ledger_changes_no_row(deployment, database):
    before = (deployment.state(), database.query("SELECT * FROM fairlane_ledger ORDER BY 2"))
    assert "Would be lost: nothing" in deployment.command("restore", deployment.backup).output
    assert (deployment.state(), database.query("SELECT * FROM fairlane_ledger ORDER BY 2")) == before


def test_a_restore_into_an_emptied_redis_keeps_the_bills_since_the_backup_even_if_it_is_interrupted(
    deployment, redis_server, database, monkeypatch
):
    async def fail(ledger, records, in_sums):
        await import_records(ledger, records[:5], in_sums)
        raise StoreUnavailable("it went away")

    before = deployment.state()
    redis_server.command("FLUSHALL")
    assert "kept under new cursors" in deployment.command("restore", deployment.backup, answer="n\n").output
    assert len(database.request_ids()) == OLD_RECORDS + NEW_RECORDS
    with monkeypatch.context() as patch:
        import_records = RedisLedger.import_records
        patch.setattr(RedisLedger, "import_records", fail)
        assert "can be run again" in deployment.command("restore", deployment.backup, "--yes").output
    assert deployment.command("restore", deployment.backup, "--yes").exit_code == 0
    after = deployment.state()
    assert (after.records, after.usage, after.keys) == (before.records, before.usage, deployment.backed_up.keys)
    assert sorted(database.request_ids()) == [record[0] for record in before.records]


def test_a_restore_refills_a_lost_database_and_bills_nothing_twice(deployment, postgres_server):
    before = deployment.state()
    deployment.database = LedgerDatabase(postgres_server)
    assert "that both the database" in deployment.command("restore", deployment.backup, answer="y\n").output
    assert deployment.state() == before._replace(records=deployment.backed_up.records)


def test_a_move_from_sqlite_ends_in_the_table_even_after_an_interruption(redis_server, database, tmp_path, monkeypatch):
    async def fail(mover):
        raise StoreUnavailable("it went away")

    using(folder := tmp_path / "data", fill)
    before = using(folder)
    command = ("move-to-redis", "--data-dir", folder, "--redis-url", redis_server.url, "--ledger-url", database.url)
    with monkeypatch.context() as patch:
        patch.setattr(LedgerMover, "finish", fail)
        assert "can be run again" in fairlane(*command).output
    assert f"and {OLD_RECORDS} ledger records" in fairlane(*command).output
    assert using(RedisStore(redis_server.url, ledger=LedgerOptions(database.url))) == before
    assert len(database.request_ids()) == OLD_RECORDS
    assert redis_server.command("XLEN", "{fairlane}:ledger") == 0
