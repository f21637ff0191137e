"""What holds on every page: it fits a phone, can be read, works by keyboard, and shows users' text as text."""

from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.support import batches, wait_until
from tests.support.browser import MARKUP, fact, field, press, row, secret, visit
from tests.support.live import TEXT
from tests.support.peft_files import marked_adapter, upload

LONG_MARKUP = MARKUP + "W" * 80
TENANT_TABS = (
    "",
    "usage?by=user",
    "usage?by=prompt_cache_key",
    "invoices",
    "credits",
    "keys",
    "requests",
    "batches",
    "adapters",
    "prices",
    "settings",
)
CONSOLE_PAGES = (
    *("/", "/tenants", "/usage", "/requests", "/plans", "/plans/gold", "/prices", "/batches", "/audit"),
    *("/performance", "/models", "/admin-keys", "/webhooks", *(f"/tenants/acme/{tab}" for tab in TENANT_TABS)),
)
PORTAL_PAGES = ("/", "/usage?by=key", "/invoices", "/requests", "/keys", "/adapters", "/playground")

# The contrast is WCAG's, against the nearest background that is not transparent.
FIND_FAULTS = """() => {
    const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
    const linear = (value) => (value <= 10 ? value / 3294 : ((value / 255 + 0.055) / 1.055) ** 2.4);
    const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
    const behind = (element) => {
        const colour = channels(getComputedStyle(element).backgroundColor);
        return colour[3] === 0 ? behind(element.parentElement) : colour;
    };
    const faults = [];
    if (document.documentElement.scrollWidth > innerWidth) faults.push("the page scrolls sideways");
    for (const element of document.querySelectorAll("body *")) {
        if (!element.checkVisibility()) continue;
        const fault = (problem) => faults.push(`${problem}: ${element.outerHTML.slice(0, 120)}`);
        const { left, right } = element.getBoundingClientRect();
        const hasText = [...element.childNodes].some((node) => node instanceof Text && node.data.trim());
        const text = getComputedStyle(element, element.placeholder ? "::placeholder" : null).color;
        const ratio = light(channels(text)) / light(behind(element));
        if ((hasText || element.placeholder) && Math.max(ratio, 1 / ratio) < 4.5) fault("low contrast");
        if (element.matches("a, button, input, select, td") && (left < 0 || right > innerWidth)) fault("off screen");
        if (element.matches("input, select, textarea") && !element.labels.length) fault("no label");
        if (element.matches("img, b")) fault("markup");
        if (element.matches("[role=alert]") && !element.closest("dialog")) fault("an error");
    }
    const all = document.body.innerText;
    const wrong = all.match(/undefined|NaN|\\[object|\\d\\d:\\d\\d(?![:\\d]* (\\(?UTC|up to|until))/);
    return wrong ? [...faults, `${wrong[0]} in ${all}`] : faults;
}"""


