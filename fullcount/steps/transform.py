"""Transform: fits a preprocessing_fn and applies it. Importing this loads TensorFlow."""

import gc
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fullcount.artifacts.examples import Examples, open_examples, publish_examples
from fullcount.artifacts.layout import ANOMALIES_FILE, STATISTICS_FILE, data_path
from fullcount.artifacts.manifest import write_manifest
from fullcount.artifacts.protos import read_schema, write_proto, write_schema
from fullcount.engine import Ledger, Receipt, reconcile
from fullcount.engine.runner import start_workers
from fullcount.errors import InputError, listing, notify, quote
from fullcount.read_options import ReadOptions
from fullcount.readers.chain import Chain
from fullcount.readers.dataset import Dataset
from fullcount.readers.planning import plan_files
from fullcount.readers.readings import (
    Readings,
    common_readings,
    differing,
    for_tensors,
    stored_form,
)
from fullcount.readers.tables import Listing
from fullcount.statistics.compute import compute_statistics
from fullcount.steps.settings import TransformSettings
from fullcount.steps.step import Execution
from fullcount.transform.analysis import Caches
from fullcount.transform.derived import derive_function
from fullcount.transform.fitting import Fitted, Preprocessing, fit
from fullcount.transform.materialize import materialize
from fullcount.transform.program import NEEDS
from fullcount.transform.raw_schema import fitted_to
from fullcount.transform.statistics import allowing_missing, stats_options
from fullcount.usercode.modules import UserModule, function_in
from fullcount.validation.tfdv_core import validate

_UPDATER = "stats_options_updater_fn"


def transform(settings: TransformSettings, execution: Execution) -> None:
    _Run(settings, execution).run()
    gc.collect()  # Graphs are cycles, and hold lookup tables that the next step has no use for.


@dataclass(frozen=True)
class _Span:
    """The transformed files of one Examples artifact, waiting in `staging`."""

    staging: Path
    ledger: Ledger
    receipts: Sequence[Receipt]


