"""Where a prompt comes from, and where its answer goes: arguments, files and pipes."""

import json
import re
import shutil

import pytest

from tests.support.terminal import assistant, on_terminal, run, user

CODE = "  def größe():\n\treturn 1"


def errors(result):
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr.splitlines()


def test_files_the_pipe_and_the_words_join_in_that_order(model, answer, tmp_path):
    (tmp_path / "notepad.txt").write_text(f"{CODE}\n", encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "powershell.txt").write_text("two\n", encoding="utf-16", newline="\r\n")
    files = ["-f", tmp_path / "notepad.txt", "--file", tmp_path / "powershell.txt"]
    result = run("run", *model, *files, "Sum", "up", stdin="/exit\r\n  piped\r\n".encode("utf-16"))
    assert result.stdout == answer([user(f"{CODE}\n\ntwo\n\n/exit\n  piped\n\nSum up")]) + "\n"
    assert "note: the answer was cut, since max_tokens is 12\nRan on the CPU\n" in result.stderr


def test_chat_answers_a_file_once_and_leaves_the_pipe_alone(model, answer, tmp_path):
    (tmp_path / "prompt").write_text("one\ntwo\n")
    result = run("chat", *model, "-f", tmp_path / "prompt", "--system", "Be brief", stdin="unread\n")
    assert result.stdout == answer([{"role": "system", "content": "Be brief"}, user("one\ntwo")]) + "\n"


def test_a_piped_line_is_a_turn_and_never_touches_a_file(model, answer, tmp_path):
    line = f"/save {tmp_path}/chat.json"
    result = run("chat", *model, stdin=f"  one \n\n/undo\n{line}\n/quit\nunread\n")
    first = answer([user("one")])
    assert result.stdout.splitlines() == [first, answer([user("one"), assistant(first), user(line)])]
    assert "/save is a command only at a terminal" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "is missing"),
        (b"caf\xe9", "line 1: not valid UTF-8"),
        (b"a\n\0", "line 2: a zero byte"),
        (b"\n", "empty"),
    ],
)
def test_a_bad_file_is_refused_before_the_model_is_looked_for(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "prompt").write_bytes(content)
    [line] = errors(run("run", "./nowhere", "-f", tmp_path / "prompt"))
    assert cause in line


def test_so_are_a_bad_pipe_and_a_system_message_for_raw_text():
    assert "the piped input, line 1" in errors(run("run", "./nowhere", stdin=b"\x89PNG"))[0]
    assert "--raw" in errors(run("run", "./nowhere", "Hi", "--raw", "--system", "Be brief"))[0]


def test_a_base_model_needs_raw(model, answer, tmp_path):
    base = shutil.copytree(model[0], tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    [line] = errors(run("run", base, *model[1:], "Hi"))  # and no line about converting
    assert "no chat template; add --raw" in line
    assert run("run", base, *model[1:], "--raw", stdin="Once upon\n").stdout == answer("Once upon") + "\n"
    assert run("chat", base, *model[1:], "--raw", stdin="one\ntwo\n").stdout.split() == [answer("one"), answer("two")]
    assert errors(run("chat", base, *model[1:])) == [line]


def test_an_answer_that_fills_the_context_says_so(model):
    result = run("run", *model, "Hi", "--max-tokens", 1000, "--context-window-size", 64)
    assert "note: the answer was cut, since the context of 64 tokens is full" in result.stderr


def test_a_terminal_gets_no_control_sequence_and_a_pipe_the_exact_answer(model):
    text = "a\x1b]0;title\x07\x1b[2J\x9b1m\x08\r\n\tb\x7f"
    forced = {"type": "regex", "regex": "".join(f"\\u{ord(character):04x}" for character in text)}
    arguments = ["run", *model, "Hi", "--max-tokens", 100, "--response-format", json.dumps(forced)]
    piped = run(*arguments)
    assert piped.stdout == f"{text}\n"
    assert "was cut" not in piped.stderr
    with on_terminal(*arguments) as terminal:
        assert terminal.finish() == 0
    assert b"a\\x1b]0;title\\x07\\x1b[2J\\x9b1m\\x08\r\n\tb\\x7f\r\n" in terminal.written
    assert not re.search("[\x07\x08\x1b\x7f\x9b]", terminal.written.decode())
