"""Balances, spend limits and corrections, through the API."""

import csv
import io
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest

from tests.support.batches import ended, line, read, submit
from tests.support.contract import error_of
from tests.support.live import TEXT
from tests.support.money import balance, cost_of, credit, set_prices

LONG = {"prompt": [7] * 10, "max_tokens": 500, "ignore_eos": True}


def test_a_balance_is_spent_to_the_last_token_and_a_credit_revives_it(redis_url, live):
    set_prices(live)
    key = live.new_tenant("acme", prepaid=True)
    assert error_of(live.post(TEXT, key=key), 429)["code"] == "insufficient_quota"
    credit(live, "acme", "1.005")
    reply = live.post(TEXT, key=key, **LONG).json
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (99, "length")
    assert live.call("GET", "/v1/usage", key=key).json["balance"] == "0.005"
    assert [(record["limit"], record["prepaid"]) for record in live.records()] == [("balance", True)]
    refused = live.post(TEXT, key=key)
    assert "balance is 0.005, and this request needs at least 0.011" in error_of(refused, 429)["message"]
    assert refused.headers["x-should-retry"] == "false"
    credit(live, "acme", 1, "second")
    assert live.post(TEXT, key=key).status == 200


def test_a_credit_is_added_once_for_its_id(redis_url, live):
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda n: credit(live, "default", "0.10", f"pay/{n % 4}"), range(16)))
    assert sorted(reply.status for reply in replies) == [200] * 12 + [201] * 4
    assert error_of(credit(live, "default", "5", "pay/0"), 409)["code"] == "id_reused"
    assert error_of(credit(live, "default", "-0.41", "back"), 409)["code"] == "insufficient_balance"
    assert credit(live, "default", "-0.4", "back").json["balance"] == "0"
    assert len(live.call("GET", "/v1/credits").json["data"]) == 5
    assert [entry["action"] for entry in live.admin("GET", "/audit").json["data"]].count("credit.create") == 5


@pytest.mark.parametrize("amount", ["1,5", "abc", "", "NaN", "0", "1e13", "1e-25", True, [1], 0.1 + 0.2, "١٢"])
def test_an_amount_that_is_not_exact_or_in_range_is_refused(live, amount):
    assert error_of(credit(live, "default", amount), 400)["param"] == "amount"
    assert balance(live, "default") == 0


def test_only_what_was_used_while_prepaid_comes_from_the_balance(redis_url, live):
    set_prices(live)
    live.post(TEXT)
    live.admin("PATCH", "/tenants/default", {"prepaid": True, "discount_percent": "12.5"})
    credit(live, "default", "10")
    live.post(TEXT)
    assert [record["cost"] for record in live.records()] == ["0.061", "0.053375"]
    invoice = live.call("GET", "/v1/invoice").json
    assert (invoice["total"], invoice["paid_from_balance"], invoice["due"]) == ("0.114375", "0.053375", "0.061")
    assert balance(live, "default") == Fraction("9.946625")
    refund = {"id": "1", "amount": "-0.061", "reason": "Sorry", "request_id": live.records()[0]["request_id"]}
    assert live.admin("POST", "/tenants/default/corrections", refund).json["balance"] == "9.946625"
    assert live.call("GET", "/v1/invoice").json["due"] == "0"


def test_a_prepaid_tenant_is_not_served_a_model_with_no_price(live):
    key = live.new_tenant("acme", prepaid=True)
    credit(live, "acme", "1")
    assert "no price" in error_of(live.post(TEXT, key=key), 429)["message"]


@pytest.mark.parametrize("name", ["spend_per_day", "spend_per_month"])
def test_concurrent_requests_never_pass_a_spend_limit(redis_url, live, name):
    set_prices(live)
    key = live.new_tenant("acme", limits={name: 3})
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: live.post(TEXT, key=key, **LONG), range(6)))
    while (reply := live.post(TEXT, key=key, **LONG)).status == 200:
        pass
    assert error_of(reply, 429)["code"] == "insufficient_quota"
    assert "spend limit" in reply.text
    left = Fraction(live.call("GET", "/v1/usage", key=key).json["remaining"][name])
    assert left == 3 - cost_of(live.records())
    assert 0 <= left < Fraction("0.02")


def test_a_free_tier_is_served_though_no_money_may_be_spent(live):
    set_prices(live)
    key = live.new_tenant("acme", limits={"spend_per_day": "0"}, prices={"flex": {"input": 0, "output": 0}})
    assert [live.post(TEXT, key=key, service_tier=tier).status for tier in ("flex", "default")] == [200, 429]


def test_a_batch_spends_a_balance_on_whole_replies_and_names_the_tier_of_its_price(redis_url, live):
    set_prices(live)
    key = live.new_tenant("acme", prepaid=True)
    credit(live, "acme", "0.4")
    with live.sdk(key) as sdk:
        batch = ended(sdk, submit(sdk, [line(n, user="ada") for n in range(12)]))
        answers = [answer["response"]["body"] for answer in read(sdk, batch.output_file_id)]
        assert {(body["service_tier"], body["billed_tier"]) for body in answers} == {("default", "default")}
        assert 0 < len(answers) < 12
        assert balance(live, "acme") == Fraction("0.4") - cost_of(live.records())
        assert 0 <= balance(live, "acme") < Fraction("0.07")
        live.admin("PUT", "/prices", {"batch": {"input": 0, "output": 0}})
        (answer,) = read(sdk, ended(sdk, submit(sdk, [line(0, user="ada")])).output_file_id)
    assert [answer["response"]["body"][name] for name in ("service_tier", "billed_tier")] == [None, "batch"]
    assert {record["user"] for record in live.records()} == {"ada"}


def test_a_correction_is_a_new_audited_record_that_leaves_the_old_one_alone(redis_url, live):
    set_prices(live)
    live.admin("PATCH", "/tenants/default", {"prepaid": True})
    credit(live, "default", "1")
    request_id = live.post(TEXT).headers["x-request-id"]
    (before,) = live.records()
    body = {"id": "c1", "amount": "-0.02", "reason": "=Wrong <b>price</b>", "request_id": request_id}
    assert [live.admin("POST", "/tenants/default/corrections", body).status for _ in range(2)] == [201, 200]
    too_much = live.admin("POST", "/tenants/default/corrections", body | {"id": "c2", "amount": "1"})
    assert error_of(too_much, 409)["code"] == "insufficient_balance"
    old, new = live.records()
    assert (old, new["outcome"], new["cost"]) == (before, "correction", "-0.02")
    assert balance(live, "default") == Fraction("0.959")
    usage = live.admin("GET", "/tenants/default/usage").json
    assert (usage["requests"], usage["cost"], live.admin("GET", "/usage").json["cost"]) == (1, "0.041", "0.041")
    lines = list(csv.DictReader(io.StringIO(live.admin("GET", "/tenants/default/invoice?format=csv").text)))
    assert [row["amount"] for row in lines] == ["0.001", "0.06", "-0.02"]
    assert lines[-1]["description"] == f"'=Wrong <b>price</b> ({request_id})"
    page = live.admin("GET", "/tenants/default/invoice?format=html").text
    assert "<b>" not in page
    assert all(text in page for text in ("0.041", "10000", "not including", "&lt;b&gt;"))
    entry = live.admin("GET", "/audit?order=desc&limit=1").json["data"][0]
    assert (entry["action"], entry["actor"], entry["details"]["amount"]) == ("correction.create", "admin", "-0.02")
