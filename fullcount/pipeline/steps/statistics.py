"""The steps StatisticsGen, SchemaGen, ExampleValidator and ValidationGate.

The first three write the same artifacts as the stock components.
"""

import copy
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fullcount.data.column_formats import ColumnFormat, typed
from fullcount.data.examples import Examples, open_examples
from fullcount.data.manifest import MANIFEST_NAME, read_manifest, write_manifest
from fullcount.data.partition_profiles import read_index
from fullcount.data.related.plan import JoinPlan
from fullcount.engine import Ledger
from fullcount.errors import InputError, ValidationStop, notify, quote, require_known
from fullcount.pipeline.generate_statistics import extended_options
from fullcount.pipeline.settings import (
    GateSettings,
    SchemaSettings,
    StatisticsSettings,
    ValidatorSettings,
)
from fullcount.pipeline.step import Execution
from fullcount.statistics import files, findings
from fullcount.statistics.anomalies import validate
from fullcount.statistics.compute import compute_split_statistics
from fullcount.statistics.constraints import TRAINING, partly_checked
from fullcount.statistics.drift import anomalies_in, shifts_between
from fullcount.statistics.files import read_schema, statistics_path, write_proto
from fullcount.statistics.partitions import partition_findings
from fullcount.statistics.schema_inference import infer_schema
from fullcount.statistics.value_counts import COUNTS_FOLDER, SavedCounts, counts_origin
from fullcount.storage.layout import ANOMALIES_FILE, PARTITIONS_FILE, split_folder
from fullcount.storage.mirror import fetched
from fullcount.storage.paths import StrPath, location_of

_CONTENTS = {"int": "numbers", "float": "numbers", "string": "text", "bool": "booleans"}


def statistics_gen(settings: StatisticsSettings, execution: Execution) -> None:
    (source,), (statistics,) = execution.inputs["examples"], execution.outputs["statistics"]
    if not source.is_table:
        raise InputError(
            f"{source.uri} holds {source.payload}. Use stock StatisticsGen for anything but "
            "tf.Example and Parquet."
        )
    examples, options = open_examples(source.uri), copy.copy(settings.options)
    available = source.splits or examples.splits
    for name in settings.exclude_splits:
        require_known(name, available, "`exclude_splits` names {}")
    if not (splits := [split for split in available if split not in settings.exclude_splits]):
        raise InputError("`exclude_splits` leaves no split to compute statistics for.")
    if schema := execution.input_folder("schema"):
        if options.schema:
            raise InputError("Give the schema as `schema` or in `stats_options`, not both.")
        options.schema = read_schema(schema)
    datasets = {split: examples.dataset(split) for split in splits}
    details = _for_validation(examples)
    saved_counts = {}
    if settings.keep_counts:
        if options is not None or "train" not in splits:
            raise InputError("`keep_counts` needs the train split, and no schema or stats_options.")
        counts = SavedCounts(Path(statistics.uri, COUNTS_FOLDER).absolute())
        saved_counts = {"train": counts, "eval": counts.of_eval}
        details["counts"] = counts_origin(examples)
    results = compute_split_statistics(
        datasets, execution.parallelism, execution.work_dir, extended_options(options), saved_counts
    )
    for split, result in results.items():
        write_proto(statistics_path(statistics.uri, split), result.proto)
    ledger = sum((result.ledger for result in results.values()), Ledger())
    write_manifest(statistics.uri, ledger, details)
    # From an empty split, stock SchemaGen would infer that every feature has gone.
    filled = [split for split in splits if results[split].ledger.total.rows_in]
    statistics.describe_splits(
        [s for s in splits if s in (*filled, "train", "eval")] or splits, source
    )
    rates = dict.fromkeys(splits, (options and options.sample_rate) or 1.0)
    # TFX stores JSON that is not an object under this key.
    statistics.custom["sample_rate_by_split"] = {"__value__": json.dumps(rates)}


def _for_validation(examples: Examples) -> dict[str, Any]:
    """What the statistics do not say of the columns."""
    by_time, key = examples.details.get("time_split"), examples.details.get("split_by")
    plan = JoinPlan.among(examples.details)
    derived = (examples.details.get("derivation") or {}).get("sql", ())
    return {
        "time_sources": by_time["sources"] if by_time else [],
        "history": sorted(plan.history & set(plan.chosen)),
        "split_by": key,
        "derived": [*derived, *plan.chosen],
        "contents": {name: _contents_of(read) for name, read in (examples.formats or {}).items()},
    }


