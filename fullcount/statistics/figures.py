"""A column's headline figures, as `fullcount stats` prints them."""

import math
from typing import Any

from tensorflow_metadata.proto.v0.statistics_pb2 import FeatureNameStatistics

from fullcount.statistics.protos import error_bounds
from fullcount.statistics.summary import Summary


def column_figures(summary: Summary, feature: Any, rows: int) -> dict[str, Any]:
    """Plain JSON values. Unlike the proto's doubles, integer bounds keep every digit."""
    valency = summary.valency
    kind = "BYTES" if summary.invalid_utf8 else FeatureNameStatistics.Type.Name(feature.type)
    with_values = valency.weight - valency.zeros
    figures: dict[str, Any] = {"type": kind, "missing": int(rows - with_values)}
    if valency.weight and valency.bounds[1] > 1:
        figures["values"] = int(valency.total)
    if kind in ("STRING", "BYTES") or summary.words:
        strings = feature.string_stats
        figures["unique"] = strings.unique
        figures["top"] = [[top.value, int(top.frequency)] for top in strings.top_values]
    else:
        figures.update(_number_figures(summary, feature))
    if bounds := error_bounds(summary):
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
