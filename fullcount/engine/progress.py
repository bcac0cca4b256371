"""A progress bar on standard error, when that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(
    label: str, total: int, completed: Callable[[], int], detail: Callable[[], str] | None = None
) -> Iterator[None]:
    """Shows `completed()` out of `total`, and `detail()`, until the block ends."""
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
        text = f"{label}: {detail()}" if detail else label
        bar.update(task, completed=completed(), description=escape(text))
        return bar

    console = Console(file=sys.stderr)
    with Live(get_renderable=current, console=console, transient=True, redirect_stdout=False):
        yield
