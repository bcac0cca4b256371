"""One feature's statistics, as schema inference and validation read them."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tensorflow_metadata.proto.v0 import schema_pb2
from tensorflow_metadata.proto.v0.statistics_pb2 import FeatureNameStatistics

_SCHEMA_TYPES = {
    FeatureNameStatistics.INT: schema_pb2.INT,
    FeatureNameStatistics.FLOAT: schema_pb2.FLOAT,
    FeatureNameStatistics.STRING: schema_pb2.BYTES,
    FeatureNameStatistics.BYTES: schema_pb2.BYTES,
}
_PLAIN_NAME = re.compile(r"\([^()]*\)|[^().']+")
_INTEGER = re.compile(r"\s*[+-]?0*\d{1,19}\s*", re.ASCII)
_SHORT_INTEGERS = re.compile(r"(?:-?[0-9]{1,18},)*")


class FeatureView:
    """Our statistics are flat: a nested field is a column named `parent.child`."""

    def __init__(self, proto: Any, rows: int) -> None:
        self.proto, self.rows = proto, rows
        self.type = _SCHEMA_TYPES[proto.type]
        self.common = getattr(proto, proto.WhichOneof("stats")).common_stats

    def values(self) -> list[str]:
        """The most frequent values of text, or of numbers that were counted as categories."""
        return [bucket.label for bucket in self.proto.string_stats.rank_histogram.buckets]

    @cached_property
    def counts(self) -> dict[str, float]:
        """The count of each of `values`."""
        buckets = self.proto.string_stats.rank_histogram.buckets
        return {bucket.label: bucket.sample_count for bucket in buckets}

    @property
    def has_merged_values(self) -> bool:
        """Statistics give one name to all the values that are not UTF-8."""
        strings = self.proto.string_stats
        return strings.invalid_utf8_count > 0 and len(self.counts) < len(self.values())

    @property
    def has_unlisted_values(self) -> bool:
        strings = self.proto.string_stats
        return strings.unique > len(strings.rank_histogram.buckets)

    @property
    def fraction_present(self) -> float:
        return self.common.num_non_missing / self.rows if self.common.num_missing else 1.0

    @property
    def fixed_length(self) -> int:
        """The number of values in every row, or 0 if rows differ or some have none."""
        common = self.common
        is_fixed = not common.num_missing and common.min_num_values == common.max_num_values
        return common.min_num_values if is_fixed else 0


def feature_views(statistics: Any) -> dict[str, FeatureView]:
    """By name, for the slice of all rows."""
    dataset = statistics.datasets[0]
    return {
        feature.path.step[0]: FeatureView(feature, dataset.num_examples)
        for feature in dataset.features
        if feature.WhichOneof("stats")
    }


def serialized_path(name: str) -> str:
    """TFDV's key for a feature. A name that could be mistaken for a nested path is quoted."""
    return name if _PLAIN_NAME.fullmatch(name) else "'{}'".format(name.replace("'", "''"))


def integer_bounds(view: FeatureView) -> tuple[int, int]:
    """Statistics hold them as doubles, in which the largest int64 rounds up to 2**63."""
    numbers = view.proto.num_stats
    return min(int(numbers.min), 2**63 - 1), min(int(numbers.max), 2**63 - 1)


def non_integers(values: Sequence[str]) -> list[str]:
    joined = ",".join([*values, ""])  # One match for all is much faster than one for each.
    if joined.count(",") == len(values) and _SHORT_INTEGERS.fullmatch(joined):
        return []
    return [value for value in values if not is_int64(value)]


def is_int64(text: str) -> bool:
    return bool(_INTEGER.fullmatch(text)) and -(2**63) <= int(text) < 2**63
