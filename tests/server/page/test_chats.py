"""Saved chats: the list, reloads, two tabs, and storage that fails."""

import json

from playwright.sync_api import expect

from tests.server.page.tab import on_both_screens

# Version 1 of the stored format, which later releases must go on reading.
STORED = {
    "version": 1,
    "id": "stored",
    "revision": "r1",
    "title": "Stored",
    "updated": 1_700_000_000_000,
    "model": "a model that is gone",
    "start": 0,
    "messages": [
        {"role": "user", "content": "Question"},
        {
            "role": "assistant",
            "content": "Answer",
            "reasoning_content": "",
            "model": "a model that is gone",
            "runs": [{"source": "target", "text": "Answer"}],
            "end": "stop",
        },
    ],
}
PUT = """records => new Promise(resolve => {
  indexedDB.open("gorgon:/").onsuccess = ({target}) => {
    const transaction = target.result.transaction("chats", "readwrite");
    for (const record of records) transaction.objectStore("chats").put(record);
    transaction.oncomplete = resolve;
  };
})"""
BLOCK_STORAGE = """for (const name of ["indexedDB", "localStorage", "sessionStorage"]) {
  Object.defineProperty(window, name, {get() { throw new DOMException("denied", "SecurityError"); }});
}"""


def import_file(tab, text):
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Import").click()
    chooser.value.set_files({"name": "chats.json", "mimeType": "application/json", "buffer": text.encode()})


def exported_chats(tab):
    return json.loads(tab.download(tab.button("Export all").first.click))["chats"]


@on_both_screens
def test_a_reload_keeps_the_chat_the_draft_and_the_settings(tab):
    tab.setting("System prompt").fill("Be brief.")
    tab.setting("Temperature").fill("0.5")
    tab.page.get_by_label("Colour drafts").check()
    tab.ask("Hi")
    speed = tab.status.text_content()
    tab.box.fill("half a\nthought")
    tab.wait_until_saved()
    tab.reload()
    expect(tab.questions).to_have_text(["Hi"])
    expect(tab.page.locator(".tokens:visible")).to_have_text(["Hello"])
    expect(tab.status).to_have_text(speed)
    expect(tab.box).to_have_value("half a\nthought")
    expect(tab.page.locator("#system-prompt")).to_have_text("Be brief.")
    tab.ask("More")
    assert tab.last_sent == ["Be brief.", "Hi", "Hello", "More"]
    assert tab.sent[-1]["temperature"] == 0.5


def test_a_reload_during_an_answer_keeps_the_question_and_what_had_come(visit, relay):
    relay.let_through(0)
    tab = visit(relay.url)
    tab.send("Hi")
    expect(tab.status).to_have_text("Reading the prompt…")
    tab.reload()
    expect(tab.box).to_have_value("Hi")

    relay.let_through(4)
    watcher = visit(relay.url)
    tab.box.press("Enter")
    watcher.titles.click()
    expect(watcher.answers).to_have_text(["Hell"])  # so it has been saved
    expect(watcher.status).to_contain_text("Unfinished")
    tab.reload()
    expect(tab.answers).to_have_text(["Hell"])


@on_both_screens
def test_chats_are_started_switched_renamed_exported_and_deleted(tab, say):
    say("<think>Hm.</think>One", "Two")
    tab.ask("First")
    tab.box.fill("a draft")
    tab.button("New chat").click()
    expect(tab.box).to_have_value("")
    tab.ask("Second")
    assert tab.last_sent == ["Second"]
    expect(tab.titles).to_have_text(["Second", "First"])

    tab.chat_link("First").click()
    expect(tab.answers).to_have_text(["One"])
    expect(tab.box).to_have_value("a draft")
    tab.page.go_back()
    expect(tab.answers).to_have_text(["Two"])

    tab.act_on("First", "Rename")
    tab.page.keyboard.type("<b>Ours")
    tab.page.keyboard.press("Enter")
    exported = tab.download(lambda: tab.act_on("<b>Ours", "Export"))
    assert exported == f"# <b>Ours\n\n## You\n\nFirst\n\n## {tab.picker.input_value()}\n\n> Hm.\n\nOne\n"

    tab.act_on("<b>Ours", "Delete")
    tab.button("Cancel").click()
    tab.delete("Second")
    expect(tab.questions).to_have_count(0)
    tab.wait_until_saved()
    tab.reload()
    expect(tab.titles).to_have_text(["<b>Ours"])


def test_an_answer_goes_on_while_another_chat_is_open(visit, relay):
    relay.let_through(2)
    tab = visit(relay.url)
    tab.send("First")
    expect(tab.answers).to_have_text(["He"])
    tab.button("New chat").click()
    tab.send("Second")
    expect(tab.page.locator("#chats .writing")).to_have_count(2)
    tab.delete("Second")
    relay.let_through()
    expect(tab.page.locator("#chats .writing")).to_have_count(0)
    tab.chat_link("First").click()
    expect(tab.answers).to_have_text(["Hello"])
    expect(tab.titles).to_have_text(["First"])


