"""Keeps libraries' chatter off the terminal, and anything but results off standard output."""

import faulthandler
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout


class _Notices(logging.Handler):
    """Prints each notice once, to the current standard error, which a progress bar replaces."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._seen:
            self._seen.add(message)
            print(f"note: {message}", file=sys.stderr)


@contextmanager
def default_variables(defaults: Mapping[str, str]) -> Iterator[None]:
    """Sets those that the environment lacks, until the block ends."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextmanager
def quiet_console(verbose: bool) -> Iterator[None]:
    """Shows our own notices and, unless `verbose`, nothing that a library logs."""
    ours, notices = logging.getLogger("fullcount"), _Notices()
    with ExitStack() as stack:
        ours.addHandler(notices)
        stack.callback(ours.removeHandler, notices)
        stack.callback(setattr, ours, "propagate", ours.propagate)
        stack.callback(ours.setLevel, ours.level)
        ours.propagate = False
        ours.setLevel(logging.INFO if verbose else logging.WARNING)
        if verbose:
            logging.basicConfig(level=logging.INFO)
        else:
            stack.enter_context(default_variables({"TF_CPP_MIN_LOG_LEVEL": "3"}))
            stack.enter_context(_silenced_libraries())
        yield


@contextmanager
def _silenced_libraries() -> Iterator[None]:
    # Libraries add a handler of their own only if they find none.
    root, nothing = logging.getLogger(), logging.NullHandler()
    root.addHandler(nothing)
    logging.captureWarnings(True)
    try:
        if sys.stderr is not sys.__stderr__:  # A caller is capturing it already.
            yield
            return
        # Native code and worker processes write to descriptor 2 directly.
        with open(os.dup(2), "w", buffering=1, errors="backslashreplace") as terminal:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), 2)
            try:
                faulthandler.enable(terminal)  # Or a native crash would say nothing at all.
                with redirect_stderr(terminal):
                    yield
            finally:
                faulthandler.disable()
                os.dup2(terminal.fileno(), 2)
    finally:
        logging.captureWarnings(False)
        root.removeHandler(nothing)


@contextmanager
def results_only() -> Iterator[None]:
    """Sends what users' modules and their subprocesses print to standard error."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
