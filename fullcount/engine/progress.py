"""Shows how far a long piece of work has come."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from contextvars import ContextVar
from typing import NamedTuple

from fullcount.timers import repeating

REFRESH_SECONDS = 0.25
_BAR = "{desc} |{bar}| {percentage:3.0f}% {elapsed}"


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
    from tqdm import tqdm
    from tqdm.contrib import DummyTqdmFile

    class AboveBar(DummyTqdmFile):
        def isatty(self) -> bool:
            return False  # Work inside this task draws no second bar.

    def draw() -> None:
        bar.n = min(task.completed(), task.total)
        bar.set_description_str(task.text)

    bar = tqdm(desc=task.text, total=task.total, leave=False, dynamic_ncols=True, bar_format=_BAR)
    with bar, redirect_stderr(AboveBar(sys.stderr)), repeating(draw, REFRESH_SECONDS):
        yield
