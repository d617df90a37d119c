import contextlib
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from harness.browser import CHROMIUM, chromium
from harness.cluster import Cluster
from harness.waiting import TIMEOUT

from .browsing import DESKTOP, sign_in
from .site import populate
from .teams import Teams


def pytest_collection_modifyitems(items):
    """Go first. xdist deals the first tests out in long runs, so one worker alone starts the browser and clusters."""
    items.sort(key=lambda it: it.path.parent != Path(__file__).parent)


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
    if not CHROMIUM:
        pytest.skip("there is no chromium on the PATH")
    expect.set_options(timeout=TIMEOUT * 1000)
    with chromium() as it:
        yield it


@pytest.fixture(scope="module")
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

    yield tab_of
    for page, _ in opened.values():
        page.context.close()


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
        if "cluster" in request.fixturenames:
            page.goto("about:blank")
        else:  # The master lasts, so the next test need not load the page again.
            page.evaluate("location.hash = '#/nowhere'")
        found, faults[:] = faults[:], []
        assert not found
