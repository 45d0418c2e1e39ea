"""Chromium, which can reach nothing but this machine."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.processes import unavailable

LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@contextmanager
def browser_page(**options):
    path = shutil.which("chromium") or unavailable("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=[LOOPBACK_ONLY])
        page = browser.new_page(**options)
        page.set_default_timeout(60_000)
        try:
            yield page
        finally:
            browser.close()
