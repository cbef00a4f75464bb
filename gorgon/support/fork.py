"""Tells an object that a fork has copied it."""

import os

from gorgon.errors import GorgonError


class Owner:
    """The process that made an object. A forked child lacks its threads, and may find its locks held for ever."""

    def __init__(self) -> None:
        self._process = os.getpid()

    @property
    def is_here(self) -> bool:
        return os.getpid() == self._process

    def check(self) -> None:
        """Call this before waiting for one of those threads, or taking one of those locks."""
        if not self.is_here:
            raise GorgonError("the engine's threads did not survive a fork; open an engine in each process")
