"""Shows the library's log on stderr: as lines, and each long task as a bar, or as a few lines without a terminal."""

import logging
import sys
from dataclasses import dataclass

from gorgon.cli.output import tell
from gorgon.support.progress import Task

# Without a terminal, a task gets a line for each quarter that takes noticeable time, and more if it is very slow.
_LINE_SHARE = 0.25
_LEAST_LINE_SECONDS = 1.0
_MOST_LINE_SECONDS = 30.0


def show_log() -> None:
    logger = logging.getLogger("gorgon")
    logger.addHandler(_Handler())
    logger.setLevel(logging.INFO)
    logger.propagate = False  # a dependency may configure the root logger, which would repeat every line
    logging.getLogger("gorgon.progress").setLevel(logging.DEBUG)  # the level of a bar's updates


@dataclass(frozen=True)
class _Line:
    """When a task's progress was last written, and how far it was."""

    time: float
    done: float


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._on_terminal = sys.stderr.isatty()
        self._bars: dict[Task, _Bar] = {}
        self._lines: dict[Task, _Line] = {}

    def emit(self, record: logging.LogRecord) -> None:
        task = getattr(record, "task", None)
        if task and self._on_terminal:
            self._draw(task)
            return
        if task and task.status is None:  # one with a status writes its own lines
            self._tell(task, record.created)
        if record.levelno >= logging.INFO:
            line = self.format(record)
            if record.levelno >= logging.WARNING and not task:
                line = f"{getattr(record, 'label', 'note')}: {line}"
            # A bar replaces sys.stderr while it runs, in order to keep other lines above itself.
            tell(line)

    def _tell(self, task: Task, now: float) -> None:
        last = self._lines.setdefault(task, _Line(now, 0.0))
        waited = now - last.time
        gained = task.done - last.done
        is_due = waited >= (_LEAST_LINE_SECONDS if gained >= _LINE_SHARE else _MOST_LINE_SECONDS)
        ends_earlier_lines = task.done == 1 and last.done > 0
        if gained > 0 and (is_due or ends_earlier_lines):
            print(f"{task.title}: {int(100 * task.done)}%", file=sys.stderr, flush=True)
            self._lines[task] = _Line(now, task.done)
        if not task.running:
            del self._lines[task]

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
