"""A progress bar on standard error, when that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(label: str, total: int, completed: Callable[[], int]) -> Iterator[None]:
    """Shows `completed()` out of `total` until the block ends."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.live import Live
    from rich.markup import escape
    from rich.progress import Progress, TimeElapsedColumn

    bar = Progress(*Progress.get_default_columns()[:-1], TimeElapsedColumn())
    task = bar.add_task(escape(label), total=total)

    def current() -> Progress:
        bar.update(task, completed=completed())
        return bar

    console = Console(file=sys.stderr)
    with Live(get_renderable=current, console=console, transient=True, redirect_stdout=False):
        yield
