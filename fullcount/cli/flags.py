"""Flags that several commands share."""

import argparse
from dataclasses import replace

from fullcount.engine import Parallelism


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="the pipeline's YAML file")
    parser.add_argument("--output", metavar="DIR", help="replaces the config's `output`")


def add_parallelism(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("parallelism")
    group.add_argument("--workers", metavar="N", help="default: every usable core")
    group.add_argument(
        "--memory", metavar="SIZE", help="budget, such as 2GB (default: half of RAM)"
    )
    group.add_argument("--mode", choices=["threads", "processes"], help="default: threads")
    group.add_argument(
        "--beam-arg",
        action="append",
        default=[],
        metavar="=--OPTION",
        help="a Beam option; repeatable",
    )


def parallelism_from(
    args: argparse.Namespace, configured: Parallelism | None = None
) -> Parallelism:
    """The configured settings, with those given as flags in their place."""
    configured = configured or Parallelism()
    given = {key: getattr(args, key) for key in ("workers", "memory", "mode") if getattr(args, key)}
    return replace(configured, **given, beam_args=[*configured.beam_args, *args.beam_arg])
