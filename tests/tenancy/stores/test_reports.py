"""Usage, invoices and exports against the records that they are made of, on each store."""

import random
from collections import Counter
from datetime import UTC, datetime
from fractions import Fraction
from zoneinfo import ZoneInfo

import pytest
from msgspec.structs import replace

from fairlane.engine_api import Usage
from fairlane.tenancy import invoices, reports
from fairlane.tenancy.documents import SERVER
from fairlane.tenancy.payments import Entry, Payments
from fairlane.tenancy.periods import DAY_MS, END_OF_TIME_MS
from fairlane.tenancy.records import Details, Message, Tenant
from fairlane.tenancy.store_api import Selection
from tests.support.stores import at

LABELS = ["", "0.1/0.01/0.3", "0.1/0.01/0.3;discount=33.3333", "7/0.000000000001/9;prepaid"]
CACHE_KEYS = [None, "chat", 'c "é" /', "007", reports.OLDER_REQUESTS]
ZONES = [UTC, *map(ZoneInfo, ("Asia/Tokyo", "Asia/Kathmandu", "America/New_York", "Australia/Lord_Howe"))]


@pytest.fixture
def rows(harness):
    """Of two tenants, over two changes of daylight saving time, with refunds, corrections and a clock set back."""
    harness.now = at("2028-03-10")
    rng = random.Random(0)
    for name in "ab":
        harness.tenant(name)
        harness.payments.post("credit", Tenant(name, 1), Entry("first", "99", 0), SERVER)
    for number in range(220):
        harness.now += rng.choice([0, 1, 900, 1700, 3600, 60_000, -2000])
        lease = harness.lease(rng.choice("aab"), rng.choice("xy"), rng.choice(LABELS), rng.choice(["flex", "batch"]))
        lease = replace(lease, user=rng.choice(["", "ada", 'b "é" /', "007"]))
        usage = Usage(rng.randint(50, 999), rng.randint(0, 50), rng.randint(1, 99))
        assert harness.meter.admit(lease, usage.prompt_tokens, usage.completion_tokens).tokens
        details = Details(queue_ms=number, prompt_cache_key=CACHE_KEYS[number % len(CACHE_KEYS)])
        harness.ledger.settle(replace(lease, details=details), "completed", usage)
        if number % 19 == 0:
            harness.ledger.settle(lease, "failed", Usage())
        if number % 50 == 0:
            harness.payments.post("correction", Tenant("a", 1), Entry(str(number), "-0.01", 0, "Why"), SERVER)
    return [reports.record_row(each) | {"ms": each.finished_ms} for each in harness.ledger.records(None, None, 999)]


def some_ranges(rows, count):
    rng = random.Random(1)
    edges = [row["ms"] + shift for row in rows for shift in (0, 1, -row["ms"] % DAY_MS)]
    return [(0, END_OF_TIME_MS), *(sorted(rng.sample(edges, 2)) for _ in range(count))]


def cost_of(rows):
    return sum(Fraction(row["cost"] or 0) for row in rows)


