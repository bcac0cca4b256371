"""The losses, and their gradients and hessians as XGBoost defines them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fullcount.engine.kernels.compiler import kernel
from fullcount.model.options import OBJECTIVES

LOGISTIC, SOFTMAX, SQUARED, POISSON, TWEEDIE, ABSOLUTE, QUANTILE = range(len(OBJECTIVES))
# XGBoost's `max_delta_step` under a Poisson loss. It also inflates the hessian.
POISSON_STEP = np.float32(0.7)
_MIN_HESSIAN, _ZERO, _ONE = np.float32(1e-16), np.float32(0), np.float32(1)
_LARGEST_POWER, _LOG2_E = np.float32(87), np.float32(1 / math.log(2))
# The logarithm of two in two parts, of which the first has so few bits that its products are exact.
_LOG_2_HIGH = np.float32(355 / 512)
_LOG_2_LOW = np.float32(math.log(2) - 355 / 512)
_SERIES = tuple(np.float32(1 / math.factorial(power)) for power in range(7, -1, -1))


class Loss(NamedTuple):
    """`parameter` is Tweedie's variance power, or the quantile to predict."""

    kind: int
    parameter: float = 0.5

    @property
    def fits_quantiles(self) -> bool:
        """Its hessian says nothing, so a leaf's value is a quantile of its rows' residuals."""
        return self.kind in (ABSOLUTE, QUANTILE)


def loss_of(params: Mapping[str, Any]) -> Loss:
    kind = OBJECTIVES.index(params["objective"])
    if kind == TWEEDIE:
        return Loss(kind, float(params.get("tweedie_variance_power", 1.5)))
    if kind == QUANTILE:
        return Loss(kind, float(str(np.ravel(params["quantile_alpha"])[0]).strip("[]()")))
    return Loss(kind)


@kernel
def _exp(power: Any) -> Any:
    """Uses only sums and products, which every machine rounds alike and can vectorise."""
    power = max(-_LARGEST_POWER, min(power, _LARGEST_POWER))
    twos = np.rint(power * _LOG2_E)
    rest, value = power - twos * _LOG_2_HIGH - twos * _LOG_2_LOW, _ZERO
    for factor in _SERIES:
        value = value * rest + factor
    return value * np.int32(np.int32(twos) + 127 << 23).view(np.float32)


@kernel
def softmax_terms(margins: np.ndarray, highest: np.ndarray, totals: np.ndarray) -> None:
    """Each row's highest margin, and the sum of its exponentials relative to that."""
    for row in range(len(totals)):
        highest[row], totals[row] = -np.inf, 0
    for output in range(len(margins)):
        output_margins = margins[output]
        for row in range(len(totals)):
            highest[row] = max(highest[row], output_margins[row])
    for output in range(len(margins)):
        output_margins = margins[output]
        for row in range(len(totals)):
            totals[row] += _exp(output_margins[row] - highest[row])


@kernel
def derivatives(
    kind: int,
    parameter: float,
    output: int,
    margins: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    highest: np.ndarray,
    totals: np.ndarray,
    gradients: np.ndarray,
    hessians: np.ndarray,
) -> None:
    """`weights` may be empty, and only a softmax reads its two terms."""
    rows, share = len(gradients), np.float32(parameter)
    if kind == LOGISTIC:
        for row in range(rows):
            probability = _ONE / (_ONE + _exp(-margins[row]))
            gradients[row] = probability - labels[row]
            hessians[row] = max(probability * (_ONE - probability), _MIN_HESSIAN)
    elif kind == SOFTMAX:
        for row in range(rows):
            probability = _exp(margins[row] - highest[row]) / totals[row]
            gradients[row] = probability - np.float32(labels[row] == np.float32(output))
            hessians[row] = max((probability + probability) * (_ONE - probability), _MIN_HESSIAN)
    elif kind == SQUARED:
        for row in range(rows):
            gradients[row], hessians[row] = margins[row] - labels[row], _ONE
    elif kind == POISSON:
        for row in range(rows):
            gradients[row] = _exp(margins[row]) - labels[row]
            hessians[row] = _exp(margins[row] + POISSON_STEP)
    elif kind == TWEEDIE:
        low, high = _ONE - share, np.float32(2) - share
        for row in range(rows):
            observed, expected = labels[row] * _exp(low * margins[row]), _exp(high * margins[row])
            gradients[row], hessians[row] = expected - observed, high * expected - low * observed
    else:
        is_absolute = kind == ABSOLUTE
        under, over = (-_ONE, _ONE) if is_absolute else (-share, _ONE - share)
        on_target = _ZERO if is_absolute else over
        for row in range(rows):
            error = margins[row] - labels[row]
            gradients[row] = under if error < 0 else over if error > 0 else on_target
            hessians[row] = _ONE
    for row in range(len(weights)):
        gradients[row] *= weights[row]
        hessians[row] *= weights[row]
