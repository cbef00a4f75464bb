"""Splits an answer into its thought, its content and its calls, as it arrives."""

from collections.abc import Callable, Collection, Sequence

from gorgon.protocol.answer_plan import AnswerPlan
from gorgon.protocol.reading import Reading
from gorgon.protocol.tools.calls import CallReader
from gorgon.runtime.results import Delta
from gorgon.runtime.text.chat_prompt import Place
from gorgon.runtime.text.text_stream import TextStream, unfinished


class AnswerReader:
    """Space next to a marker belongs to neither side. Without `separates_reasoning`, a thought stays content."""

    def __init__(
        self, plan: AnswerPlan, stop: Sequence[str], separates_reasoning: bool, prefill: Sequence[int]
    ) -> None:
        """`prefill` is the prompt if the answer continues a message, and else empty."""
        self._plan = plan
        self._separates = separates_reasoning
        # A delta's own text lacks the special tokens, which some markers are made of.
        shown = {token: text for text, token in plan.literals.special}
        self._text = TextStream(plan.tokenizer, prefill, stop, shown=shown) if shown else None
        self._calls: CallReader | None = None
        self._unread = ""
        self._ended = False
        self._after_marker = separates_reasoning and plan.place is (Place.REPLY if prefill else Place.THOUGHT)
        self._reading = Reading()
        states = {Place.START: self._read_start, Place.THOUGHT: self._read_thought, Place.CONTENT: self._read_content}
        # The current state of a state machine. Each state returns whether it gave way to another.
        self._read: Callable[[], bool] = states.get(plan.place, self._read_reply)

    def take(self, delta: Delta) -> Reading:
        """Returns what is new. It takes each of a stream's deltas in turn, or else the whole output."""
        self._ended = bool(delta.finish_reason)
        self._unread += self._new_text(delta)
        self._reading = Reading(finish_reason=delta.finish_reason)
        while self._read():
            pass
        if delta.finish_reason == "stop" and self._calls and self._calls.has_whole_calls:
            self._reading.finish_reason = "tool_calls"
        return self._reading

    def _new_text(self, delta: Delta) -> str:
        if self._text is None:
            return delta.text
        stop_ids = self._plan.tokenizer.stop_ids
        text = "".join(self._text.push(token) for token in delta.token_ids if token not in stop_ids)
        return text + self._text.finish() if self._ended else text

    def _read_start(self) -> bool:
        start = self._plan.layout.thought_start
        if (found := self._leading([start])) is None:
            return False
        if found:
            self._pass_thought_marker(start)
        self._read = self._read_thought if found else self._read_reply
        return True

    def _read_thought(self) -> bool:
        end = self._plan.layout.thought_end
        text, marker = self._until([end, *self._plan.thought_markers], trims=self._separates)
        if self._separates:
            self._reading.reasoning += text.rstrip()
        else:
            self._reading.content += text
        if marker == end:
            self._pass_thought_marker(end)
            self._read = self._read_reply
        elif marker:
            self._start_calls(marker.removesuffix(self._plan.thought_markers[marker]))
        return bool(marker)

    def _read_reply(self) -> bool:
        content_start = self._plan.layout.content_start
        if (found := self._leading([content_start, *self._plan.markers])) is None:
            return False
        is_unmarked_call = "" in self._plan.markers and self._unread.strip()
        if found and found == content_start:
            self._pass(found)
        elif found or is_unmarked_call:
            self._start_calls(found)
            return True
        self._read = self._read_content
        return True

    def _read_content(self) -> bool:
        markers = [*self._plan.later_markers, *self._plan.content_ends]
        text, marker = self._until(markers, trims=bool(self._plan.later_markers))
        self._reading.content += text
        if marker in self._plan.later_markers:
            self._start_calls(marker)
        elif marker:
            self._pass(marker)
        return bool(marker)

    def _read_calls(self) -> bool:
        assert self._calls
        self._reading.calls = self._calls.take(self._unread)
        self._unread = ""
        return False

    def _start_calls(self, marker: str) -> None:
        assert self._plan.call_format
        self._pass(marker)
        self._calls = CallReader(self._plan.call_format, self._plan.parameters)
        self._read = self._read_calls

    def _pass(self, marker: str) -> str:
        """Reads past a marker that comes next, and returns it with the space before it."""
        end = self._unread.index(marker) + len(marker) if marker else len(self._unread) - len(self._unread.lstrip())
        passed, self._unread = self._unread[:end], self._unread[end:]
        self._after_marker = True
        return passed

    def _pass_thought_marker(self, marker: str) -> None:
        passed = self._pass(marker)
        if not self._separates:
            self._reading.content += passed
            self._after_marker = False

    def _leading(self, markers: Collection[str]) -> str | None:
        """Returns the longest of the markers that comes next, "" if none does, or None if it is too soon to tell."""
        text = self._unread.lstrip()
        if not self._ended and any(len(marker) > len(text) and marker.startswith(text) for marker in markers):
            return None
        return max((marker for marker in markers if text.startswith(marker)), key=len, default="")

    def _until(self, markers: Collection[str], trims: bool) -> tuple[str, str]:
        """Reads up to the first of the markers, or as far as none can have begun. Returns the text and any marker."""
        text = self._unread.lstrip() if self._after_marker else self._unread
        self._after_marker = self._after_marker and not text
        marker = min(filter(text.__contains__, markers), key=lambda each: (text.index(each), -len(each)), default="")
        end = text.index(marker) if marker else len(text)
        begun = unfinished(text, *markers)
        if begun <= end and not self._ended:
            end = begun
            marker = ""
        if trims and (marker or not self._ended):
            end = len(text[:end].rstrip())
        self._unread = text[end:]
        return text[:end], marker
