"""Finds where a model is weak, by more than chance and by enough to matter.

A weakness has a `kind`, the `value` that was measured, and the one to hold it `against`. One that
is about some of the rows also has their `slice` or `group`, and how many `rows` they are.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import Any

_Figures = Mapping[str, Any]
_Weakness = dict[str, Any]

_LOSSES = ("quantile_loss", "logloss", "rmse")
# The chance that the page names a weakness of one family, in a model that has none.
_FALSE_ALARMS = 0.02
_Z_95 = 1.96
_FEWEST_ROWS, _MOST_PLACES, _MOST_ALIKE = 30, 3, 2
# What matters: a loss larger by this share, and a bias of this share of the typical error.
_LEAST_EXCESS, _LEAST_BIAS = 0.1, 0.1
# The same for shares of rows: in a range's coverage, and between a probability and its outcomes.
_LEAST_SHORTFALL, _LEAST_GAP = 0.03, 0.05
# Rows without a rare class look far surer than they are, so this many of it are allowed for.
_UNSEEN_ROWS = 3


def find_weaknesses(evaluation: _Figures | None, model: _Figures | None) -> dict[str, Any] | None:
    """What was `found`, gravest first, and how many `places` were searched. None without figures.

    `may_be_chance` says that the model's lead over a constant is not certain.
    """
    evaluation, model = evaluation or {}, model or {}
    sample = model.get("on_eval") or {}
    whole = evaluation if evaluation.get("intervals") else sample
    if not (loss := next((name for name in _LOSSES if name in whole.get("metrics", ())), None)):
        return None
    classes = evaluation.get("classes") or model.get("classes") or ()
    places = [
        place
        for place in (*_slices(evaluation), *_groups(model, evaluation))
        if place[1]["rows"] >= _FEWEST_ROWS
    ]
    found = [*_overall({**model, **evaluation}, whole, loss, len(classes))]
    if classes and not any(weakness["kind"] == "bias" for weakness in found):
        found += _miscalibrated(evaluation)
    found += [
        *_missed_classes(evaluation, sample, classes),
        *_weak_places(places, loss),
    ]
    return {"found": found, "places": len(places), "may_be_chance": _may_be_chance(whole, sample)}


def _may_be_chance(whole: _Figures, sample: _Figures) -> bool:
    """AUC and R² compare with a constant on the same rows, which the loss's interval does not."""
    for name in () if "quantile_loss" in whole["metrics"] else ("auc", "r2"):
        if name in whole["intervals"]:
            guessed = 0.5 if name == "auc" else whole.get("constant", {}).get(name, 0)
            return bool(whole["intervals"][name][0] <= guessed)
    return "saved" in sample and sample["saved"][0] <= 0


def _z(tests: int) -> float:
    """Bonferroni's bound, since the worst of many slices always looks bad."""
    return NormalDist().inv_cdf(1 - _FALSE_ALARMS / max(1, tests))


def _error(figures: _Figures, metric: str, has_classes: bool) -> float:
    """The standard error. It is infinite if the figures have no interval."""
    if not (interval := figures.get("intervals", {}).get(metric)):
        return math.inf
    value = figures["metrics"][metric]
    reach = max(value - interval[0], interval[1] - value)
    return math.hypot(reach / _Z_95, has_classes * _UNSEEN_ROWS / figures["rows"])


def _typical_error(figures: _Figures, loss: str) -> float:
    """For classes, the log loss shrinks with a rare class's share, as a bias that matters does."""
    return float(figures["metrics"][loss]) * (0.5 if loss == "logloss" else 1)


def _overall(stated: _Figures, whole: _Figures, loss: str, classes: int) -> Iterator[_Weakness]:
    metrics, z = whole["metrics"], _z(4)
    if "bias" in metrics and loss != "quantile_loss":  # A quantile is meant to be off the mean.
        least = _LEAST_BIAS * _typical_error(whole, loss)
        if abs(metrics["bias"]) > max(least, z * _error(whole, "bias", classes > 0)):
            yield {"kind": "bias", "value": metrics["bias"], "against": 0}
    is_sure = classes == 2 and "recall" in metrics
    if is_sure and metrics["recall"] + z * _error(whole, "recall", False) < 0.5:
        yield {"kind": "recall", "value": metrics["recall"], "against": 0.5}
    coverage, asked = stated.get("metrics", {}).get("coverage"), stated.get("interval")
    if coverage is not None and asked:
        error = math.sqrt(asked * (1 - asked) / whole["rows"])
        if asked - coverage > max(_LEAST_SHORTFALL, z * error):
            yield {"kind": "coverage", "value": coverage, "against": asked}


def _is_unweighted(evaluation: _Figures) -> bool:
    """A table of weights does not say how many rows are behind it."""
    confusion = evaluation.get("confusion")
    return bool(confusion and sum(map(sum, confusion)) == evaluation["rows"])


