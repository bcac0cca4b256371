"""Each slice's metrics, 95% intervals and tables.

The areas under the curves come from a ranking. Every other metric comes from sums over the rows,
and the sums of two units simply add up.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fullcount.engine.kernels.buffers import scratch
from fullcount.engine.kernels.compiler import kernel
from fullcount.evaluation.ranking import Ranking
from fullcount.model.decision import break_even
from fullcount.model.target import SMALLEST_PROBABILITY, Target, amounts_of, pinball

BINS = 10
CENTER_ROWS = 15
# The positions of a row's terms. _ERROR is the prediction less the label.
_ONE, _ERROR, _SQUARED = range(3)
_LOSS = 3
_ABSOLUTE, _LABEL, _LABEL_SQUARED, _FROM_CONSTANT = 3, 4, 5, 6
# Only for a model of a quantile or with bounds.
_PINBALL, _CONSTANT_PINBALL, _COVERED, _WIDTH = range(7, 11)

_UPPER_TAIL = 0.975
_CURVE_POINTS = 101
_FLAGGED_SHARES = (0.01, 0.02, 0.05, *np.linspace(0.1, 1, 10))
# A spread this small beside the squares that it was taken from is rounding: the label is constant.
_ROUNDING = 1e-12


class Sums(NamedTuple):
    """The first axis of each array is the slice.

    Attributes:
        terms: The weighted sum of each term.
        products: For each two terms, the sum of their product times the squared weight. Intervals
            come from these.
        bins: For each calibration bin, the sums of weight, prediction and outcome.
        confusion: By label and predicted class, the sums of weight and of squared weight.
    """

    rows: np.ndarray
    terms: np.ndarray
    products: np.ndarray
    bins: np.ndarray
    confusion: np.ndarray


@dataclass(frozen=True)
class MetricSpec:
    """How one model's scores are summed.

    Attributes:
        edges: Between the calibration bins. A bin holds its upper edge.
        center: Near a regression's mean label, so that squares keep their digits.
        costs: Of a false positive and a false negative. A baseline gets the new model's.
    """

    slices: int
    target: Target
    edges: Sequence[float] = tuple(np.linspace(0, 1, BINS + 1)[1:-1].tolist())
    center: float = 0.0
    costs: Mapping[str, float] | None = None

    @classmethod
    def of(cls, slices: int, target: Target, center: float) -> "MetricSpec":
        costs = target.decision["rule"].get("costs") if target.decision else None
        return cls(slices, target, center=center, costs=costs)

    @property
    def classes(self) -> int:
        return len(self.target.classes)

    @property
    def ranked(self) -> list[int]:
        """The classes that are ranked against the rest."""
        return [self.target.positive] if self.classes == 2 else list(range(self.classes))

    def zeros(self) -> Sums:
        is_plain = self.target.quantile is None and not self.target.interval
        width, classes = 4 if self.classes else 7 if is_plain else 11, self.classes or 1
        shapes = [(), (width,), (width, width), (BINS, 3), (classes, classes, 2)]
        return Sums(*(np.zeros((self.slices, *shape)) for shape in shapes))

    def add(
        self,
        sums: Sums,
        labels: np.ndarray,
        scores: np.ndarray,
        weights: np.ndarray,
        slices: np.ndarray,
    ) -> None:
        """`labels` are a regression's values, or positions in a row of `scores`."""
        edges, rows = np.array(self.edges, np.float64), len(labels)
        terms, outcomes = (scratch((rows, width), float) for width in (sums.terms.shape[1], 2))
        pairs = np.zeros((rows, 2), np.int32)
        if (target := self.target).classes:
            threshold = target.decision["threshold"] if target.decision else np.nan
            _class_terms(labels, scores, target.positive, threshold, terms, outcomes, pairs)
        else:
            constant, amounts = (
                target.constant[0] if target.constant else self.center,
                amounts_of(scores),
            )
            _regression_terms(labels, amounts, self.center, constant, terms, outcomes)
            terms[:, _PINBALL:] = 0
            if (quantile := target.quantile) is not None:
                terms[:, _PINBALL] = pinball(labels, amounts, quantile)
                terms[:, _CONSTANT_PINBALL] = pinball(
                    labels, target.constant_quantile or 0, quantile
                )
            if target.interval:
                terms[:, _COVERED] = (scores[:, 1] <= labels) & (labels <= scores[:, 2])
                terms[:, _WIDTH] = scores[:, 2] - scores[:, 1]
        flat = sums._replace(products=sums.products.reshape(self.slices, -1))
        _add_rows(
            slices, weights, terms, outcomes, pairs, edges, np.empty(terms.shape[1] ** 2), *flat
        )