def _contents_of(column_format: ColumnFormat) -> str:
    contents = _CONTENTS.get(typed(column_format).type, "times")
    return f"{contents} in {quote(unit)}" if (unit := column_format.amount_unit) else contents


def schema_gen(settings: SchemaSettings, execution: Execution) -> None:
    if settings.schema_file:
        schema = files.read_pinned_schema(settings.schema_file)
        if examples := execution.input_folder("examples"):
            inferred = infer_schema(list(_statistics(execution).values()))
            JoinPlan.among(_details(examples)).update_schema(schema, inferred)
    else:
        schema = infer_schema(list(_statistics(execution).values()))
    files.write_schema(execution.outputs["schema"][0].uri, schema)


def example_validator(settings: ValidatorSettings, execution: Execution) -> None:
    """Beside the anomalies, skew between the splits and drift from the baseline are findings."""
    (artifact,), splits = execution.outputs["anomalies"], _statistics(execution)
    schema, train = files.read_schema(execution.inputs["schema"][0].uri), splits["train"]
    examples, details = (
        execution.input_folder("examples"),
        _details(execution.inputs["statistics"][0].uri),
    )
    # The columns that split the rows differ between splits and runs by design.
    splitting = [*details.get("time_sources", ()), details.get("split_by") or ""]
    results = list(_partition_findings(settings, examples, schema)) if examples else []
    environment = TRAINING if TRAINING in schema.default_environment else None
    blessed = {}
    for split, statistics in splits.items():
        anomalies = validate(statistics, schema, environment=environment)
        files.write_proto(split_folder(artifact.uri, split) / ANOMALIES_FILE, anomalies)
        split_findings = list(anomalies_in(anomalies, split))
        results += split_findings
        blessed[split] = int(not split_findings)
    notices = (notice for split in splits.values() for notice in partly_checked(schema, split))
    for notice in dict.fromkeys(notices):
        notify(notice)
    for split in (split for split in splits if split != "train"):
        limit = settings.skew_threshold
        skew = shifts_between(train, splits[split], schema, "skew", split, limit, splitting)
        # History changes as time passes, which is what a model learns from.
        results += [f for f in skew if f.feature not in details.get("history", ())]
    if settings.baseline_file:
        baseline = files.read_statistics(fetched(settings.baseline_file))
        # Partitions take the place of this distance, which is at most 1, but not of the schema's.
        limit = 1.0 if examples else settings.drift_threshold
        earlier = _details(
            fetched(location_of(settings.baseline_file).parent.parent / MANIFEST_NAME).parent
        )
        contents = details.get("contents", {}), earlier.get("contents", {})
        drift = shifts_between(
            train, baseline, schema, "drift", "train", limit, splitting, contents
        )
        # A derived column goes because the config has changed.
        undone = {*earlier.get("derived", ())} - {*details.get("derived", ())}
        results += [finding for finding in drift if finding.feature not in undone]
    artifact.describe_splits(list(splits), execution.inputs["statistics"][0])
    stored = json.dumps([finding.stored_form() for finding in findings.ranked(results)])
    artifact.custom |= {"blessed": blessed, findings.KEY: stored}


def _partition_findings(
    settings: ValidatorSettings, examples: Path, schema: Any
) -> Iterator[findings.Finding]:
    if settings.known_partitions:
        known = read_index(fetched(settings.known_partitions))
    else:  # A first run takes history as it is.
        known = read_index(fetched(settings.first_partitions or examples / PARTITIONS_FILE))[:-1]
    columns = [feature.name for feature in schema.feature if files.is_in_use(feature)]
    return partition_findings(examples, set(known), columns, settings.drift_threshold)


def gate(settings: GateSettings, execution: Execution) -> None:
    """Fails on findings. It is a step of its own, so that the validator's output is published."""
    stored = json.loads(execution.inputs["anomalies"][0].custom[findings.KEY])
    kinds = [findings.KINDS[name] for name in settings.stop_on]
    if stopping := [finding for finding in stored if finding["kind"] in kinds]:
        lines = "".join(f"  {line}\n" for line in findings.describe(stopping))
        raise ValidationStop(
            f"Validation stopped the run before Transform:\n{lines}Correct the data, or change the "
            "schema, a threshold or `stop_on` under `validation`."
        )


def _details(statistics: StrPath) -> Mapping[str, Any]:
    manifest = read_manifest(statistics)
    return manifest.details if manifest else {}


def _statistics(execution: Execution) -> dict[str, Any]:
    (artifact,) = execution.inputs["statistics"]
    return {
        name: files.read_statistics(files.statistics_path(artifact.uri, name))
        for name in artifact.splits
    }
