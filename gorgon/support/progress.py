"""Reports the slow stages of a first load."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def stage(title: str) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the share done. A terminal gets a bar; anything else, one line on stderr."""
    if not sys.stderr.isatty():
        print(f"{title}...", file=sys.stderr, flush=True)
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(finished_text="✓"), TextColumn("{task.description}", markup=False), BarColumn()
    with Progress(*columns, TimeElapsedColumn(), console=Console(stderr=True), redirect_stdout=False) as display:
        task = display.add_task(title, total=1.0)
        yield lambda done: display.update(task, completed=done)
        display.update(task, completed=1.0)
