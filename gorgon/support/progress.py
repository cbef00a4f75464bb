"""Reports long work through the `gorgon.progress` logger. Each record has the `Task` as its attribute `task`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_logger = logging.getLogger("gorgon.progress")


@dataclass(eq=False)
class Task:
    """A piece of work as it stands, from which a handler can draw a bar."""

    title: str
    status: str | None = None  # text to show in place of the elapsed time
    done: float = 0.0  # from 0 to 1
    running: bool = True

    def log(self, level: int, message: str, *arguments: object) -> None:
        _logger.log(level, message, *arguments, extra={"task": self}, stacklevel=2)

    def advance(self, done: float) -> None:
        self.done = done
        self.log(logging.DEBUG, "%s: %.0f%%", self.title, 100 * done)

    def end(self) -> None:
        self.running = False
        self.log(logging.DEBUG, "%s: ended", self.title)


@contextmanager
def stage(title: str) -> Iterator[Callable[[float], None]]:
    """Reports a slow stage, such as a first load's compilation. Yields a function that takes the share done."""
    task = Task(title)
    # Python shows nothing below a warning until logging is configured, and a silent minute looks like a hang.
    task.log(logging.WARNING, "%s...", title)
    try:
        yield task.advance
        task.advance(1.0)
    finally:
        task.end()
