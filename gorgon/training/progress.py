"""A stage's time budget, shown as a bar on a terminal and as occasional lines in a log."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

LOG_SECONDS = 20.0


def say(message: str) -> None:
    Console(stderr=True).print(message, markup=False, highlight=False, soft_wrap=True)


class Stage:
    def __init__(self, name: str, budget: float, spent: float) -> None:
        self.name, self.budget = name, budget
        self._start = time.monotonic() - spent
        self._logged = -LOG_SECONDS
        console = Console(stderr=True)
        columns = TextColumn(name), BarColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=1)
        self._task = self._bar.add_task("", total=budget, completed=int(spent))

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    @property
    def spent(self) -> float:
        return time.monotonic() - self._start

    def show(self, status: str) -> None:
        text = f"{self.spent:.0f}/{self.budget:.0f} s, {status}"
        self._bar.update(self._task, completed=self.spent, description=text)
        if self._bar.disable and self.spent - self._logged >= LOG_SECONDS:
            self._logged = self.spent
            say(f"{self.name}: {text}")
