"""The slash commands of a conversation at a terminal."""

import contextlib
import difflib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gorgon.cli.flags import REQUEST_OPTIONS
from gorgon.cli.output import tell
from gorgon.cli.terminal.chat_file import load_chat, save_chat
from gorgon.cli.terminal.conversation import count_turns
from gorgon.cli.terminal.session import Session
from gorgon.errors import GorgonError
from gorgon.runtime.images.reading import data_url
from gorgon.support.files import expand_home, one_line

FILE = "FILE"  # the argument of a command that takes a path
_NONE = "none"  # as a value, takes an option or the system message away
# A slash and a plain word, which /etc/hosts, /* and // are not.
_COMMAND = re.compile(r"(?P<name>/(?:[\w-]*|\?))(?:\s+(?P<argument>.*))?", re.DOTALL)
_SETTING = re.compile(r"(?P<name>[^\s=]*)\s*=?\s*(?P<value>.*)", re.DOTALL)
_ALIASES = {"/quit": "/exit", "/bye": "/exit", "/clear": "/reset", "/?": "/help", "/": "/help"}
_QUOTED_CHARACTERS = 60  # of a question that /undo names
_KEYS = {
    "Alt-Enter": "starts a new line, and so does Enter after a backslash",
    "Tab": "completes a command, an option or a file's name",
    "Up, Ctrl-R": "recall and search earlier input",
    "Ctrl-C": "stops an answer, or clears the input",
    "Ctrl-D": "leaves",
}


@dataclass(frozen=True)
class Command:
    action: Callable[..., None]  # takes the session, and the argument if the command has one
    help: str
    argument: str = ""  # as the help shows it
    needs_chat: bool = False  # and so is of no use with --raw


def run_command(session: Session, text: str) -> bool:
    """Runs the command in `text`, or returns False if the text is for the model. `/exit` raises EOFError."""
    if not (match := _COMMAND.fullmatch(text.rstrip())):
        return False
    name = _ALIASES.get(match["name"], match["name"])
    argument = match["argument"] or ""
    if name not in COMMANDS:
        if "\n" in match[0] or (argument and os.path.lexists(name)):  # pasted code, or "/tmp is full"
            return False
        close = difflib.get_close_matches(name.lower(), COMMANDS, n=1)
        cure = f"try {close[0]}" if close else "see /help"
        raise GorgonError(f"there is no command {name}; {cure}, or start with a space to send this to the model")
    command = COMMANDS[name]
    if command.needs_chat and session.conversation.raw:
        raise GorgonError(f"--raw keeps no conversation for {name} to work on; start again without it")
    if argument and not command.argument:
        raise GorgonError(f"{name} takes nothing after it; give it alone, or start with a space to send this as text")
    command.action(session, *([argument] if command.argument else []))
    return True


def show_stats(session: Session) -> None:
    tell(session.speed + session.details, session.drafting)


def _set(session: Session, argument: str) -> None:
    options = session.conversation.chat.options
    if not argument:
        tell(*(_show_option(name, options) for name in REQUEST_OPTIONS))
        return
    setting = _SETTING.fullmatch(argument)
    assert setting
    name = setting["name"].removeprefix("--").replace("-", "_")
    if name not in REQUEST_OPTIONS:
        raise GorgonError(f"there is no option {name!r}; the options are {', '.join(REQUEST_OPTIONS)}")
    if text := setting["value"]:
        options = options | {name: _parse_value(name, text)}
        options = {key: value for key, value in options.items() if value is not None}
        session.conversation.change(options=options)
    tell(_show_option(name, options))


def _parse_value(name: str, text: str) -> Any:
    """Reads JSON, a number or plain text. The engine judges whether the option takes that."""
    if text == _NONE:
        return None
    if name == "stop" and not text.startswith(('"', '["')):
        return text
    for parse in (json.loads, float):  # JSON has no .5
        with contextlib.suppress(ValueError, RecursionError):
            return parse(text)
    return text


def _show_option(name: str, options: dict[str, Any]) -> str:
    value = json.dumps(options[name], ensure_ascii=False) if name in options else "the model's default"
    return f"{name}: {value}"


def _system(session: Session, text: str) -> None:
    conversation = session.conversation
    if text:
        conversation.change(system=None if text == _NONE else text)
    system = conversation.chat.system
    tell("There is no system message." if system is None else f"The system message is: {system}")


def _undo(session: Session) -> None:
    turns = session.conversation.chat.turns
    if not turns:
        tell("There is no turn to take back.")
        return
    session.conversation.change(turns=turns[:-1])
    tell(f"Took back: {one_line(turns[-1].question, _QUOTED_CHARACTERS)}")


def _reset(session: Session) -> None:
    session.conversation.reset()
    tell("Forgot the conversation.")


def _image(session: Session, name: str) -> None:
    path = _path(name)
    session.conversation.attach(data_url(path))
    tell(f"The next question shows the model {path}")


def _save(session: Session, name: str) -> None:
    path = _path(name)
    chat = session.conversation.chat
    save_chat(chat, path)
    tell(f"Saved {count_turns(len(chat.turns))} to {path}")


def _load(session: Session, name: str) -> None:
    path = _path(name)
    saved = load_chat(path)
    conversation = session.conversation
    if unknown := sorted(saved.options.keys() - set(REQUEST_OPTIONS)):
        raise GorgonError(f"{path} has the unknown option {unknown[0]!r}; correct the file")
    try:
        conversation.change(system=saved.system, turns=saved.turns, options=conversation.chat.options | saved.options)
    except GorgonError as error:
        raise GorgonError(f"{path} does not suit this model: {error}") from error
    tell(f"Loaded {count_turns(len(saved.turns))} from {path}")
    if saved.turns:
        tell(f"The last was: {one_line(saved.turns[-1].question, _QUOTED_CHARACTERS)}")


def _path(name: str) -> Path:
    """A terminal quotes the name of a file that is dragged into it, or else escapes its spaces and brackets."""
    if "\\ " in name:
        name = re.sub(r"\\(.)", r"\1", name)
    # macOS names a screenshot with a narrow space, which Python calls unprintable.
    if not (name := name.strip("\"'")) or not name.replace("\N{NARROW NO-BREAK SPACE}", " ").isprintable():
        raise GorgonError("the file's name is missing, or holds a control character; give one such as chat.json")
    return expand_home(name)


def _help(session: Session) -> None:
    usable = {name: each for name, each in COMMANDS.items() if not (each.needs_chat and session.conversation.raw)}
    rows = {f"{name} {command.argument}": command.help for name, command in usable.items()} | _KEYS
    width = max(map(len, rows))
    tell(*(f"  {usage:{width}}  {effect}" for usage, effect in rows.items()))


def _exit(session: Session) -> None:
    raise EOFError


COMMANDS = {
    "/set": Command(_set, f"shows or sets options, as in /set top_p 0.9; {_NONE} unsets one", "[NAME [VALUE]]"),
    "/system": Command(_system, f"shows or sets the system message; {_NONE} removes it", "[TEXT]", needs_chat=True),
    "/image": Command(_image, "shows the model an image with the next question", FILE, needs_chat=True),
    "/undo": Command(_undo, "takes back the last question and its answer", needs_chat=True),
    "/reset": Command(_reset, "forgets the conversation"),
    "/save": Command(_save, "writes the conversation and its options to a file", FILE, needs_chat=True),
    "/load": Command(_load, "goes on with a saved conversation", FILE, needs_chat=True),
    "/stats": Command(show_stats, "shows the last answer's speed"),
    "/help": Command(_help, "shows this list"),
    "/exit": Command(_exit, "leaves"),
}
