import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import program
from tests.support.browser import PRICES, TIMEOUT_MS, sign_in
from tests.support.peft_files import SMALL_TARGETS


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        yield browser
        browser.close()


@pytest.fixture
def open_page(browser):
    """The test fails if a page has an error, breaks its security policy, or asks another server for anything."""
    contexts = []
    faults = []

    def open_page(port, path, key=None, **options):
        origin = f"http://127.0.0.1:{port}"
        contexts.append(browser.new_context(timezone_id="Asia/Tokyo", **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: f"{origin}/" in request.url or faults.append(request.url))
        page.goto(origin + path)
        if key:
            sign_in(page, key)
            expect(page.get_by_role("navigation", name="Main")).to_be_visible()
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def live(start):
    """It has prices, and the tenant acme, whose key is the one that `live` sends."""
    live = start(adapter_targets=SMALL_TARGETS)
    live.admin("PUT", "/prices", PRICES)
    live.key = live.new_tenant("acme")
    return live


@pytest.fixture
def console(live, open_page):
    return lambda path="/", key=None, **options: open_page(
        live.port, f"/admin/ui#{path}", key or live.admin_key, **options
    )


@pytest.fixture
def portal(live, open_page):
    return lambda path="/", key=None, **options: open_page(live.port, f"/portal#{path}", key or live.key, **options)
