"""A conversation at a real pseudo-terminal."""

import json
import os
import stat
import termios

import pytest
from prompt_toolkit.history import FileHistory

from gorgon.cli.terminal.editor import HISTORY_BYTES
from tests.support.terminal import (
    ALT_ENTER,
    CTRL_C,
    CTRL_D,
    ENTER,
    PASTE_OFF,
    UP,
    assistant,
    on_terminal,
    user,
)

CODE = "    def größe():\n\n\treturn 1\n/exit"
GOOD = {"format": "gorgon-chat", "format_version": 1, "options": {}, "messages": [user("a"), assistant("b")]}


@pytest.fixture(scope="module")
def running(model):
    with on_terminal("run", *model) as terminal:
        terminal.expect(">>>")
        yield terminal


@pytest.fixture
def terminal(running):
    """One process serves most tests, since it is slow to start."""
    running.enter("/reset")
    running.enter("/system none")
    return running


@pytest.fixture
def home(gorgon_home, tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "jit").symlink_to(gorgon_home / "jit")
    return tmp_path / "home"


def saved(terminal, folder):
    assert terminal.enter(f"/save {folder}/seen.json").startswith("Saved")
    return json.loads((folder / "seen.json").read_text())


def questions(terminal, folder):
    return [message["content"] for message in saved(terminal, folder)["messages"] if message["role"] == "user"]


def first_line(text):
    return text.partition("\n")[0]


def test_a_paste_is_one_turn_with_its_indentation(terminal, answer, tmp_path):
    terminal.paste(f"{CODE}\n")
    assert first_line(terminal.enter()) == answer([user(CODE)])
    assert questions(terminal, tmp_path) == [CODE]


def test_two_ways_to_type_a_newline(terminal, tmp_path):
    terminal.enter(f"one{ALT_ENTER}  two\\{ENTER}three")
    assert questions(terminal, tmp_path) == ["one\n  two\nthree"]


def test_ctrl_c_clears_the_input(terminal, tmp_path):
    terminal.type(f"never sent{CTRL_C}")
    terminal.wait_for_prompt()
    terminal.enter("")
    terminal.enter("sent")
    assert questions(terminal, tmp_path) == ["sent"]


def test_system_and_undo(terminal, answer):
    system = {"role": "system", "content": "Be brief.\n  Be kind."}
    assert "no turn" in terminal.enter("/undo")
    first = first_line(terminal.enter("one"))
    terminal.enter("wrong")
    assert terminal.enter("/undo") == "Took back: wrong"
    terminal.enter(f"/system Be brief.{ALT_ENTER}  Be kind.")
    assert terminal.enter("/system").endswith(system["content"])
    assert first_line(terminal.enter("two")) == answer([system, user("one"), assistant(first), user("two")])


def test_set(terminal, answer):
    assert terminal.enter("/set temperature .9") == "temperature: 0.9"
    assert terminal.enter("/set seed=3") == "seed: 3"
    assert terminal.enter("/set stop 12") == 'stop: "12"'
    for bad, cause in [("top-p 2", "top_p is 2"), ("seed x", "seed is"), ("heat 1", "no option 'heat'")]:
        assert cause in terminal.enter(f"/set {bad}")
    assert first_line(terminal.enter("Hi")) == answer([user("Hi")], temperature=0.9, seed=3) != answer([user("Hi")])
    assert "seed: 3\n" in terminal.enter("/set")
    for name in ("temperature", "seed", "stop"):
        assert terminal.enter(f"/set {name} none") == f"{name}: the model's default"


def test_an_unknown_command_is_not_sent_but_paths_and_code_are(terminal, tmp_path):
    assert "no command /sav; try /save" in terminal.enter("/sav chat.json")
    assert "no command /frob-2; see /help" in terminal.enter("/frob-2")
    assert "takes nothing after it" in terminal.enter("/exit strategy")
    sent = ["/etc/hosts is what?", "/tmp is full", "/* C */", "// C", "/begin\nend", " /undo"]
    for text in sent:
        terminal.paste(text)
        terminal.enter()
    assert questions(terminal, tmp_path) == [text.strip() for text in sent]


def test_help_and_stats(terminal):
    shown = terminal.enter("/help")
    assert all(word in shown for word in ("/set", "/system", "/undo", "/save", "/load", "/reset", "Alt-Enter"))
    terminal.enter("Hi")
    assert "; 12 tokens after a prompt of" in terminal.enter("/stats")


def test_tab_completes_commands_options_and_files(terminal, tmp_path):
    (tmp_path / "holiday.json").write_text(json.dumps(GOOD))
    assert terminal.enter("/und\t") == "There is no turn to take back."
    assert terminal.enter("/set max_t\t") == "max_tokens: 12"
    assert terminal.enter(f"/load {tmp_path}/holi\t").startswith("Loaded 1 turn from")


