"""`gorgon chat` and `gorgon run`, which differ in what they make of piped input."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from gorgon.cli.flags import Model, with_shared_flags
from gorgon.cli.output import tell
from gorgon.errors import GorgonError
from gorgon.support.files import decode_text, expand_home, read_text

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_Prompt = Annotated[str | None, Option("--prompt", "-p", help="Answer this and exit.")]
_Files = Annotated[
    list[Path] | None,
    Option("--file", "-f", help="Put this file's text before the prompt; may be repeated.", metavar="FILE"),
]
_Images = Annotated[
    list[Path] | None,
    Option("--image", help="Show the model this image with the first question; may be repeated.", metavar="FILE"),
]
_System = Annotated[str | None, Option(help="The system message.")]
_Raw = Annotated[bool, Option("--raw", help="Continue the text with no chat template, as a base model needs.")]


@with_shared_flags
def chat(
    model: Model = DEFAULT_MODEL,
    prompt: _Prompt = None,
    files: _Files = None,
    system: _System = None,
    raw: _Raw = False,
    images: _Images = None,
    *,
    engine_options: dict[str, Any],
    request_options: dict[str, Any],
) -> None:
    """Chat with a model, or get one answer. Each piped line is a turn."""
    if files:
        prompt = _joined([*_read_files(files), prompt])
    _talk(model, prompt, images or [], system, raw, engine_options, request_options)


@with_shared_flags
def run(
    model: Model,
    words: Annotated[
        list[str] | None, Argument(help="Answer this and exit. Without any, chat.", metavar="PROMPT")
    ] = None,
    prompt: _Prompt = None,
    files: _Files = None,
    system: _System = None,
    raw: _Raw = False,
    images: _Images = None,
    *,
    engine_options: dict[str, Any],
    request_options: dict[str, Any],
) -> None:
    """Get one answer, or chat with a model. Piped input joins the prompt."""
    if words or files or prompt is not None or not _at_terminal():
        prompt = _joined([*_read_files(files or []), _read_piped(), prompt, " ".join(words or [])])
    _talk(model, prompt, images or [], system, raw, engine_options, request_options)


def _at_terminal() -> bool:
    return bool(sys.stdin) and sys.stdin.isatty()


def _read_files(files: list[Path]) -> list[str]:
    """A file's last newline only ends its last line. Raw text would be continued differently with it."""
    return [read_text(expand_home(file)).removesuffix("\n") for file in files]


def _read_piped() -> str:
    if not sys.stdin or sys.stdin.isatty():
        return ""
    return decode_text(sys.stdin.buffer.read(), "the piped input").removesuffix("\n")


def _joined(parts: list[str | None]) -> str:
    prompt = "\n\n".join(part for part in parts if part and not part.isspace())
    if not prompt:
        raise GorgonError("the prompt is empty; give some text as an argument, in a file or through a pipe")
    return prompt


def _talk(
    model: str,
    prompt: str | None,
    images: list[Path],
    system: str | None,
    raw: bool,
    engine_options: dict[str, Any],
    request_options: dict[str, Any],
) -> None:
    """Answers the prompt or, without one, holds a conversation."""
    from gorgon.cli.terminal.conversation import Chat, Conversation
    from gorgon.cli.terminal.loops import read_lines, read_terminal
    from gorgon.cli.terminal.session import Session
    from gorgon.engine import Engine
    from gorgon.packaging.jit.preflight import lacks_chat_template
    from gorgon.runtime.images.reading import data_url

    if raw and system is not None:
        raise GorgonError("--raw uses no chat template, and so no system message; put that text in the prompt")
    if raw and images:
        raise GorgonError("--raw uses no chat template, which an image needs; leave out one of the two")
    urls = [data_url(expand_home(image)) for image in images]  # a wrong name is reported before the model loads
    if not raw and lacks_chat_template(model, engine_options.get("adapter")):
        raise _no_template(model)
    with Engine(model, **engine_options) as engine:
        engine.check_task("generate")
        if not raw and not engine.tokenizer.has_chat_template:
            raise _no_template(model)
        conversation = Conversation(engine, Chat(system, options=request_options), raw)
        for url in urls:
            conversation.attach(url)
        session = Session(conversation)
        if prompt is not None:
            session.answer(prompt)
            tell(f"Ran on {engine.device_note}", session.drafting, session.speed)
            return
        conversation.check(conversation.chat)
        tell(f"Running on {engine.device_note}", session.drafting)
        if _at_terminal():
            read_terminal(session)
        else:
            read_lines(session)


def _no_template(model: str) -> GorgonError:
    return GorgonError(
        f"{model} has no chat template; add --raw to have it continue your text, or choose an instruction-tuned model"
    )
