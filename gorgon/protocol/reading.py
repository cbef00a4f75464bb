"""What an answer says, apart from how its model or any protocol spells it."""

from dataclasses import dataclass, field


@dataclass
class CallPiece:
    """What is new in one call."""

    index: int  # of the call within the answer
    name: str | None  # in a call's first piece alone
    arguments: str = ""  # a call's pieces join up to a JSON object


@dataclass
class Reading:
    """What is new in an answer after a step, or all of a whole answer. The fields are in the order of writing."""

    reasoning: str = ""
    content: str = ""
    calls: list[CallPiece] = field(default_factory=list)  # at most one piece per call
    finish_reason: str | None = None  # "stop", "length" or "tool_calls" in the last
