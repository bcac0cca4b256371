"""Checks a feature's values against its string, int, float or bool domain, in TFDV's words."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from tensorflow_metadata.proto.v0 import schema_pb2
from tensorflow_metadata.proto.v0.anomalies_pb2 import AnomalyInfo

from fullcount.statistics.feature_view import FeatureView, integer_bounds, non_integers

_FLOAT = re.compile(
    r"\s*[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)\s*", re.ASCII | re.IGNORECASE
)
_ESCAPES = {code: f"\\{code:03o}" for code in (*range(32), 127)} | str.maketrans(
    {"\n": r"\n", "\r": r"\r", "\t": r"\t", '"': r"\"", "'": r"\'", "\\": r"\\"}
)
_INVALID, _OUT_OF_RANGE = "Invalid values", "Out-of-range values"
_NOT_BOOLEAN = "Non-boolean values"


class Reason(NamedTuple):
    """The fields of an AnomalyInfo.Reason."""

    type: int
    short_description: str
    description: str


def check_domain(domain: Any, view: FeatureView, min_mass: float) -> Iterator[Reason]:
    """`min_mass` is the share of the values that must be in a string domain."""
    match domain:
        case schema_pb2.StringDomain():
            yield from _check_strings(domain, view, min_mass)
        case schema_pb2.IntDomain():
            yield from _check_ints(domain, view)
        case schema_pb2.FloatDomain():
            yield from _check_floats(domain, view)
        case schema_pb2.BoolDomain():
            if reason := _non_boolean(domain, view):
                yield reason


def _check_strings(domain: Any, view: FeatureView, min_mass: float) -> Iterator[Reason]:
    if view.proto.string_stats.invalid_utf8_count:
        description = "Found strings that were not valid UTF8 strings."
        yield Reason(AnomalyInfo.ENUM_TYPE_INVALID_UTF8, "Invalid UTF8 strings", description)
        return
    counts, total = view.counts, view.common.tot_num_values
    unexpected = sorted(counts.keys() - domain.value)
    if unexpected and sum(map(counts.__getitem__, unexpected)) / total > 1 - min_mass:
        percents = (int(100 * counts[value] / total) for value in unexpected)
        values = ", ".join(
            f"{value.translate(_ESCAPES)} ({f'~{percent}' if percent else '<1'}%)"
            for value, percent in zip(unexpected, percents, strict=True)
        )
        yield Reason(
            AnomalyInfo.ENUM_TYPE_UNEXPECTED_STRING_VALUES,
            "Unexpected string values",
            f"Examples contain values missing from the schema: {values}. ",
        )


def _check_ints(domain: Any, view: FeatureView) -> Iterator[Reason]:
    if view.type == schema_pb2.FLOAT:
        return
    if values := view.values():
        if others := non_integers(values):
            description = f'String values that were not ints were found, such as "{min(others)}".'
            yield Reason(AnomalyInfo.INT_TYPE_NOT_INT_STRING, _INVALID, description)
            return
        is_bounded = domain.HasField("min") or domain.HasField("max")
        numbers = list(map(int, values)) if is_bounded else []
    elif view.type == schema_pb2.INT:
        numbers = list(integer_bounds(view))
    else:
        return
    if domain.HasField("min") and min(numbers) < domain.min:
        description = f"Unexpectedly small value: {min(numbers)}."
        yield Reason(AnomalyInfo.INT_TYPE_SMALL_INT, _OUT_OF_RANGE, description)
    if domain.HasField("max") and max(numbers) > domain.max:
        description = f"Unexpectedly large value: {max(numbers)}."
        yield Reason(AnomalyInfo.INT_TYPE_BIG_INT, _OUT_OF_RANGE, description)


def _check_floats(domain: Any, view: FeatureView) -> Iterator[Reason]:
    if view.type == schema_pb2.INT:
        return
    values = set(view.values())
    others = {value for value in values if not _FLOAT.fullmatch(value)}
    numbers = list(map(float, values - others))
    if domain.disallow_nan and (_has_nan(view) or any(map(math.isnan, numbers))):
        yield Reason(AnomalyInfo.FLOAT_TYPE_HAS_NAN, _INVALID, "Float feature has NaN values.")
    if others:
        description = f'String values that were not floats were found, such as "{min(others)}".'
        yield Reason(AnomalyInfo.FLOAT_TYPE_STRING_NOT_FLOAT, _INVALID, description)
        return
    if view.proto.HasField("num_stats"):
        numbers = list(_bounds(view))
    if numbers := [number for number in numbers if not math.isnan(number)]:
        with np.errstate(over="ignore"):  # A domain's bounds are float32.
            low, high = np.array([min(numbers), max(numbers)], np.float32).tolist()
        yield from _check_float_range(domain, low, high)


def _check_float_range(domain: Any, low: float, high: float) -> Iterator[Reason]:
    digits = "(upto six significant digits)"
    if domain.HasField("min") and low < domain.min:
        description = f"Unexpectedly low values: {low:g}<{domain.min:g}{digits}"
        yield Reason(AnomalyInfo.FLOAT_TYPE_SMALL_FLOAT, _OUT_OF_RANGE, description)
    if domain.HasField("max") and high > domain.max:
        description = f"Unexpectedly high value: {high:g}>{domain.max:g}{digits}"
        yield Reason(AnomalyInfo.FLOAT_TYPE_BIG_FLOAT, _OUT_OF_RANGE, description)
    if domain.disallow_inf and (math.isinf(low) or math.isinf(high)):
        yield Reason(AnomalyInfo.FLOAT_TYPE_HAS_INF, _INVALID, "Float feature has Inf values.")


def _non_boolean(domain: Any, view: FeatureView) -> Reason | None:
    if view.type == schema_pb2.FLOAT:
        description = _non_boolean_floats(view)
        reason = Reason(AnomalyInfo.BOOL_TYPE_UNEXPECTED_FLOAT, _NOT_BOOLEAN, description)
        return reason if description else None
    if view.type == schema_pb2.INT:
        low, high = _bounds(view)
        kind = AnomalyInfo.BOOL_TYPE_SMALL_INT if low < 0 else AnomalyInfo.BOOL_TYPE_BIG_INT
        example = low if low < 0 else high
        description = f"Integers (such as {example:g}) not in {{0, 1}}: converting to an integer."
        return Reason(kind, _NOT_BOOLEAN, description) if low < 0 or high > 1 else None
    valid = {value for field, value in domain.ListFields() if field.name != "name"}
    if others := set(view.values()) - valid:
        expected = ", ".join(f'"{value}"' for value in sorted(valid))
        description = f'Saw unexpected value "{min(others)}" instead of {{{expected}}}.'
        return Reason(AnomalyInfo.BOOL_TYPE_UNEXPECTED_STRING, _NOT_BOOLEAN, description)
    return None


def _non_boolean_floats(view: FeatureView) -> str:
    examples = [f"{bound:g}" for bound in _bounds(view) if bound not in (0, 1)]
    if examples or _has_nan(view):
        example = examples[0] if examples else "NaN"
        return f"Floats (such as {example}) not in {{0, 1}}: converting to float_domain."
    buckets = (b for histogram in view.proto.num_stats.histograms for b in histogram.buckets)
    if any(b.sample_count and b.low_value > 0 and b.high_value < 1 for b in buckets):
        return "Float values falling between 0 and 1: converting to float_domain."
    return ""


def _bounds(view: FeatureView) -> tuple[float, float]:
    return view.proto.num_stats.min, view.proto.num_stats.max


def _has_nan(view: FeatureView) -> bool:
    return any(histogram.num_nan for histogram in view.proto.num_stats.histograms)
