"""The chat page in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.server import KEY

MARKUP = "<b>bold</b><img src=x> " * 3
_FLAGS = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("needs Chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FLAGS.split())


def open_page(browser, server, **fields):
    """`fields` are added to the page's requests, to make the random model write what the test needs."""
    page, sent = browser.new_page(), []
    page.set_default_timeout(60_000)

    def amend(route):
        sent.append(route.request.post_data_json)
        route.continue_(post_data=sent[-1] | fields)

    page.route("**/chat/completions", amend)
    page.goto(server.url)
    return page, sent


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_conversation_is_shown_as_text_with_speed_and_drafts(browser, server):
    page, sent = open_page(browser, server, response_format={"type": "regex", "regex": MARKUP})
    problems, fetched = [], []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: fetched.append(request.url))
    page.reload()
    expect(page.locator("#model")).to_have_text(server.client.models.list().data[0].id)
    say(page, "<i>Hi</i>")
    expect(page.locator(".status")).to_contain_text("tokens/step")
    assert page.locator(".text").all_text_contents() == ["<i>Hi</i>", MARKUP]
    assert page.locator("main b, main i, main img").count() == 0

    drafted, clear = page.locator('main [data-source]:not([data-source="target"])').first, "rgba(0, 0, 0, 0)"
    expect(drafted).to_have_css("background-color", clear)
    page.get_by_label("Colour drafts").check()
    expect(drafted).not_to_have_css("background-color", clear)
    expect(page.locator('main [data-source="target"]').first).to_have_css("background-color", clear)

    say(page, "More")
    expect(page.locator(".status").nth(1)).to_contain_text("tokens/step")
    assert [message["content"] for message in sent[1]["messages"]] == ["<i>Hi</i>", MARKUP, "More"]
    assert problems == [] and all(url.startswith(server.url) for url in fetched)

    page.get_by_role("button", name="New chat").click()
    say(page, "x" * 600)
    expect(page.locator(".error")).to_contain_text("the context holds 512")
    expect(page.get_by_label("Message")).to_have_value("x" * 600)
    assert len(sent[2]["messages"]) == 1


def test_the_key_is_asked_for_and_stop_cancels(browser, guarded, letters):
    page, _ = open_page(browser, guarded, logit_bias=letters, top_k=0, temperature=50, ignore_eos=True)
    expect(page.locator("#model")).to_contain_text("API key")
    page.get_by_label("API key").fill(KEY)
    say(page, "Hi")
    expect(page.locator("#model")).to_have_text("org/name")
    expect(page.locator(".status")).to_contain_text("tokens/s")
    hang_ups = guarded.metric("gorgon_requests_total", status="499")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".status")).to_have_text("Stopped")
    guarded.wait_until_idle()
    assert guarded.metric("gorgon_requests_total", status="499") == hang_ups + 1
