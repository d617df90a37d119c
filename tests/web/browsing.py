"""What the tests do with a page, whatever its view."""

from axe_playwright_python.base import AXE_SCRIPT
from playwright.sync_api import expect

DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 360, "height": 700}

_AUDIT = """async (options) => (await axe.run({...options, resultTypes: ["violations"]})).violations.map(
    (it) => `${it.help}: ${it.nodes.map((node) => node.html.slice(0, 150)).slice(0, 3).join(" | ")}`)"""
_OVERLAPPING = """(names) => names.filter((it) => it.getBoundingClientRect().right >
    it.closest("td").getBoundingClientRect().right).map((it) => it.textContent)"""


def rows(page, table):
    return page.get_by_role("table", name=table).locator("tbody tr")


def sign_in(page, principal, secret):
    """Sign in by the keyboard. Where the master lets the browser read without that, the form is behind a button."""
    page.get_by_role("button", name="Sign in").first.wait_for()
    if not page.get_by_role("heading", name="Sign in").count():
        page.get_by_role("button", name="Sign in").press("Enter")
    page.get_by_label("Principal").fill(principal)
    page.get_by_label("Secret").fill(secret)
    page.keyboard.press("Enter")


def settle(page):
    """Wait until every panel has its answer, and require one title."""
    expect(page.locator("main:not(:has([aria-busy])) h1")).to_be_visible()


def check(page):
    """Require that axe finds no fault, also in the dark on a phone, and that the view fits that phone."""
    settle(page)
    if page.evaluate("!window.axe"):
        page.evaluate(AXE_SCRIPT)
    assert page.evaluate(_AUDIT, {}) == [], page.url
    size = page.viewport_size
    page.set_viewport_size(PHONE)
    expect(page.locator("html")).to_have_js_property("scrollWidth", PHONE["width"])
    assert page.locator("td .name").evaluate_all(_OVERLAPPING) == [], page.url
    page.emulate_media(color_scheme="dark")
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    assert page.evaluate(_AUDIT, {"runOnly": ["color-contrast", "scrollable-region-focusable"]}) == [], page.url
    page.emulate_media(color_scheme="light")
    page.set_viewport_size(size)