def center_of(labels: np.ndarray, weights: np.ndarray, target: Target) -> float:
    """A `center` from the first labels of eval, which the Trainer and the Evaluator both have."""
    if len(counted := labels[:CENTER_ROWS][weights[:CENTER_ROWS] > 0]):
        return float(np.median(counted))
    return target.constant[0] if target.constant else 0.0


@kernel
def _class_terms(
    labels: np.ndarray,
    scores: np.ndarray,
    positive: int,
    threshold: float,
    terms: np.ndarray,
    outcomes: np.ndarray,
    pairs: np.ndarray,
) -> None:
    """Of several classes, calibration is that of the predicted one. `threshold` may be NaN."""
    for row in range(len(labels)):
        label, best = labels[row], 0
        for other in range(1, scores.shape[1]):
            best = other if scores[row, other] > scores[row, best] else best
        calibrated = positive if scores.shape[1] == 2 else best
        probability, outcome = np.float64(scores[row, calibrated]), np.float64(label == calibrated)
        if not np.isnan(threshold):
            best = positive if probability >= threshold else 1 - positive
        terms[row, _ONE], terms[row, _ERROR] = 1.0, probability - outcome
        terms[row, _SQUARED] = (probability - outcome) ** 2
        terms[row, _LOSS] = -np.log(max(scores[row, label], SMALLEST_PROBABILITY))
        outcomes[row, 0], outcomes[row, 1] = probability, outcome
        pairs[row, 0], pairs[row, 1] = label, best


@kernel
def _regression_terms(
    labels: np.ndarray,
    scores: np.ndarray,
    center: float,
    constant: float,
    terms: np.ndarray,
    outcomes: np.ndarray,
) -> None:
    for row in range(len(labels)):
        error, label = scores[row] - labels[row], labels[row] - center
        terms[row, _ONE], terms[row, _ERROR], terms[row, _SQUARED] = 1.0, error, error * error
        terms[row, _ABSOLUTE], terms[row, _FROM_CONSTANT] = abs(error), abs(labels[row] - constant)
        terms[row, _LABEL], terms[row, _LABEL_SQUARED] = label, label * label
        outcomes[row, 0], outcomes[row, 1] = scores[row], labels[row]


@kernel
def _add_rows(
    slices: np.ndarray,
    weights: np.ndarray,
    terms: np.ndarray,
    outcomes: np.ndarray,
    pairs: np.ndarray,
    edges: np.ndarray,
    row_products: np.ndarray,
    rows: np.ndarray,
    sums: np.ndarray,
    products: np.ndarray,
    bins: np.ndarray,
    confusion: np.ndarray,
) -> None:
    """Adds each row to slice 0, which is all rows, and to its slice in each slicing."""
    width = terms.shape[1]
    for row in range(len(weights)):
        weight, probability, outcome = np.float64(weights[row]), outcomes[row, 0], outcomes[row, 1]
        label, best, place = np.uint64(pairs[row, 0]), np.uint64(pairs[row, 1]), 0
        for edge in edges:
            place += probability > edge
        for first in range(width):
            term = weight * weight * terms[row, first]
            for second in range(width):
                row_products[np.uint64(first * width + second)] = term * terms[row, second]
        for slicing in range(-1, slices.shape[1]):
            number = np.uint64(slices[row, slicing] if slicing >= 0 else 0)
            rows[number] += 1
            for first in range(width):
                sums[number, first] += weight * terms[row, first]
            for pair in range(len(row_products)):
                products[number, pair] += row_products[pair]
            bins[number, np.uint64(place), 0] += weight
            bins[number, np.uint64(place), 1] += weight * probability
            bins[number, np.uint64(place), 2] += weight * outcome
            confusion[number, label, best, 0] += weight
            confusion[number, label, best, 1] += weight * weight


class _Estimate(NamedTuple):
    """A metric and its interval, for each slice. NaN where undefined."""

    value: np.ndarray
    low: Any = np.nan
    high: Any = np.nan


