"""`opened` shows a local page in Chromium, through Playwright.

The browser is the one that CAPTUM_FAITHFUL_CHROMIUM names, or else the first found on PATH. Without
one the test is skipped, unless CAPTUM_FAITHFUL_REQUIRE_BROWSER is set, as it is by .ci/run.
"""

import os
import shutil
from contextlib import contextmanager

import pytest

DESKTOP = (1280, 800)
PHONE = (390, 844)
# Ubuntu's "chromium" may only be a stub that asks for a snap, so Chrome comes first.
PROGRAMS = ("google-chrome", "chromium", "chromium-browser")
# Chromium would otherwise call its maker's servers as it starts.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
TIMEOUT_MILLISECONDS = 20_000


@contextmanager
def opened(path, viewport=DESKTOP, dark=False):
    """Yield Playwright's `Page` of a file, and fail if it logs an error or asks for anything else.

    The errors and the addresses so far are in `page.problems`. A test that expects some clears it.
    """
    executable = find_chromium()
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        skip_or_fail("Playwright is not installed.")

    width, height = viewport
    address = path.absolute().as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=FLAGS)
        try:
            page = browser.new_page(
                viewport={"width": width, "height": height},
                color_scheme="dark" if dark else "light",
                offline=True,
            )
            page.set_default_timeout(TIMEOUT_MILLISECONDS)
            page.problems = watch_for_problems(page)
            page.goto(address)
            yield page
            assert page.problems == []
        finally:
            browser.close()


def scrolls_sideways(page):
    """Tell whether the page itself is wider than its window."""
    return page.evaluate(
        "document.documentElement.scrollWidth > document.documentElement.clientWidth"
    )


def watch_for_problems(page):
    """Return a list that gains each of the page's errors and requests, as they happen."""
    problems = []

    def note_message(message):
        # A request that the page's policy blocks is reported here too.
        if message.type == "error":
            problems.append(message.text)

    def note_request(request):
        is_own_file = request.is_navigation_request() and request.url.startswith("file:")
        if not is_own_file and not request.url.startswith("data:"):
            problems.append(f"The page asked for {request.url}")

    page.on("console", note_message)
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("request", note_request)
    return problems


def find_chromium():
    chosen = os.environ.get("CAPTUM_FAITHFUL_CHROMIUM")
    if chosen:
        return shutil.which(chosen) or pytest.fail(f"There is no program {chosen}.")
    for program in PROGRAMS:
        if executable := shutil.which(program):
            return executable
    return skip_or_fail("Chromium is not on PATH. Install it, or set CAPTUM_FAITHFUL_CHROMIUM.")


def skip_or_fail(reason):
    if os.environ.get("CAPTUM_FAITHFUL_REQUIRE_BROWSER"):
        pytest.fail(reason)
    pytest.skip(reason)
