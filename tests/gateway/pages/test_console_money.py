"""Prices, plans, credits, corrections and invoices in the console. One request of these tests costs 0.000062."""

import csv
import time
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from fairlane.tenancy.stores.redis.store import RedisStore
from tests.support.browser import (
    PRICES,
    dialog_error,
    fact,
    field,
    lose_replies,
    press,
    refresh,
    row,
    save,
    stat,
    submit,
    visit,
)
from tests.support.live import TEXT


def test_a_credit_that_is_sent_again_after_a_lost_reply_is_made_once(live, console):
    live.admin("PATCH", "/tenants/acme", {"prepaid": True})
    page = console("/tenants/acme")
    expect(page.locator(".badge")).to_have_text("No credit")
    lose_replies(page, "POST", "**/credits")
    press(page, "Add credit")
    submit(page, "Add credit", {"Amount, in USD": "0"})
    expect(dialog_error(page)).to_have_text("Enter an amount other than zero.")
    submit(page, "Add credit", {"Amount, in USD": "50"})
    expect(dialog_error(page)).to_contain_text("only once")
    submit(page, "Add credit", {"Amount, in USD": "60"})
    expect(dialog_error(page)).to_contain_text("was made the first time")
    save(page, "Add credit", {"Amount, in USD": "50"})
    expect(stat(page, "Balance")).to_have_text("$50.00")

    press(page, "Add credit")
    save(page, "Add credit", {"Amount, in USD": "50.000000000000000000000001"})
    expect(page.get_by_text("Exactly $100.000000000000000000000001")).to_be_visible()


def test_amounts_are_exact_or_rounded_and_never_to_zero(console):
    page = console("/plans")
    cases = {
        "0": ["$0.00", "$0.00"],
        "100": ["$100.00", "$100.00"],
        "0.000000000000000000000001": ["$0.000000000000000000000001"] * 2,
        "-0.00012345": ["−$0.00012345", "−$0.000123"],
        "0.9996": ["$0.9996", "$1.00"],
        "1.005": ["$1.005", "$1.01"],
        "999999999999999.994999": ["$999,999,999,999,999.994999", "$999,999,999,999,999.99"],
    }
    script = """async (amounts) => {
        const { exact, rounded } = await import("./ui/shared/money.js");
        return amounts.map((amount) => [exact(amount), rounded(amount)]);
    }"""
    assert page.evaluate(script, list(cases)) == list(cases.values())


def test_changing_one_price_leaves_the_others_and_the_price_in_force_names_its_source(live, console):
    page = console("/prices")
    press(page, "Add a price")
    submit(page, "Save", {"Prompt": "1", "Output": "4"})
    expect(dialog_error(page)).to_contain_text("has a price already")
    save(page, "Save", {"Tier": "Flex"})
    press(row(page, "Default"), "Edit")
    save(page, "Save", {"Prompt": "3"})
    assert live.admin("GET", "/prices").json["prices"]["*"] == {
        "default": PRICES["default"] | {"input": "3"},
        "flex": {"input": "1", "output": "4", "cached": None},
    }
    visit(page, "/audit")
    expect(row(page, "prices.update").first).to_contain_text("*.default.input 2 → 3")

    visit(page, "/plans")
    press(page, "New plan")
    save(page, "Create plan", {"Id": "gold"})
    press(page, "Edit billing")
    save(page, "Save", {"Discount": "12.5"})
    press(page, "Add a price")
    save(page, "Save", {"Model": "test-model", "Tier": "Batch", "Prompt": "0.25", "Output": "0.75"})
    visit(page, "/tenants/acme/settings")
    press(page, "Edit name and plan")
    save(page, "Save", {"Plan": "gold"})
    visit(page, "/tenants/acme/prices")
    press(page, "Add a price")
    save(page, "Save", {"Tier": "Priority", "Prompt": "7", "Output": "9"})
    sources = page.locator("td[data-label='Set by']")
    expect(sources).to_have_text(["Tenant", "Server", "Server", "Plan"])
    expect(page.get_by_text("before a discount of 12.5%")).to_be_visible()
    press(page, "Remove")
    save(page, "Remove price")
    expect(sources).to_have_text(["Server", "Server", "Server", "Plan"])

    visit(page, "/plans/gold")
    press(page, "Delete")
    submit(page, "Delete plan")
    expect(dialog_error(page)).to_contain_text("Move every tenant off it first.")


