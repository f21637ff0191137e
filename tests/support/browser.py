"""Uses the console and the portal as a person does, and makes their server slow or unreliable."""

from contextlib import contextmanager

from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
PRICES = {"default": {"input": "2", "cached": "0.5", "output": "10"}}
TIMEOUT_MS = 20_000

expect.set_options(timeout=TIMEOUT_MS)


def sign_in(page, key):
    page.locator("[type=password]").fill(key)
    page.keyboard.press("Enter")


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def field(page, label):
    return page.get_by_role("dialog").get_by_label(label, exact=True)


def submit(page, action, values=None):
    """Fills in the open dialog, by its fields' labels."""
    for label, value in (values or {}).items():
        control = field(page, label)
        if control.evaluate("control => control.tagName") == "SELECT":
            control.select_option(label=value)
        else:
            control.fill(value)
    press(page.get_by_role("dialog"), action)


def save(page, action, values=None):
    submit(page, action, values)
    expect(page.get_by_role("dialog")).to_have_count(0)


def dialog_error(page):
    return page.get_by_role("dialog").get_by_role("alert")


def row(page, text):
    return page.locator("tbody tr").filter(has_text=text)


def stat(page, label):
    return page.get_by_role("group", name=label, exact=True).locator("strong")


def fact(page, label):
    return page.locator(f'dl > [data-key="{label}"] dd')


def secret(page):
    return page.locator(".secret code")


def visit(page, path):
    """Goes to a page, and waits for its data."""
    page.evaluate(
        """path => location.hash === `#${path}` || new Promise((resolve) => {
            addEventListener("hashchange", () => resolve(), { once: true });
            location.hash = path;
        })""",
        path,
    )
    expect(page.locator("[aria-busy]")).to_have_count(0)


def refresh(page):
    """As when the user comes back to the tab."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def lose_replies(page, method, url):
    """The next such request reaches the server, and its reply is lost."""
    lost = []

    def handle(route):
        if route.request.method != method or lost:
            return route.fallback()
        lost.append(route.fetch())
        return route.abort("timedout")

    page.route(url, handle)


@contextmanager
def delayed(page, method, url):
    """Such requests wait until the block ends. It gives a function that waits for the first, and returns them all."""
    held = []
    is_holding = True

    def handle(route):
        if is_holding and route.request.method == method:
            held.append(route)
        else:
            route.fallback()

    def waiting():
        while not held:
            page.evaluate("0")  # routes are handled only during a call
        return held

    page.route(url, handle)
    yield waiting
    is_holding = False
    for route in waiting():
        with page.expect_request_finished(lambda request, route=route: request == route.request):
            route.continue_()
