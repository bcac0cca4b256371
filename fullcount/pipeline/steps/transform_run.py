"""What Transform does whether a plan or a preprocessing_fn makes the features."""

import copy
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.data.column_formats import (
    ColumnFormats,
    common_formats,
    differing,
    for_tensors,
    stored_form,
    written_times,
)
from fullcount.data.examples import Examples, open_examples, publish_examples
from fullcount.data.folds import GROUPS_FILE, Folding, write_groups
from fullcount.data.manifest import write_manifest
from fullcount.data.readers.dataset import Chain, Dataset
from fullcount.data.readers.planning import plan_files
from fullcount.data.readers.tables import Listing
from fullcount.engine import Ledger, Receipt, reconcile
from fullcount.engine.user_modules import UserModule, function_in
from fullcount.errors import InputError, notify, quote
from fullcount.evaluation.labels import Labeller
from fullcount.pipeline.settings import TransformSettings
from fullcount.pipeline.step import Execution
from fullcount.read_options import ReadOptions
from fullcount.statistics.anomalies import validate
from fullcount.statistics.compute import compute_statistics
from fullcount.statistics.files import graph_schema, read_schema, write_proto, write_schema
from fullcount.statistics.settings import SummarySettings
from fullcount.storage.layout import ANOMALIES_FILE, STATISTICS_FILE, data_path

# From a schema and, for transformed rows, the graph's folder: the options of their statistics, and
# the schema to hold them to.
StatisticsOptions = Callable[..., tuple[Any, schema_pb2.Schema | None]]


@dataclass(frozen=True)
class _Span:
    """The transformed files of one Examples artifact, waiting in `staging`."""

    staging: Path
    ledger: Ledger
    receipts: Sequence[Receipt]


