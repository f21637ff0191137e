"""Records reach the table exactly once and leave Redis, and every reader gets the same answers meanwhile."""

import asyncio
import json
import random
from contextlib import closing, suppress
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from fairlane.engine_api import Usage
from fairlane.tenancy import reports
from fairlane.tenancy.periods import DAY_MS
from fairlane.tenancy.records import Details, Labels, Lease
from fairlane.tenancy.request_ids import dated_request_id
from fairlane.tenancy.store_api import LedgerUnavailable, Selection, StoreUnavailable
from fairlane.tenancy.stores.postgres import reader
from fairlane.tenancy.stores.postgres.rows import COLUMNS
from fairlane.tenancy.stores.redis import ledger, mover
from loadtest.inside.postgres_server import PostgresServer
from tests.support import wait_until
from tests.support.postgres import Died, die, intercepted, postgres_programs

USED = Usage(10, 2, 5)


def ids(leases):
    return [lease.request_id for lease in leases]


def spend_as(replica, lease):
    assert replica.meter.admit(lease, 10, 5).tokens
    assert replica.ledger.settle(lease, "completed", USED)
    return lease


def test_a_row_has_typed_columns_and_the_exact_cost(replica, database):
    labels = Labels("key", "model", "flex", "0.1/0.01/0.000000000003;discount=12.5")
    lease = spend_as(replica, Lease("req_a", "a", labels, 1234, "ann", Details("stop", queue_ms=7)))
    replica.spend(USED)
    replica.drain()
    assert database.query(
        "SELECT request_id, tenant, key_id, model, tier, outcome, end_user, prompt_tokens, cached_tokens, "
        "completion_tokens, prepaid, cost, started_at, finished_at, (details->'queue_ms')::int "
        "FROM fairlane_ledger WHERE cost IS NOT NULL"
    ) == [
        (
            *("req_a", "a", "key", "model", "flex", "completed", "ann", 10, 2, 5, False),
            Decimal("0.820000000015") * Decimal("0.875") / 10**6,
            *(datetime.fromtimestamp(1.234, UTC), datetime.fromtimestamp(replica.now, UTC), 7),
        )
    ]
    assert replica.ledger.find("req_a").lease == lease


def test_nothing_of_a_record_stays_in_redis(replica, redis_server):
    def contents_after(requests):
        leases = [replica.spend(USED) for _ in range(requests)]
        replica.copy_only()
        replica.ledger.settle(leases[0], "failed", Usage())
        replica.drain()
        with redis_server.client() as client:
            streams = [client.xlen("{fairlane}:ledger"), client.xlen("{fairlane}:ledger:a")]
            return sorted(client.keys()), streams

    keys, streams = contents_after(2)
    assert streams == [0, 0]
    assert contents_after(30) == (keys, streams)


def test_the_first_releases_ledger_drains(redis_server, open_replica, database):
    for command in json.loads((Path(__file__).parents[1] / "format_1.redis.json").read_text()):
        redis_server.command(*command)
    replica = open_replica()
    before = (replica.ledger.records("acme", None, 9), replica.ledger.find("req_1"))
    replica.drain()
    assert (replica.ledger.records("acme", None, 9), replica.ledger.find("req_1")) == before
    assert database.query("SELECT request_id, cost FROM fairlane_ledger") == [("req_1", Decimal("0.0000022"))]


@pytest.mark.parametrize("text", ["a\0b", "\uffff0", "\uffff\0\uffff", "'); DROP TABLE x; --", "\\N\t\\u0000\n🌊"])
def test_any_text_comes_back_as_it_was(replica, text):
    lease = Lease(f"req_{text}", "a", Labels("key", text, "default", ""), 0, text, Details(alias=text))
    spend_as(replica, lease)
    start_ms = int(1000 * replica.now)
    before = replica.usage(start_ms, start_ms + 1, ["user", "model"])
    replica.drain()
    assert replica.ledger.find(lease.request_id).lease == lease
    assert replica.usage(start_ms, start_ms + 1, ["user", "model"]) == before
    assert before[1][0]["user"] == text


