"""What a request yields."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gorgon.formats.state import NodeSource


@dataclass(frozen=True)
class TokenLogprobs:
    """A token's log-probability and its likeliest alternatives, taken before penalties, temperature and filters."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class Delta:
    """One step's tokens, with the text that is now safe to show and the request's totals so far."""

    text: str
    token_ids: list[int]
    finish_reason: str | None = None  # "stop" or "length" in the last delta
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)  # who foresaw each token: see SOURCES
    steps: int = 0  # target passes after the prefill
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, whose K/V were reused
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    stop_string: str | None = None  # the one that ended the answer, in the last delta


# The name of each combination of `NodeSource` flags that a token can have. With none, no draft foresaw it.
SOURCES: dict[int, str] = {
    0: "target",
    NodeSource.DRAFTER: "drafter",
    NodeSource.LOOKUP: "lookup",
    NodeSource.DRAFTER | NodeSource.LOOKUP: "drafter+lookup",
    NodeSource.HINT: "hint",
    NodeSource.LEARNED: "learned",
}


@dataclass(frozen=True)
class Output(Delta):
    """A whole answer. `token_ids` includes the EOS that ended it; `text` does not."""

    @classmethod
    def join(cls, deltas: Sequence[Delta]) -> "Output":
        """Joins the deltas' texts and lists, and takes the totals from the last."""
        joined: dict[str, Any] = {
            "text": "".join(delta.text for delta in deltas),
            "token_ids": [token for delta in deltas for token in delta.token_ids],
            "logprobs": [logprobs for delta in deltas for logprobs in delta.logprobs],
            "sources": [source for delta in deltas for source in delta.sources],
        }
        return cls(**(vars(deltas[-1]) | joined))

    @property
    def tokens_per_step(self) -> float:
        """Like `tokens_per_second`, this leaves out the first token, which the prefill yields."""
        return (len(self.token_ids) - 1) / self.steps if self.steps else 1.0

    @property
    def tokens_per_second(self) -> float:
        return (len(self.token_ids) - 1) / self.decode_seconds if self.steps else 0.0


@dataclass(frozen=True)
class Statistics:
    """An engine's load now, and its totals since it was opened."""

    running: int
    waiting: int
    pages: int  # of K/V, sliding-window ones included
    pages_used: int
    pages_cached: int  # unused, and kept for later prompts
    steps: int
    drafted_tokens: int
    accepted_tokens: int
    plain_step_seconds: float | None = None  # the planner's estimate for the latest answer that ran alone
