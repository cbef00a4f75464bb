"""Hands out K/V pages, and remembers full ones so that a later prompt with the same start can share them."""

from collections.abc import Sequence
from itertools import count
from typing import TypeAlias

Key: TypeAlias = tuple[int, tuple[int, ...]]  # the serial number of the text before a page, and the page's tokens
START = 0


class PagePool:
    def __init__(self, pages: int, page_size: int, idle_limit: int) -> None:
        """At most `idle_limit` unused pages, or the longest sequence's if that is more, are remembered."""
        self.page_size, self._idle_limit = page_size, idle_limit
        self._free = list(reversed(range(pages)))  # a stack, so that untouched memory stays untouched
        self._users: dict[int, int] = {}
        self._idle: dict[int, None] = {}  # least recently used first
        self._index: dict[Key, tuple[int, int]] = {}  # page, and the serial number of the text up to its end
        self._keys: dict[int, Key] = {}
        self._serials = count(START + 1)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def take(self) -> int:
        if not self._free:
            self._evict()
        page = self._free.pop()
        self._users[page] = 1
        return page

    def share(self, tokens: Sequence[int]) -> tuple[list[int], int]:
        """Takes the remembered pages that `tokens` start with. Also returns the serial number of their text."""
        pages, serial = [], START
        for start in range(0, len(tokens) - self.page_size + 1, self.page_size):
            if not (found := self._index.get((serial, tuple(tokens[start : start + self.page_size])))):
                break
            page, serial = found
            self._idle.pop(page, None)
            self._users[page] = self._users.get(page, 0) + 1
            pages.append(page)
        return pages, serial

    def remember(self, page: int, serial: int, tokens: Sequence[int]) -> int:
        """Records a page that has just filled, after the text `serial`. Returns the serial number that includes it."""
        key = (serial, tuple(tokens))
        if key not in self._index:
            self._index[key], self._keys[page] = (page, next(self._serials)), key
        return self._index[key][1]

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a text is evicted from its end
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._free.append(page)
        self._idle_limit = max(self._idle_limit, len(pages))
        while len(self._idle) > self._idle_limit:
            self._evict()

    def _evict(self) -> None:
        page = next(iter(self._idle))
        del self._idle[page], self._index[self._keys.pop(page)]
        self._free.append(page)