def test_usage_in_any_time_zone_and_by_user_is_the_sum_of_its_records(harness, rows):
    rng = random.Random(2)
    for start_ms, end_ms in some_ranges(rows, 20):
        zone = rng.choice(ZONES)
        group_by = rng.choice([["user"], ["day", "user"], ["hour"], ["month", "key"], ["day"], ["hour", "user"]])
        expected = Counter()
        for row in (row for row in rows if row["tenant"] == "a" and start_ms <= row["ms"] < end_ms):
            moment = datetime.fromtimestamp(row["ms"] // 1000, zone)
            hour = moment.replace(minute=0).isoformat(timespec="minutes").replace("+00:00", "Z")
            names = {
                "day": f"{moment:%F}",
                "hour": hour,
                "month": f"{moment:%Y-%m}",
                "key": row["key"],
                "user": row["user"] or "",
            }
            group = tuple(names[name] for name in group_by)
            expected[group, "cost"] += Fraction(row["cost"] or 0)
            expected[group, "requests"] += 0 if row["outcome"] == "correction" else 1
        _, groups = harness.usage(start_ms, end_ms, group_by, zone)
        found = {
            (tuple(row[name] for name in group_by), column): Fraction(row[column] or 0)
            for row in groups
            for column in ("cost", "requests")
        }
        assert found == dict(expected)


def test_an_invoices_lines_add_up_to_its_total_and_that_is_the_ledgers(harness, rows):
    for start_ms, end_ms in some_ranges(rows, 12):
        invoice = harness.run(invoices.invoice(harness.store.ledger, Payments(harness.store), "a", start_ms, end_ms))
        inside = [row for row in rows if row["tenant"] == "a" and start_ms <= row["ms"] < end_ms]
        assert Fraction(invoice["total"]) == cost_of(inside)
        assert Fraction(invoice["due"]) == cost_of(row for row in inside if not row["prepaid"])
        assert sum(Fraction(line["amount"]) for line in invoice["lines"]) == cost_of(inside)
        for line in (line for line in invoice["lines"] if line["kind"] != "correction"):
            listed = line["tokens"] * Fraction(line["unit_price"] or 0) / 10**6
            assert Fraction(line["amount"]) == listed * (1 - Fraction(line["discount_percent"]) / 100)


def test_the_usage_of_all_tenants_is_the_sum_of_all_records(harness, rows):
    total, days = harness.usage(0, END_OF_TIME_MS, ["day"], tenant=None)
    assert Fraction(total["cost"]) == cost_of(rows)
    for day in days:
        assert Fraction(day["cost"] or 0) == cost_of(row for row in rows if row["finished_at"].startswith(day["day"]))
    start_ms = int(1000 * at("2028-03-12"))
    one_day, _ = harness.usage(start_ms, start_ms + DAY_MS, tenant=None)
    assert one_day | {"day": "2028-03-12"} in days


@pytest.mark.parametrize("tenant", [None, "b"])
def test_records_are_paged_in_either_order_within_any_period(harness, rows, tenant):
    for number, (start_ms, end_ms) in enumerate(some_ranges(rows, 7)):
        newest_first = number % 2 == 0
        cursors = []
        while page := harness.ledger.records(
            tenant, cursors[-1] if cursors else None, 9, Selection(start_ms, end_ms, newest_first)
        ):
            cursors += [record.cursor for record in page]
        expected = [row["cursor"] for row in rows if tenant in (None, row["tenant"]) and start_ms <= row["ms"] < end_ms]
        assert cursors == (expected[::-1] if newest_first else expected)
    last_ms = max(row["ms"] for row in rows if (row["tenant"], row["key"]) == ("b", "x"))
    assert harness.ledger.last_uses("b")["x"] >= last_ms
    assert all(row["queue_ms"] is not None for row in rows if row["outcome"] != "correction")


def test_the_outbox_takes_an_id_once_and_survives_a_restart(harness):
    first, second = Message("1", "é", 10, 10), Message("2", "{}", 20, 25)
    harness.outbox.add("hook", [first, second], "cursor")
    harness.outbox.update("hook", sent := replace(first, due_ms=None, delivered=True))
    harness.outbox.add("hook", [first], None)
    harness.restart()
    assert (harness.outbox.cursor("hook"), harness.outbox.cursor("other")) == ("cursor", None)
    assert (harness.outbox.due("hook", 24, 9), harness.outbox.due("hook", 25, 9)) == ([], [second])
    assert harness.outbox.latest("hook", 9) == [second, sent]
    harness.outbox.prune("hook", 20)
    harness.outbox.update("hook", first)
    assert harness.outbox.latest("hook", 9) == [second]


@pytest.mark.parametrize("most_records", [1000, 30])
def test_usage_by_cache_key_breaks_down_the_newest_records_and_loses_none(harness, rows, monkeypatch, most_records):
    monkeypatch.setattr(reports, "MAX_KEYED_RECORDS", most_records)
    monkeypatch.setattr(reports, "_RECORDS_PER_READ", 16)
    rng = random.Random(3)
    for start_ms, end_ms in some_ranges(rows, 8):
        zone = rng.choice(ZONES)
        others = rng.choice([[], ["day"], ["key", "user"]])
        group_by = [*others, "prompt_cache_key"]
        expected = Counter()
        own = [row for row in rows if row["tenant"] == "a" and start_ms <= row["ms"] < end_ms]
        for age, row in enumerate(reversed(own)):
            named = row | {"day": f"{datetime.fromtimestamp(row['ms'] // 1000, zone):%F}"}
            if age >= most_records:
                named["prompt_cache_key"] = reports.OLDER_REQUESTS
            for column in ("cost", "cached_tokens"):
                expected[tuple(named[name] or "" for name in group_by), column] += Fraction(row[column] or 0)
        total, groups = harness.usage(start_ms, end_ms, group_by, zone)
        found = {
            (tuple(row[name] for name in group_by), column): Fraction(row[column] or 0)
            for row in groups
            for column in ("cost", "cached_tokens")
        }
        assert found == dict(expected)
        assert total == harness.usage(start_ms, end_ms)[0]
