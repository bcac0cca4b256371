"""Runs one execution of Transform, from its input artifacts to its published outputs."""

import gc
import json
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow_data_validation as tfdv
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx.components.transform import executor as stock
from tfx.components.transform import executor_utils
from tfx.components.transform.stats_options_util import StatsType
from tfx.components.util import examples_utils
from tfx.proto import example_gen_pb2, transform_pb2
from tfx.types import Artifact
from tfx.utils import io_utils, json_utils

from fullcount.components import base
from fullcount.components.executor import Artifacts, Executor, Step
from fullcount.engine import Ledger, Receipt, reconcile
from fullcount.errors import InputError, quote
from fullcount.formats import (
    Dataset,
    ReadOptions,
    open_examples,
    part_path,
    publish_examples,
)
from fullcount.formats.planning import plan_files
from fullcount.statistics import compute_statistics
from fullcount.transform.analysis import Caches
from fullcount.transform.derived import derive_function
from fullcount.transform.fitting import Fitted, Preprocessing, fit
from fullcount.transform.materialize import materialize
from fullcount.transform.sources import Sources
from fullcount.transform.statistics import SelectedColumns, allowing_missing, stats_options
from fullcount.transform.user_code import UserModule, function_in

log = logging.getLogger(__name__)

_UPDATER = "stats_options_updater_fn"
_STOCK_PAYLOADS = (example_gen_pb2.FORMAT_TF_SEQUENCE_EXAMPLE, example_gen_pb2.FORMAT_PROTO)


class TransformExecutor(Executor):
    MAIN_OUTPUT = "transform_graph"
    FOLLOWS_MEMORY = True

    def prepare(self, inputs: Artifacts, outputs: Artifacts, properties: Any) -> Any:
        if not _needs_stock(inputs):
            executor_utils.MatchNumberOfTransformedExamplesArtifacts(inputs, outputs)
        return properties

    def modules(self, properties: Any) -> Sequence[UserModule]:
        if properties.get("module_file"):
            return [_module_at(properties["module_file"])]
        names = (properties.get(key) or "" for key in ("preprocessing_fn", _UPDATER))
        return [UserModule(name=name.rpartition(".")[0]) for name in names if "." in name]

    def run(self, step: Step) -> None:
        if _needs_stock(step.inputs):
            _run_stock(step.inputs, step.outputs, step.properties)
            return
        _Run(step).run()
        gc.collect()  # Graphs are cycles, and hold lookup tables that the next step has no use for.


@dataclass(frozen=True)
class _Span:
    """The transformed files of one Examples artifact, waiting in `staging`."""

    staging: Path
    ledger: Ledger
    receipts: Sequence[Receipt]


