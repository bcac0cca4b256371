"""What a model does, in the user's columns: contributions, importances and effects."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xgboost

from fullcount.data.related.plan import JoinPlan
from fullcount.features.encodings import Category
from fullcount.features.plan import Plan
from fullcount.model.training.row_copy import RowCopy
from fullcount.model.tree_model import TreeModel
from fullcount.storage.layout import plan_in

Sources = Mapping[str, Sequence[str]]

_LEADING_COLUMNS, _GROUPS = 6, 10
_FEWEST_EFFECT_ROWS, _EFFECT_ROWS = 100, 2000
# XGBoost gives a value for each row, class and feature.
_CELLS_AT_ONCE = 2**22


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


def describe_columns(
    model: TreeModel, rows: RowCopy, sources: Sources, transform_graph: Path | None
) -> dict[str, Any]:
    """Each column's share of the gain, and the effect of the leading ones on some of `rows`."""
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
    plan = Plan.load(folder) if (folder := plan_in(transform_graph)) else None
    names = model.feature_set.names
    for column in (name for name in list(ranked)[:_LEADING_COLUMNS] if ranked[name]):
        by_output = values[..., list(shares).index(column)]
        output = int(by_output.var(axis=0).argmax())
        places = [at for span, _ in explainer.shares[column] for at in range(span.start, span.stop)]
        # The feature that has the column's own name shows its values best.
        place = max(places, key=lambda at: (names[at] == column, gains[at]))
        tokens = _tokens(plan, names[place], matrix[:, place])
        effect: dict[str, Any] = {"column": column, "feature": names[place]}
        effect |= {"groups": _groups(matrix[:, place], by_output[:, output], tokens)}
        classes = model.target.classes
        effects.append(
            effect | ({"class": classes[output or int(len(classes) == 2)]} if classes else {})
        )
    return {"column_importances": ranked, "effects": effects}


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
