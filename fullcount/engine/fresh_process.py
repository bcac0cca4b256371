"""Calls a function in a new Python process, and hands back its result or its failure."""

import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fullcount.engine.storage import work_area
from fullcount.errors import InputError, LedgerError, WorkerDied


def call_in_fresh_process(function: Callable[[], Any], environment: Mapping[str, str]) -> Any:
    """Unlike `multiprocessing`, this does not run the caller's script a second time.

    The process ends when this one does, however that happens.
    """
    import cloudpickle

    with work_area(None, "fullcount") as folder:
        with (folder / "call").open("wb") as file:
            pickle.dump(sys.path, file)
            cloudpickle.dump(function, file)
        command = [sys.executable, "-m", __name__, str(folder)]
        home = str(Path(__file__).parents[2])  # Where `fullcount` is, even if it is not installed.
        path = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), home]))
        variables = {**environment, "PYTHONPATH": path}
        pipes = {"stdin": subprocess.PIPE, "stdout": _standard_output()}
        with subprocess.Popen(command, env=variables, **pipes) as child:  # type: ignore[call-overload]
            status = child.wait()
        if not (folder / "outcome").exists():
            raise WorkerDied(
                f"A worker process died with status {status}. If the system ran out of memory, "
                "lower `memory` or `workers`. --verbose shows the worker's logs."
            )
        result, error = pickle.loads((folder / "outcome").read_bytes())
    if error is not None:
        raise error
    return result


def _standard_output() -> int | None:
    """Where `print` goes now, which a caller may have redirected."""
    try:
        return sys.stdout.fileno()
    except (OSError, ValueError):
        return None


def _exit_with_parent() -> None:
    """Only the parent holds the other end of standard input, and it never writes to it."""
    os.read(0, 1)
    os._exit(1)


def _serve(folder: Path) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with (folder / "call").open("rb") as file:
        sys.path[:] = pickle.load(file)
        function = pickle.load(file)
    outcome: tuple[Any, Exception | None]
    try:
        outcome = function(), None
    except (InputError, LedgerError, OSError) as error:
        outcome = None, error
    except Exception:  # Others may not survive pickling, and would lose their traceback.
        outcome = None, RuntimeError(f"A worker process failed:\n{traceback.format_exc()}")
    (folder / "outcome").write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
