"""What shows in a notebook: a run's progress, and a report."""

import html
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fullcount.engine.progress import REFRESH_SECONDS, WATCHED, Task
from fullcount.timers import repeating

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
    tasks = list[Task]()
    shown = ipython.display.display(_bar("Starting"), raw=True, display_id=True)

    def draw() -> None:
        for task in tasks[-1:]:
            shown.update(_bar(task.text, task.completed() / (task.total or 1)), raw=True)

    token = WATCHED.set(tasks)
    try:
        with repeating(draw, REFRESH_SECONDS):
            yield
    finally:
        WATCHED.reset(token)
        shown.update({"text/plain": ""}, raw=True)


def _bar(text: str, share: float = 0.0) -> dict[str, str]:
    return {
        "text/plain": f"{text} {share:.0%}",
        "text/html": f'<progress value="{share:.3f}"></progress> {html.escape(text)}',
    }