def figures_of(spec: MetricSpec, sums: Sums, rankings: Sequence[Ranking]) -> list[dict[str, Any]]:
    """Plain data for each slice. The first, of all rows, also has the curves."""
    with np.errstate(invalid="ignore", divide="ignore"):
        estimates = (
            _class_metrics(sums, rankings, spec)
            if spec.classes
            else _regression_metrics(sums, spec.target)
        )
        gaps = np.abs(sums.bins[..., 1] - sums.bins[..., 2]).sum(axis=1)
        estimates["calibration_error"] = _Estimate(gaps / sums.terms[:, _ONE])
    table = np.array([np.broadcast_arrays(*estimate) for estimate in estimates.values()]).transpose(
        2, 0, 1
    )
    by_slice = []
    for estimated, rows, bins, cells in zip(
        table, sums.rows, sums.bins, sums.confusion, strict=True
    ):
        known = [pair for pair in zip(estimates, estimated, strict=True) if np.isfinite(pair[1][0])]
        figures: dict[str, Any] = {
            "rows": int(rows),
            "metrics": {name: float(value[0]) for name, value in known},
            "intervals": {n: value[1:].tolist() for n, value in known if np.isfinite(value).all()},
            "calibration": [
                {"weight": weight, "predicted": predicted / weight, "observed": observed / weight}
                for weight, predicted, observed in bins.tolist()
                if weight
            ],
        }
        by_slice.append(figures | ({"confusion": cells[..., 0].tolist()} if spec.classes else {}))
    if curves := [ranking.roc for ranking in rankings if np.isfinite(ranking.auc[0])]:
        by_slice[0]["roc"] = (
            (curves[0] if len(curves) == 1 else _mean_curve(curves)).round(5).tolist()
        )
        if spec.classes == 2:
            weights = sums.confusion[0, ..., 0].sum(axis=1)
            by_slice[0]["thresholds"] = _thresholds(
                rankings[0], weights[spec.target.positive] / weights.sum()
            )
    of_constant = _constant_for_classes if spec.classes else _constant_for_amounts
    for at in np.flatnonzero(sums.terms[:, _ONE]) if spec.target.constant else ():
        constant = of_constant(spec, Sums(*(array[at : at + 1] for array in sums)))
        shared = (name for name in by_slice[at]["metrics"] if name in constant)
        by_slice[at]["constant"] = {name: float(constant[name]) for name in shared}
    return by_slice


def _thresholds(ranking: Ranking, share: float) -> list[dict[str, float]]:
    """The points of the curve that flag about _FLAGGED_SHARES. `share` is the positive class's."""
    flagged, recalls = ranking.roc[1:] @ [1 - share, share], ranking.roc[1:, 1]
    nearest = np.abs(flagged[:, None] - _FLAGGED_SHARES).argmin(axis=0)
    return [
        {
            "threshold": float(ranking.cuts[at]),
            "flagged": float(flagged[at]),
            "precision": float(recalls[at] * share / flagged[at]),
            "recall": float(recalls[at]),
            "lift": float(recalls[at] / flagged[at]),
        }
        for at in np.unique(nearest)
    ]


def _constant_for_classes(spec: MetricSpec, sums: Sums) -> dict[str, float]:
    shares = sums.confusion[0, ..., 0].sum(axis=1) / sums.terms[0, _ONE]
    chances, positive = np.array(spec.target.constant), spec.target.positive
    best, costs = int(chances.argmax()), {}
    if spec.costs:  # It gives the answer that was the cheaper on the training rows.
        best = positive if chances[positive] >= break_even(spec.costs) else 1 - positive
        mistake = "false_positive" if best == positive else "false_negative"
        costs = {"cost": spec.costs[mistake] * shares[1 - best]}
    watched = positive if spec.classes == 2 else best
    share, error = shares[watched], chances[watched] - shares[watched]
    occurring = np.count_nonzero(shares)
    # Only the predicted class is ever found, and the others count as 0.
    part = float(best == watched) if spec.classes == 2 else 1 / (occurring + (share == 0))
    return {
        "auc": 0.5,
        "pr_auc": share if spec.classes == 2 else 1 / occurring,
        "logloss": -shares @ np.log(np.maximum(chances, SMALLEST_PROBABILITY)),
        "accuracy": shares[best],
        **({"precision": part * share} if part else {}),
        "recall": part * (share > 0),
        "f1": part * 2 * share / (1 + share),
        "brier": share * (1 - share) + error**2,
        "bias": error,
        "calibration_error": abs(error),
        **costs,
    }


