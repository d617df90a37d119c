import contextlib
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from harness.cluster import Cluster
from harness.waiting import TIMEOUT

from .browsing import DESKTOP, sign_in
from .site import populate
from .teams import Teams

QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
# A name of another site that leads to the master, as after DNS rebinding. No other name is looked up.
REBOUND = "rebound.test"
RESOLVER = f"--host-resolver-rules=MAP {REBOUND} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.*"


@pytest.fixture(scope="package", autouse=True)
def only_offerd(request):
    if request.config.getoption("mesos"):
        pytest.skip("Mesos has another dashboard")


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("site"))) as cluster:
        yield populate(cluster)


@pytest.fixture(scope="package")
def teams(tmp_path_factory):
    with Teams(tmp_path_factory.mktemp("teams")) as teams:
        teams.start()
        yield teams


@pytest.fixture(scope="package")
def browser():
    """Playwright's event loop runs until this ends, so a test that needs one of its own must start it in a thread."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on the PATH")
    expect.set_options(timeout=TIMEOUT * 1000)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=[*QUIET.split(), RESOLVER]) as it,
    ):
        yield it


@pytest.fixture(scope="package")
def tabs(browser):
    """A browser tab for each user, with the errors of its scripts and its Content-Security-Policy violations."""
    opened = {}

    def tab_of(user):
        if user not in opened:
            page, faults = browser.new_context(ignore_https_errors=True).new_page(), []
            page.set_default_timeout(TIMEOUT * 1000)
            page.on("pageerror", faults.append)
            page.on("console", lambda it: "Failed to load resource" in it.text or faults.append(it.text))
            opened[user] = page, faults
        return opened[user]

    return tab_of


@pytest.fixture
def visit(tabs, request):
    """Open an address in the user's tab, signed in if the master has credentials. A page's fault fails the test."""
    used = []

    def visit(url, user=None):
        used.append(tabs(user))
        page = used[-1][0]
        is_new = urlsplit(page.url).netloc != urlsplit(url).netloc
        page.set_viewport_size(DESKTOP)
        if not is_new:
            page.goto(url)
            return page
        with page.expect_response("**/offerd/session") as answer:
            page.goto(url)
        if user and (viewer := answer.value.json())["may_sign_in"] and not viewer["has_session"]:
            sign_in(page, *user)
            page.get_by_role("button", name="Sign out").wait_for()
        return page

    yield visit
    for page, faults in used:
        if "teams" in request.fixturenames:  # Its master lasts, so the next test need not load the page again.
            page.evaluate("location.hash = '#/nowhere'")
        else:
            page.goto("about:blank")
        found, faults[:] = faults[:], []
        assert not found
