"""Sending, stopping and failing."""

import pytest
from playwright.sync_api import expect

from tests.server.page.relay import PREFIX
from tests.server.page.tab import on_both_screens
from tests.support.server import KEY

LINES = "".join(f"line {number}\n\n" for number in range(10, 99))
LINE_BYTES = len("line 10\n\n")


@on_both_screens
@pytest.mark.parametrize("earlier", [[], ["Hi"]])
def test_the_error_for_a_text_longer_than_the_context_is_in_view(visit, cramped, earlier):
    cramped.script.say("a\n\n" * 40)
    tab = visit(cramped.url)
    for question in earlier:
        tab.ask(question)
    text = "a long line\n" * 200
    tab.send(text)
    expect(tab.notice).to_contain_text("too long, even by itself")
    expect(tab.notice).to_contain_text("512")
    expect(tab.notice).to_be_in_viewport(ratio=1)
    expect(tab.box).to_have_value(text)
    expect(tab.questions).to_have_text(earlier)

    tab.ask("Shorter")
    expect(tab.notice).to_have_count(0)


@on_both_screens
def test_a_full_chat_says_so_and_offers_two_ways_on(visit, cramped):
    cramped.script.say("Yes")
    tab = visit(cramped.url)
    questions = [letter * 100 for letter in "abc"]
    for question in questions:
        tab.ask(question)
    tab.send("d" * 330)
    expect(tab.notice).to_contain_text("This chat is full")
    expect(tab.notice).to_be_in_viewport(ratio=1)
    tab.button("Leave out the oldest messages").click()
    tab.wait_for_answers(4)
    assert tab.last_sent == ["c" * 100, "Yes", "d" * 330]
    tab.wait_until_saved()
    tab.reload()
    expect(tab.questions).to_have_count(4)
    expect(tab.page.locator("#cut ~ .user")).to_have_text(["c" * 100, "d" * 330])

    tab.button("Send them again").click()
    tab.send("More")
    expect(tab.notice).to_contain_text("This chat is full")
    assert tab.last_sent[0] == questions[0]
    tab.button("Go on in a new chat").click()
    expect(tab.questions).to_have_count(0)
    expect(tab.box).to_have_value("More")
    tab.box.press("Enter")
    tab.wait_for_answers(1)
    assert tab.last_sent == ["More"]


@on_both_screens
def test_only_a_language_model_can_be_picked(visit, searching):
    expect(visit(searching.url).picker.locator("option")).to_have_text(["g"])


def test_each_chat_keeps_the_model_that_was_picked_for_it(visit, cramped):
    cramped.script.say("Yes")
    tab = visit(cramped.url)
    expect(tab.picker.locator("option")).to_have_text(["small", "large"])
    tab.ask("First")
    expect(tab.status).to_contain_text("small")
    tab.button("New chat").click()
    tab.picker.select_option("large")
    tab.ask("x" * 600)  # which the small one could not read
    expect(tab.status).to_contain_text("large")

    tab.wait_until_saved()
    tab.reload()
    tab.chat_link("First").click()
    expect(tab.picker).to_have_value("small")
    tab.button("New chat").click()
    expect(tab.picker).to_have_value("large")


def test_an_answer_that_fills_the_context_can_be_given_more_room(visit, cramped):
    cramped.script.say("Yes", "z" * 300)
    tab = visit(cramped.url)
    tab.ask("a" * 300)
    tab.ask("More")
    expect(tab.status).to_contain_text("Filled the context")
    tab.button("Leave out the oldest messages").click()
    expect(tab.answers).to_have_text(["Yes", "z" * 300])
    assert tab.last_sent == ["More"]

    tab.setting("Max tokens").fill("3")
    tab.ask("Briefly")
    expect(tab.status).to_contain_text("Reached max tokens")
    expect(tab.notice).to_have_count(0)


@on_both_screens
def test_a_server_that_is_down_is_named_and_retries_do_not_pile_up(visit, relay):
    tab = visit(relay.url)
    relay.stop()
    tab.send("Hi")
    for _ in range(3):
        expect(tab.notice).to_contain_text("The server cannot be reached")
        expect(tab.questions).to_have_count(0)
        expect(tab.box).to_have_value("Hi")
        tab.button("Try again").click()
    expect(tab.notice).to_have_count(1)

    relay.start()
    tab.button("Send").click()
    tab.wait_for_answers(1)
    expect(tab.questions).to_have_text(["Hi"])
    expect(tab.titles).to_have_text(["Hi"])
    expect(tab.notice).to_have_count(0)
    assert tab.last_sent == ["Hi"]
    assert all(path.startswith(PREFIX) for path in relay.paths)


def test_a_lost_connection_keeps_the_text_and_a_failed_retry_does_too(visit, relay, say):
    say("Half and half")
    relay.let_through(4, cut=True)
    tab = visit(relay.url)
    tab.ask("Hi")
    expect(tab.notice).to_have_text("The connection to the server was lost.")
    expect(tab.status).to_contain_text("Cut short")

    relay.let_through(0, cut=True)
    tab.button("Try again").click()
    expect(tab.notice).to_be_visible()
    expect(tab.answers).to_have_text(["Half"])

    relay.let_through()
    tab.button("Answer again").click()
    expect(tab.answers).to_have_text(["Half and half"])
    assert tab.last_sent == ["Hi"]


