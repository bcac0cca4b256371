"""The Transform step: fits a plan or a preprocessing_fn, and applies it.

The plan's side is in `plan_transform`. Only the functions that need TensorFlow import it.
"""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from fullcount.data.column_formats import ColumnFormats
from fullcount.data.readers.dataset import Chain
from fullcount.engine.runner import start_workers
from fullcount.engine.user_modules import function_in
from fullcount.errors import listing, notify, quote
from fullcount.features.profiles import stored_profiles
from fullcount.features.raw_schema import columns_of, with_formats
from fullcount.features.reference import sampled_columns
from fullcount.pipeline.settings import TransformSettings
from fullcount.pipeline.step import Execution
from fullcount.pipeline.steps.plan_transform import transform_by_plan
from fullcount.pipeline.steps.transform_run import TransformRun, function_by_name

if TYPE_CHECKING:
    from fullcount.tensorflow.transform.fitting import Fitted, Preprocessing

_UPDATER = "stats_options_updater_fn"


def transform(settings: TransformSettings, execution: Execution) -> None:
    settings.require_extras()
    if not settings.has_function:
        transform_by_plan(settings, execution)
        return
    old_cache = execution.input_folder("analyzer_cache")
    _transform_by_function(TransformRun(settings, execution), old_cache)
    gc.collect()  # Graphs are cycles, and hold lookup tables that the next step has no use for.


def _transform_by_function(run: TransformRun, old_cache: Path | None) -> None:
    from fullcount.tensorflow.transform.analysis import Caches
    from fullcount.tensorflow.transform.fitting import fit
    from fullcount.tensorflow.transform.program import NEEDS

    settings, graph_dir = run.settings, run.staged("transform_graph")
    new_cache = None if settings.disable_analyzer_cache else run.staged("updated_analyzer_cache")
    # Tracing takes seconds on one core, in which the workers can import TensorFlow.
    start_workers(Chain(run.raw_analysed).units, run.parallelism, NEEDS, Caches.__module__)
    with _loaded_functions(run) as preprocessing:
        run.convert_columns()
        scratch, caches = run.work_dir / "analysis", Caches(old_cache, new_cache)
        fitted = fit(preprocessing, run.analysed, graph_dir, run.parallelism, scratch, caches)
        run.transform(fitted.materialize, fitted.output_sources.get(str(settings.label), ()))
        _note_lost_detail(fitted, run.formats or {}, run.format)
        if not settings.disable_statistics:
            read = dict.fromkeys([*fitted.transform.input_columns, *fitted.analysis.columns])
            run.describe_inputs(list(read), preprocessing.stats_options, fitted.key)
            run.describe_outputs(fitted.schema, preprocessing.stats_options, fitted.key)
    analysis = fitted.analysis
    columns = columns_of(
        with_formats(run.schema, run.formats or {}), run.analysed[0].schema, run.formats
    )
    inputs = [name for name in fitted.transform.input_columns if name in columns]
    sample = sampled_columns(Chain(run.analysed), inputs, run.parallelism, run.work_dir)
    details = {
        "profiles": stored_profiles(map(columns.__getitem__, inputs), sample),
        "output_sources": fitted.output_sources,
        "skips_filters": fitted.skips_filters,
        "label_care": fitted.label and asdict(fitted.label),
        "analysis": {
            "ledger": analysis.ledger.to_dict(),
            "phases": analysis.phases,
            "cached_rows": analysis.cached_rows,
            "stock_analyzers": analysis.stock_analyzers,
        },
    }
    run.publish(details, analysis.ledger)


@contextmanager
def _loaded_functions(run: TransformRun) -> Iterator["Preprocessing"]:
    from fullcount.tensorflow.transform.fitting import Preprocessing

    settings, updater = run.settings, None
    schema = with_formats(run.schema, run.formats or {})
    config, label = settings.revived_config or settings.custom_config or {}, settings.label
    with ExitStack() as stack:
        if settings.module_file:
            (module,) = settings.modules()
            loaded = stack.enter_context(module.loaded())
            function = function_in(loaded, "preprocessing_fn", config)
            if hasattr(loaded, _UPDATER):
                updater = function_in(loaded, _UPDATER, config)
        else:
            module, function = function_by_name(str(settings.preprocessing_fn), config)
        if settings.stats_options_updater_fn:
            updater = function_by_name(settings.stats_options_updater_fn, config)[1]
        tf1, keep = settings.force_tf_compat_v1, settings.keep_filled_labels
        yield Preprocessing(function, schema, module, tf1, label, keep, updater)


def _note_lost_detail(fitted: "Fitted", formats: ColumnFormats, format: str) -> None:
    read = [name for name in fitted.transform.input_columns if name in formats]
    if gaps := [name for name in read if formats[name].has_gaps and not formats[name].fills_gaps]:
        notify(
            f"The lists in {listing(gaps)} differ in length and hold nulls, which a tensor cannot. "
            "The preprocessing_fn sees them without."
        )
    if format == "tfrecord" and fitted.label and fitted.label.exact_from:
        notify(
            f"TFRecord rounds the label {quote(fitted.label.name)} to float32. Parquet does not."
        )
