"""What earlier runs give a step to compare with."""

from dataclasses import replace
from typing import Any, NamedTuple

from fullcount.data.partition_profiles import INDEX_FILE
from fullcount.errors import notify
from fullcount.pipeline.artifact import Artifact
from fullcount.pipeline.cache import DIGEST_KEY
from fullcount.pipeline.history import History, is_intact
from fullcount.pipeline.record import BASELINE_RUN, RunRecord
from fullcount.pipeline.settings import EvaluatorSettings, ValidatorSettings
from fullcount.pipeline.step import Settings
from fullcount.statistics.files import statistics_path
from fullcount.storage.locations import is_file, read_file
from fullcount.storage.mirror import address, mirrored
from fullcount.storage.paths import location_of


class WithBaseline(NamedTuple):
    """A step's settings, its further inputs, and further properties for its record."""

    settings: Settings
    inputs: dict[str, Artifact]
    properties: dict[str, Any]


def with_baseline(settings: Settings, history: History, run: RunRecord) -> WithBaseline:
    if isinstance(settings, EvaluatorSettings):
        return _with_model_in_use(settings, history, run)
    if isinstance(settings, ValidatorSettings) and (last := history.latest_with("Trainer", run)):
        settings = _with_earlier_data(settings, run, last)
    return WithBaseline(settings, {}, {})


def _with_model_in_use(
    settings: EvaluatorSettings, history: History, run: RunRecord
) -> WithBaseline:
    if (in_use := history.in_use()) is None:
        return WithBaseline(settings, {}, {})
    model, baseline = (r.completed["Trainer"].outputs["model"] for r in (run, in_use.run))
    properties = {BASELINE_RUN: in_use.run.run_id}
    if model.custom.get(DIGEST_KEY) == baseline.custom.get(DIGEST_KEY):
        return WithBaseline(settings, {}, properties)
    if is_intact(baseline):
        return WithBaseline(settings, {"baseline_model": baseline}, properties)
    fault = f"the files of run {in_use.run.run_id}'s model are missing or altered."
    return WithBaseline(replace(settings, baseline_fault=fault), {}, properties)


def _with_earlier_data(settings: ValidatorSettings, run: RunRecord, earlier: RunRecord) -> Settings:
    examples, earlier_examples = (_output(r, "ExampleGen", "examples") for r in (run, earlier))
    if run.settings_key == earlier.settings_key and examples == earlier_examples:
        # A run that only repeats the earlier one repeats its findings.
        used = earlier.completed["ExampleValidator"].properties
        keys = (key for key in ("baseline_file", "known_partitions") if used.get(key))
        repeated = replace(settings, **{key: used[key] for key in keys if is_file(used[key])})
        if not used.get("known_partitions") or repeated.known_partitions:
            return repeated
    index = earlier_examples and location_of(earlier_examples.uri) / INDEX_FILE
    known = str(index) if index and is_file(index) else None
    return replace(settings, baseline_file=_statistics_file(run, earlier), known_partitions=known)


def _statistics_file(run: RunRecord, earlier: RunRecord) -> str | None:
    """That of the earlier train split, if it differs from this run's."""
    now, then = (_output(r, "StatisticsGen", "statistics") for r in (run, earlier))
    if not (now and then and is_intact(then)):
        notify(
            f"Drift is not checked: the statistics of run {earlier.run_id} are missing or altered."
        )
        return None
    file, earlier_file = (address(statistics_path(mirrored(a.uri), "train")) for a in (now, then))
    return str(earlier_file) if read_file(earlier_file) not in (None, read_file(file)) else None


def _output(run: RunRecord, step: str, key: str) -> Artifact | None:
    return run.completed[step].outputs[key] if step in run.completed else None