@on_both_screens
def test_a_missing_key_and_a_wrong_one_are_told_apart(visit, guarded):
    tab = visit(guarded.url)
    expect(tab.notice).to_contain_text("needs an API key")
    expect(tab.page.get_by_label("API key")).to_be_focused()
    for wrong in ("wrong", "ключ"):
        tab.setting("API key").fill(wrong)
        tab.send("Hi")
        expect(tab.notice).to_contain_text("refused this API key")
        expect(tab.box).to_have_value("Hi")

    tab.setting("Max tokens").fill("2")
    tab.setting("API key").fill(KEY)
    tab.ask("Hi")
    expect(tab.notice).to_have_count(0)
    tab.reload()
    expect(tab.picker).to_have_value("org/name")
    assert KEY not in tab.page.evaluate("JSON.stringify(localStorage)")


@on_both_screens
def test_what_shows_is_what_is_sent_after_a_double_click_or_a_stop(visit, relay, say):
    say("One two")
    relay.let_through(0)
    tab = visit(relay.url)
    tab.box.fill("First")
    tab.button("Send").dblclick()
    expect(tab.status).to_have_text("Reading the prompt…")
    expect(tab.questions).to_have_text(["First"])

    tab.box.fill("typed since")
    tab.button("Stop").dblclick()
    expect(tab.questions).to_have_count(0)
    expect(tab.titles).to_have_count(0)
    expect(tab.box).to_have_value("First\n\ntyped since")
    assert len(tab.sent) == 1

    relay.let_through(3)
    tab.send("Second")
    expect(tab.answers).to_have_text(["One"])
    tab.button("Stop").click()
    expect(tab.status).to_contain_text("Stopped")
    relay.let_through()
    tab.ask("Third")
    assert tab.last_sent == ["Second", "One", "Third"]
    expect(tab.page.locator(".user, .content")).to_have_text([*tab.last_sent, "One two"])


def test_stop_cancels_the_request(tab, scripted, say):
    say("word " * 6000)
    hang_ups = scripted.metric("gorgon_requests_total", status="499")
    tab.send("Hi")
    expect(tab.status).to_contain_text("tokens/s")
    tab.button("Stop").click()
    scripted.wait_until_idle()
    assert scripted.metric("gorgon_requests_total", status="499") == hang_ups + 1


@on_both_screens
def test_only_the_settings_that_the_user_changed_are_sent(visit, cramped):
    cramped.script.say("Yes")
    tab = visit(cramped.url)
    expect(tab.setting("Temperature")).to_have_attribute("placeholder", "0")
    expect(tab.setting("Top-k")).to_have_attribute("placeholder", "7")
    tab.ask("Hi")
    basics = {"model", "messages", "stream", "token_sources"}
    assert set(tab.sent[-1]) == basics

    tab.setting("Top-p").fill("3")
    tab.button("Settings").click()
    tab.send("More")
    expect(tab.page.get_by_label("Top-p")).to_be_focused()
    tab.setting("Top-p").clear()
    tab.setting("Top-k").fill("0")
    tab.setting("not to think").check()
    tab.ask("More")
    changed = {name: value for name, value in tab.sent[-1].items() if name not in basics}
    assert changed == {"top_k": 0, "reasoning_effort": "none"}
    assert len(tab.sent) == 2


@on_both_screens
def test_the_answer_is_followed_through_a_paste_until_the_reader_scrolls_up(visit, relay, say):
    def write_to(number):
        relay.let_through((number - 9) * LINE_BYTES)
        line = tab.answers.get_by_text(f"line {number}")
        expect(line).to_be_attached()
        return line

    say(LINES)
    tab = visit(relay.url)
    relay.let_through(0)
    tab.send("Hi")
    expect(write_to(50)).to_be_in_viewport()
    tab.box.fill("pasted\n" * 30)
    expect(write_to(60)).to_be_in_viewport()
    tab.box.clear()
    expect(write_to(70)).to_be_in_viewport()

    tab.page.locator("#scroller").press("Home")
    expect(tab.questions).to_be_in_viewport()
    expect(write_to(80)).not_to_be_in_viewport()
    tab.button("Go to the end").click()
    expect(write_to(90)).to_be_in_viewport()


def test_enter_sends_unless_it_is_shifted_or_confirms_a_composition(tab):
    tab.box.fill("one")
    tab.box.press("Shift+Enter")
    keyboard = tab.page.context.new_cdp_session(tab.page)
    keyboard.send("Input.imeSetComposition", {"text": "に", "selectionStart": 1, "selectionEnd": 1})
    keyboard.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter"})
    keyboard.send("Input.insertText", {"text": "二"})
    tab.box.dispatch_event("keydown", {"key": "Enter", "keyCode": 229})  # as Safari sends it
    expect(tab.box).to_have_value("one\n二")
    tab.box.press("Enter")
    tab.wait_for_answers(1)
    assert [body["messages"] for body in tab.sent] == [[{"role": "user", "content": "one\n二"}]]
    expect(tab.page.get_by_role("status")).to_have_text("Hello")  # what a screen reader says
    expect(tab.box).to_be_focused()
