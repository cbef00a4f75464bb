"""Hands out numbered units of memory, and remembers what released ones hold until their room is needed."""

from collections.abc import Sequence


class Pool:
    def __init__(self, size: int, idle_limit: int) -> None:
        """At most `idle_limit` unused units, or the most that were released at once, are remembered."""
        self.size, self._idle_limit = size, idle_limit
        self._touched = 0  # units from here on have never been used, so their memory is not committed
        self._free: list[int] = []
        self._users: dict[int, int] = {}
        self._idle: dict[int, None] = {}  # least recently used first
        self._units: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def cached(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.size - self.used

    def __contains__(self, key: bytes) -> bool:
        return key in self._units

    def take(self) -> int:
        if not self._free and self._touched < self.size:
            self._free.append(self._touched)
            self._touched += 1
        if not self._free:
            self._evict(next(iter(self._idle)))
        unit = self._free.pop()
        self._users[unit] = 1
        return unit

    def share(self, key: bytes) -> int:
        unit = self._units[key]
        self._idle.pop(unit, None)
        self._users[unit] = self._users.get(unit, 0) + 1
        return unit

    def remember(self, unit: int, key: bytes) -> None:
        """The unit's content is final from now on."""
        if key not in self._units:
            self._units[key], self._keys[unit] = unit, key

    def forget(self, key: bytes) -> None:
        if (unit := self._units.get(key, -1)) in self._idle:
            self._evict(unit)

    def release(self, units: Sequence[int]) -> None:
        for unit in reversed(units):  # so that a text is evicted from its end
            self._users[unit] -= 1
            if not self._users[unit]:
                del self._users[unit]
                if unit in self._keys:
                    self._idle[unit] = None
                else:
                    self._free.append(unit)
        self._idle_limit = max(self._idle_limit, len(units))
        while len(self._idle) > self._idle_limit:
            self._evict(next(iter(self._idle)))

    def _evict(self, unit: int) -> None:
        del self._idle[unit], self._units[self._keys.pop(unit)]
        self._free.append(unit)
