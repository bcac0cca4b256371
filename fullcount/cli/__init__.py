"""The `fullcount` command."""

import argparse
import errno
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from fullcount import __version__
from fullcount.cli import predict, run, stats
from fullcount.cli.console import quiet_console
from fullcount.errors import InputError, LedgerError

_COMMANDS = {
    "stats": (stats, "count the rows of files and describe every column"),
    "run": (run, "run the pipeline that a config describes"),
    "predict": (predict, "score files with the last model that a config trained"),
}
# Failures of the machine or of a path, which a traceback would not explain any better.
_USER_ERRNOS = (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fullcount", description="TFX pipelines that count every row."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module, description) in _COMMANDS.items():
        command = commands.add_parser(name, help=description, description=description)
        module.add_arguments(command)
        command.add_argument(
            "--verbose", action="store_true", help="show libraries' logs and tracebacks"
        )
    args = parser.parse_args(argv)
    return _exit_status(lambda: _COMMANDS[args.command][0].run(args), args.verbose)


def run_script(build: Callable[[], Any], verbose: bool = False) -> int:
    """Runs the TFX pipeline that `build` returns like `fullcount run`. Gives the exit status."""
    return _exit_status(lambda: run.run_and_report(build, as_json=False), verbose)


def _exit_status(work: Callable[[], None], verbose: bool = False) -> int:
    """Does the work on a quiet console, and turns expected failures into a short message."""
    try:
        with quiet_console(verbose):
            work()
    except KeyboardInterrupt:
        print("fullcount: interrupted.", file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (InputError, LedgerError, OSError) as error:
        number = getattr(error, "errno", None)
        if verbose or (isinstance(error, OSError) and number not in (*_USER_ERRNOS, errno.ENOSPC)):
            traceback.print_exc()
        print(f"fullcount: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) or number in _USER_ERRNOS else 1
    return 0