def test_a_saved_chat_goes_on_in_another_run(terminal, model, answer, tmp_path):
    path = tmp_path / "my chat.json"
    terminal.enter("/system Be brief")
    first = first_line(terminal.enter("größe"))
    terminal.enter(f"/save '{path}'")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert os.listdir(tmp_path) == [path.name]  # noqa: PTH208
    path.write_text(path.read_text("utf-8"), encoding="utf-8-sig", newline="\r\n")  # as after an edit on Windows
    with on_terminal("chat", *model, "--max-tokens", 3) as other:
        other.expect(">>>")
        other.enter(f"/load {path}")
        messages = [{"role": "system", "content": "Be brief"}, user("größe"), assistant(first), user("two")]
        assert first_line(other.enter("two")) == answer(messages)
        other.type(f"/exit{ENTER}")
        assert other.finish() == 0


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "is missing"),
        (json.dumps(GOOD)[:-9], "not valid JSON"),
        ({"format": None}, "no saved chat"),
        ({"format_version": 2}, "format version 2"),
        ({"messages": "Hi"}, "lacks the list"),
        ({"messages": [user("a")]}, "message 2 should be the assistant's"),
        ({"messages": [user(5), assistant("b")]}, "message 1 should be the user's"),
        ({"messages": [user("\ud800"), assistant("b")]}, "surrogate"),
        ({"options": {"prompt": 1}}, "unknown option 'prompt'"),
        ({"options": {"top_p": 7}}, "top_p is 7"),
    ],
)
def test_a_bad_file_is_one_line_and_loses_nothing(terminal, tmp_path, content, cause):
    terminal.enter("kept")
    before = saved(terminal, tmp_path)
    path = tmp_path / "bad.json"
    if content is not None:
        path.write_text(content if isinstance(content, str) else json.dumps(GOOD | content))
    [line] = terminal.enter(f"/load {path}").splitlines()
    assert line.startswith(f"error: {path}")
    assert cause in line
    assert saved(terminal, tmp_path) == before


def test_save_destroys_no_other_file(terminal, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "is no saved chat" in terminal.enter(f"/save {tmp_path}/notes.txt")
    assert "is no saved chat" in terminal.enter(f"/save {tmp_path}")
    assert "cannot write" in terminal.enter(f"/save {tmp_path}/no/folder.json")
    assert "name is missing" in terminal.enter("/save")
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_loaded_file_sends_no_control_sequence(terminal, tmp_path):
    messages = [{"role": "system", "content": "\x1b[2J"}, user("\x1b]0;title\x07"), assistant("b")]
    (tmp_path / "odd.json").write_text(json.dumps(GOOD | {"messages": messages}))
    assert terminal.enter(f"/load {tmp_path}/odd.json").endswith(r"\x1b]0;title\x07")
    assert terminal.enter("/system").endswith(r"\x1b[2J")


def test_ctrl_c_stops_an_answer_and_a_paste_during_it_waits(model, roomy_folder, tmp_path):
    with on_terminal("chat", roomy_folder, *model[1:], "--max-tokens", 30000) as terminal:
        terminal.expect(">>>")
        terminal.type(f"one{ENTER}")
        terminal.expect("[a-p]{30}")
        terminal.type(CTRL_C)
        terminal.expect(">>>")
        terminal.enter("/set max_tokens 600")
        terminal.type(f"two{ENTER}")
        terminal.expect("[a-p]{20}")
        terminal.paste(CODE)
        terminal.type(f"{ALT_ENTER}last")
        assert "größe" not in terminal.expect("was cut")  # it is not echoed into the answer
        terminal.expect("last")
        terminal.enter()
        messages = saved(terminal, tmp_path)["messages"]
    assert [message["content"] for message in messages[::2]] == ["one", "two", f"{CODE}\nlast"]
    assert 20 <= len(messages[1]["content"]) < 30000


def test_history_outlasts_the_run_and_stdout_holds_only_answers(model, answer, home, tmp_path):
    for recalls in (False, True):
        with (
            (tmp_path / "answers").open("w") as stdout,
            on_terminal("chat", *model, stdout=stdout, GORGON_HOME=home) as terminal,
        ):
            terminal.expect(">>>")
            if recalls:
                terminal.type(UP)
            else:
                terminal.paste(CODE)
            terminal.enter()
            terminal.type(CTRL_D)
            assert terminal.finish() == 0
            assert termios.tcgetattr(terminal.descriptor)[3] & termios.ECHO
            assert terminal.written.endswith(PASTE_OFF.encode())
        assert (tmp_path / "answers").read_text() == answer([user(CODE)]) + "\n"
    assert stat.S_IMODE((home / "history").stat().st_mode) == 0o600


def test_a_long_history_loses_its_oldest_entries_whole(model, answer, home):
    entries = [f"{number}\n# {'x' * 1000}" for number in range(HISTORY_BYTES // 1000)] + ["Once upon "]
    history = FileHistory(home / "history")
    for entry in entries:
        history.store_string(entry)
    with on_terminal("run", *model, "--raw", GORGON_HOME=home) as terminal:
        terminal.expect(">>>")
        assert first_line(terminal.enter(UP)) == answer("Once upon ")
    kept = list(history.load_history_strings())[::-1]
    assert kept == entries[-len(kept) :] and len(entries) // 3 < len(kept) < len(entries) // 2
    assert stat.S_IMODE((home / "history").stat().st_mode) == 0o600


def test_raw_text_with_a_history_that_cannot_be_kept(model, answer, home):
    (home / "history").mkdir()  # permissions would not stop root
    with on_terminal("run", *model, "--raw", GORGON_HOME=home) as terminal:
        terminal.expect(">>>")
        assert first_line(terminal.enter("Once upon ")) == answer("Once upon ")
        assert first_line(terminal.enter(UP)) == answer("Once upon ")
        assert "--raw keeps no conversation" in terminal.enter("/system Be brief")
