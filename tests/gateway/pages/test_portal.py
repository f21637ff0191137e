"""The tenants' portal. The views that it shares with the console are tested there."""

import pytest
from playwright.sync_api import expect

from tests.support.batches import slow_down
from tests.support.browser import (
    MARKUP,
    dialog_error,
    fact,
    press,
    refresh,
    row,
    save,
    secret,
    sign_in,
    stat,
    submit,
    visit,
)
from tests.support.live import TEXT


def new_key(live, *scopes, **fields):
    return live.admin("POST", "/tenants/acme/keys", {"scopes": scopes, **fields}).json["key"]


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_tenant_sees_its_own_balance_usage_invoice_and_requests(redis_url, live, portal):
    live.admin("PATCH", "/tenants/acme", {"prepaid": True, "limits": {"tokens_per_day": 100}})
    live.admin("POST", "/tenants/acme/credits", {"id": "1", "amount": "5", "reason": "Card payment"})
    own_id = live.post(TEXT).headers["x-request-id"]
    others_id = live.post(TEXT, key=live.new_tenant("other")).headers["x-request-id"]
    page = portal()
    expect(page.get_by_text("Exactly $4.999938")).to_be_visible()
    expect(row(page, "Tokens a day").get_by_role("cell")).to_have_text(["Tokens a day", "7", "100", "93"])
    expect(row(page, "Card payment")).to_contain_text("$5.00")
    visit(page, "/usage")
    expect(stat(page, "Spend")).to_have_text("$0.000062")
    visit(page, "/invoices")
    expect(fact(page, "Paid from the prepaid balance")).to_have_text("$0.000062")
    expect(fact(page, "Due")).to_have_text("$0.00")
    visit(page, "/requests")
    expect(page.locator("tbody a")).to_have_text([own_id])
    visit(page, f"/requests/{others_id}")
    expect(page.get_by_role("alert")).to_contain_text("No request has been billed under that id.")


def test_a_page_that_the_key_may_not_use_names_the_scope_that_it_lacks(live, open_page):
    page = open_page(live.port, "/portal")
    sign_in(page, live.admin_key)
    expect(page.get_by_role("alert")).to_contain_text("That API key is not valid.")
    sign_in(page, new_key(live, "inference"))
    expect(page.get_by_role("main")).to_contain_text("has the scope usage")
    visit(page, "/keys")
    expect(page.get_by_role("main")).to_contain_text("has the scope keys")
    visit(page, "/playground")
    say(page, "Hi")
    expect(page.get_by_role("log")).to_contain_text("6 output tokens. This key may not see costs.")


def test_a_tenant_makes_no_wider_key_and_stays_signed_in_when_it_rotates_its_own(live, portal):
    page = portal("/keys", new_key(live, "inference", "usage", "keys", name="mine", limits={"tokens_per_day": 100}))
    press(page, "New key")
    submit(page, "Issue key", {"Name": "child", "Tokens a day": "101"})
    expect(dialog_error(page)).to_contain_text("wider than itself")
    save(page, "Issue key", {"Tokens a day": ""})
    expect(row(page, "child")).to_contain_text("Tokens a day: 100")
    assert live.post(TEXT, key=secret(page).inner_text()).status == 200
    press(page, "Done")

    press(row(page, "Signed in"), "Rotate")
    save(page, "Rotate key", {"The old key stops working": "At once"})
    expect(row(page, "Signed in")).to_contain_text(f"…{secret(page).inner_text()[-4:]}")
    press(page, "Done")
    press(row(page, "Signed in"), "Revoke")
    save(page, "Revoke key")
    expect(page.get_by_role("alert")).to_contain_text("no longer works")


def test_the_playground_streams_a_conversation_with_each_replys_exact_cost(live, portal):
    live.say(MARKUP)
    page = portal("/playground")
    page.get_by_label("System prompt").fill("Be brief.")
    for number, question in enumerate(["First question", "Second question"], 1):
        say(page, question)
        expect(page.get_by_role("link", name="Details")).to_have_count(number)
    record = live.records()[-1]
    bill = f"{record['prompt_tokens']} prompt and {record['completion_tokens']} output tokens · ${record['cost']}"
    expect(page.locator(".message").last).to_have_text(f"{MARKUP}{bill} · Details")
    prompt = live.model_files.encoder.tokenizer.decode(list(live.runner.last_prompt))
    assert all(part in prompt for part in ("Be brief.", "First question", MARKUP, "Second question"))


def test_a_stopped_reply_ends_at_the_server_and_shows_what_it_cost(live, portal):
    live.say("word " * 1500)
    slow_down(live, 0.05)
    page = portal("/playground")
    page.get_by_label("Most output tokens").fill("")
    say(page, "Go on")
    expect(page.get_by_role("log")).to_contain_text("word word")
    press(page, "Stop")
    expect(page.get_by_role("link", name="Details")).to_be_visible()
    (record,) = live.records()
    assert record["outcome"] == "cancelled"
    expect(page.get_by_role("log")).to_contain_text(f"Stopped. {record['prompt_tokens']} prompt")
    expect(page.get_by_role("log")).to_contain_text(f"${record['cost']}")
    expect(page.get_by_label("Message")).to_be_focused()


@pytest.mark.parametrize("is_down", [False, True])
def test_a_message_that_fails_says_why_and_is_kept(live, portal, is_down):
    live.admin("PATCH", "/tenants/acme", {"prepaid": True})
    page = portal()
    expect(page.get_by_text("The balance is used up")).to_be_visible()
    visit(page, "/playground")
    if is_down:
        live.stop()
        refresh(page)
    say(page, "Hello")
    expect(page.get_by_role("log").get_by_role("alert")).to_contain_text("not answer" if is_down else "Add credit")
    expect(page.get_by_label("Message")).to_have_value("Hello")
