"""Reads a conversation's turns, from a terminal or from a pipe."""

from collections.abc import Callable

from gorgon.cli.output import tell
from gorgon.cli.terminal.commands import COMMANDS, run_command, show_stats
from gorgon.cli.terminal.session import Session
from gorgon.errors import GorgonError

_PIPED_COMMANDS = "/reset forgets the conversation, /stats shows the last answer's speed, /exit or Ctrl-D leaves."


def read_terminal(session: Session) -> None:
    from gorgon.cli.terminal.editor import line_editor  # prompt_toolkit is slow to import, and a pipe does without

    def take_turn() -> None:
        text = read()
        if text.strip() and not run_command(session, text):
            # Raw text is continued from its very last character, and several lines keep their indentation.
            session.answer(text if session.conversation.raw else _trimmed(text))

    tell("/help lists the commands. Alt-Enter starts a new line, Ctrl-C stops an answer, Ctrl-D leaves.")
    with line_editor() as read:
        _repeat(take_turn)


def read_lines(session: Session) -> None:
    """Each line is a turn. Piped text may be anybody's, so it gets no command that sets options or touches files."""

    def take_turn() -> None:
        line = input().strip()
        if line in ("/exit", "/quit"):
            raise EOFError
        if line == "/reset":
            session.conversation.reset()
        elif line == "/stats":
            show_stats(session)
        elif line.startswith("/") and line[1:].isalpha():
            tell(_PIPED_COMMANDS)
        elif line:
            if (word := line.split()[0]) in COMMANDS and COMMANDS[word].argument:
                tell(f"note: this line goes to the model, since {word} is a command only at a terminal")
            session.answer(line)

    _repeat(take_turn)


def _repeat(take_turn: Callable[[], None]) -> None:
    """Takes turns until one raises EOFError. Neither Ctrl-C nor an error ends the conversation."""
    while True:
        try:
            take_turn()
        except EOFError:
            return
        except KeyboardInterrupt:
            tell("")
        except GorgonError as error:
            tell(f"error: {error}")


def _trimmed(text: str) -> str:
    return text.strip("\n").rstrip() if "\n" in text else text.strip()
