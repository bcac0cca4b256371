"""What earlier runs give a step to compare with."""

from dataclasses import replace
from typing import Any, NamedTuple

from fullcount.data.partition_profiles import INDEX_FILE
from fullcount.errors import notify
from fullcount.pipeline import cache
from fullcount.pipeline.artifact import read_values
from fullcount.pipeline.history import BASELINE_RUN, Attempt, History, is_intact
from fullcount.pipeline.in_use import run_in_use
from fullcount.pipeline.settings import EvaluatorSettings, ValidatorSettings
from fullcount.pipeline.step import Settings
from fullcount.statistics.files import statistics_path
from fullcount.storage.mirror import address, mirrored
from fullcount.storage.paths import place_of
from fullcount.storage.places import is_file, read_file


class WithBaseline(NamedTuple):
    """A step's settings, its further inputs, and further properties of its execution."""

    settings: Settings
    inputs: dict[str, Any]
    properties: dict[str, Any]


def with_baseline(settings: Settings, history: History, run_id: str) -> WithBaseline:
    if isinstance(settings, EvaluatorSettings):
        return _with_model_in_use(settings, history, run_id)
    if isinstance(settings, ValidatorSettings):
        settings = _with_earlier_data(settings, history, run_id)
    return WithBaseline(settings, {}, {})


def _with_model_in_use(settings: EvaluatorSettings, history: History, run_id: str) -> WithBaseline:
    if (choice := run_in_use(history, has_gate=True)) is None:
        return WithBaseline(settings, {}, {})
    models = [history.completed(own)["Trainer"].outputs["model"] for own in (run_id, choice.run_id)]
    digests = {read_values(own.custom_properties).get(cache.DIGEST_KEY) for own in models}
    named = {BASELINE_RUN: choice.run_id}
    if len(digests) == 1:
        return WithBaseline(settings, {}, named)
    if is_intact(models[1]):
        return WithBaseline(settings, {"baseline_model": models[1]}, named)
    fault = f"the files of run {choice.run_id}'s model are missing or altered."
    return WithBaseline(replace(settings, baseline_fault=fault), {}, named)


def _with_earlier_data(settings: ValidatorSettings, history: History, run_id: str) -> Settings:
    """That of the last run that trained a model."""
    if (previous := history.latest_with("Trainer", besides=run_id)) is None:
        return settings
    now, then = history.completed(run_id), history.completed(previous)
    is_same = history.have_same_settings(run_id, previous)
    if is_same and now["ExampleGen"].outputs == then["ExampleGen"].outputs:
        # A run that only repeats that one repeats its findings.
        given = read_values(then["ExampleValidator"].execution.custom_properties)
        keys = (key for key in ("baseline_file", "known_partitions") if key in given)
        repeated = replace(settings, **{k: given[k] for k in keys if is_file(given[k])})
        if "known_partitions" not in given or repeated.known_partitions:
            return repeated
    index = place_of(then["ExampleGen"].outputs["examples"].uri) / INDEX_FILE
    known = str(index) if is_file(index) else None
    return replace(settings, baseline_file=_statistics(now, then, previous), known_partitions=known)


def _statistics(now: dict[str, Attempt], then: dict[str, Attempt], previous: str) -> str | None:
    """The earlier train split's, if they differ from this run's."""
    if "StatisticsGen" not in then or not is_intact(then["StatisticsGen"].outputs["statistics"]):
        notify(f"Drift is not checked: the statistics of run {previous} are missing or altered.")
        return None
    folders = (nodes["StatisticsGen"].outputs["statistics"].uri for nodes in (now, then))
    own, other = (address(statistics_path(mirrored(folder), "train")) for folder in folders)
    return str(other) if read_file(other) not in (None, read_file(own)) else None