def test_two_tabs_see_each_others_changes(tab, visit):
    tab.ask("First")
    tab.wait_until_saved()
    other = visit(tab.page.url)
    other.ask("Second")
    other.box.fill("a draft")
    expect(tab.answers).to_have_text(["Hello", "Hello"])
    expect(tab.box).to_have_value("a draft")

    other.delete("First")
    expect(tab.notice).to_contain_text("deleted in another tab")
    tab.button("Restore").click()
    expect(tab.questions).to_have_text(["First", "Second"])
    expect(other.titles).to_have_text(["First"])


def test_when_two_tabs_write_to_one_chat_both_versions_are_kept(visit, relay):
    left = visit(relay.url)
    left.ask("Start")
    left.wait_until_saved()
    right = visit(left.page.url)
    relay.let_through(0)
    left.send("Left")
    right.send("Right")
    relay.let_through()
    for tab in (left, right):
        tab.wait_for_answers(2)
        expect(tab.titles).to_have_count(2)
        tab.wait_until_saved()
    assert sum("Both versions are kept" in "".join(tab.notice.all_text_contents()) for tab in (left, right)) == 1
    for tab, question in ((left, "Left"), (right, "Right")):
        tab.reload()
        expect(tab.page.locator(".user, .content")).to_have_text(["Start", "Hello", question, "Hello"])


def test_full_storage_is_reported_and_the_chat_is_saved_once_there_is_room(context, visit, scripted, say):
    devtools = context.new_cdp_session(context.new_page())
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": scripted.url, "quotaSize": 1})
    tab = visit(scripted.url)
    tab.ask("Hi")
    expect(tab.notice).to_contain_text("storage is full")
    assert [chat["messages"][1]["content"] for chat in exported_chats(tab)] == ["Hello"]
    with tab.page.expect_event("dialog") as warning:
        tab.page.close(run_before_unload=True)
    warning.value.dismiss()

    devtools.send("Storage.overrideQuotaForOrigin", {"origin": scripted.url})
    tab.button("New chat").click()
    tab.ask("Next")
    expect(tab.notice).to_have_count(0)
    tab.wait_until_saved()
    tab.reload()
    expect(tab.titles).to_have_count(2)


def test_with_storage_blocked_the_page_works_and_says_so(context, visit, scripted, say):
    context.add_init_script(BLOCK_STORAGE)
    tab = visit(scripted.url)
    expect(tab.notice).to_contain_text(["drafts and settings", "Chats are not being saved"])
    tab.ask("First")
    tab.button("New chat").click()
    tab.ask("Second")
    assert [chat["title"] for chat in exported_chats(tab)] == ["First", "Second"]


def test_records_that_cannot_be_read_are_reported_and_kept(tab):
    question, answer = STORED["messages"]
    faults = [
        {"version": 2},
        {"title": None},
        {"start": 2},
        {"messages": "text"},
        {"messages": [question]},
        {"messages": [question, answer | {"runs": [None]}]},
        {"messages": [question, answer | {"timings": {}}]},
    ]
    damaged = [STORED | fault | {"id": f"bad{number}"} for number, fault in enumerate(faults)] + [{"id": 5}]
    tab.page.evaluate(PUT, [STORED, *damaged])
    tab.reload()
    tab.chat_link("Stored").click()
    expect(tab.answers).to_have_text(["Answer"])
    tab.ask("More")
    assert tab.last_sent == ["Question", "Answer", "More"]
    tab.wait_until_saved()
    tab.reload()
    expect(tab.notice).to_contain_text(f"Could not read {len(damaged)} chats")
    exported = exported_chats(tab)
    assert all(record in exported for record in damaged)

    tab.button("Delete the data").click()
    tab.button("Delete").click()
    expect(tab.page.locator("#delete")).to_be_hidden()
    tab.wait_until_saved()
    tab.reload()
    expect(tab.titles).to_have_text(["Stored"])
    expect(tab.notice).to_have_count(0)


def test_an_export_is_imported_without_overwriting_anything(tab):
    tab.ask("Mine")
    [mine] = exported_chats(tab)
    for text, complaint in (("{", "holds no chats"), ("null", "holds no chats"), ('{"version": 2}', "later release")):
        import_file(tab, text)
        expect(tab.notice).to_contain_text(complaint)

    chats = [mine, STORED, STORED | {"id": mine["id"]}, None]
    import_file(tab, "\ufeff" + json.dumps({"version": 1, "chats": chats}))
    expect(tab.notice).to_have_text("Imported 2 chats. Skipped 1 chat that you already have. Could not read 1 chat.")
    tab.reload()
    expect(tab.questions).to_have_text(["Mine"])
    assert sorted(tab.titles.all_text_contents()) == ["Mine", "Stored", "Stored (copy)"]
