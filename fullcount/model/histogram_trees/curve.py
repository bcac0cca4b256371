"""The learning curve of our own trees: some rows' metrics after each round."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xgboost

from fullcount.engine.kernels.buffers import view
from fullcount.model.histogram_trees.pages import PageBuilder, base_margins
from fullcount.model.histogram_trees.passes import Descent, Routes, at_roots
from fullcount.model.training.boosting import Progress
from fullcount.model.training.matrices import watched_rows
from fullcount.model.training.row_copy import RowCopy, Rows

# The parameters that decide how margins are scored.
_FOR_METRICS = ("objective", "eval_metric", "num_class", "quantile_alpha", "tweedie_variance_power")


class Watch:
    """Follows some rows' margins. XGBoost computes their metrics, through a model without trees."""

    def __init__(
        self, rows: Rows, builder: PageBuilder, start: np.ndarray, params: Mapping[str, Any]
    ) -> None:
        words = builder.bins.packed(np.ascontiguousarray(rows.features.T))
        self._words = view(words, np.uint32).reshape(words.shape)
        margins = base_margins(builder.base, rows.features)
        self._margins = margins if len(margins) else start.repeat(len(rows.labels), axis=1)
        self._nodes = at_roots(np.empty(self._margins.shape, np.uint32))
        weights = rows.weights if builder.format.has_weights else None
        self._matrix = xgboost.DMatrix(
            np.zeros((len(rows.labels), 1)), rows.labels, weight=weights, nthread=1
        )
        # XGBoost's threads would go on spinning through the next pass.
        chosen = {key: params[key] for key in _FOR_METRICS if key in params} | {"nthread": 1}
        self._scorer = xgboost.Booster(chosen | {"base_score": 0.5}, [self._matrix])

    def __call__(self, routes: Routes) -> str:
        descent = Descent(routes)
        descent(self._words, self._nodes, is_next=False)
        descent.finish(self._nodes, self._margins)
        self._matrix.set_base_margin(self._margins.T)
        return self._scorer.eval(self._matrix)


@dataclass(frozen=True)
class Replay:
    """Gives the curve, in the label's unit, of rows that are read after the trees have grown."""

    builder: PageBuilder
    start: np.ndarray
    params: Mapping[str, Any]
    rounds: Sequence[Routes]

    def __call__(self, sample: RowCopy) -> dict[str, list[float]]:
        scale, most = self.builder.label_scale, watched_rows(sample.width, len(self.start), False)
        rows, progress = replace(sample, label_scale=scale).loaded(most), Progress(None, None)
        for report in map(Watch(rows, self.builder, self.start, self.params), self.rounds):
            progress.note(report)
        return {name: [scale * v for v in values] for name, values in progress.curve.items()}
