"""The console's page that says why a server is slow."""

from playwright.sync_api import expect

from fairlane.gateway.observability import history
from tests.support.browser import MARKUP, row
from tests.support.live import TEXT


def figure(page, title):
    return page.get_by_role("figure", name=title, exact=True)


def test_the_page_shows_lengths_and_hit_rates_and_leads_to_a_tenants_cache_keys(live, console):
    for _ in range(2):
        live.post(TEXT, prompt=list(range(40)), prompt_cache_key=MARKUP)
    live.post(TEXT, prompt=[9] * 240)
    page = console()
    page.get_by_role("link", name="Why is it slow?").click()
    expect(figure(page, "Prompt length, in tokens").locator("strong")).to_have_text(["≤ 64", "≤ 256"])
    expect(figure(page, "Batch size, in sequences").locator("strong")).to_have_text(["≤ 1", "≤ 1"])
    expect(row(page, "acme").locator("[data-label='Hit rate']")).to_have_text("10%")
    page.get_by_role("link", name="acme").click()
    expect(row(page, MARKUP).locator("[data-label='Hit rate']")).to_have_text("40%")
    expect(row(page, "No key given").locator("[data-label='Hit rate']")).to_have_text("0%")


def test_the_charts_follow_device_use_and_kv_waste(monkeypatch, live, console):
    monkeypatch.setattr(history, "SAMPLE_EVERY_S", 0.2)
    live.runner.hold()
    with live.connect(live.raw_request(TEXT, prompt=list(range(23)))):
        live.runner.gate.release()
        page = console("/performance")
        expect(figure(page, "Device use, in percent").locator("strong")).to_have_text("100")
        expect(figure(page, "KV cache, in percent").locator("strong")).to_have_text(["0.2", "25"])
        live.runner.let_go()


def test_the_overview_leads_to_the_value_that_each_replica_has(redis_server, start, open_page, tmp_path):
    shared = {"redis_url": redis_server.url, "files_dir": str(tmp_path / "files")}
    first = start(**shared)
    odd = start(**shared, max_choices=3)
    start(**shared, role="prefill", max_num_seqs=2)
    page = open_page(first.port, "/admin/ui", first.admin_key)
    page.get_by_role("link", name="See the values").click()
    expect(row(page, f":{odd.port}").locator("code")).to_have_text(["max_choices", "3"])
    expect(row(page, "prefill").locator("code")).to_have_text(["max_choices", "128"])
    expect(row(page, "max_num_seqs")).to_have_count(0)
