"""Fits an encoding of numbers or times to the distribution of its training values."""

from dataclasses import replace

import numpy as np

from fullcount.data.times import DAY
from fullcount.features.encodings import Number, Summary, Time, signed_log
from fullcount.features.ranks import ranking_for
from fullcount.features.resolve import TRAINER_KEY, Unfitted
from fullcount.statistics.distribution import Distribution

Numeric = Number | Summary | Time
_LARGEST = float(np.finfo(np.float32).max)


def needs_numbers(feature: Unfitted) -> bool:
    encoding, options, column = feature.encoding, feature.spec.options, feature.encoding.column
    if isinstance(encoding, Time):
        return "elapsed" in encoding.parts
    if not isinstance(encoding, Number | Summary) or feature.spec.key == TRAINER_KEY:
        return False
    fits_float32 = column.meaning == "bool" or (column.type == "float" and not column.is_wide)
    is_fitted = options.get("scale") or "buckets" in options or isinstance(options.get("fill"), str)
    return bool(is_fitted) or not fits_float32


def fitted_to_numbers(feature: Unfitted, table: Distribution | None) -> Numeric:
    encoding, table = feature.encoding, table or Distribution.of(np.zeros(0))
    if isinstance(encoding, Time):
        origin = int(table.values[0]) if len(table.values) else 0
        days = (table.values - origin) / DAY
        return replace(
            encoding, origin=origin, ranking=ranking_for(table.values, table.weights, days)
        )
    if isinstance(encoding, Summary):
        return replace(encoding, ranking=ranking_for(table.values, table.weights))
    assert isinstance(encoding, Number)
    options, fill = feature.spec.options, encoding.fill
    if options.get("fill") in ("mean", "median"):
        finite = _finite(table)
        fill = finite.mean if options["fill"] == "mean" else float(finite.quantiles(2)[0][1])
    if fill is not None and table.nans:
        filled = Distribution(np.array([float(fill)]), np.array([int(table.nans)]))
        table = Distribution.merge([table, filled])
    shaped = _with_values(table, signed_log(table.values)) if encoding.log else table
    center, spread = _scaling(shaped, options.get("scale"))
    if ranking := ranking_for(table.values, table.weights, (shaped.values - center) / spread):
        table = _with_values(table, ranking(table.values))
        center, spread = _scaling(table, options.get("scale"))
        encoding = replace(encoding, log=False)  # It would not change the ranks.
    if encoding.boundaries is not None and table.weight:
        edges = table.quantiles(options["buckets"])[0][1:-1].clip(-_LARGEST, _LARGEST)
        # Infinity ranks just beyond the finite values.
        edges = edges.clip(*ranking(np.array([-np.inf, np.inf]))) if ranking else edges
        encoding = replace(encoding, boundaries=edges.astype(np.float32).tolist())
    return replace(encoding, fill=fill, ranking=ranking, center=center, spread=spread)


def _scaling(table: Distribution, scale: str | bool | None) -> tuple[float, float]:
    """What to subtract, and what to divide by."""
    if not scale:
        return 0.0, 1.0
    low, high = (finite := _finite(table)).bounds
    center, spread = (low, high - low) if scale == "range" else (finite.mean, finite.deviation)
    return center, spread or 1.0


def _with_values(table: Distribution, values: np.ndarray) -> Distribution:
    return replace(table, values=values, thinned=None)


def _finite(table: Distribution) -> Distribution:
    """The distribution without its infinities. If nothing is left, a single zero."""
    if not len(table.values):
        return Distribution.of(np.zeros(1))
    return replace(table, minus_infinities=0, plus_infinities=0)
