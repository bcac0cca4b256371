"""The `fullcount` command."""

import argparse
import errno
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from fullcount import __version__
from fullcount.cli.console import default_variables, quiet_console, results_only
from fullcount.cli.tables import run_table
from fullcount.engine.parallelism import collect_garbage_seldom
from fullcount.errors import FullDisk, InputError, LedgerError, LockLost, WorkerDied

# Each is a module of this package, with `add_arguments(parser)` and `run(args)`.
_COMMANDS = {
    "stats": "count the rows of files and describe every column",
    "init": "look at data and write a config that trains on it",
    "check": "find mistakes in a config, its input and its modules, without running it",
    "run": "run the pipeline that a config describes",
    "predict": "score files with the model that is in use",
    "serve": "answer HTTP requests with the model that is in use",
    "runs": "list a pipeline's runs",
    "compare": "put two runs side by side",
    "promote": "put the model of any run to use",
    "lineage": "show which files, code and settings made a model",
    "report": "write a run's HTML report",
    "clean": "remove old runs",
    "compile": "write the pipeline for Airflow or Kubeflow",
}
# XGBoost's threads spin for milliseconds at each barrier, which on a busy machine is most of the
# training time.
_DEFAULTS = {"GOMP_SPINCOUNT": "3000"}
# These last as long as the process, so a user's script does not get them.
_OWN_DEFAULTS = {
    # Arrow 10's default faults in new pages for every batch.
    "ARROW_DEFAULT_MEMORY_POOL": "mimalloc",
    # TFX's own example modules are written for Keras 2.
    "TF_USE_LEGACY_KERAS": "1",
}
# Failures of the machine or of a path, which a traceback would not explain any better.
_USER_ERRNOS = (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST)
_LIMIT_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENAMETOOLONG)
_SLIM = (
    "this needs the package {!r}, which a slim install lacks. Install fullcount with all its "
    "dependencies."
)
_TOO_LARGE = (
    "a result or a scratch file is larger than `ulimit -f` or the file system allows. Raise the "
    "limit, or write elsewhere."
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fullcount", description="TFX pipelines that count every row."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, description in _COMMANDS.items():
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=description, description=description)
        command.set_defaults(work=module.run)
        module.add_arguments(command)
        command.add_argument(
            "--verbose", action="store_true", help="show libraries' logs and tracebacks"
        )
    args = parser.parse_args(argv)
    if argv is None:
        collect_garbage_seldom()
    return _exit_status(lambda: args.work(args), args.verbose)


def run_script(build: Callable[[], Any], verbose: bool = False) -> int:
    """Runs the TFX pipeline that `build` returns like `fullcount run`. Gives the exit status."""

    def work() -> None:
        with results_only():
            from fullcount.components.local import run_local

            summary = run_local(build())
        if summary is not None:
            print(run_table(summary))

    return _exit_status(work, verbose, own_process=False)


def _exit_status(work: Callable[[], None], verbose: bool, own_process: bool = True) -> int:
    """Does the work on a quiet console, and turns expected failures into a short message."""
    try:
        with (
            default_variables(_DEFAULTS | (_OWN_DEFAULTS if own_process else {})),
            quiet_console(verbose),
        ):
            work()
    except KeyboardInterrupt:
        hint = "An interrupted run continues when it is started again."
        print(f"fullcount: interrupted. {hint}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except ModuleNotFoundError as error:
        if verbose or importlib.util.find_spec("tfx"):
            raise
        print(f"fullcount: {_SLIM.format(error.name)}", file=sys.stderr)
        return 2
    except (InputError, LedgerError, LockLost, WorkerDied, FullDisk, OSError) as error:
        number = getattr(error, "errno", None)
        if verbose or (isinstance(error, OSError) and number not in _USER_ERRNOS + _LIMIT_ERRNOS):
            traceback.print_exc()
        print(f"fullcount: {_TOO_LARGE if number == errno.EFBIG else error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) or number in _USER_ERRNOS else 1
    return 0
