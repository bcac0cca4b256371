"""What earlier runs give a step to compare with."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

from fullcount.errors import notify
from fullcount.model.versions import is_last_version, last_version
from fullcount.pipeline.artifact import Artifact
from fullcount.pipeline.cache import DIGEST_KEY
from fullcount.pipeline.history import History, is_intact
from fullcount.pipeline.record import BASELINE_RUN, RunRecord
from fullcount.pipeline.settings import EvaluatorSettings, PusherSettings, ValidatorSettings
from fullcount.pipeline.step import Settings
from fullcount.statistics.files import statistics_path
from fullcount.storage.layout import PARTITIONS_FILE
from fullcount.storage.locations import is_committed, is_file, read_file
from fullcount.storage.mirror import address, mirrored
from fullcount.storage.paths import Location, location_of


class WithBaseline(NamedTuple):
    """A step's settings, its further inputs, and further properties for its record."""

    settings: Settings
    inputs: dict[str, Artifact]
    properties: dict[str, Any]


def with_baseline(settings: Settings, history: History, run: RunRecord) -> WithBaseline:
    if isinstance(settings, EvaluatorSettings):
        return _with_model_in_use(settings, history, run)
    if isinstance(settings, PusherSettings) and history.why_held_back(run):
        settings = replace(settings, is_held_back=True)
    if isinstance(settings, ValidatorSettings):
        trained, first = validation_baselines(history, run)
        settings = replace(settings, first_partitions=_partition_index(first) if first else None)
        settings = _with_earlier_data(settings, run, trained) if trained else settings
    return WithBaseline(settings, {}, {})


def validation_baselines(
    history: History, besides: RunRecord | None = None
) -> tuple[RunRecord | None, RunRecord | None]:
    """The last run that trained a model and, if it has no partitions, the next one that has."""
    runs = [run for run in history.runs if run is not besides]
    trained = [run for run in runs if "Trainer" in run.completed]
    last = next(reversed([*filter(_has_statistics, trained)] or trained), None)
    if last and _partition_index(last):
        return last, None
    later = (run for run in runs if not last or run.started > last.started)
    validated = (run for run in later if "ExampleValidator" in run.completed)
    return last, next(filter(_partition_index, validated), None)


def _with_model_in_use(
    settings: EvaluatorSettings, history: History, run: RunRecord
) -> WithBaseline:
    in_use, to = history.in_use(), history.config.push_to and location_of(history.config.push_to)
    # What servers have may come from another output folder, or from one that is gone.
    if to and (in_use is None or history.is_superseded(in_use.run)):
        return WithBaseline(settings, _last_pushed(to, run), {})
    if in_use is None:
        return WithBaseline(settings, {}, {})
    model, baseline = (r.completed["Trainer"].outputs["model"] for r in (run, in_use.run))
    properties = {BASELINE_RUN: in_use.run.run_id}
    if model.custom.get(DIGEST_KEY) == baseline.custom.get(DIGEST_KEY):
        return WithBaseline(settings, {}, properties)
    if is_intact(baseline):
        inputs, examples = (
            {"baseline_model": baseline},
            _output(in_use.run, "ExampleGen", "examples"),
        )
        if examples and not examples.is_removed and _may_have_learned_eval(in_use.run, run):
            inputs |= (
                {"baseline_examples": examples} if is_committed(location_of(examples.uri)) else {}
            )
        return WithBaseline(settings, inputs, properties)
    fault = f"the files of run {in_use.run.run_id}'s model are missing or altered."
    return WithBaseline(replace(settings, baseline_fault=fault), {}, properties)


def _last_pushed(to: Location, run: RunRecord) -> dict[str, Artifact]:
    last, model = last_version(to), run.completed["Trainer"].outputs["model"]
    if last is None or is_last_version(to, location_of(model.uri)):
        return {}
    return {"baseline_model": Artifact("Model", str(last))}


def _may_have_learned_eval(earlier: RunRecord, run: RunRecord) -> bool:
    """Not if it ends before eval starts, or if its files are still there and are split alike."""
    steps = [record.completed["ExampleGen"] for record in (earlier, run)]
    then, now = (step.outputs["examples"].custom for step in steps)
    if then.get(DIGEST_KEY) == now.get(DIGEST_KEY):
        return False
    if "time_split" in then and "time_split" in now:
        old, new = (json.loads(custom["time_split"]) for custom in (then, now))
        periods = [
            {period["split"]: period for period in by_time["splits"]} for by_time in (old, new)
        ]
        last, first = periods[0]["train"]["to"], periods[1]["eval"]["from"]
        return not (old["column"] == new["column"] and type(last) is type(first) and last < first)
    before, after = (step.provenance and step.provenance.cache_key for step in steps)
    return not (
        before
        and after
        and (before.settings, before.versions) == (after.settings, after.versions)
        and before.files.items() <= after.files.items()
        # A row's hash follows its columns' names and spellings, which a new file may change.
        and all(then.get(key) == now.get(key) for key in ("copies_together", "readings_digest"))
    )


def _has_statistics(run: RunRecord) -> bool:
    statistics = _output(run, "StatisticsGen", "statistics")
    return bool(statistics and not statistics.is_removed)


def _partition_index(run: RunRecord) -> str | None:
    examples = _output(run, "ExampleGen", "examples")
    index = examples and location_of(examples.uri) / PARTITIONS_FILE
    return str(index) if index and is_file(index) else None


def _with_earlier_data(settings: ValidatorSettings, run: RunRecord, earlier: RunRecord) -> Settings:
    examples, earlier_examples = (
        [_output(r, step, "examples") for step in ("ExampleGen", "Join")] for r in (run, earlier)
    )
    if run.settings_key == earlier.settings_key and examples == earlier_examples:
        # A run that only repeats the earlier one repeats its findings.
        used = earlier.completed["ExampleValidator"].properties
        keys = (
            key
            for key in ("baseline_file", "known_partitions", "first_partitions")
            if used.get(key)
        )
        repeated = replace(settings, **{key: used[key] for key in keys if is_file(used[key])})
        if not used.get("known_partitions") or repeated.known_partitions:
            return repeated
    known = _partition_index(earlier)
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
