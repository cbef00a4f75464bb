"""The line editor: prompt_toolkit with a private history, completion, and input of several lines."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter, WordCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle
from prompt_toolkit.utils import is_dumb_terminal

from gorgon.cli.flags import REQUEST_OPTIONS
from gorgon.cli.terminal.commands import COMMANDS, FILE
from gorgon.errors import GorgonError
from gorgon.home import gorgon_home
from gorgon.support.files import write_atomically

HISTORY_FILE = "history"
HISTORY_BYTES = 4 << 20  # a start that finds more keeps the newest half
_ENTRY_START = b"\n# "  # in prompt_toolkit's format, where each line of the input itself starts with a plus


@contextlib.contextmanager
def line_editor() -> Iterator[Callable[[], str]]:
    """Yields a function that reads one input. It raises EOFError at Ctrl-D, and KeyboardInterrupt at Ctrl-C."""
    output = create_output(sys.stdout if sys.stdout.isatty() else sys.stderr)  # a redirected stdout gets only answers
    with create_app_session(output=output), _holding_keys():
        session: PromptSession[str] = PromptSession(
            ">>> ",
            multiline=True,
            prompt_continuation="... ",
            key_bindings=_key_bindings(),
            history=_PrivateHistory(gorgon_home() / HISTORY_FILE),
            completer=_CommandCompleter(),
            complete_while_typing=False,
            complete_style=CompleteStyle.READLINE_LIKE,
            enable_suspend=True,
        )

        def mark_pastes(switch: Callable[[], None]) -> None:
            if not is_dumb_terminal():
                switch()
                output.flush()

        def read() -> str:
            text = session.prompt()
            # prompt_toolkit has just turned this off, and lines pasted during the answer would each become a turn.
            mark_pastes(output.enable_bracketed_paste)
            return text

        try:
            yield read
        finally:
            mark_pastes(output.disable_bracketed_paste)


@contextlib.contextmanager
def _holding_keys() -> Iterator[None]:
    """Keeps what is typed during an answer for the next input, and out of the answer. Ctrl-C still interrupts."""
    if sys.platform == "win32":  # its console echoes only while a program reads
        yield
        return
    import termios
    import tty

    before = termios.tcgetattr(sys.stdin)
    held = termios.tcgetattr(sys.stdin)
    held[tty.LFLAG] &= ~(termios.ECHO | termios.ICANON)
    held[tty.IFLAG] &= ~termios.ICRNL  # which would double a pasted CRLF, and hide Alt-Enter
    termios.tcsetattr(sys.stdin, termios.TCSANOW, held)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # the terminal may have been closed
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


def _key_bindings() -> KeyBindings:
    """Swaps the two keys of prompt_toolkit's multiline mode, in which Enter would start a line."""
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        document = buffer.document
        if document.is_cursor_at_the_end_of_line and document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter", filter=~is_searching)
    def start_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


class _PrivateHistory(FileHistory):
    """Only its owner can read the file. Where that cannot be read or written, the history lasts for this run."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path = path

    def load_history_strings(self) -> Iterable[str]:
        with contextlib.suppress(OSError, GorgonError):
            self._trim()
        try:
            return super().load_history_strings()
        except OSError:
            return ()

    def store_string(self, string: str) -> None:
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(mode=0o600)
            super().store_string(string)

    def _trim(self) -> None:
        if self._path.stat().st_size > HISTORY_BYTES:
            _, start, newest = self._path.read_bytes()[-HISTORY_BYTES // 2 :].partition(_ENTRY_START)
            write_atomically(self._path.resolve(), start + newest, private=True)


class _CommandCompleter(Completer):
    def __init__(self) -> None:
        paths = PathCompleter(expanduser=True)
        self._names = WordCompleter(list(COMMANDS), sentence=True)
        self._arguments: dict[str, Completer] = {
            name: paths for name, command in COMMANDS.items() if command.argument == FILE
        }
        self._arguments["/set"] = WordCompleter(list(REQUEST_OPTIONS), sentence=True)

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        name, space, argument = document.text_before_cursor.partition(" ")
        if name in self._arguments and space:
            return self._arguments[name].get_completions(Document(argument), complete_event)
        return self._names.get_completions(document, complete_event)