class _Run:
    """Everything is made in the work area, and published once all of it is there."""

    def __init__(self, settings: TransformSettings, execution: Execution) -> None:
        self.settings, self.outputs = settings, execution.outputs
        self.parallelism, self.work_dir = execution.parallelism, execution.work_dir
        shutil.rmtree(self.work_dir / "outputs", ignore_errors=True)  # An interrupted run's.
        self.examples = [open_examples(artifact.uri) for artifact in execution.inputs["examples"]]
        analysed, self.splits = _splits(settings, self.examples)
        names = dict.fromkeys([*analysed, *self.splits])
        self.datasets = {name: [span.dataset(name) for span in self.examples] for name in names}
        self.analysed_splits, self.raw_analysed = analysed, self._datasets_of(analysed)
        found = [span.readings for span in self.examples if span.readings is not None]
        self.readings: Readings | None = (
            for_tensors(common_readings(found)) if len(found) == len(self.examples) else None
        )
        format = settings.output_format or self.examples[-1].format
        self.format = format if settings.materialize else "parquet"  # Only statistics read it.
        self.schema = read_schema(execution.inputs["schema"][0].uri)
        kept = None if settings.disable_analyzer_cache else self._staged("updated_analyzer_cache")
        self.caches = Caches(execution.input_folder("analyzer_cache"), kept)

    def run(self) -> None:
        settings, graph_dir = self.settings, self._staged("transform_graph")
        # Tracing takes seconds, on one core.
        start_workers(
            Chain(self.raw_analysed).units, self.parallelism, NEEDS, materialize.__module__
        )
        with self._user_functions() as (function, updater):
            self._convert_columns()
            scratch, analysed = self.work_dir / "analysis", self._datasets_of(self.analysed_splits)
            fitted = fit(function, analysed, graph_dir, self.parallelism, scratch, self.caches)
            is_read = settings.materialize or not settings.disable_statistics
            spans = self._transform(fitted) if is_read else []
            unlabeled = sum(receipt.value for span in spans for receipt in span.receipts)
            if unlabeled:
                _note_unlabeled(unlabeled, str(settings.label), fitted)
            _note_lost_detail(fitted, self.readings or {}, self.format)
            if not settings.disable_statistics:
                self._statistics(fitted, spans, updater, unlabeled)
        self._publish(fitted, spans, unlabeled)

    def _datasets_of(self, splits: Sequence[str]) -> list[Dataset]:
        return [dataset for split in splits for dataset in self.datasets[split]]

    def _convert_columns(self) -> None:
        """Gives every span's rows the one form that scoring will give new rows."""
        for number, span in enumerate(self.examples if self.readings else ()):
            changed = differing(self.readings or {}, span.readings or {})
            for datasets in self.datasets.values():
                datasets[number] = datasets[number].read_as(changed)

    @contextmanager
    def _user_functions(self) -> Iterator[tuple[Preprocessing, Callable[..., Any] | None]]:
        settings, module, updater = self.settings, None, None
        schema = fitted_to(self.schema, self.readings or {})
        config, label = settings.revived_config or settings.custom_config or {}, settings.label
        with ExitStack() as stack:
            if settings.module_file:
                (module,) = settings.modules()
                loaded = stack.enter_context(module.loaded())
                function = function_in(loaded, "preprocessing_fn", config)
                if hasattr(loaded, _UPDATER):
                    updater = function_in(loaded, _UPDATER, config)
            elif settings.preprocessing_fn:
                module, function = _by_name(settings.preprocessing_fn, config)
            else:
                stored = self.raw_analysed[0].schema
                function = derive_function(schema, stored, label, settings.exclude, self.readings)
                schema, self.readings = function.schema, function.readings
            if settings.stats_options_updater_fn:
                updater = _by_name(settings.stats_options_updater_fn, config)[1]
            tf1, keep = settings.force_tf_compat_v1, settings.keep_filled_labels
            yield Preprocessing(function, schema, module, tf1, label, keep), updater

    def _transform(self, fitted: Fitted) -> list[_Span]:
        """All splits of all spans go in one job."""
        places = [(span, split) for span in range(len(self.examples)) for split in self.splits]
        chain = Chain([self.datasets[split][span] for span, split in places])
        stagings = [self.work_dir / f"span-{span}" for span in range(len(self.examples))]
        paths, span_of = [], {}
        for unit in chain.units:
            span, split = places[unit.dataset]
            paths.append(data_path(stagings[span], split, unit.position, self.format))
            span_of[unit.key] = span
        receipts = materialize(fitted, chain, paths, self.format, self.parallelism, self.work_dir)
        reconcile(chain.units, receipts)
        spans = []
        for span, staging in enumerate(stagings):
            units = [unit for unit in chain.units if span_of[unit.key] == span]
            own = [receipt for receipt in receipts if span_of[receipt.unit] == span]
            spans.append(_Span(staging, reconcile(units, own), own))
        return spans

    def _statistics(
        self, fitted: Fitted, spans: Sequence[_Span], updater: Any, unlabeled: int
    ) -> None:
        read = dict.fromkeys([*fitted.transform.input_columns, *fitted.analysis.columns])
        schema = allowing_missing(fitted.schema, self.settings.label if unlabeled else None)
        graph_dir, transformed = self._staged("transform_graph"), list(map(self._dataset, spans))
        for stage, chain, options in (
            ("pre", Chain(self.raw_analysed, list(read)), stats_options(updater, self.schema)),
            ("post", Chain(transformed), stats_options(updater, schema, graph_dir)),
        ):
            folder = self.work_dir / f"{stage}-{fitted.key}"
            proto = compute_statistics(chain, self.parallelism, folder, options).proto
            write_proto(self._staged(f"{stage}_transform_stats") / STATISTICS_FILE, proto)
            if options.schema is not None:
                write_schema(self._staged(f"{stage}_transform_schema"), options.schema)
        if options.schema is not None:
            anomalies = validate(proto, options.schema)
            write_proto(self._staged("post_transform_anomalies") / ANOMALIES_FILE, anomalies)

    def _dataset(self, span: _Span) -> Dataset:
        rows = {file.path: file.rows for receipt in span.receipts for file in receipt.outputs}
        options = ReadOptions(format=self.format)
        return plan_files(Listing(list(rows)), options, self.parallelism, self.work_dir, rows)

    def _publish(self, fitted: Fitted, spans: Sequence[_Span], unlabeled: int) -> None:
        for output, span in zip(self.outputs.get("transformed_examples", ()), spans, strict=False):
            publish_examples(
                output.uri, span.staging, self.splits, self.format, span.ledger, span.receipts
            )
        for folder in (self.work_dir / "outputs").iterdir():
            for path in folder.iterdir():
                shutil.move(path, Path(self.outputs[folder.name][0].uri, path.name))
        analysis = fitted.analysis
        details = {
            "output_sources": fitted.output_sources,
            "missing_labels": unlabeled,
            "readings": self.readings and stored_form(self.readings),
            "skips_filters": fitted.skips_filters,
            "analysis": {
                "ledger": analysis.ledger.to_dict(),
                "phases": analysis.phases,
                "cached_rows": analysis.cached_rows,
                "stock_analyzers": analysis.stock_analyzers,
            },
        }
        ledger = sum((span.ledger for span in spans), Ledger())
        graph = self.outputs["transform_graph"][0]
        write_manifest(graph.uri, ledger if ledger.files else analysis.ledger, details)

    def _staged(self, output_key: str) -> Path:
        folder = self.work_dir / "outputs" / output_key
        folder.mkdir(parents=True, exist_ok=True)
        return folder


def _splits(
    settings: TransformSettings, spans: Sequence[Examples]
) -> tuple[Sequence[str], Sequence[str]]:
    """Those to analyse, and those to transform."""
    if (given := settings.splits_config) is not None:
        if not given.get("analyze"):
            raise InputError("Transform: splits_config has no split to analyze. Name one.")
        return given["analyze"], given.get("transform", [])
    for span in spans:
        if set(span.splits) != set(spans[0].splits):
            raise InputError(
                f"Transform: {span.uri} has other splits than {spans[0].uri}. Name those that "
                "they share in splits_config."
            )
    return ["train"], spans[0].splits


def _note_unlabeled(rows: int, label: str, fitted: Fitted) -> None:
    sources = fitted.output_sources[label]
    written = f", so their label {quote(label)} is written as missing"
    result = "" if list(sources) == [label] else written
    notify(f"{rows:,} rows have no value in {', '.join(map(quote, sources))}{result}.")


def _note_lost_detail(fitted: Fitted, readings: Readings, format: str) -> None:
    read = [name for name in fitted.transform.input_columns if name in readings]
    if gaps := [name for name in read if readings[name].has_gaps and not readings[name].fills_gaps]:
        notify(
            f"The lists in {listing(gaps)} differ in length and hold nulls, which a tensor cannot. "
            "The preprocessing_fn sees them without."
        )
    if format == "tfrecord" and fitted.label and fitted.label.exact_from:
        notify(
            f"TFRecord rounds the label {quote(fitted.label.name)} to float32. Parquet does not."
        )


def _by_name(path: str, config: Mapping[str, Any]) -> tuple[UserModule, Callable[..., Any]]:
    module_name, _, name = path.rpartition(".")
    if not module_name:
        raise InputError(f"Transform: {quote(path)} is not of the form 'package.module.function'.")
    module = UserModule(name=module_name)
    return module, function_in(module.load(), name, config)
