"""The console's live charts, and the console with a server that is down, restarted or one of several."""

import time

import pytest
from playwright.sync_api import expect

from fairlane.gateway.observability import history
from tests.support.browser import (
    PRICES,
    dialog_error,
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


@pytest.fixture
def quick_samples(monkeypatch):
    monkeypatch.setattr(history, "SAMPLE_EVERY_S", 0.2)


def legend(page, title):
    return page.get_by_role("figure", name=title, exact=True).locator(".legend strong")


def test_the_charts_follow_the_load_and_show_a_prompt_while_it_is_being_read(quick_samples, live, console):
    page = console()
    expect(page.locator(".badge")).to_have_text("Ready")
    live.runner.hold()
    with live.connect(live.raw_request(TEXT, prompt=" a" * 1600)):
        live.runner.gate.release(3)
        expect(legend(page, "Requests")).to_have_text(["1", "0"])
        expect(page.get_by_role("figure", name="Tokens a second").locator(".y-axis span").first).not_to_have_text("10")
        live.runner.let_go()


def test_the_charts_draw_the_servers_history_with_its_gaps_after_a_reload_too(live, console):
    now = time.time()
    blank = dict.fromkeys(["first_token_ms", "token_gap_ms", "prompt_tokens_per_second", "output_tokens_per_second"])
    earlier = [blank | {"at": now - age_s, "running": 2, "waiting": 0, "kv_percent": 1} for age_s in (300, 298, 200)]
    live.loop.call_soon_threadsafe(live.gateway.history.samples.extendleft, reversed(earlier))
    page = console()
    for _ in range(2):
        line = page.get_by_role("figure", name="Requests", exact=True).locator(".line").first.get_attribute("d")
        assert [command for command in line if command in "ML"][:4] in (["M", "L", "M"], ["M", "L", "M", "M"])
        page.reload()


def test_a_server_that_is_down_is_plain_to_see_and_the_page_recovers_when_it_is_back(
    quick_samples, start, live, console, open_page
):
    page = console(viewport={"width": 1000, "height": 400})
    keys = console("/tenants/acme/keys")
    signed_out = open_page(live.port, "/admin/ui")
    expect(legend(page, "Requests")).to_have_text(["0", "0"])
    press(keys, "Revoke")
    live.stop()

    refresh(page)
    expect(legend(page, "Requests")).to_have_text(["–", "–"])
    expect(page.locator(".badge")).to_have_count(0)
    page.get_by_role("figure").last.scroll_into_view_if_needed()
    notice = page.get_by_text("this page may be out of date")
    expect(notice).to_be_in_viewport()
    submit(keys, "Revoke key")
    expect(dialog_error(keys)).to_contain_text("The server does not answer.")
    sign_in(signed_out, "any key")
    expect(signed_out.locator("form").get_by_role("alert")).to_have_text("The server does not answer.")

    start(port=live.port)
    expect(notice).to_be_hidden()
    expect(legend(page, "Requests")).to_have_text(["0", "0"])
    save(keys, "Revoke key")
    expect(keys.get_by_text("There are no keys yet.")).to_be_visible()


def test_a_proxys_error_page_is_not_shown_and_old_data_is_marked_as_old(console):
    page = console("/tenants")
    expect(row(page, "acme")).to_be_visible()
    page.route("**/admin/tenants?*", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    refresh(page)
    problem = page.get_by_role("main").get_by_role("alert")
    expect(problem).to_contain_text("could not be reached (HTTP 502). This is how things stood at")
    expect(row(page, "acme")).to_be_visible()
    page.get_by_label("Search").fill("other")
    expect(row(page, "acme")).to_have_count(0)


def test_replicas_on_redis_show_each_others_changes_usage_and_refusals(redis_server, start, open_page):
    first = start(redis_url=redis_server.url)
    second = start(redis_url=redis_server.url)
    first.admin("PUT", "/prices", PRICES)
    page = open_page(first.port, "/admin/ui#/tenants", first.admin_key)
    press(page, "New tenant")
    save(page, "Create tenant", {"Id": "acme", "Billing": "Prepaid"})
    visit(page, "/tenants/acme/keys")
    press(page, "New key")
    save(page, "Issue key")
    key = secret(page).inner_text()
    assert second.post(TEXT, key=key).status == 429
    visit(page, "/")
    expect(row(page, "acme")).to_contain_text("Prepaid balance")
    expect(page.get_by_text("2 replicas")).to_be_visible()

    visit(page, "/tenants/acme")
    press(page, "Add credit")
    save(page, "Add credit", {"Amount, in USD": "0.001"})
    assert second.post(TEXT, key=key).status == 200
    refresh(page)
    expect(stat(page, "Balance")).to_have_text("$0.000938")
    expect(stat(open_page(second.port, "/portal", key), "Balance")).to_have_text("$0.000938")

    redis_server.kill()
    refresh(page)
    expect(page.get_by_role("alert").first).to_contain_text("This is how things stood at")
    redis_server.start()
