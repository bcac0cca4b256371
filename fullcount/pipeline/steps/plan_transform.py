"""Transform with a plan. TensorFlow is loaded only to write a graph."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.data.derived_columns import Derivation
from fullcount.data.manifest import read_manifest
from fullcount.data.readers.dataset import Chain
from fullcount.engine import Counts, Ledger, Needs
from fullcount.errors import listing, notify, quote, refuse
from fullcount.features.automatic import training_sample
from fullcount.features.drafting import Draft, Drafts, Request, draft_encodings
from fullcount.features.encodings import Kept, graph_problems, inexpressible
from fullcount.features.fitting import Fitting
from fullcount.features.materialize import Materializing
from fullcount.features.plan import Plan
from fullcount.features.raw_schema import allowing_gaps, columns_of, fitted_to, for_plans
from fullcount.features.target_encodings import FoldedRows, LabelMean, fold_numbers
from fullcount.imports import has_extra
from fullcount.pipeline.settings import TransformSettings
from fullcount.pipeline.step import Execution
from fullcount.pipeline.steps.transform_run import StatisticsOptions, TransformRun, function_by_name
from fullcount.statistics.files import read_statistics, statistics_path, write_graph_schema
from fullcount.statistics.settings import SummarySettings
from fullcount.statistics.value_counts import COUNTS_FOLDER, COUNTS_VERSION, Counted
from fullcount.storage.layout import PLAN_FOLDER


@dataclass(frozen=True)
class _PlanTransform:
    plan: Plan
    label: str | None
    folds_folder: Path

    @property
    def input_columns(self) -> list[str]:
        return list(self.plan.columns)

    @property
    def batch_rows(self) -> int:
        return self.plan.batch_rows

    @cached_property
    def schema(self) -> pa.Schema:
        """Parquet is read and written faster where it knows that a column has no nulls."""
        kept = {own.name for own in self.plan.encodings if isinstance(own, Kept)}
        return pa.schema(own.field.with_nullable(own.name in kept) for own in self.plan.outputs)

    def __call__(self, batch: pa.RecordBatch, first: int | None) -> tuple[pa.RecordBatch, int]:
        is_fitted = first is not None
        folded = FoldedRows(self.folds_folder, fold_numbers(first or 0, len(batch)))
        columns = self.plan.apply(batch, True, folded if is_fitted else None).columns
        transformed = pa.RecordBatch.from_arrays(columns, schema=self.schema)
        return transformed, 0 if self.label is None else transformed[self.label].null_count


def transform_by_plan(settings: TransformSettings, execution: Execution) -> None:
    run, statistics = TransformRun(settings, execution), execution.input_folder("statistics")
    if execution.inputs.get("analyzer_cache"):
        notify("The analyzer cache is not used, because it serves only a preprocessing_fn.")
    run.formats = run.formats and for_plans(run.formats)
    run.convert_columns()
    derivation = Derivation.from_stored(run.examples[-1].details.get("derivation"))
    raw_schema, folder = fitted_to(run.schema, run.formats or {}), run.staged("transform_graph")
    counted = _counts_in(statistics, run) if statistics else None
    drafts = _drafts(run, raw_schema, derivation, counted)
    has_graph = _has_graph(settings, drafts.drafts, derivation)
    fitting = Fitting(
        Chain(run.analysed),
        counted,
        folder / PLAN_FOLDER,
        run.parallelism,
        run.work_dir / "fitting",
    )
    encodings, left_out = fitting.fit(drafts)
    plan = Plan(encodings, derivation, fitting.plan_folder)
    plan.save()
    _announce(plan, left_out, drafts)
    scalars = [name for name, own in _columns(run, raw_schema).items() if not own.is_list]
    schema = _write_schemas(run, plan, allowing_gaps(raw_schema, scalars), has_graph)
    transform, key = _PlanTransform(plan, settings.label, fitting.folds_folder), plan.key
    needs = Needs(process=Needs.process + plan.lookup_bytes)
    run.transform(Materializing(transform, key, needs, run.analysed), [str(settings.label)])
    if run.format == "tfrecord" and any(own.dtype == "float64" for own in plan.outputs):
        notify(
            f"TFRecord rounds the label {quote(str(settings.label))} to float32. Parquet does not."
        )
    if not settings.disable_statistics:
        options = _statistics_options(settings, has_graph)
        if statistics and counted and options is _own_options:
            run.save_statistics("pre", _statistics_of(statistics, list(plan.columns)), run.schema)
        else:
            run.describe_inputs(list(plan.columns), options, key)
        run.describe_outputs(schema, options, key, in_range=options is _own_options)
    details = {"output_sources": plan.output_sources, "counted_again": sorted(fitting.read)}
    details |= {"left_out": left_out} if left_out else {}
    analysed = (Ledger({u.source: Counts(u.rows or 0, u.rows or 0)}) for u in fitting.chain.units)
    run.publish(details, Ledger() if run.spans else sum(analysed, Ledger()))


def _columns(run: TransformRun, schema: schema_pb2.Schema) -> Any:
    return columns_of(schema, run.analysed[0].schema, run.formats)


def _drafts(
    run: TransformRun, schema: schema_pb2.Schema, derivation: Derivation, counted: Counted | None
) -> Drafts:
    settings, sample = run.settings, partial(training_sample, Chain(run.analysed), counted)
    request = Request(settings.features, settings.label, settings.weight, settings.exclude)
    return draft_encodings(request, _columns(run, schema), derivation, sample)


def _announce(plan: Plan, left_out: Mapping[str, str], drafts: Drafts) -> None:
    for reason in dict.fromkeys(left_out.values()):
        names = listing(name for name, why in left_out.items() if why == reason)
        notify(f"Left out {names}: {reason}. To use a column even so, give it an encoding.")
    tentative = {own.encoding.column.name for own in drafts.drafts if own.choice.is_tentative}
    means = [own.column for own in plan.encodings if isinstance(own, LabelMean)]
    if ids := [own.name for own in means if own.type != "string" and own.name in tentative]:
        notify(f"The whole numbers in {listing(ids)} act like ids, and get a `label_mean` too.")


def _has_graph(
    settings: TransformSettings, drafts: Sequence[Draft], derivation: Derivation
) -> bool:
    encodings = [draft.encoding for draft in drafts]
    if settings.graph is False or (settings.graph is None and not has_extra("tfx")):
        return False
    if settings.graph is None and (clause := next(inexpressible(encodings), None)):
        notify(f"Transform writes only the plan, since {clause}.")
        return False
    refuse("", graph_problems(encodings))
    read = (own.column.name for own in encodings if own.name != settings.label)
    if derived := [name for name in dict.fromkeys(read) if name in derivation.expressions]:
        notify(
            f"A transform graph cannot run SQL, so it takes {listing(derived)} as inputs. Whatever "
            "calls the graph itself must derive them first."
        )
    return True


def _counts_in(statistics: Path, run: TransformRun) -> Counted | None:
    """StatisticsGen's tables, if they are of the very rows that are analysed."""
    manifest, digest = read_manifest(statistics), run.examples[0].digest("train")
    found = manifest.details.get("counts") if manifest else None
    is_same = len(run.examples) == 1 and list(run.analysed_splits) == ["train"]
    if is_same and digest and found == {"version": COUNTS_VERSION, "of": digest}:
        return Counted(statistics / COUNTS_FOLDER)
    notify(
        "Transform counts the rows itself: `statistics` needs to come from a StatisticsGen with "
        "keep_counts, on the one train split that is analysed."
    )
    return None


