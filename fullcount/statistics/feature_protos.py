"""A column's summary as TFDV's FeatureNameStatistics, and as `fullcount stats` prints it."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from tensorflow_metadata.proto.v0.statistics_pb2 import FeatureNameStatistics, Histogram

from fullcount.data.feature_types import BYTES
from fullcount.engine.kernels.buffers import (
    binary_parts,
    copy_bytes,
    field_size,
    put_field,
    put_varint,
    varint_size,
    view,
)
from fullcount.engine.kernels.compiler import kernel, store_word
from fullcount.statistics.distribution import Distribution
from fullcount.statistics.frequencies import SKETCH_SIZE, Frequencies
from fullcount.statistics.settings import SummarySettings
from fullcount.statistics.summary import Summary

# Custom statistics, present only on a feature whose table outgrew the memory budget.
_RANK_ERROR = "approximate_quantiles_max_rank_error"
_COUNT_ERROR = "approximate_top_values_max_undercount"
_UNIQUE_ERROR = "approximate_unique_relative_standard_error"
_NOT_UTF8 = "__BYTES_VALUE__"  # TFDV's placeholder.
# A thousand whole documents would make the statistics larger than the budget.
_LONGEST_LABEL = 2**14
# The tags of RankHistogram's buckets, and of a bucket's fields.
_BUCKET, _LOW_RANK, _HIGH_RANK, _LABEL, _SAMPLE_COUNT = 0x0A, 0x08, 0x10, 0x22, 0x29
_MOST_BYTES_BESIDE_LABEL = 48


def feature_proto(
    name: str, summary: Summary, rows: int, row_weight: float, settings: SummarySettings
) -> Any:
    """`rows` and `row_weight` are those of the whole slice, with or without this feature."""
    feature = FeatureNameStatistics()
    feature.path.step.append(name)
    kind = summary.kind or BYTES.kind
    is_image = kind == BYTES.kind and name in settings.images
    feature.type = FeatureNameStatistics.Type.Value("BYTES" if is_image else kind)
    if is_image:
        statistics = feature.bytes_stats
        _fill_bytes(statistics, summary.sizes)
    elif kind == BYTES.kind or name in settings.categorical:
        statistics = feature.string_stats
        _fill_strings(statistics, summary, settings)
    else:
        statistics = feature.num_stats
        _fill_numbers(statistics, summary, settings, settings.wants_histograms(name))
    _fill_common(statistics.common_stats, summary, rows, row_weight)
    if summary.valency.weight and settings.wants_histograms(name):
        histogram = quantile_histogram(summary.valency, settings.num_values_histogram_buckets)
        statistics.common_stats.num_values_histogram.CopyFrom(histogram)
    for key, bound in _error_bounds(summary).items():
        feature.custom_stats.add(name=key, num=bound)
    return feature


def _error_bounds(summary: Summary) -> dict[str, float]:
    """Empty if every figure is exact."""
    bounds = {}
    if summary.numbers and summary.numbers.rank_error:
        bounds[_RANK_ERROR] = summary.numbers.rank_error / summary.numbers.weight
    if summary.frequencies and summary.frequencies.dropped is not None:
        bounds[_COUNT_ERROR] = summary.frequencies.error
        bounds[_UNIQUE_ERROR] = 1 / math.sqrt(SKETCH_SIZE)
    return bounds


def _label(value: Any) -> str:
    try:
        text = value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeDecodeError:
        return _NOT_UTF8
    return text if len(text) <= _LONGEST_LABEL else f"{text[:_LONGEST_LABEL]}..."


def _fill_common(common: Any, summary: Summary, rows: int, row_weight: float) -> None:
    valency = summary.valency
    common.num_non_missing = valency.weight
    common.num_missing = rows - valency.weight
    if valency.weight:
        common.min_num_values, common.max_num_values = valency.bounds
        common.tot_num_values, common.avg_num_values = int(valency.total), valency.mean
    if summary.weighted:
        valency, weighted = summary.weighted.valency, common.weighted_common_stats
        weighted.num_non_missing = valency.weight
        weighted.num_missing = row_weight - valency.weight
        if valency.weight:
            weighted.tot_num_values, weighted.avg_num_values = float(valency.total), valency.mean


def _fill_numbers(
    statistics: Any, summary: Summary, settings: SummarySettings, histograms: bool
) -> None:
    numbers = summary.numbers
    if numbers is None:
        return
    if numbers.weight:
        statistics.num_zeros = numbers.zeros
        statistics.min, statistics.max = map(float, numbers.bounds)
    _fill_distribution(statistics, numbers, int(numbers.nans), settings, histograms)
    if summary.weighted and (weighted := summary.weighted.numbers) and weighted.weight:
        _fill_distribution(
            statistics.weighted_numeric_stats, weighted, int(numbers.nans), settings, histograms
        )


def _fill_distribution(
    statistics: Any, numbers: Distribution, nans: int, settings: SummarySettings, histograms: bool
) -> None:
    if numbers.weight:
        statistics.mean = numbers.mean
        deviation = numbers.deviation
        statistics.std_dev = 0 if math.isnan(deviation) else deviation  # As TFDV does.
        statistics.median = numbers.quantiles(2)[0][1] if histograms else math.nan
    if histograms:
        statistics.histograms.append(standard_histogram(numbers, settings.num_histogram_buckets))
        statistics.histograms.append(
            quantile_histogram(numbers, settings.num_quantiles_histogram_buckets)
        )
        for histogram in statistics.histograms:
            histogram.num_nan = nans


def _fill_strings(statistics: Any, summary: Summary, settings: SummarySettings) -> None:
    if summary.frequencies is None or summary.sizes is None:
        return
    statistics.avg_length = summary.sizes.mean
    statistics.invalid_utf8_count = summary.invalid_utf8
    statistics.unique = summary.frequencies.distinct
    _fill_top(statistics, summary.frequencies, settings.frequency_threshold, settings)
    if summary.weighted and summary.weighted.frequencies:
        threshold = settings.weighted_frequency_threshold
        _fill_top(
            statistics.weighted_string_stats, summary.weighted.frequencies, threshold, settings
        )


def _fill_top(
    statistics: Any, frequencies: Frequencies, threshold: float, settings: SummarySettings
) -> None:
    values, weights = frequencies.top(
        max(settings.num_top_values, settings.num_rank_histogram_buckets)
    )
    labels = _labels(values[: np.count_nonzero(weights >= threshold)])
    for value, weight in zip(labels[: settings.num_top_values].to_pylist(), weights, strict=False):
        statistics.top_values.add(value=value, frequency=weight)
    if ranked := labels[: settings.num_rank_histogram_buckets]:
        statistics.rank_histogram.MergeFromString(rank_histogram(ranked, weights[: len(ranked)]))


def _labels(values: pa.Array) -> pa.Array:
    if values.type == pa.int64() or values.type == pa.large_binary():
        with suppress(pa.ArrowInvalid):
            text = values.cast(pa.large_string())
            if np.diff(binary_parts(text)[0]).max(initial=0) <= _LONGEST_LABEL:
                return text
    return pa.array(map(_label, values.to_pylist()), pa.large_string())


def _fill_bytes(statistics: Any, sizes: Distribution | None) -> None:
    if sizes is not None:
        statistics.avg_num_bytes = sizes.mean
        statistics.min_num_bytes, statistics.max_num_bytes = sizes.bounds
        statistics.max_num_bytes_int = sizes.bounds[1]


def quantile_histogram(numbers: Distribution, buckets: int) -> Any:
    """Buckets of equal weight. Those that end on the same value share its weight."""
    histogram = Histogram(type=Histogram.QUANTILES)
    if not numbers.weight:
        return histogram
    edges, ranks = numbers.quantiles(buckets)
    run = edges[1:].searchsorted(edges[1:])
    weights = np.bincount(run, _steps(ranks[1:]))[run] / np.bincount(run)[run]
    _add_buckets(histogram, edges, weights)
    return histogram


def standard_histogram(numbers: Distribution, buckets: int) -> Any:
    """Buckets of equal width, each closed at the top, with the infinities in their own."""
    histogram = Histogram(type=Histogram.STANDARD)
    if numbers.minus_infinities:
        _add_buckets(histogram, np.full(2, -np.inf), np.array([numbers.minus_infinities]))
    if len(numbers.values):
        values = numbers.values.astype(np.float64)
        buckets = 1 if values[0] == values[-1] else buckets
        # Halved, so that the widest range of doubles does not overflow.
        edges = 2 * np.linspace(values[0] / 2, values[-1] / 2, buckets + 1)
        edges[[0, -1]] = values[[0, -1]]
        ranks = np.cumsum(numbers.weights)[values.searchsorted(edges[1:], "right").clip(1) - 1]
        _add_buckets(histogram, edges, _steps(ranks))
    if numbers.plus_infinities:
        _add_buckets(histogram, np.full(2, np.inf), np.array([numbers.plus_infinities]))
    return histogram


def _steps(ranks: np.ndarray) -> np.ndarray:
    return np.concatenate([ranks[:1], ranks[1:] - ranks[:-1]])


def _add_buckets(histogram: Any, edges: np.ndarray, weights: np.ndarray) -> None:
    for low, high, weight in zip(
        edges.tolist(), edges[1:].tolist(), weights.tolist(), strict=False
    ):
        histogram.buckets.add(low_value=low, high_value=high, sample_count=weight)


def rank_histogram(labels: pa.Array, weights: np.ndarray) -> bytes:
    """A serialised RankHistogram. A wide table has a million buckets, so a kernel encodes them."""
    offsets, text = binary_parts(labels)
    message = np.empty(len(text) + _MOST_BYTES_BESIDE_LABEL * len(labels), np.uint8)
    counts = view(weights.astype(np.float64), np.uint64)
    return message[: _encode(text, offsets, counts, message)].tobytes()


@kernel
def _encode(text: np.ndarray, offsets: np.ndarray, counts: np.ndarray, out: np.ndarray) -> int:
    at = 0
    for rank in range(len(counts)):
        length = offsets[rank + 1] - offsets[rank]
        at = put_field(out, at, _BUCKET, 2 * (1 + varint_size(rank)) + field_size(length) + 9)
        for tag in (_LOW_RANK, _HIGH_RANK):
            out[at] = tag
            at = put_varint(out, at + 1, rank)
        at = copy_bytes(text, offsets[rank], out, put_field(out, at, _LABEL, length), length)
        out[at] = _SAMPLE_COUNT
        store_word(out, at + 1, counts[rank])
        at += 9
    return at


def column_figures(summary: Summary, feature: Any, rows: int) -> dict[str, Any]:
    """Plain JSON values. Unlike the proto's doubles, integer bounds keep every digit."""
    valency = summary.valency
    kind = "BYTES" if summary.invalid_utf8 else FeatureNameStatistics.Type.Name(feature.type)
    with_values = valency.weight - valency.zeros
    figures: dict[str, Any] = {"type": kind, "missing": int(rows - with_values)}
    if valency.weight and valency.bounds[1] > 1:
        figures["values"] = int(valency.total)
    if kind in ("STRING", "BYTES") or summary.frequencies:
        strings = feature.string_stats
        figures["unique"] = strings.unique
        figures["top"] = [[top.value, int(top.frequency)] for top in strings.top_values]
    else:
        figures.update(_number_figures(summary, feature))
    if bounds := _error_bounds(summary):
        figures["approximate"] = {key.removeprefix("approximate_"): v for key, v in bounds.items()}
    return figures


def _number_figures(summary: Summary, feature: Any) -> dict[str, Any]:
    numbers = summary.numbers
    figures: dict[str, Any] = dict.fromkeys(("min", "max", "mean", "std", "median"))
    if numbers is None:
        return figures
    if numbers.weight:
        values = (*numbers.bounds, numbers.mean, numbers.deviation, feature.num_stats.median)
        # JSON has no spelling for NaN or infinity.
        figures = {
            key: v if math.isfinite(v) else None for key, v in zip(figures, values, strict=True)
        }
    figures["zeros"] = int(numbers.zeros)
    special = {"nan": numbers.nans, "infinite": numbers.minus_infinities + numbers.plus_infinities}
    return figures | {key: int(count) for key, count in special.items() if count}
