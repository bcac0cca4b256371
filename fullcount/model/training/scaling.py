"""Shifts and scales labels and weights, since trees hold labels, leaves and gains as float32."""

import math

import numpy as np

from fullcount.errors import notify, quote
from fullcount.model.options import TreeOptions, without_aliases
from fullcount.model.training.row_copy import RowCopy

_SQUARED = "reg:squarederror"
_MEASURED_IN_LABELS = {"alpha", "gamma", "max_delta_step", "base_score", "eval_metric"}
_MEASURED_IN_WEIGHTS = {"min_child_weight", "lambda", "alpha", "gamma"}
# Labels this many times their range from zero keep under four digits of that range, and then two.
_FAR_FROM_ZERO, _TOO_FAR_FROM_ZERO = 1000, 100_000
# The range of most labels. A few, such as a 0 for an unknown time, may lie anywhere.
_USUAL_QUANTILES, _SAMPLED_ROWS = (0.05, 0.95), 2000
# Shifting the labels shifts these objectives' predictions, and changes nothing else.
_SHIFTABLE = (_SQUARED, "reg:absoluteerror", "reg:pseudohubererror", "reg:quantileerror")
# Nor does it change these metrics.
_OF_DIFFERENCES = {"rmse", "mae", "mphe", "quantile"}
# A gain is the square of a sum of gradients, which overflows beyond 1.8e19.
_LARGEST_SUM = 1e18


def offset_for(train: RowCopy, options: TreeOptions) -> float:
    """What to subtract from a regression's labels. `train` has no offset yet."""
    params, (lowest, highest) = options.params, train.label_range
    if not _is_far(lowest, highest, _FAR_FROM_ZERO):
        _, labels, weights = train.loaded(_SAMPLED_ROWS)
        usual = np.quantile(labels[weights > 0], _USUAL_QUANTILES) if weights.any() else (0, 0)
        lowest, highest = usual if usual[0] < usual[1] else (lowest, highest)
    can_shift = params.get("objective", _SQUARED) in _SHIFTABLE and "base_score" not in params
    if can_shift and {*np.ravel(params.get("eval_metric", ()))} <= _OF_DIFFERENCES:
        return float(lowest + highest) / 2 if _is_far(lowest, highest, _FAR_FROM_ZERO) else 0.0
    if lowest < highest and _is_far(lowest, highest, _TOO_FAR_FROM_ZERO):
        notify(
            f"Label {quote(options.label)} varies by only {highest - lowest:.3g} around "
            f"{lowest:.3g}, which trees cannot resolve with this `objective`, `base_score` or "
            "`eval_metric`. Remove the parameter, or subtract a constant under `derive`."
        )
    return 0.0


def _is_far(lowest: float, highest: float, ranges: float) -> bool:
    return abs(lowest + highest) / 2 > ranges * (highest - lowest)


def label_scale_for(train: RowCopy, options: TreeOptions) -> float:
    """What to divide labels by, so that gains neither overflow nor fall under XGBoost's 1e-6."""
    params, (lowest, highest) = without_aliases(options.params), train.label_range
    if params.keys() & _MEASURED_IN_LABELS or params.get("objective", _SQUARED) != _SQUARED:
        return 1.0
    if 0 < (span := highest - lowest) < 1:
        return 2.0 ** round(math.log2(span / 16))
    excess = span * max(1.0, train.weight / train.weight_scale) / _LARGEST_SUM
    return 2.0 ** math.ceil(math.log2(excess)) if excess > 1 else 1.0


def weight_scale_for(train: RowCopy, options: TreeOptions) -> float:
    """What to divide weights by, since the regularisation is meant for rows that weigh 1.

    Given parameters keep the meaning that they have in XGBoost, unless that would stop all splits.
    """
    if not options.weight or without_aliases(options.params).keys() & _MEASURED_IN_WEIGHTS:
        return 1.0
    mean = train.weight / train.all_rows
    is_extreme = mean < 0.5 or train.weight > _LARGEST_SUM / 1000
    return mean if mean and (options.is_automatic or is_extreme) else 1.0
