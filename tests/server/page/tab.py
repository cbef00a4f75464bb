"""The chat page in one tab of headless Chromium, as a user works it."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True},
}
on_both_screens = pytest.mark.parametrize("screen", SCREENS)


class Tab:
    def __init__(self, page):
        self.page = page
        self.box = page.get_by_label("Message", exact=True)
        self.picker = page.get_by_label("Model", exact=True)
        self.questions = page.locator(".user")
        self.answers = page.locator(".assistant .content")
        self.status = page.locator(".status").last
        self.notice = page.get_by_role("alert")
        self.titles = page.locator("#chats a")
        self.sent = []  # the bodies of its chat requests
        page.on("request", self._record)

    def _record(self, request):
        if request.url.endswith("/chat/completions"):
            self.sent.append(request.post_data_json)

    @property
    def last_sent(self):
        return [message["content"] for message in self.sent[-1]["messages"]]

    def go(self, url):
        self.page.goto(url)
        self._wait_until_ready()

    def reload(self):
        self.page.reload()
        self._wait_until_ready()

    def _wait_until_ready(self):
        expect(self.page.locator("#model option, .notice").first).to_be_attached()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def ask(self, text):
        """Sends a question, and waits for the whole answer."""
        count = self.answers.count()
        self.send(text)
        self.wait_for_answers(count + 1)

    def wait_for_answers(self, count):
        expect(self.page.locator(".assistant[aria-busy=false]")).to_have_count(count)

    def wait_until_saved(self):
        self.with_store("await store.save()")

    def with_store(self, code):
        return self.page.evaluate(f"async () => {{ const {{store}} = await import('./static/js/store.js'); {code} }}")

    def setting(self, label):
        if not self.page.locator("#settings").is_visible():
            self.button("Settings").click()
        return self.page.get_by_label(label)

    def show_chats(self):
        expect(self.page.locator("dialog[open]")).to_have_count(0)
        # A dialog's `close` event comes up to a frame later, and may reopen the sidebar.
        self.page.evaluate("new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)))")
        if not self.page.locator("#sidebar").is_visible():
            self.button("Chats").click()

    def chat_link(self, title):
        self.show_chats()
        return self.page.locator("#chats").get_by_title(title, exact=True)

    def act_on(self, title, action):
        self.chat_link(title).hover()
        self.button(f"{action} {title}").click()

    def delete(self, title):
        self.act_on(title, "Delete")
        self.button("Delete").click()

    def download(self, click):
        with self.page.expect_download() as started:
            click()
        return Path(started.value.path()).read_text(encoding="utf-8")

    def clipboard(self):
        """Returns what pasting gives."""
        self.box.clear()
        self.box.press("ControlOrMeta+v")
        return self.box.input_value()

    def overflows_sideways(self):
        wider = "nodes => nodes.some(node => node.scrollWidth > node.clientWidth)"
        return self.page.locator("html, #scroller, main > *").evaluate_all(wider)
