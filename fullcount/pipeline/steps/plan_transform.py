"""Transform with a plan. TensorFlow is loaded only to write a graph."""

import gc
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.data.derived_columns import Derivation
from fullcount.data.ingest.prescan import find_features
from fullcount.data.manifest import read_manifest
from fullcount.data.readers.dataset import Chain
from fullcount.data.related.plan import JoinPlan
from fullcount.engine import Receipt, reconcile
from fullcount.errors import listing, notify, quote, refuse
from fullcount.features.automatic import training_sample
from fullcount.features.columns import Column
from fullcount.features.encoder import Encoder
from fullcount.features.encodings import Kept, Time, graph_problems, inexpressible
from fullcount.features.fitting import PlanFitter
from fullcount.features.materialize import Materializer
from fullcount.features.plan import Plan
from fullcount.features.raw_schema import (
    allowing_gaps,
    columns_of,
    of_unknown_length,
    plan_formats,
    with_formats,
)
from fullcount.features.reference import measure_columns
from fullcount.features.resolve import (
    FeatureSettings,
    Unfitted,
    UnfittedPlan,
    resolve_encodings,
    unused_columns,
)
from fullcount.features.target_encodings import LabelMean, Score
from fullcount.imports import has_extra
from fullcount.pipeline.settings import TransformSettings
from fullcount.pipeline.step import Execution
from fullcount.pipeline.steps.transform_run import StatisticsOptions, TransformRun, function_by_name
from fullcount.statistics.files import read_statistics, statistics_path, write_graph_schema
from fullcount.statistics.settings import SummarySettings
from fullcount.statistics.value_counts import COUNTS_FOLDER, SavedCounts, counts_origin
from fullcount.storage.files import link_or_copy
from fullcount.storage.layout import FOLDS_FOLDER, PLAN_FOLDER, plan_in

_FAILS_LATER = "what a model learns from that does not hold on later rows"


@dataclass(frozen=True)
class _PlanTransform:
    encoder: Encoder
    label: str | None

    @property
    def plan(self) -> Plan:
        return self.encoder.plan

    @property
    def input_columns(self) -> list[str]:
        return self.encoder.columns_for(list(self.plan.output_sources))

    @property
    def batch_rows(self) -> int:
        return self.plan.batch_rows

    @cached_property
    def schema(self) -> pa.Schema:
        """Parquet is read and written faster where it knows that a column has no nulls."""
        kept = {encoding.name for encoding in self.plan.encodings if isinstance(encoding, Kept)}
        return pa.schema(
            output.field.with_nullable(output.name in kept) for output in self.plan.outputs
        )

    def __call__(self, batch: pa.RecordBatch, first: int | None) -> tuple[pa.RecordBatch, int]:
        if first is None:
            encoded = self.plan.apply(batch, True)
        else:
            names = list(self.plan.output_sources)
            encoded = self.encoder(batch, names, first + np.arange(len(batch)))
        transformed = pa.RecordBatch.from_arrays(encoded.columns, schema=self.schema)
        return transformed, 0 if self.label is None else transformed[self.label].null_count