@pytest.mark.parametrize("step", ["name_ledger", "offer", "drop_moved"])
def test_a_replica_that_dies_at_any_step_leaves_each_record_once(replica, open_replica, database, step):
    leases = [replica.spend(USED) for _ in range(3)]
    with intercepted(replica.store, step, die), pytest.raises(Died):
        replica.drain()
    leases.append(replica.spend(USED))
    assert [record.lease for record in replica.ledger.records(None, None, 9)] == leases
    open_replica().drain()
    assert database.request_ids() == ids(leases)


def test_a_replica_that_wakes_late_deletes_no_newer_record(replica, open_replica, database):
    other = open_replica()
    lease = replica.spend(USED)

    async def others_go_on():
        await other.store.mover.drain()
        await other.store.ledger.settle(lease, "failed", Usage())

    with intercepted(replica.store, "drop_moved", others_go_on):
        replica.drain()
    assert (replica.ledger.find(lease.request_id).outcome, replica.billed()) == ("failed", [("failed", 0, 0, 0)])
    replica.drain()
    assert database.query("SELECT outcome FROM fairlane_ledger") == [("failed",)]


def test_a_second_settle_of_a_moved_record_changes_nothing(replica):
    lease = replica.spend(USED)
    replica.drain()
    assert [replica.ledger.settle(lease, each, USED) for each in ("completed", "interrupted", None)] == [
        True,
        False,
        False,
    ]
    assert replica.billed() == [("completed", 10, 2, 5)]


@pytest.mark.parametrize("moves_meanwhile", [False, True])
def test_two_refunds_of_a_moved_record_refund_it_once(replica, open_replica, moves_meanwhile):
    other = open_replica()
    replica.spend(USED)
    lease = replica.spend(USED)
    replica.drain()

    async def other_refunds():
        await other.store.ledger.settle(lease, "failed", Usage())
        if moves_meanwhile:
            await other.store.mover.drain()

    with intercepted(replica.store, "refund_moved", other_refunds):
        assert replica.ledger.settle(lease, "failed", Usage())
    assert replica.billed() == [("completed", 10, 2, 5), ("failed", 0, 0, 0)]
    assert (replica.usage()[0]["requests"], replica.meter.limit_status("a").meter.day_tokens) == (2, 15)


def test_redis_alone_knows_whether_a_dated_id_of_today_or_yesterday_is_unused(replica, open_replica):
    today = int(1000 * replica.now) // DAY_MS
    used = spend_as(replica, replace(replica.lease(), request_id=dated_request_id(today, "used")))
    replica.drain()
    without_database = open_replica(None)
    without_database.now = replica.now = replica.now + 86_400
    assert without_database.ledger.find(dated_request_id(today, "unused")) is None
    for request_id in (used.request_id, dated_request_id(today - 1, "unused")):
        with pytest.raises(LedgerUnavailable):
            without_database.ledger.find(request_id)
    assert replica.ledger.find(used.request_id).lease == used


@pytest.mark.parametrize("newest_first", [False, True])
def test_records_that_move_just_after_redis_has_sent_them_are_listed_once(replica, open_replica, newest_first):
    other = open_replica()
    leases = [replica.spend(USED) for _ in range(3)]
    read_stream = replica.store._connection.read_stream

    async def read_and_move(*arguments):
        entries = await read_stream(*arguments)
        await other.store.mover.drain()
        return entries

    with patch.object(replica.store._connection, "read_stream", read_and_move):
        records = replica.ledger.records(None, None, 9, Selection(newest_first=newest_first))
    assert [record.lease for record in records] == (leases[::-1] if newest_first else leases)


def test_a_page_of_a_long_history_reads_few_rows(replica, database):
    replica.spend(USED)
    replica.drain()
    database.query(
        f"INSERT INTO fairlane_ledger SELECT cursor_ms - n, n + 1, {', '.join(COLUMNS[2:])} "
        "FROM fairlane_ledger, generate_series(1, 10000) AS n"
    )
    database.query("ANALYZE")
    assert len(replica.ledger.records("a", None, 100, Selection(newest_first=True))) == 100
    database.disconnect_all()  # so that its counts are published
    rows_read = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'fairlane_ledger'"
    wait_until(lambda: database.query(rows_read)[0][0] >= 100)
    assert database.query(rows_read)[0][0] < 1000


