"""A real Chromium, in which a request to the network or an error on the console fails the test."""

import os
import re

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser import chromium
from tests.browser.lab import Notebook, Server, close_documents, has_lab_with_extension

PATIENCE_MS = 1000 * int(os.environ.get("EXPLORER_PATIENCE", "60"))  # only a failing test waits this long
OUTSIDE = re.compile(r"^(https?|wss?)://(?!127\.0\.0\.1[:/])")
# Refusing requests with Playwright's `route` would turn the cache off.
OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
BLANK = "about:blank"
VIEWPORT = {"width": 1400, "height": 1000}
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="package")
def window():
    """One browser window for all tests, whose cache keeps JupyterLab's files."""
    # Playwright runs an event loop in this thread, so it must stop before tests elsewhere start their own.
    with sync_playwright() as playwright:
        program = chromium.find(playwright)
        if program is None:
            pytest.fail(chromium.ADVICE)
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic", OFFLINE])
        context = browser.new_context(viewport=VIEWPORT)
        context.set_default_timeout(PATIENCE_MS)
        context.new_page()  # the window would close with its last tab
        yield context


@pytest.fixture
def problems():
    """What went wrong in the page so far. A test that provokes an error asserts on it here, and clears it."""
    return []


@pytest.fixture
def tab(window, request):
    """The tab that the tests use in turn. A new tab has a new process, which would compile every script again.

    The tab is blank when a test starts, except that `open_notebook` may find an empty JupyterLab in it.
    """
    tab = window.pages[1] if len(window.pages) > 1 else window.new_page()
    uses_lab = "open_notebook" in request.fixturenames
    if not uses_lab and tab.url != BLANK:
        tab.goto(BLANK)
    tab.set_viewport_size(VIEWPORT)
    tab.emulate_media(color_scheme="light")
    tab.mouse.move(0, 0)
    failures = request.session.testsfailed
    yield tab
    if request.session.testsfailed > failures:
        tab.close()  # a test that stopped halfway may have left a dialog open or a key down
    elif not uses_lab and not tab.is_closed():
        tab.goto(BLANK)


@pytest.fixture
def page(tab, problems):
    """The tab, watched for `problems`."""

    def note_request(request):
        if OUTSIDE.match(request.url):
            problems.append(f"network request: {request.url}")

    def note_message(message):
        if message.type == "error":
            problems.append(f"console error: {message.text} ({message.location['url']})")

    def note_error(error):
        problems.append(f"uncaught error: {error.stack or error}")

    listeners = {"request": note_request, "console": note_message, "pageerror": note_error}
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not problems, "\n".join(problems)


@pytest.fixture(scope="package")
def server(tmp_path_factory, warm_kernels):
    server = Server(tmp_path_factory.mktemp("jupyter"), kernels=warm_kernels)
    yield server
    server.stop()


@pytest.fixture
def open_notebook(server, page, problems):
    """Opens a new notebook of the given cells, on a new kernel. Options are those of `Notebook`.

    JupyterLab takes seconds to load, so a notebook without options opens in the one that the last test left.
    """

    def open_(*cells, **options):
        reuse = not options and has_lab_with_extension(page, server)
        if not reuse:
            page.goto(BLANK)
        problems.clear()  # anything so far comes from the end of the last test's notebook
        return Notebook(page, server, server.write(*cells), load=not reuse, **options)

    yield open_
    during_test = list(problems)
    if has_lab_with_extension(page, server):
        close_documents(page)
    else:
        page.close()  # or the page would report its kernel's end
    problems[:] = during_test  # JupyterLab may log a request that closing broke off
    server.stop_kernels()