class _Run:
    """One execution. Everything is made in the work area, and published once all of it is there."""

    def __init__(self, step: Step) -> None:
        self.inputs, self.properties = inputs, properties = step.inputs, step.properties
        self.outputs = {key: artifacts for key, artifacts in step.outputs.items() if artifacts}
        self.parallelism, self.work_dir = step.parallelism, step.work_dir
        shutil.rmtree(self.work_dir / "outputs", ignore_errors=True)  # An interrupted run's.
        self.examples = [open_examples(artifact.uri) for artifact in inputs["examples"]]
        self.splits = self._splits()
        names = dict.fromkeys([*self.splits.analyze, *self.splits.transform])
        self.datasets = {name: [span.dataset(name) for span in self.examples] for name in names}
        self.analysed = [d for name in self.splits.analyze for d in self.datasets[name]]
        self.format = properties.get("output_format") or self.examples[-1].format
        if "transformed_examples" not in self.outputs:
            self.format = "parquet"  # Only the statistics will read it.
        self.schema = _read_schema(inputs["schema"][0])
        self.has_statistics = "pre_transform_stats" in self.outputs and not properties.get(
            "disable_statistics"
        )

    def run(self) -> None:
        old_cache = self.inputs.get("analyzer_cache")
        caches = Caches(
            Path(old_cache[0].uri).absolute() if old_cache else None,
            self._staged("updated_analyzer_cache")
            if "updated_analyzer_cache" in self.outputs
            else None,
        )
        with self._user_functions() as (preprocessing, updater):
            graph_dir, scratch = self._staged("transform_graph"), self.work_dir / "analysis"
            fitted = fit(preprocessing, self.analysed, graph_dir, self.parallelism, scratch, caches)
            spans = []
            if "transformed_examples" in self.outputs or self.has_statistics:
                spans = self._transform(fitted)
            unlabeled = sum(receipt.value for span in spans for receipt in span.receipts)
            if unlabeled:
                _note_unlabeled(unlabeled, self.properties["label"], fitted)
            if self.has_statistics:
                self._statistics(fitted, spans, updater, unlabeled)
        self._publish(fitted, spans, unlabeled)

    def _splits(self) -> transform_pb2.SplitsConfig:
        given = self.properties.get("splits_config")
        try:
            splits = executor_utils.ResolveSplitsConfig(given, self.inputs["examples"])
        except ValueError as error:
            raise InputError(f"Transform: {error}") from None
        if not given:  # Stock lists them in the order of a set, which differs from run to run.
            splits.transform[:] = self.examples[0].splits
        return splits

    @contextmanager
    def _user_functions(self) -> Iterator[tuple[Preprocessing, Callable[..., Any] | None]]:
        get = self.properties.get
        config = json_utils.loads(get("custom_config") or "null") or {}
        module, schema, updater = None, self.schema, None
        with ExitStack() as stack:
            if get("module_file"):
                module = _module_at(get("module_file"))
                loaded = stack.enter_context(module.loaded())
                function = function_in(
                    loaded, get("preprocessing_fn") or "preprocessing_fn", config
                )
                if hasattr(loaded, _UPDATER):
                    updater = function_in(loaded, _UPDATER, config)
            elif get("preprocessing_fn"):
                module, function = _by_name(get("preprocessing_fn"), config)
            else:
                exclude = json.loads(get("exclude") or "[]")
                function = derive_function(schema, self.analysed[0].schema, get("label"), exclude)
                schema = function.schema
            if get(_UPDATER):
                updater = _by_name(get(_UPDATER), config)[1]
            tf1, keep = bool(get("force_tf_compat_v1")), bool(get("keep_filled_labels"))
            yield Preprocessing(function, schema, module, tf1, get("label"), keep), updater

    def _transform(self, fitted: Fitted) -> list[_Span]:
        """All splits of all spans go in one Beam job."""
        places = [(i, split) for i in range(len(self.examples)) for split in self.splits.transform]
        sources = Sources([self.datasets[split][span] for span, split in places])
        stagings = [self.work_dir / f"span-{span}" for span in range(len(self.examples))]
        paths, span_of = [], {}
        for part in sources.units:
            span, split = places[part.dataset]
            paths.append(part_path(stagings[span], split, part.position, self.format))
            span_of[part.key] = span
        receipts = materialize(fitted, sources, paths, self.format, self.parallelism, self.work_dir)
        reconcile(sources.units, receipts)
        spans = []
        for span, staging in enumerate(stagings):
            units = [part for part in sources.units if span_of[part.key] == span]
            own = [receipt for receipt in receipts if span_of[receipt.unit] == span]
            spans.append(_Span(staging, reconcile(units, own), own))
        return spans

    def _statistics(
        self, fitted: Fitted, spans: Sequence[_Span], updater: Any, unlabeled: int
    ) -> None:
        read = dict.fromkeys([*fitted.transform.input_columns, *fitted.analysis.columns])
        raw = SelectedColumns(Sources(self.analysed), list(read))
        transformed = SelectedColumns(Sources([self._staged_dataset(span) for span in spans]))
        schema = (
            allowing_missing(fitted.schema, self.properties["label"])
            if unlabeled
            else fitted.schema
        )
        graph_dir = self._staged("transform_graph")
        for stage, dataset, options in (
            ("pre", raw, stats_options(updater, StatsType.PRE_TRANSFORM, self.schema)),
            (
                "post",
                transformed,
                stats_options(updater, StatsType.POST_TRANSFORM, schema, graph_dir),
            ),
        ):
            proto = compute_statistics(
                dataset, self.parallelism, self.work_dir / stage, options
            ).proto
            stats_file = self._staged(f"{stage}_transform_stats") / stock.STATS_FILE
            stats_file.write_bytes(proto.SerializeToString())
            if options.schema is not None:
                schema_file = self._staged(f"{stage}_transform_schema") / "schema.pbtxt"
                io_utils.write_pbtxt_file(str(schema_file), options.schema)
        if options.schema is not None:
            anomalies = tfdv.validate_statistics(proto, options.schema)
            anomalies_file = self._staged("post_transform_anomalies") / "SchemaDiff.pb"
            anomalies_file.write_bytes(anomalies.SerializeToString())

    def _staged_dataset(self, span: _Span) -> Dataset:
        rows = {file.path: file.rows for receipt in span.receipts for file in receipt.outputs}
        options = ReadOptions(format=self.format)
        return plan_files(list(rows), options, self.parallelism, self.work_dir, rows)

    def _publish(self, fitted: Fitted, spans: Sequence[_Span], unlabeled: int) -> None:
        splits = list(self.splits.transform)
        for artifact, span in zip(
            self.outputs.get("transformed_examples", ()), spans, strict=False
        ):
            publish_examples(
                artifact.uri, span.staging, splits, self.format, span.ledger, span.receipts
            )
            base.describe_examples(artifact, splits, self.format)
            base.record_ledger(artifact, span.ledger)
        for folder in (self.work_dir / "outputs").iterdir():
            uri = Path(self.outputs[folder.name][0].uri)
            uri.mkdir(parents=True, exist_ok=True)
            for path in folder.iterdir():
                shutil.move(path, uri / path.name)
        analysis = fitted.analysis
        details = {
            "output_sources": fitted.output_sources,
            "missing_labels": unlabeled,
            "analysis": {
                "ledger": analysis.ledger.to_dict(),
                "phases": analysis.phases,
                "cached_rows": analysis.cached_rows,
                "stock_analyzers": analysis.stock_analyzers,
            },
        }
        ledger = sum((span.ledger for span in spans), Ledger())
        base.record_ledger(
            self.outputs["transform_graph"][0], ledger if ledger.files else analysis.ledger, details
        )

    def _staged(self, output_key: str) -> Path:
        folder = self.work_dir / "outputs" / output_key
        folder.mkdir(parents=True, exist_ok=True)
        return folder


