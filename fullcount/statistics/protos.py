"""A column's summary as TFDV's FeatureNameStatistics."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from tensorflow_metadata.proto.v0.statistics_pb2 import FeatureNameStatistics

from fullcount.kernels.buffers import binary_parts
from fullcount.readers.feature_types import BYTES
from fullcount.statistics.distribution import Distribution
from fullcount.statistics.frequencies import SKETCH_SIZE, Frequencies
from fullcount.statistics.histograms import quantile_histogram, standard_histogram
from fullcount.statistics.ranks import rank_histogram
from fullcount.statistics.settings import SummarySettings
from fullcount.statistics.summary import Summary

# Custom statistics, present only on a feature whose table outgrew the memory budget.
RANK_ERROR = "approximate_quantiles_max_rank_error"
COUNT_ERROR = "approximate_top_values_max_undercount"
UNIQUE_ERROR = "approximate_unique_relative_standard_error"
_NOT_UTF8 = "__BYTES_VALUE__"  # TFDV's placeholder.
# A thousand whole documents would make the statistics larger than the budget.
_LONGEST_LABEL = 2**14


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
    for key, bound in error_bounds(summary).items():
        feature.custom_stats.add(name=key, num=bound)
    return feature


def error_bounds(summary: Summary) -> dict[str, float]:
    """Empty if every figure is exact."""
    bounds = {}
    if summary.numbers and summary.numbers.rank_error:
        bounds[RANK_ERROR] = summary.numbers.rank_error / summary.numbers.weight
    if summary.words and summary.words.dropped is not None:
        bounds[COUNT_ERROR] = summary.words.error
        bounds[UNIQUE_ERROR] = 1 / math.sqrt(SKETCH_SIZE)
    return bounds


def label(value: Any) -> str:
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
    _fill_spread(statistics, numbers, int(numbers.nans), settings, histograms)
    if summary.weighted and (weighted := summary.weighted.numbers) and weighted.weight:
        _fill_spread(
            statistics.weighted_numeric_stats, weighted, int(numbers.nans), settings, histograms
        )


def _fill_spread(
    statistics: Any, numbers: Distribution, nans: int, settings: SummarySettings, histograms: bool
) -> None:
    if numbers.weight:
        statistics.mean = numbers.mean
        deviation = numbers.deviation
        statistics.std_dev = 0 if math.isnan(deviation) else deviation  # As TFDV beside infinity.
        statistics.median = numbers.quantiles(2)[0][1] if histograms else math.nan
    if histograms:
        statistics.histograms.append(standard_histogram(numbers, settings.num_histogram_buckets))
        statistics.histograms.append(
            quantile_histogram(numbers, settings.num_quantiles_histogram_buckets)
        )
        for histogram in statistics.histograms:
            histogram.num_nan = nans


def _fill_strings(statistics: Any, summary: Summary, settings: SummarySettings) -> None:
    if summary.words is None or summary.sizes is None:
        return
    statistics.avg_length = summary.sizes.mean
    statistics.invalid_utf8_count = summary.invalid_utf8
    statistics.unique = summary.words.distinct
    _fill_top(statistics, summary.words, settings.frequency_threshold, settings)
    if summary.weighted and summary.weighted.words:
        threshold = settings.weighted_frequency_threshold
        _fill_top(statistics.weighted_string_stats, summary.weighted.words, threshold, settings)


def _fill_top(
    statistics: Any, words: Frequencies, threshold: float, settings: SummarySettings
) -> None:
    values, weights = words.top(max(settings.num_top_values, settings.num_rank_histogram_buckets))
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
    return pa.array(map(label, values.to_pylist()), pa.large_string())


def _fill_bytes(statistics: Any, sizes: Distribution | None) -> None:
    if sizes is not None:
        statistics.avg_num_bytes = sizes.mean
        statistics.min_num_bytes, statistics.max_num_bytes = sizes.bounds
        statistics.max_num_bytes_int = sizes.bounds[1]