def transform_by_plan(settings: TransformSettings, execution: Execution) -> None:
    run, statistics = TransformRun(settings, execution), execution.input_folder("statistics")
    if execution.inputs.get("analyzer_cache"):
        notify("The analyzer cache is not used, because it serves only a preprocessing_fn.")
    raw_schema = _convert_columns(run)
    derivation = Derivation.from_stored(run.examples[-1].details.get("derivation"))
    value_counts = _counts_in(statistics, run) if statistics else None
    unfitted = _resolve(run, raw_schema, derivation, value_counts)
    has_graph = _has_graph(settings, unfitted.features, derivation)
    fitter = PlanFitter(
        Chain(run.analysed),
        run.folding,
        value_counts,
        run.staged("transform_graph") / PLAN_FOLDER,
        run.parallelism,
        run.work_dir / "fitting",
    )
    judged_folder = plan_in(execution.input_folder("judged_graph"))
    judged = Plan.load(judged_folder, derives=False) if judged_folder else None
    plan, left_out = _fit(run, fitter, unfitted, derivation, judged)
    plan, profiles = _measure_columns(run, plan, value_counts, judged)
    plan.save()
    _announce(plan, left_out, unfitted)

    schema = _write_schemas(run, plan, raw_schema, has_graph)
    key = plan.key
    _transform(run, Encoder(plan, fitter.folds_folder, run.folding), key)
    if not settings.disable_statistics:
        options = _statistics_options(settings, has_graph)
        if statistics and value_counts and options is _core_options:
            run.save_statistics("pre", _statistics_of(statistics, list(plan.columns)), run.schema)
        else:
            run.describe_inputs(list(plan.columns), options, key)
        run.describe_outputs(schema, options, key, in_range=options is _core_options)

    details = {"output_sources": plan.output_sources, "counted_again": sorted(fitter.read)}
    details |= {"left_out": left_out} if left_out else {}
    details["profiles"] = profiles
    if not settings.materialize:
        details["fitted_to"] = _keep_folds(run, plan, fitter.folds_folder)
    # A plan drops no row, so all that it has not transformed here go on to the Trainer.
    units = Chain([dataset for spans in run.datasets.values() for dataset in spans]).units
    passed_on = [Receipt(unit.key, unit.rows or 0, unit.rows or 0) for unit in units]
    run.publish(details, reconcile(units, passed_on))


def _convert_columns(run: TransformRun) -> schema_pb2.Schema:
    """Has `run` read the columns as a plan sees them, and returns their schema."""
    settings, stored = run.settings, run.analysed[0].schema
    targets, may_have_graph = (settings.label, settings.weight), settings.graph is not False
    run.formats = run.formats and plan_formats(run.formats, stored, targets, may_have_graph)
    run.convert_columns()
    schema = with_formats(run.schema, run.formats or {})
    if stored is None and (with_gaps := _scalars_among(of_unknown_length(schema), run)):
        return allowing_gaps(schema, with_gaps)
    return schema


def _fit(
    run: TransformRun,
    fitter: PlanFitter,
    unfitted: UnfittedPlan,
    derivation: Derivation,
    judged: Plan | None,
) -> tuple[Plan, dict[str, str]]:
    """The plan, and why it leaves out columns."""
    encodings, left_out = fitter.fit(unfitted)
    plan = Plan(encodings, derivation, fitter.plan_folder)
    failing = _failing_on_later_rows(plan, unfitted, fitter, _join_of(run))
    if judged:
        return _for_refit(plan, judged, failing if fitter.folding.time else plan.output_sources), {}
    kept = _without(plan, failing)
    gone = [name for name in plan.columns if name not in kept.columns]
    removed = plan.output_sources.keys() - kept.output_sources.keys()
    if parts := [name for name in sorted(removed) if plan.output_sources[name][0] not in gone]:
        notify(f"Left out the features {listing(parts)}: {_FAILS_LATER}.")
    return kept, left_out | dict.fromkeys(gone, _FAILS_LATER)


def _for_refit(plan: Plan, judged: Plan, unproven: Collection[str]) -> Plan:
    """The judged features, and those that only the newer rows show to hold, as a new price does."""
    kept = _without(plan, {*unproven} - judged.output_sources.keys())
    if added := sorted(kept.output_sources.keys() - judged.output_sources.keys()):
        notify(f"The refit model also uses {listing(added)}, as the newest rows call for.")
    return kept


def _measure_columns(
    run: TransformRun, plan: Plan, value_counts: SavedCounts | None, judged: Plan | None
) -> tuple[Plan, dict[str, Any]]:
    """The plan with its `shares`, and its columns' profiles. New rows are compared with both."""
    train, evaluation = Chain(run.analysed), Chain(run.datasets.get("eval", ()))
    where = run.parallelism, run.work_dir
    shares, profiles = measure_columns(plan, train, evaluation, value_counts, *where)
    if judged:  # Only it had later rows.
        for name in shares.keys() & judged.shares.keys():
            shares[name] = shares[name]._replace(unseen=judged.shares[name].unseen)
    return replace(plan, shares=shares), profiles


