"""What one request's answer may consist of. The grammar and the reader both follow it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gorgon.protocol.request import Function
from gorgon.protocol.tools.formats import CallFormat
from gorgon.protocol.tools.literals import Literals
from gorgon.protocol.tools.parameters import ToolParameter, parameters_of
from gorgon.runtime.text.chat_prompt import Place
from gorgon.runtime.text.tokenizer import Tokenizer
from gorgon.runtime.text.turn_layout import TurnLayout


@dataclass(frozen=True)
class AnswerPlan:
    """An answer is a thought and a reply, and a reply is content and calls. A request's choices share one plan."""

    tokenizer: Tokenizer
    layout: TurnLayout
    place: Place  # where the prompt has left off
    call_format: CallFormat | None = None
    functions: Sequence[Function] = ()
    must_call: bool = False
    parallel: bool = True
    answer_format: Mapping[str, Any] | None = None  # of the content, which then excludes calls

    @property
    def markers(self) -> tuple[str, ...]:
        """The texts that begin calls at the start of a reply."""
        return self.call_format.markers if self.call_format else ()

    @property
    def later_markers(self) -> tuple[str, ...]:
        """The texts that begin calls after content."""
        if not self.call_format or self.answer_format:
            return ()
        return self.call_format.later_markers or (
            self.markers if self.must_call and self.place is Place.CONTENT else ()
        )

    @cached_property
    def thought_markers(self) -> dict[str, str]:
        """The texts that begin calls inside a thought, each with the part of the calls' opening that it includes.

        A model may ignore a thought that its template has opened for it. In a thought of its own, it only muses.
        """
        if not self.call_format or self.place is not Place.THOUGHT:
            return {}
        markers = [
            marker for marker in self.call_format.later_markers if not marker.startswith(self.layout.thought_end)
        ]
        openings = ("" if self.literals.special_in([marker]) else self.call_format.opening for marker in markers)
        return {marker + opening: opening for marker, opening in zip(markers, openings, strict=True)}

    @cached_property
    def content_ends(self) -> tuple[str, ...]:
        """The texts after which content does not go on."""
        invented = self.call_format.invented_result if self.call_format and not self.answer_format else ""
        return tuple(filter(None, (self.layout.content_end, invented)))

    @cached_property
    def literals(self) -> Literals:
        layout = self.layout
        texts = (layout.thought_start, layout.thought_end, layout.content_start, layout.content_end)
        return Literals.within(self.tokenizer, texts + (self.call_format.texts if self.call_format else ()))

    @cached_property
    def parameters(self) -> dict[str, Mapping[str, ToolParameter]]:
        """Each function's parameters, as far as the format has a tag for each."""
        has_tags = self.call_format and self.call_format.tags
        return {function.name: (parameters_of(function) or {}) if has_tags else {} for function in self.functions}
