"""`fullcount check`: finds what would stop a run, from the config, its modules and a sample."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.cli.sample import (
    InputSample,
    describe_target,
    require_column,
    sample_schema,
    sample_target,
    schema_problems,
    take_sample,
)
from fullcount.cli.table_checks import TableCheck
from fullcount.data.column_formats import UNNAMED_INDEX, differing, for_tensors, written_times
from fullcount.data.conversion import converted
from fullcount.data.derived_columns import Derivation
from fullcount.data.feature_types import BY_DTYPE
from fullcount.data.ingest.prescan import InputSql
from fullcount.data.ingest.selection import time_column
from fullcount.data.ingest.settings import TIME, WHERE
from fullcount.data.ingest.time_split import NO_TIME, refuse_periods_of_numbers
from fullcount.data.readers.tables import find_splits
from fullcount.data.related.plan import JoinPlan
from fullcount.engine.clusters.probe import check_workers
from fullcount.engine.user_modules import UserModule, function_in, reported_at
from fullcount.errors import (
    InputError,
    listing,
    naming,
    notify,
    quote,
    refuse,
    require_known,
    suggestion,
)
from fullcount.evaluation.options import EvaluationOptions
from fullcount.evaluation.slices import SLICES, build_slicer
from fullcount.features.automatic import Sample
from fullcount.features.encodings import graph_problems
from fullcount.features.plan import Plan
from fullcount.features.raw_schema import columns_of, plan_formats, with_formats
from fullcount.features.resolve import FeatureSettings, resolve_encodings, unused_columns
from fullcount.model.options import TreeOptions
from fullcount.model.target import check_task
from fullcount.model.training.feature_columns import choose_features, outputs_named
from fullcount.model.versions import require_own
from fullcount.pipeline.config import Config
from fullcount.pipeline.graph import graph_of
from fullcount.pipeline.history import History
from fullcount.statistics.files import read_pinned_schema
from fullcount.storage.files import work_area
from fullcount.storage.locations import require_writable
from fullcount.storage.paths import location_of


def check_pipeline(config: Config) -> Iterator[str]:
    """Yields a line for each part that is in order. The quickest checks come first."""
    config.require_extras()
    yield from _check_steps(config)
    clusters = {tuple(p.beam_args): p for p in config.parallelisms if not p.is_local}
    for parallelism in clusters.values():
        yield f"cluster: {check_workers(parallelism, config.output)}"
    if config.training_place:
        notify(config.training_place)


def _check_steps(config: Config) -> Iterator[str]:
    source: Any = graph_of(config)["ExampleGen"].settings
    pinned = read_pinned_schema(config.validation.schema) if config.validation.schema else None
    files = filter(None, [config.transform.module_file, config.run_fn.module_file])
    _all_of([partial(_check_output, config), *(partial(_check_syntax, f) for f in files)])

    rows, derivation, details = None, Derivation(), {"split_by": config.examples.split_by}
    if not config.outcome:
        paths = source.resolved().paths
        rows = take_sample(list(paths.values()), config.input.options, find_splits(paths)[0])
        yield f"input: {rows.description}"
        rows, derivation = _derived_sample(config, rows)
        yield from _check_time_split(config, rows)
    if config.tables:
        with work_area() as work_dir:
            rows = (tables := TableCheck(config, work_dir)).joined(rows, derivation)
        yield from tables.lines
        details |= tables.details
    if (sample := rows) is None:
        return
    if pinned:
        JoinPlan.among(details).update_schema(pinned, sample_schema(sample))
    schema = pinned or sample_schema(sample)
    _check_columns(config, sample, schema, is_pinned=bool(pinned))
    if pinned:
        yield f"schema: {len(schema.feature):,} features"
    if config.evaluation and config.evaluation.slices:
        yield f"slices: {_count_slices(config, config.evaluation, sample):,} in the rows read"

    options = TreeOptions(**config.trees)
    if config.transform.module_file:
        may_differ = not (pinned or sample.is_whole)
        if (outputs := _traced_outputs(config, schema, may_differ)) is not None:
            yield f"transform: preprocessing_fn returns {len(outputs.feature):,} features"
    else:
        plan = _unfitted_plan(config, sample, schema, derivation, details)
        outputs = plan.schema()
        options = replace(options, exclude=outputs_named(options.exclude, plan.output_sources))
    if config.run_fn.module_file:
        _check_run_fn(config.run_fn.module_file)
        yield "trainer: run_fn is defined"
    elif outputs is not None:
        yield f"trainer: {_check_trees(options, outputs, config, sample)}"


def _check_columns(config: Config, sample: InputSample, schema: Any, is_pinned: bool) -> None:
    names = [feature.name for feature in schema.feature]
    checks = [partial(require_column, *named, names) for named in _named_columns(config)]
    if split_by := config.examples.split_by:
        checks.append(partial(require_column, "examples.split_by", split_by, sample.names))
    if is_pinned:
        problems = schema_problems(schema, sample)
        checks.append(partial(refuse, f"{config.validation.schema}:", problems))
    _all_of(checks)


def _all_of(checks: Iterable[Callable[[], None]]) -> None:
    """Raises one error with the problems of all the checks."""
    problems = []
    for check in checks:
        try:
            check()
        except InputError as error:
            problems.append(str(error))
    refuse("", problems)


def _check_output(config: Config) -> None:
    require_writable("output", config.output)
    if config.push_to:
        require_writable("push.to", to := location_of(config.push_to))
        require_own(to, config.name)
    if config.metadata.host:
        History(config, may_be_empty=True)  # Which connects to the server.


def _count_slices(config: Config, options: EvaluationOptions, sample: InputSample) -> int:
    """The splits that are scored may have fewer, so too many here are only worth a note."""
    for name in options.slice_columns:
        require_column(SLICES, name, sample.names)
    formats = sample.formats(config.input.options)
    slicer = build_slicer(replace(options, max_slices=len(sample.rows)), sample.rows, formats)
    count = sum(len(set(cells)) for cells, _ in slicer.cells(sample.rows))
    if count > options.max_slices:
        notify(f"{SLICES}: a run is refused if eval and test have over {options.max_slices:,}.")
    return count


def _named_columns(config: Config) -> Iterator[tuple[str, str]]:
    """The settings that must name columns of the input, since no preprocessing_fn makes others."""
    if not config.transform.module_file:
        yield "trainer.label", config.trees["label"]
        yield from (
            ("transform.exclude", name)
            for name in config.transform.exclude
            if not UNNAMED_INDEX.fullmatch(name)
        )


def _check_trees(
    options: TreeOptions, outputs: schema_pb2.Schema, config: Config, sample: InputSample
) -> str:
    feature_set = choose_features(outputs, None, options)
    if options.params:
        from fullcount.model.training.matrices import check_params

        check_params(options, feature_set)
    line = f"predicts {quote(options.label)} from {len(feature_set.features):,} features"
    if config.transform.module_file:  # Its outputs' values are known only after the analysis.
        return line
    require_column("trainer.label", options.label, sample.names)
    target = sample_target(sample, options)
    if target and (sample.is_whole or options.stated_task):
        check_task(options, target)
    if target and config.evaluation and (sample.is_whole or options.stated_task):
        problems = config.evaluation.task_problems(
            target.task, options.own_metrics, len(target.classes)
        )
        refuse("", (f"evaluation.{problem}" for problem in problems))
    return f"{line}; {describe_target(target)}" if target else line


def _check_syntax(module_file: str) -> None:
    """Needs no TensorFlow, so it answers at once."""
    file = Path(module_file)
    if not file.is_file():
        raise InputError(f"{file} is not a file. Check module_file.")
    with reported_at(file):
        compile(file.read_bytes(), file, "exec")


def _check_run_fn(module_file: str) -> None:
    with UserModule(Path(module_file)).loaded() as module:
        function_in(module, "run_fn", {})


def _traced_outputs(
    config: Config, schema: schema_pb2.Schema, may_differ: bool
) -> schema_pb2.Schema | None:
    """The features that the preprocessing_fn returns.

    Args:
        may_differ: The schema is a sample's, so a run may pass sparse tensors where it gives dense
            ones. A complaint about a tensor is then a notice, and the result is None.
    """
    try:
        outputs = _trace(config, schema)
    except InputError as error:
        cause, names = error.__cause__, [feature.name for feature in schema.feature]
        if isinstance(cause, KeyError) and cause.args and cause.args[0] not in names:
            name = str(cause.args[0])
            raise InputError(
                f"{error}. If that is a column, the data lacks it. {suggestion(name, names)}"
            ) from None
        if may_differ and "Tensor" in str(cause):
            notify(f"{error}\nThat may not happen in a run, if later rows have gaps or text.")
            return None
        raise
    complaint = "the preprocessing_fn has no output {} to use as the label"
    require_known(config.trees["label"], outputs, f"{config.transform.module_file}: {complaint}")
    traced = schema_pb2.Schema()
    for name, tensor in outputs.items():
        feature = traced.feature.add(name=name, type=BY_DTYPE[tensor.dtype.name].code)
        for size in tensor.shape[1:] if tensor.shape.rank else ():
            feature.shape.dim.add(size=size or 1)
    return traced


def _trace(config: Config, schema: schema_pb2.Schema) -> dict[str, Any]:
    module = UserModule(Path(str(config.transform.module_file)))
    with module.loaded() as loaded, work_area() as work_dir:
        function = function_in(loaded, "preprocessing_fn", config.transform.custom_config or {})

        from fullcount.tensorflow.tensors import RawFeatures
        from fullcount.tensorflow.transform.tracing import Tf2Tracer

        return dict(Tf2Tracer(function, RawFeatures(schema), module, work_dir).graph.outputs)


def _derived_sample(config: Config, sample: InputSample) -> tuple[InputSample, Derivation]:
    """With its derived columns, and without the rows that the filter rejects."""
    sql = InputSql.of(config.ingest, sample.names)
    if sql == InputSql():
        return sample, sql.derivation
    sql = sql.with_input(sample.rows.schema, sample.formats(config.input.options))
    sql.schema(sample.rows.schema)
    rows = sql(sample.rows)
    if not rows.num_rows:
        fault = f"{WHERE}: it is true for none of {sample.rows_read}."
        if sample.is_whole:
            raise InputError(f"{fault} Correct it.")
        notify(fault)
        rows = replace(sql, where=None)(sample.rows)
    return replace(sample, rows=rows), sql.derivation


def _check_time_split(config: Config, sample: InputSample) -> Iterator[str]:
    if (name := config.examples.split_by_time) is None:
        return
    require_column(TIME, name, sample.names)
    options = config.input.options
    column = time_column(name, sample.rows.schema, sample.formats(options), options)
    refuse_periods_of_numbers(config.ingest, column)
    with naming(TIME):
        keys = column.keys(sample.rows)
    if len(keys := keys[keys != NO_TIME]):
        first, last = (column.spell(int(key)) for key in (keys.min(), keys.max()))
        yield f"splits: by {quote(name)}, which runs from {first} to {last} in the rows read"
    elif sample.is_whole:
        raise InputError(f"{TIME}: no row has a time in {quote(name)}. Name another column.")


def _unfitted_plan(
    config: Config,
    sample: InputSample,
    schema: schema_pb2.Schema,
    derivation: Derivation,
    details: Any,
) -> Plan:
    """Unfitted, but with the outputs that a run's would have. The sample's values must fit it."""
    as_read = sample.formats(config.input.options)
    written = written_times(as_read) if config.has_graph else {}
    label, weight = config.trees["label"], config.trees.get("weight")
    filled = for_tensors({**as_read, **written})
    formats = plan_formats(filled, sample.rows.schema, (label, weight), config.has_graph)
    rows = converted(sample.rows, differing(formats, as_read))
    columns = columns_of(with_formats(schema, formats), rows.schema, formats)
    request = FeatureSettings(
        config.features,
        label,
        weight,
        config.transform.exclude,
        unused_columns(details),
        JoinPlan.among(details).amounts,
    )
    training = Sample(rows, len(rows) if sample.is_whole else None)
    features = resolve_encodings(request, columns, derivation, lambda names: training).features
    encodings = [feature.encoding for feature in features]
    refuse("", graph_problems(encodings) if config.has_graph else ())
    plan = Plan(encodings, derivation, Path(config.output))
    for encoding, spec in features:
        if not hasattr(encoding, "indexing"):
            with naming(spec.key):
                encoding.apply(rows, plan.vocabularies)
    uneven = [output.name for output in plan.outputs if output.width is None]
    if config.run_fn.module_file is None and (
        uneven := [name for name in uneven if name not in config.trees.get("exclude", ())]
    ):
        raise InputError(
            f"{listing(uneven)}: rows hold lists of differing lengths, which trees cannot take. "
            "Make them `list` under `features`, or leave them out with `transform.exclude`."
        )
    return plan
