"""A pool of fixed-size blocks of memory, as in PagedAttention, with reference counts and a prefix cache.

A block is a K/V page or a recurrent state. The pool hands out only their numbers; the library holds their memory.
"""

from collections import OrderedDict
from collections.abc import Sequence


class BlockPool:
    """A block whose content has a key stays cached after its last user. The least recently used is evicted first."""

    def __init__(self, size: int, cache_limit: int, side_blocks: int = 0) -> None:
        """At most `cache_limit` unused blocks stay cached, or the most that were ever released at once.

        After `widen_cache`, `side_blocks` more do.
        """
        self.size = size
        self.cache_limit = cache_limit
        self._side_blocks = side_blocks
        self._extra_cached = 0
        self.drafted: set[int] = set()  # the pages that are full of a draft model's K/V too
        self.touched = 0  # blocks from here on have never been used, so their memory is not committed
        self._free: list[int] = []
        self._references: dict[int, int] = {}  # of the blocks in use
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and unused, least recently used first
        self._block_of_key: dict[bytes, int] = {}
        self._key_of_block: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._references)

    @property
    def cached(self) -> int:
        """The number of unused blocks that the prefix cache keeps."""
        return len(self._evictable)

    @property
    def available(self) -> int:
        """The number of blocks that can be allocated, if need be by evicting cached ones."""
        return self.size - self.used

    def __contains__(self, key: bytes) -> bool:
        return key in self._block_of_key

    def allocate(self) -> int:
        """Returns a block with one reference. One must be `available`."""
        if not self._free and self.touched < self.size:
            self._free.append(self.touched)
            self.touched += 1
        if not self._free:
            self._evict_oldest()
        block = self._free.pop()
        self._references[block] = 1
        self.drafted.discard(block)
        return block

    def share(self, key: bytes) -> int:
        """Returns the cached block of that key, with one more reference."""
        block = self._block_of_key[key]
        self._evictable.pop(block, None)
        self._references[block] = self._references.get(block, 0) + 1
        return block

    def cache(self, block: int, key: bytes) -> None:
        """Enters the block in the prefix cache, unless another has that key. Its content must not change again."""
        if key not in self._block_of_key:
            self._block_of_key[key] = block
            self._key_of_block[block] = key

    def evict(self, key: bytes) -> None:
        """Frees the block of that key, if there is one and it is unused."""
        block = self._block_of_key.get(key)
        if block is not None and block in self._evictable:
            self._evict(block)

    def widen_cache(self) -> None:
        """Lets the cache keep a side request too, from now on."""
        self._extra_cached = self._side_blocks

    def release(self, blocks: Sequence[int], evict_first: bool = False) -> None:
        """Drops one reference to each block. With `evict_first`, they push no other block out of the cache."""
        for block in reversed(blocks):  # so that a text is evicted from its end
            self._references[block] -= 1
            if self._references[block]:
                continue
            del self._references[block]
            if block in self._key_of_block:
                self._evictable[block] = None
                self._evictable.move_to_end(block, last=not evict_first)
            else:
                self._free.append(block)
        self.cache_limit = max(self.cache_limit, len(blocks))
        while len(self._evictable) > self.cache_limit + self._extra_cached:
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        self._evict(next(iter(self._evictable)))

    def _evict(self, block: int) -> None:
        key = self._key_of_block.pop(block)
        del self._block_of_key[key]
        del self._evictable[block]
        self._free.append(block)
