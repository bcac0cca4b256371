"""TFDV's statistics as the figures and bars that a page draws, with the splits side by side.

Each split keeps its own buckets. Moving them to shared edges would have to guess where in a bucket
its values lie, and would show skew that is not there.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from tensorflow_metadata.proto.v0.statistics_pb2 import FeatureNameStatistics, Histogram

from fullcount.statistics.drift import distribution_gap, finite_buckets, stored_buckets

# When the middle 80% of the values spans less of the range, equal buckets would show one bar.
_LONG_TAILED = 0.12
_TOP_VALUES = 20
# How far down one split's ranking to look for another's top values.
_RANKS = 200
_VALUE_CHARACTERS = 200
# The figures that give no value away.
_COUNTS = ("missing", "values", "lengths", "unique", "nan", "infinite")


def describe_splits(splits: Mapping[str, Any], ignored: Collection[str] = ()) -> dict[str, Any]:
    """`splits` are DatasetFeatureStatistics. Lists in the result have an entry for each.

    It has no value of a column in `ignored`, and no text that only one row has.
    """
    rows = [dataset.num_examples for dataset in splits.values()]
    features = [
        _describe(name, by_split, rows, name in ignored)
        for name, by_split in features_by_name(splits).items()
    ]
    return {"splits": list(splits), "rows": rows, "features": features}


def features_by_name(splits: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Each feature's statistics in every split. A split that lacks it has an empty message."""
    by_split = [
        {feature.name or ".".join(feature.path.step): feature for feature in dataset.features}
        for dataset in splits.values()
    ]
    names = dict.fromkeys(name for features in by_split for name in features)
    absent = FeatureNameStatistics()
    return {name: [features.get(name, absent) for features in by_split] for name in names}


class TextRows:
    """How many rows have each ranked text at least, over a feature's statistics in every split."""

    def __init__(self, features: Sequence[Any]) -> None:
        self._features = features

    def is_listed(self, text: str) -> bool:
        return text in self._ranked

    def recurs(self, text: str) -> bool:
        """The few top values mostly answer this, and a wide table has a million ranked ones."""
        return self._top[text] > 1 or self._ranked[text] > 1

    @cached_property
    def _top(self) -> Counter[str]:
        return self._rows(lambda strings: ((v.value, v.frequency) for v in strings.top_values))

    @cached_property
    def _ranked(self) -> Counter[str]:
        return self._rows(
            lambda strings: ((b.label, b.sample_count) for b in strings.rank_histogram.buckets)
        )

    def _rows(self, counts_in: Callable[[Any], Iterable[tuple[str, float]]]) -> Counter[str]:
        rows = Counter[str]()
        for feature in self._features:
            longest = max(1, _common(feature).max_num_values)  # A list may repeat a text.
            for text, count in counts_in(feature.string_stats):
                rows[text] += math.ceil(count / longest)
        return rows


def _describe(
    name: str, features: Sequence[Any], rows: Sequence[int], is_ignored: bool
) -> dict[str, Any]:
    fullest = max(features, key=lambda f: (_common(f).tot_num_values, f.HasField("stats")))
    figures = [_figures(feature, count) for feature, count in zip(features, rows, strict=True)]
    described = {
        "name": name,
        "type": FeatureNameStatistics.Type.Name(fullest.type),
        "approximate": any(
            figure.name.startswith("approximate_") for f in features for figure in f.custom_stats
        ),
        "figures": figures,
    }
    if is_ignored:
        counts = [{key: split[key] for key in _COUNTS if key in split} for split in figures]
        described |= {"figures": counts, "ignored": True}
    elif fullest.HasField("num_stats"):
        numbers = [feature.num_stats for feature in features]
        described["histogram"] = _histograms(numbers, fullest.type == FeatureNameStatistics.INT)
        described["gap"] = max((distribution_gap(numbers[0], n) for n in numbers[1:]), default=0)
    elif fullest.HasField("string_stats"):
        described["top"] = _top_values(features)
    return described


