"""`fullcount serve`."""

import argparse
from functools import partial

from fullcount.cli import flags
from fullcount.errors import InputError
from fullcount.storage.paths import place_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser, or_folder=True)
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    parser.add_argument("--port", type=int, default=8080, help="default: 8080; 0 takes a free one")
    limit = partial(parser.add_argument, type=int, metavar="N")
    limit("--max-rows", default=50_000, help="in a request (default: 50,000)")
    limit("--max-bytes", default=16 * 2**20, help="in a request's body (default: 16 MiB)")


def run(args: argparse.Namespace) -> None:
    if min(args.max_rows, args.max_bytes) < 1 or not args.host:
        raise InputError("--max-rows and --max-bytes must be at least 1, and --host not empty.")
    config = None if flags.names_folder(args) else flags.config_from(args)

    from fullcount.server.listener import serve
    from fullcount.server.reloading import Follower, InConfig, in_folder
    from fullcount.server.requests import Limits

    if config:
        follower = Follower(InConfig(config), config.name)
    else:
        follower = Follower(partial(in_folder, place_of(args.config).absolute()), None)
    serve(follower, args.host, args.port, Limits(args.max_bytes, args.max_rows))
