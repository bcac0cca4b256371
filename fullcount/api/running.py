"""`fullcount.run`."""

from collections.abc import Mapping
from typing import Any

from fullcount.api.notebook import notebook_progress
from fullcount.errors import each_notice_once, refuse
from fullcount.pipeline.config import Config
from fullcount.pipeline.config_file import credential_problems, load_config
from fullcount.pipeline.run import Request, run_config
from fullcount.report import write_run_report
from fullcount.storage.paths import StrPath


def run(
    config: StrPath | Mapping[str, Any],
    *,
    output: StrPath | None = None,
    until: str | None = None,
    cache: bool = True,
) -> dict[str, Any]:
    """Runs a pipeline, and returns the summary that `fullcount run --json` prints.

    Args:
        config: A YAML file, or a dict with its keys, whose paths start from the working folder.
        output: Replaces the config's `output`.
        until: The last step to run.
        cache: Whether earlier results are reused.
    """
    return run_loaded(load_config(config, output, needs_input=True), Request(until, cache=cache))


def run_loaded(config: Config, request: Request) -> dict[str, Any]:
    refuse("", credential_problems(config))
    with notebook_progress(), each_notice_once():
        return run_config(config, request, write_run_report)
