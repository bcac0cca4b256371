"""Statistics for files or a data frame, outside a pipeline."""

import os
from dataclasses import replace
from typing import Any

import pyarrow as pa

from fullcount.data.examples import open_dataset
from fullcount.data.feature_types import BY_CODE
from fullcount.data.frames import is_frame, write_frame
from fullcount.data.readers.bad_rows import save_quarantine
from fullcount.data.readers.planning import check_expected_rows
from fullcount.data.readers.tfrecord import frame
from fullcount.engine import Parallelism
from fullcount.engine.beam import flags_of
from fullcount.engine.job import job_area
from fullcount.engine.processes import POOL
from fullcount.errors import InputError, files_named
from fullcount.imports import require_extra
from fullcount.read_options import ReadOptions
from fullcount.statistics.compute import ExtendedOptions, Statistics, compute_statistics
from fullcount.storage.digests import check_unchanged
from fullcount.storage.files import work_area
from fullcount.storage.locations import written_to
from fullcount.storage.outputs import QUARANTINE, STATISTICS_RECORD, output_file
from fullcount.storage.paths import Paths, StrPath


def generate_statistics(
    path: Any,
    stats_options: Any = None,
    *,
    parallelism: Parallelism | None = None,
    quarantine_path: StrPath | None = None,
    **read_options: Any,
) -> Any:
    """TFDV's DatasetFeatureStatisticsList for files in any supported format, or for a frame.

    Args:
        path: A file, folder or glob, or several. Or a pandas, Polars or Arrow frame.
        stats_options: A `tfdv.StatsOptions`, which needs the `tfx` extra.
        quarantine_path: Where `on_bad_row="quarantine"` saves malformed rows.
        **read_options: The config's `input` keys, such as `delimiter` or `expected_rows`.
    """
    options = ReadOptions(**read_options)
    parallelism = parallelism or Parallelism()
    with work_area() as folder, files_named({str(saved := folder / "frame.parquet"): "the data"}):
        if is_frame(rows := path):
            write_frame(rows, path := saved, "The data")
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
    header = column_names is None
    options = ReadOptions("csv", delimiter, header=header, columns=column_names, inference="stock")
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
    quarantine_path = quarantine_path and output_file(quarantine_path, QUARANTINE)
    extended = extended_options(stats_options)
    schema = stats_options and stats_options.infer_type_from_schema and stats_options.schema
    if schema:
        typed = {f.name: BY_CODE[f.type].name for f in schema.feature if f.type in BY_CODE}
        options = replace(options, types={**typed, **options.types})
    with POOL.kept(), job_area(parallelism) as work_dir:
        dataset = open_dataset(path, options, parallelism, work_dir)
        statistics = compute_statistics(dataset, parallelism, work_dir, extended)
        check_unchanged(dataset.file_states)
        check_expected_rows(options, statistics.ledger, path)
        if quarantine_path is not None and dataset.quarantine:
            save_quarantine(dataset.quarantine, quarantine_path)
    return statistics


def extended_options(stats_options: Any) -> ExtendedOptions | None:
    """Converts a `tfdv.StatsOptions`. Without one, TFDV is not imported."""
    if stats_options is None:
        return None
    require_extra("tfx", "`stats_options`")
    from fullcount.tensorflow.stats_options import TfdvOptions

    return TfdvOptions(stats_options)


def _like_tfdv(
    path: str,
    options: ReadOptions,
    output_path: str | bytes | None,
    stats_options: Any,
    pipeline_options: Any,
) -> Any:
    parallelism = Parallelism(beam_args=flags_of(pipeline_options))
    target = output_path and output_file(os.fsdecode(output_path), STATISTICS_RECORD)
    proto = statistics_of(path, options, parallelism, stats_options).proto
    if target:
        with written_to(target) as temporary:
            temporary.write_bytes(frame(pa.array([proto.SerializeToString()])).tobytes())
    return proto
