"""Tenants' keys, admin keys, roles and webhooks in the console."""

import re
import time

from playwright.sync_api import expect

from tests.support import wait_until
from tests.support.browser import (
    delayed,
    dialog_error,
    field,
    lose_replies,
    press,
    refresh,
    row,
    save,
    secret,
    sign_in,
    submit,
    visit,
)
from tests.support.live import TEXT

KEYS = "/tenants/acme/keys"


def test_enter_twice_issues_one_key_whose_secret_stays_until_it_is_copied(live, console):
    page = console(KEYS, permissions=["clipboard-read", "clipboard-write"])
    press(page, "New key")
    for typed, error in [("two", "such as 30 days"), ("2999-02-30", "such as 30 days"), ("2001-01-01", "future")]:
        submit(page, "Issue key", {"Name": "new", "Expires": typed})
        expect(dialog_error(page)).to_contain_text(error)
    field(page, "Expires").fill("2999-01-31")
    with delayed(page, "POST", f"**{KEYS}") as waiting:
        page.keyboard.press("Enter")
        waiting()
        page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Copy")).to_be_focused()
    expect(row(page, "new")).to_contain_text("Ends 2999-01-31 00:00 UTC")
    assert len(live.admin("GET", KEYS).json["data"]) == 2

    press(row(page, "Unnamed"), "Revoke")
    save(page, "Revoke key")
    expect(row(page, "Unnamed")).to_have_count(0)
    press(page, "Copy")
    expect(page.locator(".toasts")).to_contain_text("Copied.")
    key = page.evaluate("navigator.clipboard.readText()")
    assert (live.post(TEXT).status, live.post(TEXT, key=key).status) == (401, 200)
    press(page, "Done")
    assert key not in page.content()


def test_a_late_secret_or_list_is_never_shown_as_another_tenants(live, console):
    live.admin("POST", "/tenants", {"id": "other"})
    page = console(KEYS)
    with delayed(page, "POST", f"**{KEYS}") as issuing, delayed(page, "GET", f"**{KEYS}") as listing:
        press(page, "New key")
        submit(page, "Issue key", {"Name": "slow"})
        issuing()
        press(page, "Close")
        refresh(page)
        listing()
        visit(page, "/tenants/other/keys")
    expect(page.locator(".secret")).to_have_accessible_name(re.compile(r"New key “slow” …\w+ for acme\."))
    expect(page.get_by_text("There are no keys yet.")).to_be_visible()
    assert live.call("GET", "/v1/account", key=secret(page).inner_text()).json["id"] == "acme"


def test_a_key_whose_reply_was_lost_is_in_the_list(console):
    page = console(KEYS)
    lose_replies(page, "POST", f"**{KEYS}")
    press(page, "New key")
    submit(page, "Issue key", {"Name": "lost"})
    expect(dialog_error(page)).to_contain_text("Look for it in the list, and revoke it")
    press(page, "Close")
    expect(row(page, "lost")).to_contain_text("Active")


def test_keys_can_be_told_apart_and_a_refresh_keeps_the_selection(live, console):
    brief = live.admin("POST", KEYS, {"name": "brief", "expires_at": int(time.time()) + 2}).json
    live.post(TEXT)
    page = console(KEYS)
    old = row(page, f"…{live.key[-4:]}")
    expect(old.locator("[data-label='Last used']")).to_have_text(re.compile(r"^\d{4}-\d\d-\d\d \d\d:\d\d UTC"))
    press(old, "Rotate")
    save(page, "Rotate key", {"The old key stops working": "In a day"})
    expect(old).to_contain_text("Replaced")
    expect(row(page, f"…{secret(page).inner_text()[-4:]}")).to_contain_text("Never")

    page.get_by_text(brief["id"]).select_text()
    live.admin("POST", KEYS, {"name": "newest"})
    wait_until(lambda: time.time() >= brief["expires_at"])
    refresh(page)
    expect(row(page, "newest")).to_be_visible()
    expect(row(page, "brief")).to_contain_text("Expired")
    assert page.evaluate("String(getSelection())") == brief["id"]

    press(row(page, "brief"), "Edit")
    save(page, "Save", {"Name": "renamed", "Spend a day": "5"})
    expect(row(page, "renamed")).to_contain_text("Spend a day: $5.00")


def test_each_role_is_offered_only_what_it_may_do(live, console):
    live.admin("POST", "/plans", {"id": "small"})
    owner = console("/admin-keys")
    press(owner, "New admin key")
    save(owner, "Issue key", {"Name": "Vic", "Role": "Viewer: only reads"})
    viewer = console("/", secret(owner).inner_text())
    tabs = [f"/tenants/acme/{tab}" for tab in ("credits", "keys", "prices", "settings")]
    for path in ("/tenants", *tabs, "/plans", "/plans/small", "/prices", "/audit"):
        visit(viewer, path)
        expect(viewer.get_by_role("main").get_by_role("button")).to_have_count(0)
        expect(viewer.get_by_role("alert")).to_have_count(0)

    operator = console("/tenants", live.admin("POST", "/keys", {"name": "Oli", "role": "operator"}).json["key"])
    expect(operator.get_by_role("button", name="New tenant")).to_be_visible()
    expect(operator.get_by_role("link", name=re.compile("Admin keys|Webhooks"))).to_have_count(0)

    press(row(owner, "Vic"), "Revoke")
    save(owner, "Revoke key")
    refresh(viewer)
    expect(viewer.get_by_role("alert")).to_contain_text("no longer works")
    assert viewer.evaluate("sessionStorage.length") == 0


def test_only_an_admin_key_signs_in_and_only_until_signing_out(live, open_page):
    page = open_page(live.port, "/admin/ui")
    for key in (live.key, "ключ"):
        sign_in(page, key)
        expect(page.get_by_role("alert")).to_contain_text("not an admin key")
    sign_in(page, f" {live.admin_key} ")
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    page.reload()
    press(page, "Sign out")
    expect(page.get_by_label("Admin key", exact=True)).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


def test_a_webhook_is_added_tested_and_deleted(live, console):
    page = console("/webhooks")
    press(page, "New webhook")
    submit(page, "Add webhook", {"Address": "nowhere"})
    expect(dialog_error(page)).to_contain_text("Address must begin with https://")
    save(page, "Add webhook", {"Address": f"http://127.0.0.1:{live.port}/health", "Thresholds": "90, 50"})
    expect(secret(page)).to_contain_text("whsec_")
    expect(page.get_by_text("Thresholds: 50%, 90%.")).to_be_visible()
    press(page, "Send a test")
    save(page, "Send")
    expect(row(page, "webhook.test")).to_contain_text("Pending")
    press(page, "Delete")
    save(page, "Delete webhook")
    expect(page.get_by_text("There are no webhooks.")).to_be_visible()