def _write_schemas(
    run: TransformRun, plan: Plan, raw: schema_pb2.Schema, has_graph: bool
) -> schema_pb2.Schema:
    """And the graph, if there is to be one. Returns the schema of the outputs."""
    folder, schema = run.staged("transform_graph"), plan.schema()
    if has_graph:
        from fullcount.tensorflow.transform.plan_graph import write_graph

        scratch, as_tf1 = run.work_dir / "graph", run.settings.force_tf_compat_v1
        schema = write_graph(plan, raw, folder, scratch, as_tf1)
        gc.collect()  # Graphs are cycles, and hold lookup tables of their own.
    write_graph_schema(folder, raw, raw=True)
    write_graph_schema(folder, schema, raw=False)
    return schema


def _statistics_options(settings: TransformSettings, has_graph: bool) -> StatisticsOptions:
    """TFDV's, where TensorFlow is loaded in any case."""
    if not (has_graph or settings.stats_options_updater_fn):
        return _own_options
    from fullcount.tensorflow.transform.statistics import stats_options

    name = settings.stats_options_updater_fn
    return partial(stats_options, function_by_name(name, {})[1] if name else None)


def _own_options(schema: schema_pb2.Schema, graph: Path | None = None) -> tuple[Any, Any]:
    indices = [feature.name for feature in schema.feature if feature.int_domain.is_categorical]
    return SummarySettings(categorical=frozenset(indices)), schema


def _statistics_of(statistics: Path, names: Sequence[str]) -> Any:
    """The train split's, for these columns."""
    proto, wanted = read_statistics(statistics_path(statistics, "train")), set(names)
    features = proto.datasets[0].features
    for place in reversed(range(len(features))):
        if features[place].path.step[0] not in wanted:
            del features[place]
    return proto
