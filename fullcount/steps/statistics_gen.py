"""StatisticsGen: TFDV's statistics of each split."""

import copy
import json
from pathlib import Path

from fullcount.artifacts.examples import open_examples
from fullcount.artifacts.manifest import write_manifest
from fullcount.artifacts.protos import read_schema, statistics_path, write_proto
from fullcount.engine import Ledger
from fullcount.errors import InputError, require_known
from fullcount.statistics.compute import compute_split_statistics
from fullcount.statistics.counted import COUNTS_FOLDER, COUNTS_VERSION, Counted
from fullcount.steps.settings import StatisticsSettings
from fullcount.steps.step import Execution


def statistics_gen(settings: StatisticsSettings, execution: Execution) -> None:
    (source,), (statistics,) = execution.inputs["examples"], execution.outputs["statistics"]
    if not source.is_table:
        raise InputError(
            f"{source.uri} holds {source.payload}. Use stock StatisticsGen for anything but "
            "tf.Example and Parquet."
        )
    examples, options = open_examples(source.uri), copy.copy(settings.options)
    named = source.splits or examples.splits
    for name in settings.exclude_splits:
        require_known(name, named, "`exclude_splits` names {}")
    if not (splits := [split for split in named if split not in settings.exclude_splits]):
        raise InputError("`exclude_splits` leaves no split to compute statistics for.")
    if schema := execution.input_folder("schema"):
        if options.schema:
            raise InputError("Give the schema as `schema` or in `stats_options`, not both.")
        options.schema = read_schema(schema)
    datasets = {split: examples.dataset(split) for split in splits}
    by_time = examples.details.get("time_split")
    details = {"time_sources": by_time["sources"]} if by_time else {}
    kept = {}
    if settings.keep_counts:
        if options is not None or "train" not in splits:
            raise InputError("`keep_counts` needs the train split, and no schema or stats_options.")
        kept["train"] = Counted(Path(statistics.uri, COUNTS_FOLDER).absolute())
        details["counts"] = {"version": COUNTS_VERSION, "of": examples.digest("train")}
    results = compute_split_statistics(
        datasets, execution.parallelism, execution.work_dir, options, kept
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
