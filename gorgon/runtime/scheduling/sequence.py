"""A text being computed, and the numbers of the memory that it holds."""

import hashlib
from array import array
from dataclasses import dataclass, field


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    shares_prefix: bool = True
    chunk_limit: int | None = None  # set if every row needs logits
    slot: int = -1
    computed: int = 0  # tokens that its pages and state cover
    reused: int = 0  # how many of those came from the prefix cache
    decoding: bool = False  # its last token was sampled in this slot
    horizon: int | None = None  # the most tokens that it may have after the next step

    pages: list[int] = field(default_factory=list)
    window_pages: list[int] = field(default_factory=list)
    window_start: int = 0  # the place of the first of those among the sequence's pages
    state: int = -1
    checkpoints: list[int] = field(default_factory=list)  # positions ahead at which the state is to be kept
    last_checkpoint: bytes = b""  # the key of one in the answer, which the next replaces
    _keys: list[bytes] = field(default_factory=list)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def keys(self, page_size: int) -> list[bytes]:
        """For each full page before the last token, a digest of the text up to the page's end."""
        for start in range(len(self._keys) * page_size, len(self.tokens) - page_size, page_size):
            text = b"".join(self._keys[-1:]) + array("i", self.tokens[start : start + page_size]).tobytes()
            self._keys.append(hashlib.blake2b(text, digest_size=16).digest())
        return self._keys
