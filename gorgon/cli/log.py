"""Shows the library's log on stderr: as lines, and on a terminal with a bar for each long task."""

import logging
import sys

from gorgon.support.progress import Task


def show_log() -> None:
    logger = logging.getLogger("gorgon")
    logger.addHandler(_Handler())
    logger.setLevel(logging.INFO)
    logger.propagate = False  # a dependency may configure the root logger, which would repeat every line
    logging.getLogger("gorgon.progress").setLevel(logging.DEBUG)  # the level of a bar's updates


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._on_terminal = sys.stderr.isatty()
        self._bars: dict[Task, _Bar] = {}

    def emit(self, record: logging.LogRecord) -> None:
        task = getattr(record, "task", None)
        if task and self._on_terminal:
            self._draw(task)
        elif record.levelno >= logging.INFO:
            line = self.format(record)
            if record.levelno >= logging.WARNING and not task:
                line = f"{getattr(record, 'label', 'note')}: {line}"
            # A bar replaces sys.stderr while it runs, in order to keep other lines above itself.
            print(line, file=sys.stderr, flush=True)

    def _draw(self, task: Task) -> None:
        if task not in self._bars:
            self._bars[task] = _Bar(task)
        self._bars[task].update()
        if not task.running:
            self._bars.pop(task).stop()


class _Bar:
    def __init__(self, task: Task) -> None:
        # rich is slow to import, and a cached start draws no bar.
        from rich.console import Console
        from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        console = Console(stderr=True)
        title = TextColumn("{task.description}", markup=False)
        if task.status is None:
            columns = SpinnerColumn(finished_text="✓"), title, BarColumn(), TimeElapsedColumn()
            self._display = Progress(*columns, console=console, redirect_stdout=False)
        else:
            status = TextColumn("{task.fields[status]}", markup=False)
            self._display = Progress(title, BarColumn(), status, console=console, refresh_per_second=1)
        self._task = task
        self._row = self._display.add_task(task.title, total=1.0, status=task.status)
        self._display.start()

    def update(self) -> None:
        self._display.update(self._row, completed=self._task.done, status=self._task.status)

    def stop(self) -> None:
        self._display.stop()
