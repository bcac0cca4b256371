"""Repeats an action in the background, such as renewing a lease or drawing a progress bar."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from fullcount.errors import InputError


@contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Has another thread call `action` every so many `seconds`, until the block ends."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            with suppress(InputError, OSError):  # A failed write may succeed the next time.
                action()

    (thread := threading.Thread(target=repeat, name="fullcount-timer", daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
