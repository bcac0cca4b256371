"""Statistics for files, outside a pipeline."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from fullcount.engine import Parallelism, atomic_path, work_area
from fullcount.engine.storage import StrPath
from fullcount.errors import InputError
from fullcount.formats import ReadOptions, open_dataset
from fullcount.formats.bad_rows import save_quarantine
from fullcount.formats.files import Paths
from fullcount.formats.planning import check_expected_rows
from fullcount.formats.tfrecord.framing import frame
from fullcount.statistics.compute import Statistics, compute_statistics

# By tf.Metadata's FeatureType.
_SCHEMA_TYPES = {1: "string", 2: "int", 3: "float"}


def generate_statistics(
    path: Paths,
    stats_options: Any = None,
    *,
    parallelism: Parallelism | None = None,
    quarantine_path: StrPath | None = None,
    **read_options: Any,
) -> Any:
    """TFDV's DatasetFeatureStatisticsList for files in any supported format.

    Args:
        path: A file, folder or glob, or several.
        stats_options: A `tfdv.StatsOptions`.
        quarantine_path: Where `on_bad_row="quarantine"` saves malformed rows.
        **read_options: The config's `input` keys, such as `delimiter` or `expected_rows`.
    """
    options = ReadOptions(**read_options)
    parallelism = parallelism or Parallelism()
    return statistics_of(path, options, parallelism, stats_options, quarantine_path).proto


def generate_statistics_from_tfrecord(
    data_location: str,
    output_path: str | bytes | None = None,
    stats_options: Any = None,
    pipeline_options: Any = None,
    compression_type: str = "auto",
) -> Any:
    """TFDV's function of this name. Compression is recognised by content, whatever is given."""
    options = ReadOptions(format="tfrecord")
    return _like_tfdv(data_location, options, output_path, stats_options, pipeline_options)


def generate_statistics_from_csv(
    data_location: str,
    column_names: list[str] | None = None,
    delimiter: str = ",",
    output_path: str | bytes | None = None,
    stats_options: Any = None,
    pipeline_options: Any = None,
    compression_type: str = "auto",
) -> Any:
    """TFDV's function of this name, with its types. Compression is recognised by content."""
    options = ReadOptions(
        format="csv",
        delimiter=delimiter,
        columns=column_names,
        header=column_names is None,
        inference="stock",
    )
    return _like_tfdv(data_location, options, output_path, stats_options, pipeline_options)


def statistics_of(
    path: Paths,
    options: ReadOptions,
    parallelism: Parallelism,
    stats_options: Any = None,
    quarantine_path: StrPath | None = None,
) -> Statistics:
    if (options.on_bad_row == "quarantine") != (quarantine_path is not None):
        raise InputError('Give on_bad_row="quarantine" and quarantine_path together.')
    schema = stats_options and stats_options.infer_type_from_schema and stats_options.schema
    if schema:
        typed = {f.name: _SCHEMA_TYPES[f.type] for f in schema.feature if f.type in _SCHEMA_TYPES}
        options = replace(options, types={**typed, **options.types})
    with work_area(None, "fullcount") as work_dir:
        dataset = open_dataset(path, options, parallelism, work_dir)
        statistics = compute_statistics(dataset, parallelism, work_dir, stats_options)
        check_expected_rows(options, statistics.ledger, path)
        if quarantine_path is not None and dataset.quarantine:
            save_quarantine(dataset.quarantine, quarantine_path)
    return statistics


def _like_tfdv(
    path: str,
    options: ReadOptions,
    output_path: str | bytes | None,
    stats_options: Any,
    pipeline_options: Any,
) -> Any:
    parallelism = Parallelism(beam_args=_beam_args(pipeline_options))
    proto = statistics_of(path, options, parallelism, stats_options).proto
    if output_path is not None:
        name = output_path.decode() if isinstance(output_path, bytes) else output_path
        with atomic_path(Path(name)) as temporary:
            temporary.write_bytes(frame(pa.array([proto.SerializeToString()])).tobytes())
    return proto


def _beam_args(pipeline_options: Any) -> list[str]:
    """A PipelineOptions as flags, whether it was built from flags or from keywords."""
    if pipeline_options is None:
        return []
    args = list(pipeline_options._flags or [])
    # Read first, since Beam fills in defaults here. One worker is its default, but not ours.
    if pipeline_options._all_options.get("direct_num_workers") == 1:
        args.append("--direct_num_workers=1")
    from_flags = type(pipeline_options)(args).get_all_options()
    for name, value in pipeline_options.get_all_options().items():
        if value is not None and value is not False and value != from_flags.get(name):
            for item in value if isinstance(value, list) else [value]:
                args.append(f"--{name}" if item is True else f"--{name}={item}")
    return args
