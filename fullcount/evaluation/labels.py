"""Gives raw rows the labels and weights that the Trainer saw for them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.data.column_formats import ColumnFormats
from fullcount.data.conversion import converted
from fullcount.data.feature_types import BY_CODE
from fullcount.engine import Receipt
from fullcount.engine.kernels.columns import cast, take
from fullcount.engine.ledger import FILTERED
from fullcount.errors import InputError, quote
from fullcount.features.columns import is_number, values_of
from fullcount.features.encodings import Kept
from fullcount.features.labels import classes_of
from fullcount.features.plan import Plan
from fullcount.imports import require_extra
from fullcount.model.predictor import Predictor
from fullcount.model.target import count_dropped, usable_rows
from fullcount.model.tree_model import unpack_transform

UNKNOWN_CLASS = "unknown_class"
# Beyond this share of such rows, the metrics of the others no longer speak for all.
MOST_UNKNOWN = 0.01


class Labelled(NamedTuple):
    """`labels` and `weights` are those of the rows of `batch` that `keep` marks.

    `places` are the positions of its rows in the raw batch, if a preprocessing_fn filtered it.
    """

    batch: pa.RecordBatch
    keep: np.ndarray
    labels: Any
    weights: np.ndarray
    places: np.ndarray | None = None

    def kept(self, values: np.ndarray) -> np.ndarray:
        return values if len(self.weights) == len(values) else values.compress(self.keep, axis=0)


@dataclass(frozen=True)
class Labeller:
    """The label is an output of `plan`, or of the transform `graph`, or else a raw column.

    Attributes:
        formats: How the transform read the raw columns, where the examples differ.
        care: The stored form of the graph's LabelCare.
    """

    label: str
    weight: str | None
    formats: ColumnFormats
    plan: Plan | None = None
    graph: Path | None = None
    care: Mapping[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_transform"}

    @property
    def _outputs(self) -> list[str]:
        return [self.label, *filter(None, [self.weight])]

    @cached_property
    def _transform(self) -> Any:
        require_extra("tfx", "A label that a transform graph makes")
        from fullcount.tensorflow.transform.apply import SavedTransform

        return SavedTransform(str(self.graph))

    @cached_property
    def columns(self) -> list[str]:
        """The raw columns that it reads."""
        if self.plan:
            return list(self.plan.only(self._outputs).columns) or self._outputs
        return list(self._transform.input_types(self._outputs)) if self.graph else self._outputs

    def __call__(self, batch: pa.RecordBatch, receipt: Receipt) -> Labelled:
        """The labels are as stored. `receipt` counts the rows that come in, and those dropped."""
        receipt.rows_in += batch.num_rows
        outputs = converted(batch, {n: r for n, r in self.formats.items() if n in self.columns})
        places = None
        if self.plan:
            outputs = self.plan.only(self._outputs).apply(outputs, is_derived=True)
        elif self.graph:
            outputs, rows = self._transform.with_labels(outputs, self._outputs, self.care)
            count_dropped(receipt, FILTERED, len(batch) - len(rows))
            if len(rows) < len(batch):
                batch, places = take(batch, rows), rows
        return Labelled(batch, *usable_rows(outputs, self.label, self.weight, receipt), places)

    def rows_kept(self, batch: pa.RecordBatch) -> np.ndarray:
        """The positions of the rows that pass the graph's filter."""
        return self._transform.with_labels(batch, self._outputs, self.care)[1]

    def encoder(self, classes: Sequence[Any]) -> Callable[[Labelled, Receipt], Labelled]:
        """Turns stored labels into a regression's values, or into positions among `classes`."""
        if self.graph and classes and isinstance(classes[0], str):
            classes = self._as_the_graph_stores(classes)
        return _Encoder(self.label, tuple(classes))

    def _as_the_graph_stores(self, classes: Sequence[str]) -> Sequence[Any]:
        """A model names its classes after the words that the graph turns into indices."""
        if not self._transform.is_number(self.label):
            return classes
        transform = type(self._transform)(str(self.graph), unfiltered=True)
        ((source, code),) = transform.input_types([self.label]).items()
        words = pa.record_batch([pa.array(classes).cast(BY_CODE[code].arrow)], [source])
        return values_of(transform.apply(words, [self.label]), self.label).to_pylist()


def labeller_of(predictor: Predictor, formats: ColumnFormats, scratch: Path) -> Labeller:
    """For rows that have their derived columns. A transform graph is unpacked into `scratch`."""
    trees, plan = (
        predictor.model,
        predictor.plan and Plan.load(predictor.plan.folder, derives=False),
    )
    if plan and not trees.target.classes:  # An amount need not stay whole.
        amounts = [replace(e, dtype="float64") if type(e) is Kept else e for e in plan.encodings]
        plan = replace(plan, encodings=amounts)
    graph = None if plan else unpack_transform(predictor.folder, scratch)
    return Labeller(trees.target.label, trees.weight, formats, plan, graph, trees.label_care)


@dataclass(frozen=True)
class _Encoder:
    label: str
    classes: tuple[Any, ...]

    def __call__(self, rows: Labelled, receipt: Receipt) -> Labelled:
        is_text = bool(self.classes) and isinstance(self.classes[0], str)
        if not (is_text or is_number(rows.labels.type)):
            raise InputError(
                f"label {quote(self.label)} holds {rows.labels.type}, where the model predicts "
                "numbers. Correct the column."
            )
        kind = pa.large_string() if is_text else pa.float64()
        values = cast(rows.labels, kind, exact=False)
        if not self.classes:
            if not np.isfinite(numbers := np.array(values, np.float64)).all():
                raise InputError(f"label {quote(self.label)} holds infinity. Correct the row.")
            return rows._replace(labels=numbers)
        if is_text:
            places = classes_of(values, self.classes)
        else:
            known = pa.array(np.array(self.classes, float))
            values = pc.add(values, 0.0)  # Or -0 would be no class.
            places = pc.index_in(values, known).fill_null(-1).to_numpy().astype(np.int64)
        if (is_known := places >= 0).all():
            return rows._replace(labels=places)
        count_dropped(receipt, UNKNOWN_CLASS, int((~is_known).sum()))
        keep = rows.keep.copy()
        keep[keep] = is_known
        return rows._replace(keep=keep, labels=places[is_known], weights=rows.weights[is_known])