def _constant_for_amounts(spec: MetricSpec, sums: Sums) -> dict[str, float]:
    means = sums.terms[0] / sums.terms[0, _ONE]
    bias = spec.target.constant[0] - spec.center - means[_LABEL]
    variance = max(0.0, means[_LABEL_SQUARED] - means[_LABEL] ** 2)
    return {
        "rmse": np.sqrt(variance + bias**2),
        "mae": means[_FROM_CONSTANT],
        "r2": -(bias**2) / (variance or 1),
        "bias": bias,
        "calibration_error": abs(bias),
        **(
            {}
            if spec.target.constant_quantile is None
            else {"quantile_loss": means[_CONSTANT_PINBALL]}
        ),
    }


def _mean_curve(curves: Sequence[np.ndarray]) -> np.ndarray:
    rates = np.linspace(0, 1, _CURVE_POINTS)
    heights = np.mean([np.interp(rates, *curve.T) for curve in curves], axis=0)
    return np.vstack([[0, 0], np.column_stack([rates, heights])])


def _class_metrics(
    sums: Sums, rankings: Sequence[Ranking], spec: MetricSpec
) -> dict[str, _Estimate]:
    weights, squares = sums.confusion[..., 0], sums.confusion[..., 1]
    is_binary, rows = weights.shape[1] == 2, _effective_rows(sums)
    accuracy = np.trace(weights, axis1=1, axis2=2) / sums.terms[:, _ONE]
    auc, variance, pr_auc, positives, negatives = map(
        np.array, list(zip(*rankings, strict=True))[:5]
    )
    pr_variance = pr_auc * (1 - pr_auc) / positives
    return {
        "auc": _macro_average(auc, variance, np.minimum(positives, negatives)),
        "pr_auc": _macro_average(pr_auc, pr_variance, positives),
        "logloss": _mean(sums, _LOSS, least=0),
        "accuracy": _proportion(accuracy, np.zeros(len(rows)), rows),
        **{
            name: _confusion_metric(weights, squares, share, spec.target.positive)
            for name, share in {"precision": 1, "recall": 0, "f1": 0.5}.items()
        },
        **({"brier": _mean(sums, _SQUARED, least=0)} if is_binary else {}),
        **({"bias": _mean(sums, _ERROR)} if is_binary else {}),
        **({"cost": _cost(sums, spec.costs, spec.target.positive)} if spec.costs else {}),
    }


def _cost(sums: Sums, costs: Mapping[str, float], positive: int) -> _Estimate:
    """The mean cost of a row."""
    by_cell, weight = np.zeros((2, 2)), sums.terms[:, _ONE]
    by_cell[1 - positive, positive] = costs["false_positive"]
    by_cell[positive, 1 - positive] = costs["false_negative"]
    mean = (sums.confusion[..., 0] * by_cell).sum(axis=(1, 2)) / weight
    squares = (sums.confusion[..., 1] * (by_cell - mean[:, None, None]) ** 2).sum(axis=(1, 2))
    half_width = special.ndtri(_UPPER_TAIL) * np.sqrt(squares) / weight
    return _Estimate(mean, (mean - half_width).clip(0), mean + half_width)


def _regression_metrics(sums: Sums, target: Target) -> dict[str, _Estimate]:
    terms = sums.terms.T
    mean = terms[_LABEL] / terms[_ONE]
    spread = terms[_LABEL_SQUARED] - mean * terms[_LABEL]
    spread[spread <= _ROUNDING * terms[_LABEL_SQUARED]] = np.nan
    unexplained, slopes = terms[_SQUARED] / spread, np.zeros_like(terms)
    slopes[_SQUARED] = -1
    slopes[[_LABEL_SQUARED, _LABEL, _ONE]] = unexplained * [
        np.ones_like(mean),
        -2 * mean,
        mean**2,
    ]
    r2 = _delta_method(sums, 1 - unexplained, (slopes / spread).T)
    metrics = {
        "rmse": _Estimate(*np.sqrt(_mean(sums, _SQUARED, least=0))),
        "mae": _mean(sums, _ABSOLUTE, least=0),
        "r2": r2._replace(high=np.minimum(r2.high, 1)),
        "bias": _mean(sums, _ERROR),
    }
    if target.quantile is not None:
        metrics["quantile_loss"] = _mean(sums, _PINBALL, least=0)
    if target.interval:
        covered, rows = terms[_COVERED] / terms[_ONE], _effective_rows(sums)
        metrics["coverage"] = _proportion(covered, np.zeros(len(rows)), rows)
        metrics["width"] = _mean(sums, _WIDTH, least=0)
    return metrics


