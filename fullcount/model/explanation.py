"""What a model does, in the user's columns: contributions, importances and effects."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xgboost

from fullcount.data.related.plan import JoinPlan
from fullcount.features.encodings import Age, Category, Kept, Number, Time
from fullcount.features.plan import Plan
from fullcount.model.target import Target, amounts_of
from fullcount.model.training.row_copy import RowCopy, Rows
from fullcount.model.tree_model import TreeModel

Sources = Mapping[str, Sequence[str]]

_LEADING_COLUMNS, _GROUPS = 6, 10
_FEWEST_EFFECT_ROWS, _EFFECT_ROWS = 100, 2000
# XGBoost gives a value for each row, class and feature.
_CELLS_AT_ONCE = 2**22
# A tenth of these tells an error that is 15% larger from chance.
_EVAL_ROWS = 20_000
_Z_95 = 1.96


class Explainer:
    """A feature that is made from several columns is shared equally between them."""

    def __init__(self, model: TreeModel, sources: Sources) -> None:
        self._model, start = model, 0
        self.shares: dict[str, list[tuple[slice, float]]] = defaultdict(list)
        for feature in model.feature_set.features:
            places, start = slice(start, start + feature.width), start + feature.width
            for column in (columns := sources.get(feature.name) or [feature.name]):
                self.shares[column].append((places, 1 / len(columns)))

    @property
    def names(self) -> list[str]:
        """The output columns. An input named `bias` gets underscores, so as not to clash."""
        clash = "bias"
        while clash in self.shares:
            clash += "_"
        columns = [clash if name == "bias" else name for name in self.shares]
        return [f"contribution_{name}" for name in (*columns, "bias")]

    def __call__(self, matrix: np.ndarray, scores: np.ndarray) -> dict[str, np.ndarray]:
        """SHAP values. With more than two classes they are those of the predicted one."""
        parts, target = [np.zeros((0, len(self.shares) + 1))], self._model.target
        step = max(1, _CELLS_AT_ONCE // (matrix.shape[1] * target.outputs))
        for first in range(0, len(matrix), step):
            values = self.contributions(matrix[first : first + step])
            chosen = scores[first : first + step].argmax(axis=1) if target.outputs > 1 else 0
            parts.append(values[np.arange(len(values)), chosen])
        contributions = np.concatenate(parts)
        contributions[:, -1] += target.offset
        return dict(zip(self.names, np.ascontiguousarray(contributions.T), strict=True))

    def contributions(self, matrix: np.ndarray, approximate: bool = False) -> np.ndarray:
        """SHAP values by row, output and raw column, with the bias last."""
        booster, types = self._model.booster, self._model.feature_set.xgboost_types
        rows = xgboost.DMatrix(matrix, feature_types=types, enable_categorical=True, nthread=1)
        values = booster.predict(
            rows, pred_contribs=True, approx_contribs=approximate, validate_features=False
        ).reshape(len(matrix), -1, matrix.shape[1] + 1)
        return np.stack([*self.by_column(values), values[..., -1]], axis=-1)

    def by_column(self, values: np.ndarray) -> list[np.ndarray]:
        """Sums over the last axis, which has a place for each feature."""
        return [
            np.sum([values[..., at].sum(axis=-1, dtype=float) * share for at, share in spans], 0)
            for spans in self.shares.values()
        ]


class Errors:
    """How far a model's `scores` are from the labels of rows that it did not learn from."""

    def __init__(self, target: Target, rows: Rows, scores: np.ndarray) -> None:
        if not target.classes:
            scores = amounts_of(scores)
        self._target, self._rows, self._scores = target, rows, scores.astype(float)
        quantile = target.constant_quantile
        constant = np.array(target.constant if quantile is None else quantile) - target.offset
        self._losses = target.losses(rows.labels, self._scores)
        self._constant_losses = target.losses(rows.labels, np.broadcast_to(constant, scores.shape))

    def figures(self, mask: np.ndarray) -> dict[str, Any]:
        """Those of a slice in an evaluation: the loss, a constant's, and the bias."""
        target, rows = self._target, int(mask.sum())
        if np.count_nonzero(self._rows.weights[mask]) < 2:
            return {"rows": rows, "metrics": {}, "intervals": {}, "constant": {}}
        loss = np.maximum(self._mean(self._losses, mask), 0)
        constant = self._mean(self._constant_losses, mask)[0]
        name = "logloss" if target.classes else "quantile_loss"
        if not target.classes and target.quantile is None:
            name, loss, constant = "rmse", np.sqrt(loss), np.sqrt(constant)
        estimates, labels = {name: loss}, self._rows.labels
        if len(target.classes) == 2:
            errors = self._scores[:, target.positive] - (labels == target.positive)
            estimates["bias"] = self._mean(errors, mask)
        elif not target.classes:
            estimates["bias"] = self._mean(self._scores - labels, mask)
        return {
            "rows": rows,
            "metrics": {key: float(values[0]) for key, values in estimates.items()},
            "intervals": {key: values[1:].tolist() for key, values in estimates.items()},
            "constant": {name: float(constant)},
        }

    def overall(self) -> dict[str, Any]:
        """Also the interval of the loss that is `saved`, and each class's recall and its rows."""
        everything = np.ones(len(self._losses), bool)
        saved = self._mean(self._constant_losses - self._losses, everything)
        figures = self.figures(everything) | {"saved": saved[1:].tolist()}
        if (classes := len(self._target.classes)) > 2:
            labels, weights = self._rows.labels.astype(int), self._rows.weights.astype(float)
            is_right = self._scores.argmax(axis=1) == labels
            terms = weights, weights * is_right, weights**2
            sums = zip(*(np.bincount(labels, t, classes).tolist() for t in terms), strict=True)
            figures["recalls"] = [
                {"recall": right / weight, "rows": weight**2 / squares} if weight else None
                for weight, right, squares in sums
            ]
        return figures

    def _mean(self, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """The weighted mean, and the ends of its 95% interval."""
        weights = self._rows.weights[mask].astype(float)
        mean = np.sum((shares := weights / weights.sum()) * values[mask])
        error = np.sqrt(np.sum(np.square(shares * (values[mask] - mean))))
        return mean + _Z_95 * error * np.array([0, -1, 1])


def describe_columns(
    model: TreeModel,
    rows: RowCopy,
    sources: Sources,
    plan: Plan | None,
    evaluation: RowCopy,
) -> dict[str, Any]:
    """Each column's share of the gain, and the effect of the leading ones on some of `rows`.

    `on_eval` has the errors on some of `evaluation`, in all and in each group of an effect.
    """
    explainer, by_name = Explainer(model, sources), model.importances()
    gains = np.array([by_name[name] for name in model.feature_set.names])
    shares = dict(zip(explainer.shares, map(float, explainer.by_column(gains)), strict=True))
    ranked = dict(sorted(shares.items(), key=lambda pair: -pair[1]))
    width = max(rows.width, model.booster.num_boosted_rounds())
    count = min(
        _EFFECT_ROWS, max(_FEWEST_EFFECT_ROWS, _CELLS_AT_ONCE // (width * model.target.outputs))
    )
    matrix = rows.loaded(count).features
    values, effects = explainer.contributions(matrix, approximate=True), []
    names, errors = model.feature_set.names, None
    most = min(_EVAL_ROWS, max(1, _CELLS_AT_ONCE // (rows.width + len(model.target.classes))))
    if np.count_nonzero((unseen := evaluation.loaded(most)).weights) > 1:
        errors = Errors(model.target, unseen, model.score(unseen.features))
    for column in (name for name in list(ranked)[:_LEADING_COLUMNS] if ranked[name]):
        by_output = values[..., list(shares).index(column)]
        output = int(by_output.var(axis=0).argmax())
        places = [at for span, _ in explainer.shares[column] for at in range(span.start, span.stop)]
        # The feature that has the column's own name shows its values best.
        place = max(places, key=lambda at: (names[at] == column, gains[at]))
        tokens = _tokens(plan, names[place], matrix[:, place])
        effect: dict[str, Any] = {"column": column, "feature": names[place]}
        effect["groups"] = _groups(matrix[:, place], by_output[:, output], tokens)
        effect["is_readable"] = tokens is not None or _is_readable(plan, names[place])
        for group in effect["groups"]:
            if errors and (mask := _members(group, unseen.features[:, place], tokens)) is not None:
                group["on_eval"] = errors.figures(mask)
        classes = model.target.classes
        effects.append(
            effect | ({"class": classes[output or int(len(classes) == 2)]} if classes else {})
        )
    on_eval = {"on_eval": errors.overall()} if errors else {}
    return {"column_importances": ranked, "effects": effects, **on_eval}


def describe_tables(join: JoinPlan, importances: Mapping[str, float]) -> dict[str, Any]:
    """Each table's share of the gain, and its features in words."""
    used = join.only(importances).tables
    shares = {t.name: sum(importances[feature.name] for feature in t.features) for t in used}
    return {
        "table_importances": {table.name: shares.get(table.name, 0.0) for table in join.tables},
        "descriptions": {name: words for table in used for name, words in table.descriptions()},
    }


def _tokens(plan: Plan | None, feature: str, indices: np.ndarray) -> dict[int, str] | None:
    """The commonest of `indices` with their tokens, if the feature indexes a vocabulary."""
    for encoding in plan.encodings if plan else ():
        if (
            type(encoding) is Category
            and encoding.name == feature
            and encoding.indexing.file
            and plan
        ):
            distinct, counts = np.unique(
                indices[(indices >= 0) & (indices < encoding.indexing.size)], return_counts=True
            )
            chosen = distinct[np.argsort(-counts, kind="stable")[:_GROUPS]].astype(int)
            spelled = plan.vocabularies.tokens(encoding.indexing.file).take(chosen).to_pylist()
            return {
                int(at): text.decode(errors="replace")[:200]
                for at, text in zip(chosen, spelled, strict=True)
            }
    return None


def _is_readable(plan: Plan | None, feature: str) -> bool:
    """Whether a feature's numbers are ones that the user knows, and not scaled or encoded."""
    for encoding in plan.encodings if plan else ():
        if feature not in (output.name for output in encoding.outputs):
            continue
        if isinstance(encoding, Time | Age):
            return feature != f"{encoding.name}_elapsed"
        # The Trainer turns ranks back into the column's numbers.
        is_plain = isinstance(encoding, Number) and replace(encoding, ranking=None).is_plain
        is_number = encoding.column.meaning in ("int", "float", "bool")
        return is_number and (is_plain or isinstance(encoding, Kept))
    return plan is None


def _members(
    group: Mapping[str, Any], values: np.ndarray, tokens: Mapping[int, str] | None
) -> np.ndarray | None:
    """Which of `values` are in a group. Rare tokens have nothing in common to measure."""
    if tokens is not None:
        indices = [index for index, text in tokens.items() if text == group.get("value")]
        return np.isin(values, indices) if indices else None
    if "from" in group:
        return (values >= group["from"]) & (values <= group["to"])
    return np.isnan(values)


def _groups(
    values: np.ndarray, effects: np.ndarray, tokens: Mapping[int, str] | None
) -> list[dict[str, Any]]:
    """The mean effect for each token or range. A last group with neither holds the other rows."""
    groups: list[tuple[dict[str, Any], np.ndarray]]
    if tokens is not None:
        groups = [({"value": text}, values == index) for index, text in tokens.items()]
        groups.append(({}, ~np.isin(values, list(tokens))))
    else:
        known = np.sort(values[~np.isnan(values)])
        edges = np.unique(known)
        if len(edges) > _GROUPS:
            edges = np.unique(known[np.arange(_GROUPS) * len(known) // _GROUPS])
        numbers = np.where(np.isnan(values), -1, edges.searchsorted(values, "right") - 1)
        masks = [numbers == number for number in range(len(edges))]
        groups = [
            ({"from": float(values[m].min()), "to": float(values[m].max())}, m) for m in masks
        ]
        groups.append(({}, numbers < 0))
    return [
        {**named, "rows": int(mask.sum()), "effect": float(effects[mask].mean())}
        for named, mask in groups
        if mask.any()
    ]
