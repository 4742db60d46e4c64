"""Opens a report in headless Chromium, offline."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

MARKUP = "<img src=x onerror=alert(1)><b>bold</b></script>"


@contextmanager
def opened(path):
    """Yields the page, and fails afterwards if it logged an error, raised a dialog or asked for anything."""
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("needs chromium on the PATH, or its path in $CHROMIUM")
    troubles = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])
        page = browser.new_context(offline=True).new_page()
        page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
        page.on("pageerror", troubles.append)
        page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith("http") and troubles.append(request.url))
        page.goto(path.as_uri())
        yield page
        browser.close()
    assert not troubles