def _transform(run: TransformRun, encoder: Encoder, key: str) -> None:
    label = run.settings.label
    transform = _PlanTransform(encoder, label)
    run.transform(Materializer(transform, key, encoder.needs, run.analysed), [str(label)])
    if run.format == "tfrecord" and any(out.dtype == "float64" for out in encoder.plan.outputs):
        notify(f"TFRecord rounds the label {quote(str(label))} to float32. Parquet does not.")


def _failing_on_later_rows(
    plan: Plan, unfitted: UnfittedPlan, fitter: PlanFitter, join: JoinPlan
) -> set[str]:
    """Under a split by time, the outputs that `auto` chose and that fail."""
    tentative = (encoding for encoding, spec in unfitted.features if spec.is_tentative)
    chosen = {output.name for e in tentative for output in e.outputs} & {*plan.output_sources}
    chosen -= join.recency_and_frequency
    if not (fitter.folding.time and unfitted.coding and chosen):
        return set()
    from fullcount.pipeline.steps.later_rows import failing_outputs

    encoder = Encoder(plan, fitter.folds_folder, fitter.folding)
    where = fitter.parallelism, fitter.work_dir
    return failing_outputs(encoder, chosen, unfitted.coding, fitter.chain, *where, join.history)


def _without(plan: Plan, outputs: Collection[str]) -> Plan:
    """A time loses single parts. Another encoding goes, with its files, once all outputs do."""
    encodings = [
        replace(e, parts=[part for part in e.parts if f"{e.name}_{part}" not in outputs])
        if isinstance(e, Time)
        else e
        for e in plan.encodings
    ]
    kept = replace(
        plan, encodings=[e for e in encodings if {o.name for o in e.outputs} - {*outputs}]
    )
    for file in {i.file for i in plan.indexings} - {i.file for i in kept.indexings} - {None}:
        plan.vocabularies.path(str(file)).unlink()
        plan.vocabularies.table_path(file).unlink(missing_ok=True)
    return kept


def _keep_folds(run: TransformRun, plan: Plan, folds: Path) -> list[str]:
    """Keeps what a Trainer needs to encode the analysed rows, and returns their digests."""
    for file in (e.indexing.file for e in plan.encodings if isinstance(e, Score)):
        link_or_copy(
            folds / f"{file}.npy", run.staged("transform_graph") / FOLDS_FOLDER / f"{file}.npy"
        )
    return [span.identity(split) for split in run.analysed_splits for span in run.examples]


def _scalars_among(names: Sequence[str], run: TransformRun) -> set[str]:
    """Of features in TFRecords. Unless ExampleGen has listed the others, that takes a pass."""
    if all("lists" in span.details for span in run.examples):
        return {*names}.difference(*(span.details["lists"] for span in run.examples))
    scalars = {*names}
    for number, dataset in enumerate(d for split in run.datasets.values() for d in split):
        where = run.parallelism, run.work_dir / f"features-{number}"
        for features in find_features(dataset, *where) if scalars else ():
            scalars -= features.long_lists
    return scalars


def _join_of(run: TransformRun) -> JoinPlan:
    return JoinPlan.among(run.examples[-1].details)


def _columns(run: TransformRun, schema: schema_pb2.Schema) -> dict[str, Column]:
    return columns_of(schema, run.analysed[0].schema, run.formats)


def _resolve(
    run: TransformRun,
    schema: schema_pb2.Schema,
    derivation: Derivation,
    value_counts: SavedCounts | None,
) -> UnfittedPlan:
    settings, chain = run.settings, Chain(run.analysed)
    sample = partial(training_sample, chain, value_counts, run.parallelism, run.work_dir)
    named = settings.label, settings.weight, settings.exclude
    unused = unused_columns(run.examples[-1].details)
    time = run.folding.time.name if run.folding.time else None
    request = FeatureSettings(settings.features, *named, unused, _join_of(run).amounts, time)
    return resolve_encodings(request, _columns(run, schema), derivation, sample)


