"""`fullcount compile`."""

import argparse
import os
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from fullcount import __version__
from fullcount.cli import flags
from fullcount.cli.console import results_only
from fullcount.credentials import has_credentials
from fullcount.errors import InputError, quote, refuse
from fullcount.pipeline.config import Config
from fullcount.storage.locations import written_to
from fullcount.storage.outputs import AIRFLOW_DAG, KUBEFLOW_SPEC, output_file
from fullcount.storage.paths import Location, output_location

_SUFFIXES = {"airflow": (".py",), "kubeflow": (".yaml", ".yml")}
_KINDS = {"airflow": AIRFLOW_DAG, "kubeflow": KUBEFLOW_SPEC}
_TARGET_FLAGS = {
    "airflow": ("output", "python", "schedule"),
    "kubeflow": ("image", "volume", "secret"),
}
_KUBERNETES_NAME = r"([a-z0-9](?:[a-z0-9.-]*[a-z0-9])?)"


def compile_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument("--target", required=True, choices=list(_SUFFIXES))
    parser.add_argument("--to", required=True, metavar="FILE", help="a .py or a .yaml file")
    parser.add_argument("--retries", type=int, default=1, metavar="N", help="default: 1")
    airflow = parser.add_argument_group("airflow")
    airflow.add_argument(
        "--python", metavar="PATH", help="the Python that has fullcount (default: this one)"
    )
    airflow.add_argument("--schedule", metavar="CRON", help="default: only when triggered")
    kubeflow = parser.add_argument_group("kubeflow")
    kubeflow.add_argument("--image", help=f"default: fullcount:{__version__}")
    repeatable = partial(kubeflow.add_argument, action="append")
    repeatable("--volume", metavar="CLAIM:PATH", help="mount a volume; repeatable")
    repeatable("--secret", metavar="NAME:KEY,KEY", help="set variables from its keys; repeatable")
    flags.add_parallelism(parser)


def compile_command(args: argparse.Namespace) -> None:
    config, to = flags.config_from(args), output_location(args.to)
    refuse("", _problems(args, config, to))
    output_file(to, _KINDS[args.target])
    with results_only():
        text = (_for_airflow if args.target == "airflow" else _for_kubeflow)(args, config)
    with written_to(to) as path:
        path.write_text(text, encoding="utf-8")
    print(to)


def _problems(args: argparse.Namespace, config: Config, to: Location) -> Iterator[str]:
    for target, names in _TARGET_FLAGS.items():
        if target != args.target:
            yield from (f"--{n} is only for --target {target}." for n in names if getattr(args, n))
    if Path(to).suffix not in _SUFFIXES[args.target] or os.path.isdir(to):
        yield f"{to}: --to must be a file whose name ends in {_SUFFIXES[args.target][0]}."
    if has_credentials(" ".join(args.beam_arg)):
        yield "--beam-arg holds a password or token, which the compiled file would carry."
    if args.retries < 0:
        yield "--retries cannot be negative."
    if args.schedule and not re.fullmatch(r"@[a-z]+|\S+( +\S+){4,5}", args.schedule):
        yield "--schedule must be a cron line such as '0 3 * * *', or a name such as @daily."
    # The input may exist only where the pipeline will run. These must exist here.
    for file in (args.config, *config.files.values()):
        if not os.path.isfile(file):
            yield f"{args.config}: {file} does not exist."
        elif os.path.exists(to) and os.path.samefile(to, file):
            yield f"{to} is one of the pipeline's own files. Give --to another name."


def _for_airflow(args: argparse.Namespace, config: Config) -> str:
    from fullcount.pipeline.airflow import airflow_dag

    python = os.path.abspath(args.python or sys.executable)  # Resolved, it would leave its venv.
    command = [python, "-m", "fullcount", "run", os.path.abspath(args.config)]
    command += [f"--output={config.output}"] if args.output else []
    flagged = {key: getattr(args, key) for key in ("workers", "memory", "mode")}
    command += [f"--{key}={value}" for key, value in flagged.items() if value]
    command += [f"--beam-arg={arg}" for arg in args.beam_arg]
    entries = [] if args.python else os.environ.get("PYTHONPATH", "").split(os.pathsep)
    python_path = os.pathsep.join(os.path.abspath(entry) for entry in entries if entry)
    return airflow_dag(config, command, python_path, args.retries, args.schedule)


def _for_kubeflow(args: argparse.Namespace, config: Config) -> str:
    from fullcount.pipeline.kubeflow import Pods, kubeflow_pipeline

    volumes = _pairs(args.volume, r"(/.*)", "--volume", "data:/mnt/data")
    secrets: dict[str, list[str]] = {}
    for name, keys in _pairs(args.secret, r"(\w+(?:,\w+)*)", "--secret", "s3:KEY_ID,SECRET_KEY"):
        secrets.setdefault(name, []).extend(keys.split(","))
    if len(mounts := {path: claim for claim, path in volumes}) < len(volumes):
        raise InputError("Two --volume flags have the same path. Mount each at its own.")
    pods = Pods(args.image or f"fullcount:{__version__}", args.retries, mounts, secrets)
    return kubeflow_pipeline(Path(args.config), config, pods)


def _pairs(values: list[str] | None, rest: str, flag: str, example: str) -> list[tuple[str, str]]:
    pairs = []
    for value in values or ():
        if not (match := re.fullmatch(f"{_KUBERNETES_NAME}:{rest}", value)):
            raise InputError(f"{flag} must look like {example}, not {quote(value)}.")
        pairs.append((match[1], match[2]))
    return pairs
