"""A text being computed, and the numbers of the blocks that it holds."""

import hashlib
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field

from gorgon.runtime.images.base import EncodedImage, PromptImage

NONE = -1  # in place of a slot or a block
_KEY_BYTES = 16  # enough that two prefixes never collide in practice


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    images: tuple[PromptImage, ...] = ()  # in the order of the prompt
    shares_prefix: bool = True  # it reads and feeds the prefix cache
    chunk_limit: int | None = None  # the most rows in one step; set only if every row needs logits
    slot: int = NONE  # while it is running
    computed: int = 0  # the tokens that its pages and its recurrent state cover
    reused: int = 0  # how many of those came from the prefix cache
    drafted: int = 0  # the tokens that a draft model has read, whose K/V lie in the same pages
    decoding: bool = False  # its prefill is over: its last token was sampled in this slot
    horizon: int | None = None  # the most tokens that it may have after the next step
    reached: int = 0  # the most tokens that it had computed, or found cached, before its present slot
    protected_until: int = 0  # the last step in which no other request may displace it

    encoded: Mapping[bytes, EncodedImage] = field(default_factory=dict)  # the loop's images, by digest
    whole_runs: list[range] = field(default_factory=list)  # of rows that see each other, and so run in one step
    primed: int = 0  # the end of the last such run that it has primed

    pages: list[int] = field(default_factory=list)  # its block table
    window_pages: list[int] = field(default_factory=list)  # the same for sliding-window layers, from `window_start`
    window_start: int = 0  # the number of pages that have left the window
    state: int = NONE  # its block of recurrent state
    snapshots: list[int] = field(default_factory=list)  # the positions ahead at which that state is to be cached
    answer_snapshot: bytes = b""  # the key of the latest snapshot within the answer, which the next one replaces
    _keys: list[bytes] = field(default_factory=list)

    @property
    def pending(self) -> int:
        """The number of tokens that have yet to run."""
        return len(self.tokens) - self.computed

    @property
    def run_to_prime(self) -> range | None:
        """The next whole run, if every row needs logits, for which a step may have no room.

        Such a run first takes a step without logits, which only stores its K/V. It then runs again in any chunks.
        """
        return next((run for run in self.whole_runs if run.stop > self.primed), None) if self.chunk_limit else None

    @property
    def priming(self) -> bool:
        """Whether its next step primes a run."""
        run = self.run_to_prime
        return run is not None and run.start == self.computed

    @property
    def chunk_end(self) -> int:
        """The position that its next chunk may not pass."""
        ends = [len(self.tokens), *self.snapshots[:1]]
        if missing := self.missing_rows():
            image, row = missing
            ends.append(int(image.positions[row]))
        if run := self.run_to_prime:
            ends.append(run.stop if self.priming else run.start)
        return min(ends)

    def missing_rows(self) -> tuple[PromptImage, int] | None:
        """Returns the next image with rows that have to run and are not encoded, and the first of those rows."""
        for image in self.images:
            rows = image.rows_between(self.computed, len(self.tokens))
            encoded = self.encoded.get(image.digest)
            if rows and not (encoded and encoded.first_row <= rows.start):
                return image, rows.start
        return None

    def keys(self, page_size: int) -> list[bytes]:
        """Returns the prefix cache's key for each full page before the last token, which always has to run.

        A key is the hash of the previous key, the page's tokens and its images, so it stands for all up to there.
        """
        if not self.shares_prefix:
            return []
        for start in range(len(self._keys) * page_size, len(self.tokens) - page_size, page_size):
            previous = self._keys[-1] if self._keys else b""
            page = array("i", self.tokens[start : start + page_size]).tobytes()
            key = hashlib.blake2b(previous + page, digest_size=_KEY_BYTES)
            for image in self.images:
                if rows := image.rows_between(start, start + page_size):
                    key.update(image.digest + image.positions[rows.start : rows.stop].tobytes())
            self._keys.append(key.digest())
        return self._keys