def test_what_a_tenant_owes_is_explained_corrected_downloaded_and_printed(live, console):
    key = live.admin("POST", "/tenants/acme/keys", {"name": "since revoked"}).json
    request_id = live.post(TEXT, key=key["key"], user="ana").headers["x-request-id"]
    live.post(TEXT)
    live.admin("DELETE", f"/tenants/acme/keys/{key['id']}")
    page = console("/tenants/acme")
    expect(stat(page, "Owes for this month")).to_have_text("$0.000124")
    visit(page, "/tenants/acme/usage")
    for group, name in [("key", "since revoked"), ("user", "ana"), ("model", "test-model")]:
        page.get_by_label("Break down by").select_option(group)
        expect(row(page, name)).to_contain_text("$0.000124" if group == "model" else "$0.000062")

    visit(page, "/requests")
    page.get_by_label("Request id").fill("req_unknown")
    press(page, "Look up")
    expect(page.get_by_role("alert")).to_contain_text("No request has been billed under that id.")
    page.get_by_label("Request id").fill(f" {request_id} ")
    press(page, "Look up")
    expect(fact(page, "Output tokens")).to_have_text("6 at $10.00 a million")
    expect(fact(page, "Decode")).to_contain_text("s")
    press(page, "Correct this bill")
    expect(field(page, "Amount, in USD")).to_have_value("-0.000062")
    save(page, "Make correction", {"Reason": "Wrong price"})

    visit(page, "/tenants/acme/invoices")
    expect(row(page, "Output tokens")).to_contain_text("12$10.00–$0.00012")
    expect(row(page, "Wrong price")).to_contain_text("−$0.000062")
    expect(fact(page, "Due")).to_have_text("$0.000062")
    with page.expect_download() as download:
        press(page, "Download CSV")
    assert download.value.suggested_filename.startswith("invoice-acme-")
    lines = csv.DictReader(download.value.path().read_text().splitlines())
    assert [line["amount"] for line in lines] == ["0.000004", "0.00012", "-0.000062"]

    page.evaluate("() => { print = () => (document.title = 'printed'); }")
    press(page, "Print")
    expect(page).to_have_title("printed")
    page.emulate_media(media="print")
    assert page.locator("body").inner_text().strip() == page.get_by_role("article").inner_text().strip()


def test_a_reply_that_a_quota_cut_short_says_which(live, console):
    live.admin("PATCH", "/tenants/acme", {"limits": {"tokens_per_day": 4}})
    request_id = live.post(TEXT).headers["x-request-id"]
    expect(fact(console(f"/requests/{request_id}"), "Slowed or cut short by")).to_have_text("Tokens a day")


def test_a_retry_is_shown_with_its_other_tries(live, console):
    first_id, retry_id = (
        live.call("POST", TEXT, live.body(TEXT), headers={"x-stainless-retry-count": count}).headers["x-request-id"]
        for count in "01"
    )
    page = console(f"/requests/{retry_id}")
    fact(page, "Retry of").get_by_role("link", name=first_id).click()
    expect(page.get_by_role("region", name="Other tries")).to_contain_text(retry_id)


@pytest.fixture
def set_clock(monkeypatch, redis_url):
    """Sets the time of the server and of its store."""
    real_time = time.time
    offset_s = 0

    def set_clock(text):
        nonlocal offset_s
        moment = datetime.fromisoformat(text).replace(tzinfo=UTC)
        offset_s = moment.timestamp() - real_time()
        return moment

    set_clock("2040-12-31T23:00")
    monkeypatch.setattr(time, "time", lambda: real_time() + offset_s)
    if redis_url:
        monkeypatch.setattr("tests.support.live.open_store", lambda _: RedisStore(redis_url, time.time))
    return set_clock


def test_an_open_page_follows_midnight_at_the_end_of_a_month(set_clock, live, console):
    live.post(TEXT)
    live.post(TEXT)
    page = console("/plans")
    page.clock.set_fixed_time(set_clock("2040-12-31T23:50"))
    visit(page, "/tenants/acme")
    labels = ("Spend today", "Spend this month", "Owes for this month", "Due for last month")
    for label, amount in zip(labels, ["$0.000124"] * 3 + ["$0.00"], strict=True):
        expect(stat(page, label)).to_have_text(amount)

    page.clock.set_fixed_time(set_clock("2041-01-01T00:00:01"))
    live.post(TEXT)
    refresh(page)
    for label, amount in zip(labels, ["$0.000062"] * 3 + ["$0.000124"], strict=True):
        expect(stat(page, label)).to_have_text(amount)
    bars = page.get_by_role("figure", name="Spend by day").locator("title")
    expect(bars.nth(28)).to_have_text("2040-12-31: $0.000124")
    expect(bars.nth(29)).to_have_text("2041-01-01: $0.000062")

    page.get_by_role("group", name="Due for last month").get_by_role("link").click()
    invoice = page.get_by_role("article")
    expect(invoice).to_contain_text("From 2040-12-01 00:00 up to, but not including, 2041-01-01 00:00 (UTC)")
    expect(fact(page, "Total")).to_have_text("$0.000124")
    for zone, shown in [("Mars", "Time zone must be a name"), ("Asia/Tokyo", "Nothing was billed")]:
        page.get_by_label("Time zone").fill(zone)
        page.keyboard.press("Tab")
        expect(page.get_by_role("main")).to_contain_text(shown)
    page.get_by_label("Period").select_option(label="Other dates…")
    page.get_by_label("From", exact=True).fill("2041-01-01")
    page.get_by_label("Up to, not including").fill("2041-01-02")
    expect(invoice).to_contain_text("2041-01-02 00:00 (Asia/Tokyo)")
    expect(fact(page, "Total")).to_have_text("$0.000186")

    visit(page, "/?period=last-month")
    expect(stat(page, "Revenue")).to_have_text("$0.000124")
