"""A StatsOptions, and what only TFDV can compute: slices, domains, lift and users' generators.

All that we use of TFDV's Python internals is here.
"""

import copy
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import apache_beam as beam
import cloudpickle
import pyarrow as pa
from tensorflow_data_validation import FeaturePath, validate_statistics
from tensorflow_data_validation.statistics import stats_impl
from tensorflow_data_validation.statistics.generators.stats_generator import TransformStatsGenerator
from tensorflow_data_validation.utils import schema_util, slicing_util
from tensorflow_metadata.proto.v0.statistics_pb2 import DatasetFeatureStatistics
from tfx_bsl.statistics import merge_util

from fullcount.data.feature_types import to_tfx_batch
from fullcount.engine import Needs, Parallelism, Receipt, Unit, reconcile, run_units
from fullcount.engine.beam import beam_pipeline, save_as_list
from fullcount.errors import InputError, listing, notify
from fullcount.statistics.anomalies import validate
from fullcount.statistics.constraints import uncheckable
from fullcount.statistics.scan import SampledBatches, Slicer, weight_features
from fullcount.statistics.settings import SummarySettings
from fullcount.storage.files import atomic_path

# TFDV's own batch size. Its semantic domain sampling takes or leaves whole batches.
_BATCH_ROWS = 1000
# StatsOptions that trade TFDV's speed against memory or accuracy, with their defaults.
# `use_sketch_based_topk_uniques` only permits approximation, so exact counts honour it.
_TUNING = {
    "desired_batch_size": None,
    "experimental_num_feature_partitions": 1,
    "experimental_result_partitions": 1,
}


class TfdvOptions:
    """A `tfdv.StatsOptions`, as `compute_statistics` takes it."""

    def __init__(self, options: Any) -> None:
        self.settings, self.slicer = _settings_from(options), _slicer_from(options)
        self._extras = copy.copy(options)
        self._extras.add_default_generators = False

    def add_to(self, proto: Any, dataset: Any, parallelism: Parallelism, folder: Path) -> None:
        """Runs the generators that the options add to the default ones, and merges their output."""
        if not (generators := stats_impl.get_generators(self._extras)):
            return
        notify(f"Running TFDV's own {listing(g.name for g in generators)}, at TFDV's speed.")
        read = partial(_batches, dataset=dataset, settings=self.settings, slicer=self.slicer)
        transforms = [g for g in generators if isinstance(g, TransformStatsGenerator)]
        outputs = []
        if combiners := [g for g in generators if g not in transforms]:
            outputs += _run_combiners(combiners, dataset.units, read, parallelism, folder)
        if transforms:
            outputs += _run_transforms(transforms, dataset.units, read, folder)
        for key, output in outputs:
            output.name = key
        _merge_into(proto, [output for _, output in outputs])

    def validate(self, statistics: Any, schema: Any) -> Any:
        """TFDV validates what only it can read. Its time grows with the square of the features."""
        has_extras = stats_impl.get_generators(self._extras) or weight_features(self.settings)
        is_plain = not (has_extras or self.settings.images or any(uncheckable(schema)))
        return (validate if is_plain else validate_statistics)(statistics, schema)


def _merge_into(proto: Any, additions: Sequence[DatasetFeatureStatistics]) -> None:
    """Slices and features keep their order, and new ones follow."""
    merged = merge_util.merge_dataset_feature_statistics([*proto.datasets, *additions])
    slices = {dataset.name: place for place, dataset in enumerate(proto.datasets)}
    columns = {tuple(f.path.step): place for place, f in enumerate(proto.datasets[0].features)}
    merged.datasets.sort(key=lambda dataset: slices.get(dataset.name, len(slices)))
    for merged_slice in merged.datasets:
        merged_slice.features.sort(
            key=lambda f: (columns.get(tuple(f.path.step), len(columns)), list(f.path.step))
        )
    proto.CopyFrom(merged)


def _slicer_from(options: Any) -> Slicer | None:
    """A function from a batch to its named slices, starting with the slice of all rows."""
    functions = options.experimental_slice_functions
    queries = getattr(options, "experimental_slice_sqls", None)
    if options.slicing_config:
        convert = getattr(slicing_util, "convert_slicing_config_to_slice_functions_and_sqls", None)
        if convert is None:  # Later TFDV has no SQL slicing.
            functions = slicing_util.convert_slicing_config_to_slice_functions(
                options.slicing_config
            )
        else:
            functions, queries = convert(options.slicing_config)
    if queries and not hasattr(slicing_util, "GenerateSlicesSqlDoFn"):
        raise InputError("This version of TFDV cannot slice by SQL. Use `slice_functions`.")
    return partial(_slices, functions=functions, queries=queries) if functions or queries else None


def _slices(batch: pa.RecordBatch, functions: Any, queries: Any) -> Iterator[tuple[str, Any]]:
    features = to_tfx_batch(batch)
    yield from slicing_util.default_slicer(batch)  # The original keeps its doubles.
    if functions:
        yield from slicing_util.generate_slices(features, functions)
        return
    by_query = slicing_util.GenerateSlicesSqlDoFn(queries)
    by_query.setup()
    everything = next(iter(slicing_util.default_slicer(batch)))[0]
    yield from (pair for pair in by_query.process(features) if pair[0] != everything)


