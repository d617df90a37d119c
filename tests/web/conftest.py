import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from harness.cluster import Cluster
from harness.waiting import TIMEOUT

from .site import populate

QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


@pytest.fixture(scope="package", autouse=True)
def only_offerd(request):
    if request.config.getoption("mesos"):
        pytest.skip("Mesos has another dashboard")


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("site"))) as cluster:
        yield populate(cluster)


# The browser lasts only for one module: while Playwright runs, no other test can start an event loop.
@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on the PATH")
    expect.set_options(timeout=TIMEOUT * 1000)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=QUIET.split()) as it,
    ):
        yield it


@pytest.fixture(scope="module")
def tabs(browser):
    """A browser tab for each user, with the errors of its scripts and its Content-Security-Policy violations."""
    opened = {}

    def tab_of(user):
        if user not in opened:
            credentials = {"username": user[0], "password": user[1]}
            page, faults = browser.new_page(http_credentials=credentials, ignore_https_errors=True), []
            page.on("pageerror", faults.append)
            page.on("console", lambda it: "Failed to load resource" in it.text or faults.append(it.text))
            opened[user] = page, faults
        return opened[user]

    return tab_of


@pytest.fixture
def visit(tabs):
    used = []

    def visit(url, user):
        used.append(tabs(user))
        page = used[-1][0]
        page.set_viewport_size({"width": 1280, "height": 900})
        page.goto(url)
        return page

    yield visit
    for _, faults in used:
        found, faults[:] = faults[:], []
        assert not found
