"""What a request may cost, and an estimate of what it will.

The estimate follows from the model and the request alone, so that a request which is accepted once
is accepted on any machine and under any load.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from fullcount.model.predictor import Predictor

# Seconds on one core, rounded up from measurements of wide, deep and many-class models.
_BODY_BYTE, _INPUT, _FEATURE, _LIST_ITEM = 3e-8, 5e-7, 2e-8, 3e-7
_TREE_NODE, _EXPLAINED_PATH, _JSON_NUMBER = 4e-9, 4e-9, 1e-6
# What encoding a column of text costs, however few its rows.
_TEXT_COLUMN = 1e-4
# The longest text of a double, with the signs around it.
_NUMBER_BYTES = 26


class Refusal(Exception):
    """A request that is not scored. `field` says where its fault is, if anywhere."""

    def __init__(self, status: int, field: str | None, cause: str) -> None:
        super().__init__(f"{field}: {cause}" if field else cause)
        self.status, self.field = status, field


class Cost(NamedTuple):
    seconds: float
    reply_bytes: int


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    rows: int
    seconds: float
    reply_bytes: int

    def check_rows(self, rows: int, field: str) -> None:
        if rows > self.rows:
            raise Refusal(
                413, field, f"{rows:,} rows are over the limit of {self.rows:,}. Send fewer."
            )

    def most_rows(self, row: Cost) -> int:
        """One row is always allowed."""
        affordable = min(self.seconds / row.seconds, self.reply_bytes / row.reply_bytes)
        return min(self.rows, max(1, int(affordable)))

    def check_cost(self, rows: int, row: Cost, field: str) -> None:
        self.check_rows(rows, field)
        if rows > (most := self.most_rows(row)):
            cause = f"take about {rows * row.seconds:,.1f} s, and --max-seconds is {self.seconds:g}"
            if rows * row.seconds <= self.seconds:
                cause = (
                    f"need a reply of up to {rows * row.reply_bytes:,} bytes, and "
                    f"--max-reply-bytes is {self.reply_bytes:,}"
                )
            raise Refusal(413, field, f"{rows:,} rows would {cause}. Send at most {most:,}.")


class Costs:
    """One model's costs.

    Attributes:
        plain: Of a row for `/predict`, as is `explained`.
        setup_seconds: Of any call of the model, beside its rows.
        is_known: Whether the estimate covers all the work. It cannot see into SQL or a graph.
    """

    def __init__(self, predictor: Predictor) -> None:
        model, outputs = predictor.model, predictor.output_names
        steps, leaf_depths = model.trees.steps, model.trees.leaf_depths
        width = model.feature_set.width
        self._scoring = len(predictor.inputs) * _INPUT + steps * _TREE_NODE
        self._scoring += (
            len(predictor.joiner.plan.feature_formats) * _INPUT if predictor.joiner else 0
        )
        self._scoring += (width + len(outputs)) * _FEATURE
        self._class_bytes = max((len(json.dumps(str(c))) for c in model.target.classes), default=0)
        sources = (predictor.sources.get(name) or [name] for name in model.feature_set.columns)
        explained = {f"contribution_{name}" for names in [*sources, ["bias"]] for name in names}
        # TreeSHAP follows the path to every leaf, and at each node goes over the features so far.
        explaining = float((leaf_depths + 1.0) @ (leaf_depths.clip(0, width) + 1)) * _EXPLAINED_PATH
        explaining += width * model.target.outputs * _FEATURE
        self.plain = self._named(outputs, self._scoring)
        self.explained = self._named([*outputs, *explained], self._scoring + explaining)
        self.setup_seconds = [*predictor.inputs.values()].count("string") * _TEXT_COLUMN
        self.is_known = bool(predictor.plan and not predictor.plan.derivation.expressions)
        if joiner := predictor.joiner:
            self.setup_seconds += sum(len(t.groupings) for t in joiner.plan.tables) * _TEXT_COLUMN
            self.is_known &= not joiner.keys.has_sql

    def of_tensors(self, as_json: int, as_binary: int) -> Cost:
        """Of a row with so many outputs of each kind."""
        size = as_json * _NUMBER_BYTES + as_binary * 8 + self._class_bytes
        return Cost(self._scoring + as_json * _JSON_NUMBER, size)

    def of_request(self, rows: int, row: Cost, body_bytes: int, list_items: int = 0) -> Cost:
        reading = body_bytes * _BODY_BYTE + list_items * _LIST_ITEM
        return Cost(self.setup_seconds + reading + rows * row.seconds, rows * row.reply_bytes)

    def _named(self, outputs: Collection[str], seconds: float) -> Cost:
        size = sum(len(json.dumps(name)) + _NUMBER_BYTES for name in outputs) + self._class_bytes
        return Cost(seconds + len(outputs) * _JSON_NUMBER, size)
