"""Prices, credits, corrections, invoices and usage."""

import csv
import io
import socket
from decimal import Decimal

import pytest

from tests.support.live import TEXT

HOSTILE = "=1+1\x1b[2J\x9b\r\u202e"


@pytest.fixture
def key(live, fairlane):
    """Of the tenant acme. A request costs it 0.000013."""
    fairlane("prices", "set", "--input", 1, "--output", 2)
    return live.new_tenant("acme")


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.mark.parametrize("owner", [(), ("--tenant", "default"), ("--plan", "pro")])
@pytest.mark.parametrize("model", ["*", "org/model", "default"])
def test_setting_a_price_changes_only_what_is_named(fairlane, owner, model):
    def prices(*arguments):
        return fairlane.json("prices", *arguments, "--model", model, *owner)["prices"]

    fairlane("plans", "create", "pro")
    prices("set", "--input", "0.10", "--output", "0.40", "--cached", "0.01")
    flex = prices("set", "--tier", "flex", "--input", "0.05", "--output", "0.2")[model]["flex"]
    default = {"input": "0.2", "output": "0.4", "cached": "0.01"}
    assert prices("set", "--input", "0.2") == {model: {"default": default, "flex": flex}}
    assert prices("set", "--cached", "none")[model]["default"] == default | {"cached": None}
    assert prices("unset") == {model: {"flex": flex}}
    assert fairlane.json("prices", "show", *owner)["prices"] == {model: {"flex": flex}}
    assert prices("unset", "--tier", "flex") == {}


def test_the_price_in_force_names_its_source(fairlane, key):
    assert {row["source"] for row in fairlane.json("tenants", "prices", "acme")["data"]} == {"server"}
    fairlane("prices", "set", "--tenant", "acme", "--input", 3, "--output", 4)
    assert {row["source"] for row in fairlane.json("tenants", "prices", "acme")["data"]} == {"tenant"}


def test_a_credit_counts_once_and_may_be_negative(live, fairlane, key):
    fairlane("tenants", "update", "acme", "--prepaid")
    for _ in range(2):
        assert fairlane.json("credits", "add", "acme", "1,000.10", "--id", "pay-1")["balance"] == "1000.1"
    fairlane("credits", "add", "acme", "-0.1", "--id", "back-1", "--reason", "chargeback")
    live.post(TEXT, key=key)
    assert len(fairlane.json("credits", "list", "acme")["data"]) == 2
    assert fairlane.json("tenants", "show", "acme")["used"]["balance"] == "999.999987"


def test_an_invoice_has_the_same_total_in_every_format(live, fairlane, key):
    request_id = live.post(TEXT, key=key).headers["x-request-id"]
    fairlane("corrections", "add", "acme", "-12.5", "--id", "c1", "--reason", "Slow", "--request-id", request_id)
    assert fairlane.json("corrections", "list", "acme")["data"][0]["request_id"] == request_id
    period = ("--from", "2020-01", "--to", "2100/01/01", "--time-zone", "+09:00")
    assert fairlane("invoice", "acme", *period).splitlines() == [
        "Invoice for acme, in USD",
        "Period: from 2020-01-01T00:00:00+09:00 up to, but not including, 2100-01-01T00:00:00+09:00 (UTC+09:00)",
        "Requests: 1",
        "",
        "Model              Tier     Kind        Tokens  Price per million  Discount      Amount",
        "-" * 87,
        "test-model         default  input            1                  1        0%    0.000001",
        "test-model         default  output           6                  2        0%    0.000012",
        f"                            correction                                       -12.5       Slow ({request_id})",
        "-" * 87,
        "Total                                                                        -12.499987",
        "Paid from balance                                                              0",
        "Amount due                                                                   -12.499987",
    ]
    assert fairlane.json("invoice", "acme", *period, "--format", "json")["total"] == "-12.499987"
    lines = table(fairlane("invoice", "acme", *period, "--format", "csv"))
    assert sum(Decimal(line["amount"]) for line in lines) == Decimal("-12.499987")
    assert "-12.499987" in fairlane("invoice", "acme", *period, "--format", "html")
    assert table(fairlane("usage", "acme", *period, "--csv"))[0]["cost"] == "-12.499987"


def test_a_month_with_no_requests_has_an_invoice(fairlane):
    text = fairlane("invoice", "default", "--month", "2020-02", "--time-zone", "Asia/Tokyo")
    assert "not including, 2020-03-01T00:00:00+09:00 (Asia/Tokyo)" in text
    assert text.splitlines()[-1].split() == ["Amount", "due", "0"]


@pytest.mark.parametrize(
    ("typed", "moment"),
    [("2020-11-01+01:00", "2020-10-31T23:00:00.000Z"), ("2020-11-01 01:00", "2020-11-01T01:00:00.000Z")],
)
def test_a_plus_after_a_date_is_an_offset_and_a_space_is_a_time(fairlane, typed, moment):
    assert fairlane.json("usage", "default", "--from", typed)["from_inclusive"] == moment


