"""The `serve` command."""

import argparse
import os
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from fullcount.cli import exit_status, flags
from fullcount.data.related.settings import fixed_length, paths_of
from fullcount.engine.parallelism import tune_own_process, usable_cores
from fullcount.errors import InputError, refuse
from fullcount.storage.paths import location_of


def serve_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser, or_folder=True)
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    parser.add_argument("--port", type=int, default=8080, help="default: 8080; 0 takes a free one")
    about = "a proxy checks who calls, so need no token and accept any Host and Origin"
    parser.add_argument("--behind-proxy", action="store_true", help=about)
    about = "processes, or auto for one on each core (default: 1)"
    parser.add_argument("--workers", dest="processes", default="1", metavar="N", help=about)
    flags.add_tables(parser)
    about = "how old a moment may be, before a table's newest event (default: the longest window)"
    parser.add_argument("--history", metavar="LENGTH", help=about)
    limit = partial(parser.add_argument, type=int, metavar="N")
    limit("--max-rows", default=50_000, help="in a request (default: 50,000)")
    limit("--max-bytes", default=16 * 2**20, help="in a request's body (default: 16 MiB)")
    limit("--max-seconds", type=float, default=10, help="of a request's work (default: 10)")
    limit("--max-reply-bytes", default=64 * 2**20, help="in a reply (default: 64 MiB)")


def serve_command(args: argparse.Namespace) -> None:
    limits = {key: value for key, value in vars(args).items() if key.startswith("max_")}
    refuse("", (f"--{k.replace('_', '-')} must be over 0." for k in limits if not limits[k] > 0))
    if args.history is not None and not fixed_length(args.history):
        raise InputError("--history must be `all`, or a duration in s, min, h, d or w, as 30d.")
    if not args.host:
        raise InputError("--host cannot be empty.")
    if not (args.processes == "auto" or args.processes.isdecimal()):
        raise InputError(f"--workers must be a whole number or 'auto', not {args.processes!r}.")
    processes = (0 if args.processes == "auto" else int(args.processes)) or usable_cores()

    from fullcount.server.access import Access
    from fullcount.server.listener import bound, resolved
    from fullcount.server.workers import supervise

    family, address = resolved(args.host, args.port)
    access = Access.of(args.host, address[0], args.behind_proxy)
    with bound(family, address) as listener:
        host = f"[{args.host}]" if ":" in args.host else args.host
        announce = partial(print, f"http://{host}:{listener.getsockname()[1]}", flush=True)
        if processes == 1:
            return _serve(args, access, listener, announce)
        os.dup2(sys.stderr.fileno(), 2)  # The workers silence their own libraries.
        if status := supervise(partial(_worker, args, access), listener, processes, announce):
            sys.exit(status)  # The worker has said why.


def _worker(args: argparse.Namespace, access: Any, *others: Any) -> None:
    tune_own_process()
    sys.exit(exit_status(partial(_serve, args, access, *others, is_one_of_many=True), args.verbose))


def _serve(
    args: argparse.Namespace,
    access: Any,
    listener: socket.socket,
    on_ready: Callable[[], None],
    *,
    is_one_of_many: bool = False,
) -> None:
    from fullcount.server.limits import Limits
    from fullcount.server.listener import serve
    from fullcount.server.reloading import Follower, InConfig, TableSources, in_folder

    tables = TableSources(
        flags.tables_from(args), history=args.history and fixed_length(args.history)
    )
    if flags.names_folder(args):
        follower = Follower(partial(in_folder, location_of(args.config).absolute()), None, tables)
    else:
        config = flags.config_from(args)
        tables = tables._replace(configured=paths_of(config.related))
        follower = Follower(InConfig(config), config.name, tables)
    limits = Limits(args.max_bytes, args.max_rows, args.max_seconds, args.max_reply_bytes)
    serve(follower, listener, limits, access, on_ready, is_one_of_many)