class TransformRun:
    """Everything is made in the work area, and published once all of it is there."""

    def __init__(self, settings: TransformSettings, execution: Execution) -> None:
        self.settings, self.outputs = settings, execution.outputs
        self.parallelism, self.work_dir = execution.parallelism, execution.work_dir
        shutil.rmtree(self.work_dir / "outputs", ignore_errors=True)  # An interrupted run's.
        self.examples = [open_examples(artifact.uri) for artifact in execution.inputs["examples"]]
        analysed, self.splits = _splits(settings, self.examples)
        names = dict.fromkeys([*analysed, *self.splits])
        self.datasets = {name: [span.dataset(name) for span in self.examples] for name in names}
        self.analysed_splits = analysed
        self.folding = Folding.of(self.examples[-1].details if list(analysed) == ["train"] else {})
        span_formats = [span.formats for span in self.examples if span.formats is not None]
        formats = common_formats(span_formats)
        self.schema = read_schema(execution.inputs["schema"][0].uri)
        self._widen_whole_numbers(formats)
        self.raw_analysed = self.analysed
        formats |= {} if settings.graph is False else written_times(formats)
        has_formats = len(span_formats) == len(self.examples)
        self.formats: ColumnFormats | None = for_tensors(formats) if has_formats else None
        format = settings.output_format or self.examples[-1].format
        self.format = format if settings.materialize else "parquet"  # Only statistics read it.
        self.spans: list[_Span] = []

    @property
    def analysed(self) -> list[Dataset]:
        return [dataset for split in self.analysed_splits for dataset in self.datasets[split]]

    @property
    def unlabeled(self) -> int:
        return sum(receipt.value for span in self.spans for receipt in span.receipts)

    def _widen_whole_numbers(self, formats: ColumnFormats) -> None:
        """A column may have fractions in some spans only. The schema is usually the last one's."""
        for number, span in enumerate(self.examples):
            whole = [name for name, column in (span.formats or {}).items() if column.type == "int"]
            widened = {name: formats[name] for name in whole if formats[name].type == "float"}
            for datasets in self.datasets.values() if widened else ():
                datasets[number] = datasets[number].read_as(widened)
            for feature in (feature for feature in self.schema.feature if feature.name in widened):
                feature.type = schema_pb2.FLOAT
                feature.ClearField("domain_info")

    def staged(self, output_key: str) -> Path:
        folder = self.work_dir / "outputs" / output_key
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def convert_columns(self) -> None:
        """Gives every span's rows the one form that scoring will give new rows."""
        for number, span in enumerate(self.examples if self.formats else ()):
            changed = differing(self.formats or {}, span.formats or {})
            for datasets in self.datasets.values():
                datasets[number] = datasets[number].read_as(changed)

    def transform(
        self, materialize: Callable[..., list[Receipt]], label_sources: Sequence[str]
    ) -> None:
        """All splits of all spans go in one job. `materialize` is called as `Materializer` is."""
        if self.settings.disable_statistics and not self.settings.materialize:
            return
        parts = [(span, split) for span in range(len(self.examples)) for split in self.splits]
        chain = Chain([self.datasets[split][span] for span, split in parts])
        stagings = [self.work_dir / f"span-{span}" for span in range(len(self.examples))]
        paths, span_of = [], {}
        for unit in chain.units:
            span, split = parts[unit.dataset]
            paths.append(data_path(stagings[span], split, unit.position, self.format))
            span_of[unit.key] = span
        receipts = materialize(chain, paths, self.format, self.parallelism, self.work_dir)
        reconcile(chain.units, receipts)
        for span, staging in enumerate(stagings):
            units = [unit for unit in chain.units if span_of[unit.key] == span]
            span_receipts = [receipt for receipt in receipts if span_of[receipt.unit] == span]
            self.spans.append(_Span(staging, reconcile(units, span_receipts), span_receipts))
        if rows := self.unlabeled:
            label = str(self.settings.label)
            written = f", so their label {quote(label)} is written as missing"
            result = "" if list(label_sources) == [label] else written
            notify(
                f"{rows:,} rows have no value in {', '.join(map(quote, label_sources))}{result}."
            )

    def describe_inputs(self, read: Sequence[str], options: StatisticsOptions, key: str) -> None:
        """Computes the raw rows' statistics. `key` identifies the transform."""
        self._describe("pre", Chain(self.raw_analysed, read), *options(self.schema), key)

    def describe_outputs(
        self,
        schema: schema_pb2.Schema,
        options: StatisticsOptions,
        key: str,
        in_range: bool = False,
    ) -> None:
        """Computes and validates the transformed rows' statistics.

        With `in_range`, indices are known to be in their domains, so that slow check is left out.
        """
        relaxed = _allowing_missing(schema, self.settings.label if self.unlabeled else None)
        chosen, expected = options(relaxed, self.staged("transform_graph"))
        proto = self._describe(
            "post", Chain(list(map(self._dataset, self.spans))), chosen, expected, key
        )
        if expected is not None:
            check = validate if isinstance(chosen, SummarySettings) else chosen.validate
            anomalies = check(proto, _without_index_ranges(expected) if in_range else expected)
            anomalies.baseline.CopyFrom(expected)
            write_proto(self.staged("post_transform_anomalies") / ANOMALIES_FILE, anomalies)

    def _describe(self, stage: str, chain: Chain, options: Any, schema: Any, key: str) -> Any:
        folder = self.work_dir / f"{stage}-{key}"
        proto = compute_statistics(chain, self.parallelism, folder, options).proto
        self.save_statistics(stage, proto, schema)
        return proto

    def save_statistics(self, stage: str, proto: Any, schema: schema_pb2.Schema | None) -> None:
        write_proto(self.staged(f"{stage}_transform_stats") / STATISTICS_FILE, proto)
        if schema is not None:
            write_schema(self.staged(f"{stage}_transform_schema"), schema)

    def _dataset(self, span: _Span) -> Dataset:
        rows = {file.path: file.rows for receipt in span.receipts for file in receipt.outputs}
        options = ReadOptions(format=self.format)
        return plan_files(Listing(list(rows)), options, self.parallelism, self.work_dir, rows)

    def _write_groups(self, span: int, path: Path) -> None:
        """Tells the Trainer how the training rows were split, as their columns no longer may."""
        if not (self.folding.columns and "train" in self.splits):
            return
        kept, label = None, self.settings.label
        if self.spans[span].ledger.total.rows_dropped:  # By a preprocessing_fn.
            graph = self.staged("transform_graph")
            label = label or graph_schema(graph, raw=False).feature[0].name
            kept = Labeller(label, None, {}, graph=graph).rows_kept
        train, folder = Chain([self.datasets["train"][span]]), self.work_dir / f"folds-{span}"
        write_groups(self.folding, train, path, self.parallelism, folder, kept)

    def publish(self, details: Mapping[str, Any], analysed: Ledger) -> None:
        """Moves the outputs into place. The graph's ledger is `analysed` if no rows were
        transformed.
        """
        outputs = self.outputs.get("transformed_examples", ())
        for number, (output, span) in enumerate(zip(outputs, self.spans, strict=False)):
            self._write_groups(number, Path(output.uri, GROUPS_FILE))
            staged = span.staging, self.splits, self.format, span.ledger, span.receipts
            publish_examples(
                output.uri, *staged, {"is_transformed": True, "folding": self.folding.kind}
            )
        for folder in (self.work_dir / "outputs").iterdir():
            for path in folder.iterdir():
                shutil.move(path, Path(self.outputs[folder.name][0].uri, path.name))
        common = {
            "missing_labels": self.unlabeled,
            "readings": self.formats and stored_form(self.formats),
            "derivation": self.examples[-1].details.get("derivation"),
            "selection": self.examples[-1].details.get("selection"),
            "join": self.examples[-1].details.get("join"),
        }
        ledger = sum((span.ledger for span in self.spans), Ledger())
        graph = self.outputs["transform_graph"][0]
        write_manifest(graph.uri, ledger if ledger.files else analysed, {**details, **common})


def _splits(
    settings: TransformSettings, spans: Sequence[Examples]
) -> tuple[Sequence[str], Sequence[str]]:
    """The splits to analyse, and the splits to transform."""
    if (config := settings.splits_config) is not None:
        if not config.get("analyze"):
            raise InputError("Transform: splits_config has no split to analyze. Name one.")
        return config["analyze"], config.get("transform", [])
    for span in spans:
        if set(span.splits) != set(spans[0].splits):
            raise InputError(
                f"Transform: {span.uri} has other splits than {spans[0].uri}. Name those that "
                "they share in splits_config."
            )
    return ["train"], spans[0].splits


def _allowing_missing(schema: schema_pb2.Schema, name: str | None) -> schema_pb2.Schema:
    """A copy of the schema under which rows without this feature are not an anomaly."""
    relaxed = copy.deepcopy(schema)
    for feature in relaxed.feature:
        if feature.name == name:
            feature.ClearField("presence")
            feature.ClearField("shape")
    return relaxed


def _without_index_ranges(schema: schema_pb2.Schema) -> schema_pb2.Schema:
    relaxed = copy.deepcopy(schema)
    for feature in relaxed.feature:
        if feature.int_domain.is_categorical:
            feature.ClearField("int_domain")
    return relaxed


def function_by_name(path: str, config: Mapping[str, Any]) -> tuple[UserModule, Callable[..., Any]]:
    module_name, _, name = path.rpartition(".")
    if not module_name:
        raise InputError(f"Transform: {quote(path)} is not of the form 'package.module.function'.")
    module = UserModule(name=module_name)
    return module, function_in(module.load(), name, config)