@pytest.mark.parametrize("form", [(), ("acme", "--group-by", "day, user"), ("--records",), ("--all",)])
def test_every_usage_row_has_its_period(live, fairlane, key, form):
    live.post(TEXT, key=key)
    command = ("usage", *form, "--from", "2020-01-01", "--to", "2100-01-01")
    for row in (fairlane.lines(*command)[0], table(fairlane(*command, "--csv"))[0]):
        assert (row["from_inclusive"], row["to_exclusive"]) == ("2020-01-01T00:00:00.000Z", "2100-01-01T00:00:00.000Z")
        assert row["cost"] == "0.000013"


def test_usage_is_summed_over_tenants_and_records_are_filtered_by_date(live, fairlane, key):
    live.post(TEXT, key=key)
    live.post(TEXT)
    assert fairlane.json("usage", "--all", "--group-by", "model")["cost"] == "0.000026"
    assert fairlane.lines("usage", "--records", "--to", "2020-01") == []


def test_usage_by_prompt_cache_key_has_hit_rates(live, fairlane, key):
    for _ in range(2):
        live.post(TEXT, key=key, prompt=list(range(40)), prompt_cache_key="chat-1")
    (row,) = table(fairlane("usage", "acme", "--group-by", "prompt_cache_key", "--csv"))
    assert (row["prompt_cache_key"], row["hit_rate"]) == ("chat-1", "0.4")


def test_the_usage_of_every_tenant_takes_one_connection(live, fairlane, monkeypatch):
    for name in "abc":
        live.new_tenant(name)
    addresses = []
    connect = socket.create_connection

    def counted(address, *arguments, **options):
        addresses.append(address)
        return connect(address, *arguments, **options)

    monkeypatch.setattr(socket, "create_connection", counted)
    assert len(fairlane.lines("usage")) == 4
    assert addresses == [("127.0.0.1", live.port)]


def test_requests_are_listed_newest_first_and_looked_up(live, fairlane, key):
    sent = [live.post(TEXT, key=key).headers["x-request-id"] for _ in range(3)]
    listed = fairlane.json("requests", "list", "acme", "--limit", 2)["data"]
    assert [each["request_id"] for each in listed] == [sent[2], sent[1]]
    assert fairlane.json("requests", "show", sent[0])["cost"] == "0.000013"


def test_users_text_stays_text(live, fairlane, key):
    fairlane("tenants", "update", "acme", "--name", HOSTILE + "\nAmount due 0")
    named = fairlane.json("keys", "create", "acme", "--name", HOSTILE)
    assert live.post(TEXT, key=named["key"], user=HOSTILE).status == 200
    fairlane("keys", "revoke", "acme", named["id"])
    fairlane("corrections", "add", "acme", 1, "--id", "c1", "--reason", HOSTILE)
    by_key = fairlane("usage", "acme", "--group-by", "key,user", "--csv")
    assert table(by_key)[-1]["key_name"] == r"'=1+1\x1b[2J\x9b\r\u202e"
    invoices = [fairlane("invoice", "acme", "--format", form) for form in ("text", "json", "csv", "html")]
    assert "\nAmount due 0" not in invoices[0]
    for output in (by_key, fairlane("usage", "--records", "--csv"), fairlane("tenants", "audit"), *invoices):
        assert output.replace("\n", "").isprintable()


def test_options_that_do_not_fit_together_are_explained(fairlane):
    for command, cause in [
        ("prices set", "at least one of"),
        ("prices set --output 1", "both --input and --output"),
        ("prices set --input 1 --tenant a --plan b", "either --tenant or --plan"),
        ("prices unset --tier flex", "no price for all models in the tier flex"),
        ("credits add default 5", "--id"),
        ("credits add default 1,5 --id a", "ambiguous"),
        ("corrections add default 5 --id a", "--reason"),
        ("invoice default --month 2020-01 --to 2020-02", "either --month"),
        ("usage default --all", "either TENANT or --all"),
        ("usage --all --time-zone Asia/Tokyo", "UTC day"),
        ("usage --records --group-by day", "cannot be used with --records"),
    ]:
        assert cause in fairlane(*command.split(), fails=True)


def test_a_price_or_a_credit_that_may_not_do_what_was_meant_gets_a_note(fairlane):
    fairlane("prices", "set", "--model", "typo", "--input", 1, "--output", 1)
    assert "'typo' is no model or alias of this server, so the price does not apply" in fairlane.notes
    assert "--cached" in fairlane.notes
    fairlane("credits", "add", "default", 1, "--id", "a")
    assert "--prepaid" in fairlane.notes
    assert "write 1 or 1000" in fairlane("credits", "add", "default", "1.000", "--id", "b", fails=True)
