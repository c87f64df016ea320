"""Headless Chromium, which reaches for no network of its own accord."""

import shutil
from contextlib import contextmanager

from tests.conftest import unavailable

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def new_page():
    if not (chromium := shutil.which("chromium")):
        unavailable("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*QUIET, "--disable-gpu"])
        page = browser.new_page()
        page.set_default_timeout(120_000)
        yield page
        browser.close()
