"""Finding, creating and changing tenants in the console."""

from playwright.sync_api import expect

from tests.support import batches
from tests.support.browser import (
    delayed,
    dialog_error,
    fact,
    field,
    lose_replies,
    press,
    refresh,
    row,
    save,
    submit,
    visit,
)
from tests.support.live import TEXT


def stored(live, tenant_id="acme"):
    return live.admin("GET", f"/tenants/{tenant_id}").json


def test_a_value_that_cannot_be_read_is_refused_and_one_that_can_is_read_as_meant(live, console):
    live.admin("PATCH", "/tenants/acme", {"limits": {"tokens_per_day": 1000}})
    before = stored(live)
    page = console("/tenants/acme/settings")
    press(page, "Edit limits")
    for typed in ("abc", "500.000", "1,5", "-1", "1e3", "1.0001k"):
        submit(page, "Save", {"Tokens a day": typed})
        expect(dialog_error(page)).to_have_text("Enter a whole number, such as 5000, 250k or 2M.")
    submit(page, "Save", {"Tokens a day": "1000", "Spend a day": "1,500"})
    expect(dialog_error(page)).to_contain_text("a point and no commas")
    expect(field(page, "Spend a day")).to_be_focused()
    assert stored(live) == before

    field(page, "Tokens a day").fill("2M")
    expect(page.get_by_text("= 2,000,000")).to_be_visible()
    field(page, "Tokens a day").hover()
    page.mouse.wheel(0, 120)
    save(page, "Save", {"Tokens a month": "1,000,000", "Spend a day": "1,500.000000000000000000000001"})
    limits = stored(live)["limits"]
    assert (limits["tokens_per_day"], limits["tokens_per_month"]) == (2_000_000, 1_000_000)
    assert limits["spend_per_day"] == "1500.000000000000000000000001"

    press(page, "Edit service")
    submit(page, "Save", {"Weight": "1,5"})
    expect(dialog_error(page)).to_contain_text("such as 1.5")
    live.admin("PATCH", "/tenants/acme", {"cache_group": "set-meanwhile"})
    save(page, "Save", {"Weight": "1.5"})
    assert (stored(live)["weight"], stored(live)["cache_group"]) == (1.5, "set-meanwhile")


def test_an_empty_limit_shows_what_applies_and_no_limit_can_be_chosen(start, open_page):
    live = start(default_requests_per_minute=600, default_tokens_per_day=5000)
    live.admin("POST", "/plans", {"id": "small", "limits": {"tokens_per_month": 70_000}})
    page = open_page(live.port, "/admin/ui#/tenants", live.admin_key)
    press(page, "New tenant")
    expect(field(page, "Requests a minute")).to_have_attribute("placeholder", "Default: 600")
    field(page, "Plan").select_option("small")
    expect(field(page, "Tokens a month")).to_have_attribute("placeholder", "Plan: 70,000")
    save(page, "Create tenant", {"Id": "acme", "Tokens a day": "no limit"})
    visit(page, "/tenants/acme/settings")
    expect(fact(page, "Requests a minute")).to_have_text("600")
    expect(fact(page, "Tokens a day")).to_have_text("No limit")
    expect(fact(page, "Tokens a month")).to_have_text("70,000 from the plan")
    expect(fact(page, "Created")).to_contain_text("UTC")

    for typed, shown in [("No limit", "No limit in place of the plan's 70,000"), ("", "70,000 from the plan")]:
        press(page, "Edit limits")
        save(page, "Save", {"Tokens a month": typed})
        expect(fact(page, "Tokens a month")).to_have_text(shown)


def test_tenants_are_paged_and_searched_and_a_new_one_is_shown_whatever_the_filter(live, console):
    for number in range(108):
        live.admin("POST", "/tenants", {"id": f"t{number:03}", "name": f"Customer {number}"})
    page = console("/tenants")
    rows = page.locator("tbody tr")
    for button, first, count in [("Next", "t048", 50), ("Next", "t098", 10), ("Previous", "t048", 50)]:
        press(page, button)
        expect(rows.first).to_contain_text(first)
        expect(rows).to_have_count(count)
    with delayed(page, "GET", "**/tenants?*search=acme*") as waiting:
        page.get_by_label("Search").fill("acme")
        waiting()
        page.get_by_label("Search").fill("customer 107")
        expect(rows).to_contain_text(["t107"])
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text("t107")

    press(page, "New tenant")
    submit(page, "Create tenant", {"Id": "t001"})
    expect(field(page, "Id")).to_have_accessible_description(
        "The id 't001' is taken, by an existing tenant or a deleted one. Choose another."
    )
    save(page, "Create tenant", {"Id": "zeta"})
    expect(page.get_by_role("heading", level=1)).to_have_text("zeta")
    page.go_back()
    expect(page.get_by_label("Search")).to_have_value("customer 107")


