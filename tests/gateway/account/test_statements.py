"""Periods as people write them, usage by end user, and the look-up of one request."""

import asyncio
import csv
import io

import openai
import pytest

from fairlane.tenancy.records import Tenant
from tests.support import wait_until
from tests.support.contract import error_of
from tests.support.live import CHAT, HELLO, TEXT
from tests.support.money import set_prices

NOVEMBER = "2026-11-01T00:00:00.000Z"
AN_HOUR_EAST = "2026-10-31T23:00:00.000Z"


def test_a_date_is_read_however_it_is_spelled_and_the_reply_says_how(live):
    spellings = {
        **dict.fromkeys(["2026-11", "2026/11/01", "2026.11.1", "20261101", "2026-11-01z", "1793491200"], NOVEMBER),
        **dict.fromkeys(["2026-11-01%2B01:00", "2026-11-01T00:00+01:00", "2026/11/01%2000:00:00%2B0100"], AN_HOUR_EAST),
        **dict.fromkeys(["2026-11-01%2001:00", "2026-11-01+01:00:00", "2026-11-01-01:00"], "2026-11-01T01:00:00.000Z"),
        "2026-11-01&time_zone=asia/tokyo": "2026-11-01T00:00:00.000+09:00",
        "2026-11-01T00:00Z&time_zone=+05:30": "2026-11-01T05:30:00.000+05:30",
    }
    for text, expected in spellings.items():
        assert live.admin("GET", f"/tenants/default/usage?from={text}").json["period"]["from_inclusive"] == expected
    (row,) = csv.DictReader(io.StringIO(live.admin("GET", "/tenants/default/usage?to=2026-11&format=csv").text))
    assert (row["from_inclusive"], row["to_exclusive"]) == ("", NOVEMBER)


@pytest.mark.parametrize(
    "query",
    [
        *(f"from={text}" for text in ("2026-11-01+01:00", "01/11/2026", "2026-13", "2026-11-01x01", "2026-02-30")),
        *(f"time_zone={text}" for text in ("Mars/Olympus", "../etc/passwd", "%2B09:07")),
        *("month=2026", "month=2026-11-01", "month=2026-11&from=2026-11", "format=pdf"),
    ],
)
def test_a_period_that_is_ambiguous_or_wrong_is_refused(live, query):
    assert error_of(live.admin("GET", f"/tenants/default/invoice?{query}"), 400)["param"] == query.partition("=")[0]


def test_an_invoices_month_begins_on_the_billing_day_or_on_a_short_months_last(live):
    live.admin("PATCH", "/tenants/default", {"billing_day": 31})
    period = live.call("GET", "/v1/invoice?month=2027-02&time_zone=Asia/Tokyo").json["period"]
    assert [period["from_inclusive"][:10], period["to_exclusive"]] == ["2027-02-28", "2027-03-31T00:00:00.000+09:00"]


def test_usage_by_end_user_takes_each_apis_field_and_keeps_any_text_apart(redis_url, live):
    live.post(CHAT, user="ada")
    live.post(TEXT, safety_identifier="ada")
    live.call("POST", "/v1/responses", {"model": live.model, "input": "Hello", "user": "ada"})
    live.call("POST", "/v1/messages", live.body(CHAT, max_tokens=9, metadata={"user_id": "ada"}))
    odd = ["", "a\0b", "a\0c", "x" * 5000, "x" * 5001, "=1+1"]
    for user in odd:
        live.post(TEXT, user=user)
    rows = live.call("GET", "/v1/usage?group_by=user").json["data"]
    assert {row["user"]: row["requests"] for row in rows}["ada"] == 4
    assert (len(rows), max(len(row["user"]) for row in rows)) == (1 + len(odd), 256)


def test_a_request_is_looked_up_with_its_phases_by_its_own_tenant_alone(redis_url, live):
    set_prices(live)
    reply = live.call("POST", CHAT, live.body(CHAT), headers={"x-client-request-id": "theirs"})
    found = live.call("GET", f"/v1/requests/{reply.json['id']}").json
    assert (found["client_request_id"], found["finish_reason"], found["output_price"]) == ("theirs", "stop", "10000")
    phases_ms = [found[f"{name}_ms"] for name in ("prepare", "queue", "prefill", "decode")]
    assert sum(phases_ms) <= found["duration_ms"] + len(phases_ms)
    assert live.admin("GET", f"/requests/{found['request_id']}").json == found
    other = live.new_tenant("other")
    assert (
        error_of(live.call("GET", f"/v1/requests/{found['request_id']}", key=other), 404)["code"] == "request_not_found"
    )
    assert live.call("GET", "/v1/requests", key=other).json["data"] == []


def test_the_record_says_which_limit_slowed_a_reply_and_for_how_long(live):
    live.admin("PATCH", "/tenants/default", {"limits": {"tokens_per_minute": 1200}})
    live.post(TEXT, prompt=[7] * 1190, max_tokens=40, ignore_eos=True)
    (record,) = live.records()
    assert (record["limit"], record["completion_tokens"]) == ("tokens_per_minute", 40)
    assert 0 < record["throttled_ms"] <= record["decode_ms"] + record["prefill_ms"] + record["queue_ms"]


def test_an_sdks_retries_are_linked_to_their_first_try(live, monkeypatch):
    monkeypatch.setattr(openai._base_client.BaseClient, "_calculate_retry_timeout", lambda *_, **__: 0)
    live.runner.hold()
    with live.sdk().with_options(max_retries=2, timeout=1.5) as sdk, pytest.raises(openai.APITimeoutError):
        sdk.chat.completions.create(model=live.model, messages=HELLO)
    live.runner.let_go()
    wait_until(lambda: len(live.records()) == 3)
    records = sorted(live.records(), key=lambda record: record["retry_count"] or 0)
    first_id = records[0]["request_id"]
    assert [(record["retry_count"], record["retry_of"]) for record in records] == [
        (None, None),
        (1, first_id),
        (2, first_id),
    ]
    for record in records:
        others = live.admin("GET", f"/requests/{record['request_id']}").json["other_tries"]
        assert others == [each for each in records if each is not record]


@pytest.mark.parametrize("path", ["/tenants/old", "/plans/pro"])
def test_a_new_billing_day_leaves_past_invoices_alone(live, path):
    live.admin("POST", "/plans", {"id": "pro"})
    asyncio.run_coroutine_threadsafe(
        live.gateway.directory.add_tenant(Tenant("old", 1, plan="pro", overrides=[])), live.loop
    ).result()
    live.admin("PATCH", path, {"billing_day": 15})
    periods = [
        live.admin("GET", f"/tenants/old/invoice?month={month}").json["period"] for month in ("2020-01", "2999-01")
    ]
    assert [period["to_exclusive"][:10] for period in periods] == ["2020-02-01", "2999-02-15"]