def _common(feature: Any) -> Any:
    return getattr(feature, feature.WhichOneof("stats") or "num_stats").common_stats


def _figures(feature: Any, rows: int) -> dict[str, Any]:
    common = _common(feature)
    figures = {"missing": rows - common.num_non_missing, "values": common.tot_num_values}
    if common.max_num_values > 1:
        figures["lengths"] = [common.min_num_values, common.max_num_values]
    if not common.tot_num_values:
        return figures
    if feature.HasField("string_stats"):
        strings = feature.string_stats
        return figures | {"unique": strings.unique, "length": strings.avg_length}
    if feature.HasField("bytes_stats"):
        return figures | {"length": feature.bytes_stats.avg_num_bytes}
    numbers = feature.num_stats
    figures["nan"] = numbers.histograms[0].num_nan if numbers.histograms else 0
    if figures["nan"] < common.tot_num_values:
        figures |= {key: getattr(numbers, key) for key in ("mean", "min", "median", "max")}
        figures |= {
            "std": numbers.std_dev,
            "zeros": numbers.num_zeros,
            "deciles": _deciles(numbers),
        }
        if math.isinf(numbers.min) or math.isinf(numbers.max):
            # The proto has TFDV's deviation, which is then 0.
            buckets = stored_buckets(numbers, Histogram.STANDARD)
            ends = (b for b in buckets if math.isinf(b.low_value) and b.low_value == b.high_value)
            figures |= {"std": math.nan, "infinite": sum(bucket.sample_count for bucket in ends)}
    return figures


def _deciles(numbers: Any) -> list[float]:
    """The inner edges of a NumericStatistics' quantiles histogram."""
    return [bucket.high_value for bucket in stored_buckets(numbers, Histogram.QUANTILES)[:-1]]


def _histograms(splits: Sequence[Any], is_integer: bool) -> dict[str, Any] | None:
    """Each split's `buckets`, their `range`, and the part of it to `show`. None without values."""
    buckets = [finite_buckets(numbers, Histogram.STANDARD, is_integer) for numbers in splits]
    if not any(buckets):
        return None
    start = low = min(split[0][0] for split in buckets if split)
    end = high = max(split[-1][1] for split in buckets if split)
    middle = next(filter(None, map(_deciles, splits)), [low, high])
    first, last = middle[0], middle[-1]
    is_finite = all(math.isfinite(numbers.max - numbers.min) for numbers in splits)
    if is_finite and 0 < last - first < _LONG_TAILED * (high - low):
        buckets = [finite_buckets(numbers, Histogram.QUANTILES, is_integer) for numbers in splits]
        start, end = max(low, first - (last - first) / 4), min(high, last + (last - first) / 4)
    return {"buckets": buckets, "range": [low, high], "show": [start, end]}


def _top_values(features: Sequence[Any]) -> list[tuple[str, list[float | None]]]:
    """The commonest values with each split's count, or None where its ranking stops short."""
    splits, rows = [feature.string_stats for feature in features], TextRows(features)
    counts = [
        {bucket.label: bucket.sample_count for bucket in strings.rank_histogram.buckets[:_RANKS]}
        for strings in splits
    ]
    unlisted = [
        0 if strings.unique <= len(known) else None
        for strings, known in zip(splits, counts, strict=True)
    ]
    values = dict.fromkeys(
        top.value for strings in splits for top in strings.top_values if rows.recurs(top.value)
    )
    ranked = sorted(values, key=lambda value: -sum(known.get(value, 0) for known in counts))
    return [
        (
            value[:_VALUE_CHARACTERS] + "…" * (len(value) > _VALUE_CHARACTERS),
            [known.get(value, other) for known, other in zip(counts, unlisted, strict=True)],
        )
        for value in ranked[:_TOP_VALUES]
    ]
