"""What the compiler is told of a drafter."""

from dataclasses import dataclass, field
from typing import Any

from gorgon.formats.manifest import speculation_of


@dataclass(frozen=True)
class DrafterShape:
    """All that the compiler needs to know of a drafter."""

    kind: str  # "medusa", "chained", "eagle3", "mtp", "assistant", "block" or "model"
    vocabulary: int | None = None  # if it is cut down: to the checkpoint's list of tokens, or else by default
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def speculation(self) -> str:
        return speculation_of(self.kind)
