"""Splits an answer into text and tool calls as it arrives. The grammar has already made it well-formed."""

from collections.abc import Callable, Sequence

from gorgon.protocol.reading import CallPiece
from gorgon.protocol.request import Function
from gorgon.protocol.tools.arguments import JsonArguments, TaggedArguments
from gorgon.protocol.tools.formats import CallFormat
from gorgon.protocol.tools.grammar import format_tokens
from gorgon.protocol.tools.parameters import parameters_of
from gorgon.runtime.results import Delta
from gorgon.runtime.text.chat_prompt import THOUGHT_END, THOUGHT_START
from gorgon.runtime.text.text_stream import TextStream, unfinished
from gorgon.runtime.text.tokenizer import Tokenizer


class CallReader:
    def __init__(
        self,
        tokenizer: Tokenizer,
        call_format: CallFormat,
        functions: Sequence[Function],
        stop: Sequence[str],
        in_thought: bool,
        answers_in_json: bool,
    ) -> None:
        """A marker is only text inside an opening thought, or inside an answer in JSON."""
        self._only_at_start = answers_in_json or call_format.only_after is not None
        self._format = call_format
        self._stop_ids = tokenizer.stop_ids
        self._functions = {function.name: function for function in functions}
        # A delta's own text lacks the special tokens, which some formats are made of.
        self._text = TextStream(tokenizer, (), stop, shown=format_tokens(tokenizer, call_format))
        self._unread = ""
        # The current state of a state machine. Each state returns whether it gave way to another.
        self._read: Callable[[], bool] = self._read_thought if in_thought else self._read_start
        self._ended = False
        self._in_prose = False
        self._calls = 0
        self._whole_calls = 0
        self._arguments: JsonArguments | TaggedArguments = JsonArguments()
        self._content = ""
        self._changes: dict[int, CallPiece] = {}

    @property
    def has_whole_calls(self) -> bool:
        return 0 < self._calls == self._whole_calls

    def take(self, delta: Delta) -> tuple[str, list[CallPiece]]:
        """Returns the new text, and what is new in each call."""
        self._unread += "".join(self._text.push(token) for token in delta.token_ids if token not in self._stop_ids)
        if delta.finish_reason:
            self._unread += self._text.finish()
            self._ended = True
        self._content = ""
        self._changes = {}
        while self._read():
            pass
        return self._content, list(self._changes.values())

    def _read_start(self) -> bool:
        start = self._unread.lstrip()
        if THOUGHT_START.startswith(start) and not self._ended:
            return False
        self._read = self._read_thought if start.startswith(THOUGHT_START) else self._read_text
        return True

    def _read_thought(self) -> bool:
        text = self._unread
        if closed := THOUGHT_END in text:
            safe = text.index(THOUGHT_END) + len(THOUGHT_END)
            self._read = self._read_text
        else:
            safe = len(text) if self._ended else unfinished(text, THOUGHT_END)
        self._content += text[:safe]
        self._unread = text[safe:]
        return closed

    def _read_text(self) -> bool:
        text = self._unread
        markers = self._format.markers
        found = [(text.find(each), each) for each in markers if each in text]
        start, marker = min(found, default=(-1, ""))
        safe = min(unfinished(text, each) for each in markers)
        if self._only_at_start:
            self._in_prose = self._in_prose or not any(each.startswith(text[: len(each)]) for each in markers)
            if self._in_prose:
                start = -1
                safe = len(text)
        if start >= 0:
            self._content += text[:start].rstrip()
            self._unread = text[start + len(marker) :]
            self._read = self._read_name
            return True
        safe = len(text) if self._ended else len(text[:safe].rstrip())  # space before a call is not content
        self._content += text[:safe]
        self._unread = text[safe:]
        return False

    def _read_name(self) -> bool:
        form = self._format
        between = form.after_arguments + (form.separator or "") if self._calls else form.opening
        name, found, rest = self._unread[len(between + form.before_name) :].partition(form.before_arguments)
        if not found:
            return False
        self._changes[self._calls] = CallPiece(self._calls, name)
        self._calls += 1
        self._arguments = TaggedArguments(parameters_of(self._functions[name]) or {}) if form.tags else JsonArguments()
        self._unread = rest
        self._read = self._read_arguments
        return True

    def _read_arguments(self) -> bool:
        piece, self._unread = self._arguments.take(self._unread)
        if piece:
            index = self._calls - 1
            self._changes.setdefault(index, CallPiece(index, None)).arguments += piece
        if not self._arguments.ended:
            return False
        self._whole_calls += 1
        self._read = self._read_name
        return True
