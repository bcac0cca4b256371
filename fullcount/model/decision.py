"""Chooses the probability from which a row gets the positive class."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fullcount.errors import InputError

# The precision of fewer rows than this says little about that of new ones.
_FEWEST_FLAGGED = 10
# The cheapest threshold is the best of many, so it has to win by this many standard errors.
_CLEARLY = 2.0


def is_flagged(probabilities: np.ndarray, threshold: float) -> np.ndarray:
    return probabilities.astype(np.float64) >= threshold


def break_even(costs: Mapping[str, float]) -> float:
    """The probability at which both answers are expected to cost the same."""
    return costs["false_positive"] / (costs["false_positive"] + costs["false_negative"])


def choose_threshold(
    rule: Mapping[str, Any], probabilities: np.ndarray, is_positive: np.ndarray, weights: np.ndarray
) -> float:
    """`rule` has `costs`, `precision` or `recall`. The rows are some that the model never saw."""
    distinct, places = np.unique(-probabilities.astype(np.float64), return_inverse=True)
    # Each threshold lies halfway to the next lower score, and the last one flags every row.
    thresholds = np.append(-(distinct[:-1] + distinct[1:]) / 2, 0.0)
    rows, flagged, found = (
        np.bincount(places, values).cumsum() for values in (None, weights, weights * is_positive)
    )
    if costs := rule.get("costs"):
        totals = costs["false_positive"] * (flagged - found) - costs["false_negative"] * found
        cheapest = float(thresholds[totals.argmin()]) if totals.min() < 0 else 1.0
        # The model's own probabilities are right unless the rows show otherwise.
        changes = is_flagged(probabilities, cheapest) * 1.0
        changes -= is_flagged(probabilities, break_even(costs))
        changes *= weights * np.where(
            is_positive, -costs["false_negative"], costs["false_positive"]
        )
        is_clear = changes.sum() < -_CLEARLY * np.sqrt(changes @ changes)
        return cheapest if is_clear else break_even(costs)
    if not found[-1]:
        raise InputError(
            f"trainer.decision: none of the {rows[-1]:,} held-out rows has the positive class, so "
            "no threshold can be chosen. Give more rows, or a `threshold`."
        )
    if "recall" in rule:
        return float(thresholds[np.argmax(found >= rule["recall"] * found[-1])])
    precisions = np.divide(found, flagged, np.zeros(len(found)), where=flagged > 0)
    precisions[rows < min(_FEWEST_FLAGGED, rows[-1])] = 0
    if not (reaching := np.flatnonzero(precisions >= rule["precision"])).size:
        raise InputError(
            f"trainer.decision: no threshold reaches a precision of {rule['precision']:g} on the "
            f"{rows[-1]:,} held-out rows. The highest is {precisions.max():.3f}. Ask for less."
        )
    return float(thresholds[reaching[found[reaching].argmax()]])