def _miscalibrated(evaluation: _Figures) -> list[_Weakness]:
    """The range of probabilities that is most surely off."""
    bins, off = evaluation["calibration"] if _is_unweighted(evaluation) else (), []
    for part in (part for part in bins if part["weight"] >= _FEWEST_ROWS):
        rows, said, seen = part["weight"], part["predicted"], part["observed"]
        error = math.hypot(math.sqrt(max(0, said * (1 - said)) / rows), _UNSEEN_ROWS / rows)
        if abs(said - seen) > max(_LEAST_GAP, margin := _z(2 * len(bins)) * error):
            weakness = {"kind": "calibration", "value": seen, "against": said}
            off.append((abs(said - seen) - margin, weakness))
    return [max(off, key=lambda pair: pair[0])[1]] if off else []


def _missed_classes(
    evaluation: _Figures, sample: _Figures, classes: Sequence[Any]
) -> list[_Weakness]:
    """Of more than two, those that are recognised less often than the others."""
    recalls, confusion = sample.get("recalls", ()), evaluation.get("confusion", ())
    if len(classes) > 2 and _is_unweighted(evaluation):
        recalls = [
            {"recall": row[at] / sum(row), "rows": sum(row)} if any(row) else None
            for at, row in enumerate(confusion)
        ]
    known = [(name, found) for name, found in zip(classes, recalls, strict=False) if found]
    rows = sum(found["rows"] for _, found in known)
    right = sum(found["rows"] * found["recall"] for _, found in known)
    missed = []
    for name, found in known if len(known) > 1 else ():
        own, recall = found["rows"], found["recall"]
        others = (right - own * recall) / (rows - own)
        variance = max(0, right / rows * (1 - right / rows)) * (1 / own + 1 / (rows - own))
        margin = _z(len(known)) * math.sqrt(variance) + 1 / own
        if others - recall > max(_LEAST_EXCESS * others, margin):
            missed.append({"kind": "class", "class": name, "value": recall, "against": others})
    return sorted(missed, key=lambda weakness: weakness["value"])[:_MOST_ALIKE]


# A place is its name, its figures, and those of all the rows that it is a part of.
_Place = tuple[dict[str, Any], _Figures, _Figures]


def _slices(evaluation: _Figures) -> Iterator[_Place]:
    for figures in evaluation.get("slices", ()):
        yield {"columns": [*figures["slice"]], "slice": figures["slice"]}, figures, evaluation


def _groups(model: _Figures, evaluation: _Figures) -> Iterator[_Place]:
    """The values of the leading columns, but for those that the user's own slices divide."""
    sliced = {column for figures in evaluation.get("slices", ()) for column in figures["slice"]}
    for effect in model.get("effects", ()):
        if not effect.get("is_readable") or effect["column"] in sliced:
            continue
        for group in (group for group in effect["groups"] if "on_eval" in group):
            named = {key: group[key] for key in ("value", "from", "to") if key in group}
            name = {"columns": [effect["column"]], "feature": effect["feature"], "group": named}
            yield name, group["on_eval"], model["on_eval"]


def _weak_places(places: Sequence[_Place], loss: str) -> list[_Weakness]:
    """The gravest of each column, so that the list is not one fact told three times."""
    z, ranked = _z(4 * len(places)), []
    for name, figures, whole in places:
        if loss in figures["metrics"] and loss in whole["metrics"]:
            for gravity, fault in _faults(figures, whole, loss, z):
                ranked.append((gravity, {**name, "rows": figures["rows"], **fault}))
    chosen: list[_Weakness] = []
    for _, weakness in sorted(ranked, key=lambda pair: pair[0], reverse=True):
        is_new = not any({*weakness["columns"]} & {*other["columns"]} for other in chosen)
        if is_new and sum(other["kind"] == weakness["kind"] for other in chosen) < _MOST_ALIKE:
            chosen.append(weakness)
    return chosen[:_MOST_PLACES]


def _faults(
    figures: _Figures, whole: _Figures, loss: str, z: float
) -> Iterator[tuple[tuple[int, float], _Weakness]]:
    """Each with its gravity: first by kind, and then by the least that chance leaves of it."""
    has_classes, value = loss == "logloss", figures["metrics"][loss]
    surely = value - z * _error(figures, loss, has_classes)
    usual, guessed = whole["metrics"][loss], figures.get("constant", {}).get(loss)
    # Where a constant happens to be right, a model that errs no more than elsewhere is not weak.
    is_worse = guessed and surely > guessed and value > max(usual, (1 + _LEAST_EXCESS) * guessed)
    # If the model loses to a constant on all rows, no part of them is to blame.
    if is_worse and usual < whole.get("constant", {}).get(loss, math.inf):
        yield (1, surely / guessed), {"kind": "guessing", "value": value, "against": guessed}
    if usual and surely > usual and value > (1 + _LEAST_EXCESS) * usual:
        yield (0, surely / usual - 1), {"kind": "loss", "value": value, "against": usual}
    if "bias" in figures["metrics"] and loss != "quantile_loss" and value:
        bias, typical = figures["metrics"]["bias"], _typical_error(figures, loss)
        # A bias that all rows share is said once.
        own = min(abs(bias), abs(bias - whole["metrics"]["bias"]))
        sure = own - z * _error(figures, "bias", has_classes)
        if sure > 0 and own > _LEAST_BIAS * typical:
            yield (0, sure / typical), {"kind": "bias", "value": bias, "against": 0}
