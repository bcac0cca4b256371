"""Shows how far a long piece of work has come."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Task(NamedTuple):
    label: str
    total: int
    completed: Callable[[], int]
    detail: Callable[[], str] | None

    @property
    def text(self) -> str:
        return f"{self.label}: {self.detail()}" if self.detail else self.label


# A caller that draws progress by itself sets a list, which then holds the tasks that are running.
WATCHED: ContextVar[list[Task] | None] = ContextVar("watched", default=None)


@contextmanager
def progress_bar(
    label: str, total: int, completed: Callable[[], int], detail: Callable[[], str] | None = None
) -> Iterator[None]:
    """Shows `completed()` out of `total`, and `detail()`, until the block ends."""
    task = Task(label, total, completed, detail)
    if (watched := WATCHED.get()) is not None:
        watched.append(task)
        try:
            yield
        finally:
            watched.remove(task)
    elif sys.stderr.isatty():
        with _on_terminal(task):
            yield
    else:
        yield


@contextmanager
def _on_terminal(task: Task) -> Iterator[None]:
    from rich.console import Console
    from rich.live import Live
    from rich.markup import escape
    from rich.progress import Progress, TimeElapsedColumn

    bar = Progress(*Progress.get_default_columns()[:-1], TimeElapsedColumn())
    row = bar.add_task(escape(task.label), total=task.total)

    def current() -> Progress:
        bar.update(row, completed=task.completed(), description=escape(task.text))
        return bar

    console = Console(file=sys.stderr)
    with Live(get_renderable=current, console=console, transient=True, redirect_stdout=False):
        yield
