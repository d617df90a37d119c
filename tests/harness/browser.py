"""Finds and starts Chromium."""

import contextlib
import shutil

NAMES = ("chromium-headless-shell", "chromium", "chromium-browser")  # The first takes the least CPU.
CHROMIUM = next(filter(None, map(shutil.which, NAMES)), None)
QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
# A name of another site that leads to the master, as after DNS rebinding. No other name is looked up.
REBOUND = "rebound.test"
RESOLVER = f"--host-resolver-rules=MAP {REBOUND} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.*"


@contextlib.contextmanager
def chromium():
    """Playwright's event loop runs until this ends, so code that needs one of its own must start it in a thread."""
    from playwright.sync_api import sync_playwright

    arguments = [*QUIET.split(), RESOLVER]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=arguments) as it:
        yield it