@pytest.mark.parametrize("seed", range(3))
def test_every_read_has_the_same_answer_while_records_move_between_its_calls(open_replica, monkeypatch, seed):
    for module, name in [(ledger, "_RECORDS_PER_READ"), (ledger, "_RECORDS_PER_SUM"), (reader, "_ROWS_PER_SUM")]:
        monkeypatch.setattr(module, name, 3)
    rng = random.Random(seed)
    replica, other = open_replica(), open_replica()
    for name in "ab":
        replica.tenant(name)
    leases = []
    for _ in range(150):
        replica.now += rng.choice([0, 0.001, 1, 700, -900, 1500])
        lease = replace(replica.lease(rng.choice("ab"), prices="1/0.5/2"), user=rng.choice(["", "ann", "bo"]))
        leases.append(spend_as(replica, lease))
    replica.copy_only()
    for lease in rng.sample(leases, 12):
        replica.ledger.settle(lease, "failed", Usage())
    cursors = [record.cursor for record in replica.ledger.records(None, None, 999)]
    reads = []
    for _ in range(25):
        start_ms, end_ms = sorted(lease.started_ms + rng.randint(0, 1) for lease in rng.sample(leases, 2))
        times = rng.choice([(start_ms, end_ms), (start_ms, 2**53), (0, 2**53)])
        page = (rng.choice([None, "a"]), rng.choice([None, *rng.sample(cursors, 2)]), rng.choice([1, 7, 999]))
        reads += [
            (replica.ledger.records, *page, Selection(*times, rng.random() < 0.5)),
            (replica.usage, start_ms, end_ms, rng.choice([["user"], ["hour", "outcome"]])),
            (replica.ledger.find, rng.choice(leases).request_id),
        ]
    expected = [read(*arguments) for read, *arguments in reads]
    send = replica.store._connection._send

    async def send_and_move(command):
        reply = await send(command)
        if rng.random() < 0.1:
            with patch.object(mover, "RECORDS_PER_MOVE", rng.randint(1, 6)):
                await other.store.mover.move_batch(await other.store.mover.last_cursor())
        return reply

    with patch.object(replica.store._connection, "_send", send_and_move):
        assert [read(*arguments) for read, *arguments in reads] == expected
    other.drain()
    assert [read(*arguments) for read, *arguments in reads] == expected


@pytest.mark.long
def test_three_replicas_move_each_record_once_while_both_servers_crash(open_replica, redis_server, monkeypatch):
    monkeypatch.setattr(mover, "RECORDS_PER_MOVE", 7)
    rng = random.Random(0)
    outcomes = {}

    async def retried(method, *arguments):
        while True:
            with suppress(StoreUnavailable):
                return await method(*arguments)
            await asyncio.sleep(0.02)

    async def serve(store):
        while not is_over.is_set():
            await retried(store.meter.admit, lease := first.lease(), 10, 5)
            assert await retried(store.ledger.settle, lease, "completed", USED)
            outcomes[lease] = "completed"
            if rng.random() < 0.2:
                outcomes[refunded := rng.choice(list(outcomes))] = "failed"
                await retried(store.ledger.settle, refunded, "failed", Usage())

    async def move(store):
        while not is_over.is_set():
            await retried(store.mover.drain)

    async def crash_in_turn():
        for _ in range(4):
            for crash, start in [(postgres.crash, postgres.start), (redis_server.kill, redis_server.start)]:
                wanted = len(outcomes) + 60
                while len(outcomes) < wanted:
                    await asyncio.sleep(0.005)
                await asyncio.to_thread(crash)
                await asyncio.to_thread(start)
        is_over.set()

    async def run():
        await asyncio.gather(crash_in_turn(), *(work(each.store) for each in replicas for work in (serve, move)))

    with closing(PostgresServer(postgres_programs())) as postgres:
        first, *_ = replicas = [open_replica(postgres.url()) for _ in range(3)]
        first.tenant()
        is_over = asyncio.Event()
        first.run(run())
        first.drain()
        rows = postgres.query("SELECT request_id, outcome FROM fairlane_ledger")
    assert sorted(rows) == sorted((lease.request_id, outcome) for lease, outcome in outcomes.items())
    total, _ = first.usage(0, reports.END_OF_TIME_MS)
    assert (total["requests"], total["prompt_tokens"]) == (len(rows), 10 * list(outcomes.values()).count("completed"))