def _announce(plan: Plan, left_out: Mapping[str, str], unfitted: UnfittedPlan) -> None:
    for reason in dict.fromkeys(left_out.values()):
        names = listing(name for name, why in left_out.items() if why == reason)
        notify(f"Left out {names}: {reason}. To use a column even so, give it an encoding.")
    tentative = {encoding.column.name for encoding, spec in unfitted.features if spec.is_tentative}
    means = [encoding.column for encoding in plan.encodings if isinstance(encoding, LabelMean)]
    if ids := [
        column.name for column in means if column.type != "string" and column.name in tentative
    ]:
        notify(f"Single values of {listing(ids)} tell of the label, and get a `label_mean` too.")


def _has_graph(
    settings: TransformSettings, unfitted: Sequence[Unfitted], derivation: Derivation
) -> bool:
    encodings = [feature.encoding for feature in unfitted]
    if settings.graph is False or (settings.graph is None and not has_extra("tfx")):
        return False
    if settings.graph is None and (clause := next(inexpressible(encodings), None)):
        notify(f"Transform writes only the plan, since {clause}.")
        return False
    refuse("", graph_problems(encodings))
    read = (
        c.name
        for encoding in encodings
        if encoding.name != settings.label
        for c in encoding.columns
    )
    if derived := [name for name in dict.fromkeys(read) if name in derivation.expressions]:
        notify(
            f"A transform graph cannot run SQL, so it takes {listing(derived)} as inputs. Whatever "
            "calls the graph itself must derive them first."
        )
    return True


def _counts_in(statistics: Path, run: TransformRun) -> SavedCounts | None:
    """StatisticsGen's value counts, if they are of exactly the rows that are analysed."""
    manifest, examples = read_manifest(statistics), run.examples[0]
    recorded = manifest.details.get("counts") if manifest else None
    is_same = len(run.examples) == 1 and list(run.analysed_splits) == ["train"]
    if is_same and examples.digest("train") and recorded == counts_origin(examples):
        return SavedCounts(statistics / COUNTS_FOLDER)
    notify(
        "Transform counts the rows itself: `statistics` needs to come from a StatisticsGen with "
        "keep_counts, on the one train split that is analysed."
    )
    return None


def _write_schemas(
    run: TransformRun, plan: Plan, raw: schema_pb2.Schema, has_graph: bool
) -> schema_pb2.Schema:
    """Writes both schemas and, with `has_graph`, the graph. Returns the schema of the outputs."""
    folder, schema = run.staged("transform_graph"), plan.schema()
    scalars = [name for name, column in _columns(run, raw).items() if not column.is_list]
    raw = allowing_gaps(raw, scalars)
    if has_graph:
        from fullcount.tensorflow.transform.plan_graph import write_graph

        scratch, as_tf1 = run.work_dir / "graph", run.settings.force_tf_compat_v1
        if rounded := [column.name for column in plan.ranked if column.type == "float"]:
            notify(
                f"A transform graph takes {listing(rounded)} as float32, which merges values that "
                "the plan keeps apart. `predict` and `serve` use the plan."
            )
        schema = write_graph(plan, raw, folder, scratch, as_tf1)
        gc.collect()  # Graphs are cycles, and hold lookup tables of their own.
    write_graph_schema(folder, raw, raw=True)
    write_graph_schema(folder, schema, raw=False)
    return schema


def _statistics_options(settings: TransformSettings, has_graph: bool) -> StatisticsOptions:
    """TFDV's options if TensorFlow is loaded in any case, or else the core's."""
    if not (has_graph or settings.stats_options_updater_fn):
        return _core_options
    from fullcount.tensorflow.transform.statistics import stats_options

    name = settings.stats_options_updater_fn
    return partial(stats_options, function_by_name(name, {})[1] if name else None)


def _core_options(schema: schema_pb2.Schema, graph: Path | None = None) -> tuple[Any, Any]:
    indices = [feature.name for feature in schema.feature if feature.int_domain.is_categorical]
    return SummarySettings(categorical=frozenset(indices)), schema


def _statistics_of(statistics: Path, names: Sequence[str]) -> Any:
    """The train split's statistics for these columns."""
    proto, kept = read_statistics(statistics_path(statistics, "train")), set(names)
    features = proto.datasets[0].features
    for index in reversed(range(len(features))):
        if features[index].path.step[0] not in kept:
            del features[index]
    return proto
