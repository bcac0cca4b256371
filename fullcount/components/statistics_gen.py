"""StatisticsGen."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow_data_validation as tfdv
from tfx import types
from tfx.components.util import examples_utils
from tfx.dsl.components.base import base_beam_component, executor_spec
from tfx.proto import example_gen_pb2
from tfx.types import artifact_utils, standard_artifacts, standard_component_specs
from tfx.utils import io_utils

from fullcount.components import base
from fullcount.components.executor import Artifacts, Executor, Step
from fullcount.engine import Ledger, Parallelism, atomic_path
from fullcount.errors import InputError, quote, suggestion
from fullcount.formats import open_examples
from fullcount.statistics import compute_split_statistics

_READABLE = (example_gen_pb2.FORMAT_TF_EXAMPLE, example_gen_pb2.FORMAT_PARQUET)


class StatisticsGenExecutor(Executor):
    MAIN_OUTPUT = "statistics"
    FOLLOWS_MEMORY = True

    def run(self, step: Step) -> None:
        source = artifact_utils.get_single_instance(step.inputs["examples"])
        artifact = artifact_utils.get_single_instance(step.outputs["statistics"])
        if examples_utils.get_payload_format(source) not in _READABLE:
            raise InputError(
                f"{source.uri} holds {examples_utils.get_payload_format_string(source)}. "
                "Use stock StatisticsGen for anything but tf.Example and Parquet."
            )
        examples = open_examples(source.uri)
        named = artifact_utils.decode_split_names(source.split_names) or examples.splits
        splits = _wanted_splits(named, json.loads(step.properties.get("exclude_splits") or "[]"))
        datasets = {split: examples.dataset(split) for split in splits}
        options = _stats_options(step.inputs, step.properties)
        results = compute_split_statistics(datasets, step.parallelism, step.work_dir, options)
        for split, result in results.items():
            with atomic_path(Path(artifact.uri, f"Split-{split}", "FeatureStats.pb")) as path:
                path.write_bytes(result.proto.SerializeToString())
        artifact.split_names = artifact_utils.encode_split_names(splits)
        artifact.span = source.span
        rates = dict.fromkeys(splits, (options and options.sample_rate) or 1.0)
        artifact.set_json_value_custom_property("sample_rate_by_split", json.dumps(rates))
        base.record_ledger(artifact, sum((result.ledger for result in results.values()), Ledger()))


def _wanted_splits(splits: Sequence[str], excluded: Sequence[str]) -> list[str]:
    for name in excluded:
        if name not in splits:
            raise InputError(f"`exclude_splits` names {quote(name)}. {suggestion(name, splits)}")
    if not (wanted := [split for split in splits if split not in excluded]):
        raise InputError("`exclude_splits` leaves no split to compute statistics for.")
    return wanted


def _stats_options(input_dict: Artifacts, properties: Any) -> Any:
    stored = properties.get("stats_options_json")
    options = tfdv.StatsOptions.from_json(stored) if stored else None
    if input_dict.get("schema"):
        options = options or tfdv.StatsOptions()
        if options.schema:
            raise InputError("Give the schema as `schema` or in `stats_options`, not both.")
        folder = artifact_utils.get_single_uri(input_dict["schema"])
        options.schema = io_utils.SchemaReader().read(io_utils.get_only_uri_in_dir(folder))
    return options


class StatisticsGen(base_beam_component.BaseBeamComponent):
    """Stock StatisticsGen's arguments and `statistics` output, for Parquet or TFRecord examples."""

    SPEC_CLASS = base.with_parallelism(standard_component_specs.StatisticsGenSpec)
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(StatisticsGenExecutor)

    def __init__(
        self,
        examples: types.BaseChannel,
        schema: types.BaseChannel | None = None,
        stats_options: tfdv.StatsOptions | None = None,
        exclude_splits: list[str] | None = None,
        *,
        parallelism: Parallelism | None = None,
    ) -> None:
        super().__init__(
            spec=self.SPEC_CLASS(
                examples=examples,
                schema=schema,
                stats_options_json=stats_options.to_json() if stats_options else None,
                exclude_splits=json.dumps(exclude_splits or []),
                parallelism=base.encode_parallelism(parallelism),
                statistics=types.Channel(type=standard_artifacts.ExampleStatistics),
            )
        )