def _batches(
    unit: Unit, dataset: Any, settings: SummarySettings, slicer: Slicer | None
) -> tuple[SampledBatches, Iterator[tuple[str, pa.RecordBatch]]]:
    rows = SampledBatches(dataset, unit, settings)
    pairs = (pair for batch in rows for pair in (slicer(batch) if slicer else [("", batch)]))
    return rows, (
        (key, to_tfx_batch(batch.slice(start, _BATCH_ROWS)))
        for key, batch in pairs
        for start in range(0, batch.num_rows, _BATCH_ROWS)
    )


def _run_combiners(
    generators: Sequence[Any],
    units: Sequence[Unit],
    read: Any,
    parallelism: Parallelism,
    folder: Path,
) -> list[tuple[str, Any]]:
    """Each unit fills its own accumulators, and they merge in input order."""
    accumulate = partial(_accumulate, generators=generators, read=read, folder=folder)
    receipts = run_units(
        accumulate,
        units,
        parallelism,
        folder,
        label="TFDV generators",
        needs=Needs(runs_user_code=True),
    )
    reconcile(units, receipts)
    for generator in generators:
        generator.setup()
    totals: dict[tuple[str, int], Any] = {}
    for receipt in receipts:
        for place, state in pickle.loads(receipt.value.read_bytes()).items():
            parts = [totals[place], state] if place in totals else [state]
            totals[place] = generators[place[1]].merge_accumulators(parts)
    return [
        (key, generators[index].extract_output(total)) for (key, index), total in totals.items()
    ]


def _accumulate(unit: Unit, generators: Sequence[Any], read: Any, folder: Path) -> Receipt:
    for generator in generators:
        generator.setup()
    rows, batches = read(unit)
    states: dict[tuple[str, int], Any] = {}
    for key, batch in batches:
        for index, generator in enumerate(generators):
            state = states[key, index] if (key, index) in states else generator.create_accumulator()
            states[key, index] = generator.add_input(state, batch)
    compacted = {place: generators[place[1]].compact(state) for place, state in states.items()}
    path = folder / f"generators-{unit.key}"
    with atomic_path(path) as temporary:
        temporary.write_bytes(cloudpickle.dumps(compacted))
    return rows.receipt(unit.key, path)


def _run_transforms(
    generators: Sequence[Any], units: Sequence[Unit], read: Any, folder: Path
) -> list[tuple[str, Any]]:
    """Always local: some runners go silently wrong on these transforms' side inputs."""
    path = folder / "transforms"
    # The type hints of TFDV's lift generator fail the checks of later Beam releases.
    with beam_pipeline(["--runner=FnApiRunner", "--no_pipeline_type_check"]) as pipeline:
        indices = pipeline | beam.Create(range(len(units)))
        batches = indices | beam.FlatMap(_checked_batches, units, read)
        outputs = [batches | f"{n}-{g.name}" >> g.ptransform for n, g in enumerate(generators)]
        pairs = outputs | beam.Flatten() | beam.MapTuple(lambda k, p: (k, p.SerializeToString()))
        save_as_list(pairs, path)
    saved = sorted(pickle.loads(path.read_bytes()))
    return [(key, DatasetFeatureStatistics.FromString(proto)) for key, proto in saved]


def _checked_batches(index: int, units: Sequence[Unit], read: Any) -> Iterator[tuple[str, Any]]:
    rows, batches = read(units[index])
    yield from batches
    reconcile([units[index]], [rows.receipt(units[index].key, None)])


def _settings_from(options: Any) -> SummarySettings:
    """Reads a TFDV StatsOptions, and says which of its settings make no difference here."""
    if tuned := [
        name for name, default in _TUNING.items() if getattr(options, name, default) != default
    ]:
        notify(f"StatsOptions {listing(tuned)} tune TFDV's own execution and have no effect here.")
    if options.label_feature and options.schema is None:
        notify("StatsOptions.label_feature has no effect without a schema, as in TFDV.")
    names = [field.name for field in fields(SummarySettings)]
    shared = {name: getattr(options, name) for name in names if hasattr(options, name)}
    allowlist = {_name(path) for path in options.feature_allowlist or ()} or None
    schema = options.schema
    if allowlist is None and schema is not None and options.experimental_filter_read_paths:
        allowlist = {feature.name for feature in schema.feature}
    config = getattr(options, "per_feature_stats_config", None)
    overrides = options._per_feature_weight_override or {}
    categorical = schema_util.get_categorical_numeric_feature_types(schema) if schema else ()
    return SummarySettings(
        **shared,
        allowlist=allowlist,
        histogram_filter=config
        and (lambda name: config.should_compute_histograms(FeaturePath([name]))),
        weight_overrides={_name(path): weight for path, weight in overrides.items()},
        categorical={_name(path) for path in categorical},
        images={_name(path) for path in (schema_util.get_bytes_features(schema) if schema else ())},
    )


def _name(path: Any) -> str:
    """Nested fields are columns named `parent.child`."""
    return path if isinstance(path, str) else ".".join(path.steps())
