"""Loads the libraries of later steps while the first ones do their work."""

import gc
import importlib
import sys
import threading
from collections.abc import Collection
from contextlib import suppress

from fullcount.engine.processes import POOL
from fullcount.pipeline.config import Config

_STEP_MODULES = {
    "StatisticsGen": ["fullcount.pipeline.steps.statistics"],
    "Transform": ["fullcount.pipeline.steps.transform"],
    "Trainer": ["fullcount.model.training.trainer", "fullcount.evaluation.eval_predictions"],
}
_CLOSING_MODULES = ("fullcount.report.page", "fullcount.pipeline.mlmd")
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
    """Loads TensorFlow on a thread. A run without it loads the rest during a large job."""

    def __init__(self, config: Config, steps: Collection[str]) -> None:
        self._is_wanted = config.has_graph and "Transform" in steps
        self._shared = [*_SHARED, *["apache_beam"] * config.needs_beam]
        self._thread = threading.Thread(target=_load, name="fullcount-preload")
        if not config.has_graph:
            POOL.later_imports = [name for step in steps for name in _STEP_MODULES.get(step, ())]
            POOL.later_imports += _CLOSING_MODULES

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
