"""The `fullcount` command."""

import argparse
import errno
import importlib
import io
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from fullcount import __version__
from fullcount.cli.console import default_variables, quiet_console, results_only
from fullcount.cli.tables import run_table
from fullcount.credentials import redacted
from fullcount.engine.parallelism import tune_own_process, with_room_for_frames
from fullcount.errors import FullDisk, InputError, LedgerError, LockLost, WorkerDied
from fullcount.imports import require_extra
from fullcount.storage.client import NO_ROOM

# Each has `<name>_arguments(parser)` and `<name>_command(args)` in a module of this package.
_COMMANDS = {
    "stats": ("stats", "count the rows of files and describe every column"),
    "init": ("training", "look at data and write a config that trains on it"),
    "check": ("training", "find mistakes in a config, its input and its modules, without a run"),
    "run": ("training", "run the pipeline that a config describes"),
    "predict": ("scoring", "score files with the model that is in use"),
    "serve": ("serving", "answer HTTP requests with the model that is in use"),
    "evaluate": ("monitoring", "judge the model in use on new rows, and measure their drift"),
    "backtest": ("monitoring", "train and judge a config on each of its last periods"),
    "runs": ("history", "list a pipeline's runs"),
    "compare": ("history", "put two runs side by side"),
    "promote": ("history", "put the model of any run to use"),
    "lineage": ("history", "show which files, code and settings made a model"),
    "report": ("history", "write a run's HTML report"),
    "clean": ("history", "remove old runs"),
    "compile": ("compile", "write the pipeline for Airflow or Kubeflow"),
}
# XGBoost's threads spin for milliseconds at each barrier, which on a busy machine is most of the
# training time.
_DEFAULTS = {"GOMP_SPINCOUNT": "3000"}
# These last as long as the process, so a user's script does not get them.
_COMMAND_DEFAULTS = {
    # Arrow 10's default faults in new pages for every batch.
    "ARROW_DEFAULT_MEMORY_POOL": "mimalloc",
    # Or its mimalloc keeps an ended thread's free pages, and fewer workers fit the budget.
    "MIMALLOC_ABANDONED_PAGE_DECOMMIT": "1",
    # Otherwise OpenBLAS's threads spin for a tenth of a second once NumPy or SciPy loads.
    "OPENBLAS_THREAD_TIMEOUT": "4",
    # TFX's own example modules are written for Keras 2.
    "TF_USE_LEGACY_KERAS": "1",
}
# Failures of the machine or of a path, which a traceback would not explain any better.
_USER_ERRNOS = (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST)
_LIMIT_ERRNOS = (*NO_ROOM, errno.EMFILE, errno.ENAMETOOLONG)
_TOO_LARGE = (
    "a result or a scratch file is larger than `ulimit -f` or the file system allows. Raise the "
    "limit, or write elsewhere."
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fullcount", description="From raw tables to a judged, served model."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (home, description) in _COMMANDS.items():
        module = importlib.import_module(f"{__name__}.{home}")
        command = commands.add_parser(name, help=description, description=description)
        command.set_defaults(command=name, work=getattr(module, f"{name}_command"))
        getattr(module, f"{name}_arguments")(command)
        command.add_argument(
            "--verbose", action="store_true", help="show libraries' logs and tracebacks"
        )
    words = sys.argv[1:] if argv is None else argv
    if words and words[0] in commands.choices:
        # Or argparse would refuse an optional INPUT that follows a flag.
        args = commands.choices[words[0]].parse_intermixed_args(words[1:])
    else:
        args = parser.parse_args(words)
    args.owns_process = argv is None
    if args.owns_process:
        tune_own_process()
        # The terminal's encoding may lack some of the data's letters.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
    return exit_status(lambda: args.work(args), args.verbose)


def run_script(build: Callable[[], Any], verbose: bool = False) -> int:
    """Runs the TFX pipeline that `build` returns like `fullcount run`. Gives the exit status."""

    def work() -> None:
        require_extra("tfx", "A TFX pipeline")
        with results_only():
            from fullcount.components.local import run_local

            summary = run_local(build())
        if summary is not None:
            print(run_table(summary))

    return exit_status(work, verbose, is_command=False)


def exit_status(work: Callable[[], None], verbose: bool, is_command: bool = True) -> int:
    """Does the work on a quiet console, and turns expected failures into a short message."""
    try:
        with (
            default_variables(_DEFAULTS | (_COMMAND_DEFAULTS if is_command else {})),
            quiet_console(verbose),
        ):
            with_room_for_frames(work)
    except KeyboardInterrupt:
        hint = "An interrupted run continues when it is started again."
        print(f"fullcount: interrupted. {hint}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (InputError, LedgerError, LockLost, WorkerDied, FullDisk, OSError) as error:
        number = getattr(error, "errno", None)
        if verbose or (isinstance(error, OSError) and number not in _USER_ERRNOS + _LIMIT_ERRNOS):
            print(redacted(traceback.format_exc()), end="", file=sys.stderr)
        message = _TOO_LARGE if number == errno.EFBIG else redacted(str(error))
        print(f"fullcount: {message}", file=sys.stderr)
        return 2 if isinstance(error, InputError) or number in _USER_ERRNOS else 1
    return 0
