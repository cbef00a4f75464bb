import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.page.relay import Relay
from tests.server.page.tab import SCREENS, Tab
from tests.support.scripted_server import save_scripted_model, scripted_serving

_FLAGS = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
_TIMEOUT_MS = 60_000


@pytest.fixture(scope="package")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("needs Chromium on PATH")
    expect.set_options(timeout=_TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FLAGS.split())


@pytest.fixture
def screen():
    return "desktop"


@pytest.fixture
def context(browser, screen):
    """A browser profile. The test fails if a script throws or the content policy has to block anything."""
    problems = []
    with browser.new_context(**SCREENS[screen]) as profile:
        profile.set_default_timeout(_TIMEOUT_MS)
        profile.on("weberror", lambda error: problems.append(error.error))
        profile.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        yield profile
    assert problems == []


@pytest.fixture
def visit(context):
    """Opens an address in a new tab."""

    def open_tab(url):
        tab = Tab(context.new_page())
        tab.go(url)
        return tab

    return open_tab


@pytest.fixture
def say(scripted):
    scripted.script.say("Hello")
    return scripted.script.say


@pytest.fixture
def tab(visit, scripted, say):
    return visit(scripted.url)


@pytest.fixture
def relay(scripted, say):
    proxy = Relay(scripted)
    yield proxy
    proxy.let_through()
    proxy.stop()


@pytest.fixture(scope="package")
def cramped(tiny_folder, scripted_folder, tmp_path_factory):
    """Two scripted models, of which the first holds only 512 bytes, on a server with defaults of its own."""
    model = save_scripted_model(tiny_folder, tmp_path_factory.mktemp("cramped"))
    flags = ("--model-name", "small", "--model-name", "large", "--temperature", 0, "--top-k", 7)
    with scripted_serving(tmp_path_factory.mktemp("script"), model, scripted_folder, *flags) as server:
        yield server
