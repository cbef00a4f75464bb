"""What a request yields."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class TokenLogprobs:
    """From the model's own distribution, before penalties, temperature and filters."""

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


SOURCES = ("target", "drafter", "lookup", "drafter+lookup", "hint")  # by the library's code


@dataclass(frozen=True)
class Output(Delta):
    """A whole answer. `token_ids` includes the EOS that ended it; `text` does not."""

    @classmethod
    def join(cls, deltas: Sequence[Delta]) -> "Output":
        lists = {
            name: [item for delta in deltas for item in getattr(delta, name)]
            for name in ("token_ids", "logprobs", "sources")
        }
        return cls(**{**vars(deltas[-1]), **lists, "text": "".join(delta.text for delta in deltas)})

    @property
    def tokens_per_step(self) -> float:
        """Like the speed, this leaves out the first token, which the prefill yields."""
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