def test_a_change_whose_reply_was_lost_can_be_undone(live, console):
    page = console("/tenants/acme/settings")
    lose_replies(page, "PATCH", "**/tenants/acme")
    press(page, "Suspend")
    submit(page, "Suspend")
    expect(dialog_error(page)).to_contain_text("may have been made")
    assert stored(live)["suspended"]
    press(page, "Close")
    press(page, "Resume")
    save(page, "Resume")
    assert not stored(live)["suspended"]

    lose_replies(page, "PATCH", "**/tenants/acme")
    press(page, "Edit limits")
    submit(page, "Save", {"Tokens a day": "0"})
    expect(dialog_error(page)).to_contain_text("may have been made")
    save(page, "Save", {"Tokens a day": ""})
    assert stored(live)["limits"]["tokens_per_day"] is None


def test_a_late_save_leaves_another_dialog_alone_and_its_failure_is_still_told(live, console):
    live.new_tenant("other")
    page = console("/tenants/acme/settings")
    with delayed(page, "PATCH", "**/tenants/acme") as waiting:
        press(page, "Edit service")
        submit(page, "Save", {"Cache group": "x" * 65})
        waiting()
        press(page, "Close")
        press(page, "Edit limits")
        submit(page, "Save", {"Tokens a day": "5"})
        visit(page, "/tenants/other/settings")
        press(page, "Edit limits")
        field(page, "Tokens a day").fill("7")
    expect(page.locator(".toasts")).to_have_text("The settings of acme are saved.")
    expect(page.locator(".notices")).to_contain_text("Service of acme:")
    expect(dialog_error(page)).to_have_count(0)
    expect(field(page, "Tokens a day")).to_have_value("7")


def test_a_refusal_is_shown_at_its_field_and_by_its_label(console):
    page = console("/tenants/acme/settings")
    press(page, "Edit service")
    submit(page, "Save", {"Cache group": "x" * 65})
    expect(dialog_error(page)).to_contain_text("Cache group must be")
    expect(field(page, "Cache group")).to_be_focused()


def test_a_tenant_whose_every_request_is_refused_stands_out(live, console):
    live.admin("PATCH", "/tenants/acme", {"limits": {"tokens_per_day": 0}})
    assert [live.post(TEXT).status for _ in range(3)] == [429] * 3
    page = console()
    expect(row(page, "acme")).to_contain_text("Limit reached: Tokens a day")
    visit(page, "/tenants")
    expect(row(page, "acme")).to_contain_text("Refused3 refusals in a row")
    visit(page, "/tenants/acme")
    expect(page.get_by_text("Its last 3 requests were refused")).to_be_visible()
    live.admin("PATCH", "/tenants/acme", {"limits": None})
    assert live.post(TEXT).status == 200
    refresh(page)
    expect(page.locator(".badge")).to_have_text("Active")


def test_a_tenant_is_deleted_only_by_its_id_and_its_invoices_stay(live, console):
    live.post(TEXT)
    page = console("/tenants/acme/settings")
    press(page, "Delete")
    submit(page, "Delete tenant", {"Type its id to confirm": "yes"})
    expect(dialog_error(page)).to_have_text("Type acme to go on.")
    save(page, "Delete tenant", {"Type its id to confirm": "acme"})
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_label("Show").select_option("deleted")
    expect(row(page, "acme")).to_contain_text("Deleted")
    visit(page, "/tenants/acme/invoices")
    expect(fact(page, "Due")).to_have_text("$0.000062")


def test_a_batch_is_cancelled_and_the_audit_log_says_by_whom(live, console):
    key = live.admin("POST", "/keys", {"name": "Dana", "role": "operator"}).json["key"]
    live.runner.hold()
    with live.sdk() as sdk:
        batch = batches.submit(sdk, [batches.line(number) for number in range(3)])
        page = console("/batches", key)
        press(row(page, batch.id), "Cancel")
        save(page, "Cancel batch")
        live.runner.let_go()
        batches.ended(sdk, batch)
    visit(page, "/tenants/acme/batches")
    expect(row(page, batch.id)).to_contain_text("Cancelled")
    visit(page, "/audit")
    expect(row(page, "batch.cancel")).to_contain_text("Dana")