def _effective_rows(sums: Sums) -> np.ndarray:
    """Kish's effective sample size."""
    return sums.terms[:, _ONE] ** 2 / sums.products[:, _ONE, _ONE]


def _mean(sums: Sums, term: int, least: float = -np.inf) -> _Estimate:
    weight, slopes = sums.terms[:, _ONE], np.zeros_like(sums.terms)
    mean = sums.terms[:, term] / weight
    slopes[:, term], slopes[:, _ONE] = 1 / weight, -mean / weight
    estimate = _delta_method(sums, mean, slopes)
    return estimate._replace(low=np.maximum(estimate.low, least))


def _delta_method(sums: Sums, value: np.ndarray, slopes: np.ndarray) -> _Estimate:
    """The delta method, for a function of the terms' sums with these slopes."""
    variance, rows = np.einsum("si,sij,sj->s", slopes, sums.products, slopes), _effective_rows(sums)
    freedom = np.where(sums.rows > 1, rows - 1, np.nan)
    half_width = special.stdtrit(freedom, _UPPER_TAIL) * np.sqrt(variance.clip(0) * rows / freedom)
    return _Estimate(value, value - half_width, value + half_width)


def _confusion_metric(
    weights: np.ndarray, squares: np.ndarray, share: float, positive: int
) -> _Estimate:
    """Precision (`share` 1), recall (0) or F1 (0.5): right answers over a mix of two weights.

    `share` is the part of the predicted weight in that mix, and the rest is the true weight. The
    metric is that of the `positive` of two classes, or else the mean over those that occur.
    """
    predicted, actual = weights.sum(axis=1), weights.sum(axis=2)
    bases = share * predicted + (1 - share) * actual
    if weights.shape[1] == 2:
        counted = np.where(bases[:, [positive]] > 0, np.eye(2)[positive], np.nan)
    else:
        counted = (occurs := predicted + actual > 0) / occurs.sum(axis=1, keepdims=True)
    inverse = np.where(bases > 0, 1 / bases, 0)
    values, scales = np.diagonal(weights, axis1=1, axis2=2) * inverse, counted * inverse
    pulls = values * scales
    slopes = scales[:, :, None] * np.eye(weights.shape[1])
    slopes -= share * pulls[:, None, :] + (1 - share) * pulls[:, :, None]
    base_squares = share * squares.sum(axis=1) + (1 - share) * squares.sum(axis=2)
    rows = 1 / (scales**2 * base_squares).sum(axis=1)
    return _proportion((counted * values).sum(axis=1), (slopes**2 * squares).sum(axis=(1, 2)), rows)


def _macro_average(values: np.ndarray, variances: np.ndarray, rows: np.ndarray) -> _Estimate:
    """The mean over the classes that define it. They share rows, so the variance is doubled."""
    is_known = np.isfinite(values)
    count = is_known.sum(axis=0)

    def total(figures: np.ndarray) -> np.ndarray:
        return np.where(is_known, figures, 0).sum(axis=0)

    variance = total(variances) * np.minimum(count, 2) / count**2
    return _proportion(total(values) / count, variance, count / total(1 / rows))


def _proportion(value: np.ndarray, variance: np.ndarray, rows: np.ndarray) -> _Estimate:
    """Wilson's interval for a proportion with this variance or, if that is 0, of `rows`."""
    value = value.clip(0, 1)
    has_variance = (variance > _ROUNDING / rows**2) & (value * (1 - value) > _ROUNDING)
    rows = np.where(has_variance, value * (1 - value) / variance, rows)
    pull = special.ndtri(_UPPER_TAIL) ** 2 / rows
    middle = (value + pull / 2) / (1 + pull)
    half_width = np.sqrt(pull * (value * (1 - value) + pull / 4)) / (1 + pull)
    return _Estimate(
        value, (middle - half_width).clip(0, value), (middle + half_width).clip(value, 1)
    )