@pytest.fixture
def request_id(live):
    """Fills every text that a user can set with markup."""
    live.admin("POST", "/plans", {"id": "gold", "name": LONG_MARKUP, "prepaid": True, "limits": {"spend_per_day": 9}})
    live.admin("PATCH", "/tenants/acme", {"name": LONG_MARKUP, "plan": "gold", "metadata": {MARKUP: [MARKUP]}})
    live.admin("PUT", "/prices", {LONG_MARKUP: {"default": {"input": "0.000000000001", "output": "1"}}})
    live.admin("POST", "/keys", {"name": LONG_MARKUP, "role": "viewer"})
    live.admin("POST", "/webhooks", {"url": f"http://127.0.0.1:{live.port}/health?{'W' * 80}"})
    for kind, amount in [("credits", "123456789.123456789123456789123456"), ("corrections", "-0.000000000000000001")]:
        live.admin("POST", f"/tenants/acme/{kind}", {"id": MARKUP, "amount": amount, "reason": LONG_MARKUP})
    key = {
        "name": LONG_MARKUP,
        "scopes": ["inference", "usage", "keys", "adapters"],
        "models": ["test-model", LONG_MARKUP],
    }
    live.key = live.admin("POST", "/tenants/acme/keys", key).json["key"]
    for model, name in [("any", LONG_MARKUP), ("missing", MARKUP)]:
        live.admin("POST", "/models", {"model": model, "name": name})
    wait_until(lambda: live.admin("GET", f"/models/{quote(MARKUP)}").json["status"] == "failed")
    alias = {"targets": [{"model": LONG_MARKUP}], "shadow": {"model": LONG_MARKUP}}
    assert live.admin("PUT", f"/aliases/{quote(LONG_MARKUP)}2", alias).status == 200
    assert upload(live, "W" * 96, marked_adapter(), model=LONG_MARKUP).status == 200
    with live.sdk() as sdk:
        batches.ended(sdk, batches.submit(sdk, [batches.line(1)]))
    live.post(TEXT, key=live.new_tenant("refused", prepaid=True))
    return live.post(TEXT, user=LONG_MARKUP, prompt_cache_key=LONG_MARKUP).headers["x-request-id"]


@pytest.mark.parametrize("color_scheme", ["light", "dark"])
def test_every_page_fits_390_px_has_enough_contrast_and_shows_markup_as_text(request_id, console, portal, color_scheme):
    options = {"viewport": {"width": 390, "height": 800}, "color_scheme": color_scheme}
    for page, paths in [(console(**options), CONSOLE_PAGES), (portal(**options), PORTAL_PAGES)]:
        for path in (*paths, f"/requests/{request_id}"):
            visit(page, path)
            assert page.evaluate(FIND_FAULTS) == [], path
        expect(fact(page, "End user")).to_have_text(LONG_MARKUP)
        expect(fact(page, "Prompt cache key")).to_have_text(LONG_MARKUP)
    visit(page, "/keys")
    press(page, "New key")
    field(page, "Name").fill(LONG_MARKUP)
    field(page, "Expires").fill("soon")
    press(page, "Issue key")
    assert page.evaluate(FIND_FAULTS) == []
    field(page, "Expires").fill("")
    press(page, "Issue key")
    expect(secret(page)).to_be_in_viewport()
    expect(page.locator("tbody tr")).to_have_count(3)
    assert page.evaluate(FIND_FAULTS) == []


def tab_to(page, target):
    expect(target).to_be_attached()
    for _ in range(60):
        if target.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail(f"Tab never reaches {target}")


def test_the_keyboard_alone_creates_a_tenant_and_issues_and_revokes_its_key(live, open_page):
    page = open_page(live.port, "/admin/ui")
    keyboard = page.keyboard

    def choose(role, name):
        tab_to(page, target := page.get_by_role(role, name=name, exact=True))
        keyboard.press("Enter")
        return target

    expect(page.get_by_label("Admin key")).to_be_focused()
    keyboard.type(f"{live.admin_key}\n")
    choose("link", "Tenants")
    opener = choose("button", "New tenant")
    expect(field(page, "Id")).to_be_focused()
    keyboard.press("Escape")
    expect(opener).to_be_focused()
    keyboard.press("Enter")
    expect(field(page, "Id")).to_be_focused()
    keyboard.type("globex\n")
    expect(choose("link", "Keys")).to_have_attribute("aria-current", "page")
    expect(page.get_by_role("link", name="Keys", exact=True)).to_be_focused()
    choose("button", "New key")
    keyboard.type("typed\n")
    key = secret(page).inner_text()
    choose("button", "Done")
    choose("button", "Revoke")
    expect(page.get_by_role("button", name="Cancel")).to_be_focused()
    choose("button", "Revoke key")
    expect(row(page, "typed")).to_have_count(0)
    expect(page.locator("main :focus")).to_have_count(1)
    assert live.post(TEXT, key=key).status == 401
