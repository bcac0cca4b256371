"""What shows in a notebook: a run's progress, and a report."""

import html
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fullcount.engine.progress import WATCHED, Task

_REFRESH_SECONDS = 0.3
_FRAME_STYLE = "width: 100%; height: 44rem; border: 0"


def framed(page: str) -> str:
    """In a frame of its own, the page's styles and scripts cannot reach the notebook."""
    settings = f'title="Report" sandbox="allow-scripts" style="{_FRAME_STYLE}"'
    return f'<iframe {settings} srcdoc="{html.escape(page)}"></iframe>'


@contextmanager
def notebook_progress() -> Iterator[None]:
    """Shows one bar for whatever is running, and removes it at the end."""
    ipython = sys.modules.get("IPython")
    if not (ipython and hasattr(ipython.get_ipython(), "kernel")):
        yield
        return
    tasks, is_over = list[Task](), threading.Event()
    shown = ipython.display.display(_bar("Starting"), raw=True, display_id=True)

    def refresh() -> None:
        while not is_over.wait(_REFRESH_SECONDS):
            for task in tasks[-1:]:
                shown.update(_bar(task.text, task.completed() / (task.total or 1)), raw=True)

    token, thread = WATCHED.set(tasks), threading.Thread(target=refresh, daemon=True)
    thread.start()
    try:
        yield
    finally:
        WATCHED.reset(token)
        is_over.set()
        thread.join()
        shown.update({"text/plain": ""}, raw=True)


def _bar(text: str, share: float = 0.0) -> dict[str, str]:
    return {
        "text/plain": f"{text} {share:.0%}",
        "text/html": f'<progress value="{share:.3f}"></progress> {html.escape(text)}',
    }
