"""Flags that several commands share."""

import argparse
from dataclasses import replace

from fullcount.config.loading import load_config
from fullcount.config.sections import Config
from fullcount.engine import Parallelism


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="the pipeline's YAML file")
    parser.add_argument("--output", metavar="DIR", help="replaces the config's `output`")


def add_parallelism(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("parallelism")
    group.add_argument("--workers", metavar="N", help="default: every usable core")
    group.add_argument("--memory", metavar="SIZE", help="the budget, as 2GB (default: half of RAM)")
    group.add_argument("--mode", choices=["auto", "threads", "processes"], help="default: auto")
    about = "a Beam option; repeatable"
    group.add_argument("--beam-arg", action="append", default=[], metavar="=--OPTION", help=about)


def parallelism_from(args: argparse.Namespace, configured: Parallelism) -> Parallelism:
    """The configured settings, with those given as flags in their place."""
    given = {key: getattr(args, key) for key in ("workers", "memory", "mode") if getattr(args, key)}
    return replace(configured, **given, beam_args=[*configured.beam_args, *args.beam_arg])


def config_from(args: argparse.Namespace, needs_input: bool = False) -> Config:
    config = load_config(args.config, args.output, needs_input=needs_input)
    if "workers" not in args:
        return config
    return replace(config, parallelism=parallelism_from(args, config.parallelism))