def _note_unlabeled(rows: int, label: str, fitted: Fitted) -> None:
    sources = fitted.output_sources[label]
    result = (
        "" if list(sources) == [label] else f", so their label {quote(label)} is written as missing"
    )
    log.warning(f"{rows:,} rows have no value in {', '.join(map(quote, sources))}{result}.")


def _read_schema(artifact: Artifact) -> schema_pb2.Schema:
    return io_utils.SchemaReader().read(io_utils.get_only_uri_in_dir(artifact.uri))


def _module_at(module_file: str) -> UserModule:
    return UserModule(Path(io_utils.ensure_local(module_file)).absolute())


def _by_name(path: str, config: dict[str, Any]) -> tuple[UserModule, Callable[..., Any]]:
    module_name, _, name = path.rpartition(".")
    if not module_name:
        raise InputError(f"Transform: {quote(path)} is not of the form 'package.module.function'.")
    module = UserModule(name=module_name)
    return module, function_in(module.load(), name, config)


def _needs_stock(inputs: Artifacts) -> bool:
    return examples_utils.get_payload_format(inputs["examples"][0]) in _STOCK_PAYLOADS


def _run_stock(inputs: Artifacts, outputs: Artifacts, properties: Any) -> None:
    """For records that are not tf.Examples, which only stock Transform can decode."""
    if any(properties.get(key) for key in ("label", "output_format")) or not (
        properties.get("module_file") or properties.get("preprocessing_fn")
    ):
        raise InputError(
            "Transform: these examples are SequenceExamples or other protos. They need a "
            "module_file or preprocessing_fn, and take neither label nor output_format."
        )
    log.warning(
        "The examples are not tf.Examples or Parquet, so stock Transform runs: on one core, "
        "outside the memory budget and without a ledger."
    )
    executor = stock.Executor()
    executor._beam_pipeline_args = ["--runner=FnApiRunner"]
    with ExitStack() as stack:
        if properties.get("module_file"):  # Stock finds its neighbours through a wheel.
            stack.enter_context(_module_at(properties["module_file"]).loaded())
        executor.Do(inputs, outputs, properties)
