"""A progress bar on standard error, when that is a terminal."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_POLL_SECONDS = 0.2


@contextmanager
def progress_bar(label: str, total: int, completed: Callable[[], int]) -> Iterator[None]:
    """Shows `completed()` out of `total` until the block ends."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns()[:-1], TimeElapsedColumn())
    console = Console(file=sys.stderr)
    finished = threading.Event()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(label), total=total)

        def follow() -> None:
            while not finished.wait(_POLL_SECONDS):
                bar.update(task, completed=completed())

        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        try:
            yield
        finally:
            finished.set()
            follower.join()
