"""Loads TensorFlow on another thread, while the steps before Transform do their work."""

import gc
import importlib
import sys
import threading
from contextlib import suppress

_TARGET = "fullcount.tensorflow.transform.fitting"
# Two threads that import one package can deadlock. These are all that both sides import.
_SHARED = (
    "fullcount.pipeline.steps.examples",
    "fullcount.pipeline.steps.statistics",
    "pandas",
    "scipy.linalg",
)
# A worker waits this long for the GIL after each kernel, while an import holds it.
_SWITCH_SECONDS = 0.0002


class Preloader:
    """Only for the `fullcount` command, since it tunes the interpreter while it loads."""

    def __init__(self, is_wanted: bool, with_beam: bool) -> None:
        self._is_wanted, self._shared = is_wanted, [*_SHARED, *["apache_beam"] * with_beam]
        self._thread = threading.Thread(target=_load, name="fullcount-preload")

    def start(self) -> None:
        if self._is_wanted and _TARGET not in sys.modules:
            for name in self._shared:
                importlib.import_module(name)
            self._thread.start()
        self._is_wanted = False

    def close(self) -> None:
        """Waits for a load that has started. None starts afterwards."""
        self._is_wanted = False
        if self._thread.is_alive():
            self._thread.join()


def _load() -> None:
    interval = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    with suppress(Exception):  # Transform imports it again, and reports the failure.
        importlib.import_module(_TARGET)
    sys.setswitchinterval(interval)
    gc.freeze()  # Later collections need not scan what the imports made.
