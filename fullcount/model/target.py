"""What the model predicts: reads labels and weights, and infers the task and its classes."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import ColumnFormat
from fullcount.data.conversion import read_as
from fullcount.engine import Receipt
from fullcount.engine.kernels.columns import cast, wrapped
from fullcount.errors import InputError, listing, notify, quote
from fullcount.features.columns import is_number, numbers_of, values_of
from fullcount.features.labels import class_names, class_positions, is_labelled
from fullcount.features.target_encodings import MOST_NUMBERED_CLASSES
from fullcount.model.decision import is_flagged
from fullcount.model.options import TreeOptions, metrics_for

# Each class costs a tree a round. A label with more is most likely an id or an amount.
MAX_CLASSES = 1000
SMALLEST_PROBABILITY = 1e-15
_EXACT_INTEGERS = 2**53
_TRUTHS = dict.fromkeys(["true", "t", "yes", "y"], "1") | dict.fromkeys(
    ["false", "f", "no", "n"], "0"
)
# The types of label that reach the Trainer as another.
_STORED_AS = {"bool": int, "int": str, "date": str, "time": str, "clock": str}
# Python's times end at microseconds.
_NANOSECONDS = re.compile(r"\.\d{6}0*[1-9]")


@dataclass
class LabelReader:
    """Turns one unit's labels into float64, before anything is known about other units'.

    Numbers are kept as they are, and text becomes its position in `seen`.

    Attributes:
        seen: The distinct labels so far. Numbers are no longer added beyond `MAX_CLASSES`.
        counts: The rows of each label that is text.
        lowest, highest: Of the numbers whose rows have a weight above 0.
    """

    name: str
    is_text: bool = False
    seen: dict[Any, int] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    lowest: float = math.inf
    highest: float = -math.inf

    def read(self, labels: pa.Array, weights: Any = 1) -> np.ndarray:
        """`labels` must all be present."""
        if pa.types.is_duration(labels.type):
            labels = labels.cast(pa.int64())
        if not is_number(labels.type):
            return self._read_text(labels)
        numbers = cast(labels, pa.float64(), exact=False).to_numpy()
        self.lowest = numbers.min(initial=self.lowest, where=weights > 0)
        self.highest = numbers.max(initial=self.highest, where=weights > 0)
        if (beyond := numbers[np.abs(numbers) > np.finfo(np.float32).max]).size:
            raise InputError(
                f"label {quote(self.name)} holds {beyond[0]}, which is beyond float32. Correct it, "
                "or make it missing so that the row is dropped."
            )
        if len(self.seen) <= MAX_CLASSES:
            self._note(labels.unique()[: MAX_CLASSES + 1].to_pylist())
        return numbers

    def _read_text(self, labels: pa.Array) -> np.ndarray:
        self.is_text = True
        try:
            encoded = cast(labels, pa.large_string()).dictionary_encode()
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise InputError(
                f"label {quote(self.name)} holds {labels.type} that is neither numbers nor UTF-8 "
                "text. Convert it in the preprocessing_fn."
            ) from None
        codes = self._note(distinct := encoded.dictionary[: MAX_CLASSES + 1].to_pylist())
        if len(self.seen) > MAX_CLASSES:
            raise _too_many_classes(self.name)
        indices = encoded.indices.to_numpy()
        self.counts.update(dict(zip(distinct, np.bincount(indices).tolist(), strict=True)))
        return np.array(codes, np.float64)[indices]

    def _note(self, labels: list[Any]) -> list[int]:
        return [self.seen.setdefault(label, len(self.seen)) for label in labels]


@dataclass
class LabelTotals:
    """Weighted sums of a LabelReader's output. `by_label` has weights and rows of classes."""

    weight: float = 0.0
    by_label: dict[float, Any] = field(default_factory=dict)
    # Sums start from one of the labels, or values far from zero would lose their differences.
    _origin: float = 0.0
    _sum: float = 0.0

    def add(self, labels: np.ndarray, weights: np.ndarray, reader: LabelReader) -> None:
        self._origin = self._origin if self.weight else float(labels[weights.argmax()])
        self.weight += float(weights.sum(dtype=np.float64))
        self._sum += float(np.sum((labels - self._origin) * weights))
        if len(reader.seen) <= MAX_CLASSES:
            encoded = pa.array(labels).dictionary_encode()
            codes = encoded.indices.to_numpy()
            sums = np.column_stack([np.bincount(codes, weights), np.bincount(codes)])
            for label, totals in zip(encoded.dictionary.to_pylist(), sums, strict=True):
                self.by_label[label] = self.by_label.get(label, 0.0) + totals

    def sum_beyond(self, offset: float) -> float:
        return self._sum + (self._origin - offset) * self.weight


@dataclass(frozen=True)
class Target:
    """`classes` are in the order of the model's outputs; a regression has none.

    XGBoost works in float32, so its trees predict a value less `offset`. Booleans and times are
    stored as numbers and text, and come back in the type of `class_format`.

    Attributes:
        positive: Of two classes, the position of the one that precision and recall are about.
        constant: The training rows' mean label, or each class's share. Early models lack it.
        quantile: The one that the model predicts, instead of the mean.
        constant_quantile: That quantile of the training rows' labels.
        decision: The `threshold` from which a row gets the positive class, and its `rule`.
        interval: The share of labels that the model's bounds are to enclose.
    """

    label: str
    classes: Sequence[Any] = ()
    offset: float = 0.0
    class_format: ColumnFormat | None = field(default=None, compare=False)
    positive: int = field(default=1, compare=False)
    constant: Sequence[float] = field(default=(), compare=False)
    quantile: float | None = field(default=None, compare=False)
    constant_quantile: float | None = field(default=None, compare=False)
    decision: Mapping[str, Any] | None = field(default=None, compare=False)
    interval: float | None = field(default=None, compare=False)

    @property
    def task(self) -> str:
        return "classification" if self.classes else "regression"

    @property
    def outputs(self) -> int:
        """How many trees a round grows."""
        return len(self.classes) if len(self.classes) > 2 else 1

    @property
    def aims(self) -> dict[str, Any]:
        """What the model was asked for besides a mean or the likeliest class."""
        return {key: getattr(self, key) for key in ("decision", "interval", "quantile")}

    @property
    def own_metrics(self) -> list[str]:
        """Those that a model has only with such aims."""
        rule = self.decision["rule"] if self.decision else None
        return metrics_for(rule, self.interval, self.quantile is not None)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """The position of each row's predicted class."""
        if not self.decision:
            return probabilities.argmax(axis=1)
        flagged = is_flagged(probabilities[:, self.positive], self.decision["threshold"])
        return np.where(flagged, self.positive, 1 - self.positive)

    def losses(self, labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """By the loss that the model was trained on, as far as that changes what it predicts."""
        if self.classes:
            chances = scores[np.arange(len(labels)), labels.astype(int)].astype(float)
            return -np.log(np.maximum(chances, SMALLEST_PROBABILITY))
        if self.quantile is None:
            return np.square(labels - amounts_of(scores))
        return pinball(labels, amounts_of(scores), self.quantile)

    def encode(self, stored: np.ndarray, reader: LabelReader) -> np.ndarray:
        """Turns the output of `reader` into XGBoost's labels: values, or class positions."""
        if not self.classes:
            return stored - self.offset
        if reader.is_text:
            return class_positions(reader.seen, self.classes)[stored.astype(np.intp)]
        return np.searchsorted(np.array(self.classes, np.float64), stored)

    def decode(self, encoded: np.ndarray) -> np.ndarray:
        if not self.classes:
            return encoded.astype(np.float64) + self.offset if self.offset else encoded
        return self._classes.take(encoded.astype(np.intp, copy=False))

    def spell(self, encoded: np.ndarray) -> pa.Array:
        return self.as_arrow(self.decode(encoded))

    def as_arrow(self, values: np.ndarray) -> pa.Array:
        """Any output column. Only classes are objects."""
        if values.dtype in (np.float32, np.int64):
            return wrapped(np.ascontiguousarray(values))
        class_type = self.class_format.arrow_type if self.class_format else pa.string()
        return pa.array(values, class_type if values.dtype == object else None)

    def with_positive(self, rows: Any, stated: Any) -> "Target":
        """The class that is `stated`, or else true, 1 or yes, or else the one with fewer `rows`."""
        if len(self.classes) != 2:
            if stated is not None:
                kind = f"has {len(self.classes)} classes" if self.classes else "is an amount"
                raise InputError(
                    f"trainer.positive: it is for two classes, and {quote(self.label)} {kind}. "
                    "Remove it."
                )
            return self
        names, wanted = [*map(str, self.classes)], "1" if stated is None else str(stated)
        for key in str, _truth_key:
            if [*map(key, names)].count(key(wanted)) == 1:
                return replace(self, positive=[*map(key, names)].index(key(wanted)))
        if stated is not None:
            raise InputError(
                f"trainer.positive: {quote(self.label)} has no class {quote(wanted)}. Choose from "
                f"{listing(names)}."
            )
        return replace(self, positive=int(rows[1] <= rows[0]))

    def typed_as(self, label_format: ColumnFormat | None) -> "Target":
        """With classes of the label's own type, if they are its values."""
        if not (self.classes and label_format and label_format.type in _STORED_AS):
            return self
        if not isinstance(self.classes[0], _STORED_AS[label_format.type]):
            return self
        if _NANOSECONDS.search(str(self.classes)):
            return self
        try:
            read_as(pa.array(self.classes), label_format, self.label)
        except InputError:  # A preprocessing_fn made something else of the label.
            return self
        return replace(self, class_format=label_format)

    @cached_property
    def _classes(self) -> np.ndarray:
        classes = self.classes
        if self.class_format:
            classes = read_as(pa.array(classes), self.class_format, self.label).to_pylist()
        return np.array(classes, None if isinstance(classes[0], int | float) else object)


def amounts_of(scores: np.ndarray) -> np.ndarray:
    """A regression's predictions, without any bounds."""
    return np.ascontiguousarray(scores[:, 0]) if scores.ndim > 1 else scores


def pinball(labels: np.ndarray, predictions: Any, quantile: float) -> np.ndarray:
    return np.maximum(quantile * (labels - predictions), (1 - quantile) * (predictions - labels))


def _truth_key(name: str) -> Any:
    """The same for every way to write true, or false, or one number."""
    word = name.strip().casefold()
    try:
        return float(_TRUTHS.get(word, word))
    except ValueError:
        return word


def infer_target(
    train: Sequence[LabelReader], evaluation: Sequence[LabelReader], options: TreeOptions
) -> Target:
    name = quote(options.label)
    readers = [reader for reader in (*train, *evaluation) if reader.seen]
    is_text = any(reader.is_text for reader in readers)
    if is_text and not all(reader.is_text for reader in readers):
        raise InputError(f"Label {name} is text in some files and numbers in others.")
    names = _class_names(train, evaluation)
    labels = sorted({names.get(label, label) for reader in readers for label in reader.seen})
    is_whole = not is_text and all(label == int(label) for label in labels)
    few = is_whole and len(labels) <= MOST_NUMBERED_CLASSES
    task = options.stated_task or ("classification" if is_text or few else "regression")
    if task == "regression":
        if is_text:
            raise InputError(
                f"Label {name} holds text such as {quote(labels[0])}, and regression needs "
                "numbers. Set `task: classification`, or derive a number from the column."
            )
        return Target(options.label)
    if len(labels) > MAX_CLASSES:
        raise _too_many_classes(options.label)
    if is_whole and max(map(abs, labels)) > _EXACT_INTEGERS:
        raise InputError(f"Label {name} has classes beyond 2**53. Read the column as text.")
    if is_whole and not isinstance(labels[0], int):
        labels = [int(label) for label in labels]  # Missing values turn integers into floats.
    elif not is_whole and not is_text:
        labels = [float(label) for label in labels]
    trained = {names.get(label, label) for reader in train for label in reader.seen}
    _check_trained_classes(options.label, trained, len(labels))
    return Target(options.label, tuple(labels))


def _class_names(train: Sequence[LabelReader], evaluation: Sequence[LabelReader]) -> dict[Any, Any]:
    """The class of each spelling. Only the training rows decide which is the commonest."""
    spellings = Counter({label: 0 for reader in evaluation for label in reader.counts})
    for reader in train:
        spellings.update(reader.counts)
    return class_names(spellings)


def _check_trained_classes(label: str, trained: set[Any], classes: int) -> None:
    if len(trained) < 2:
        raise InputError(
            f"Label {quote(label)} is {trained.pop()!r} in every training row, so there is nothing "
            "to learn. Check the label and the splits."
        )
    if len(trained) < classes:
        notify(
            f"{classes - len(trained)} of the {classes} classes of {quote(label)} occur only in "
            "the eval split and cannot be learned."
        )


def check_task(options: TreeOptions, target: Target) -> None:
    """Refuses settings that do not suit this kind of label."""
    kind = f"has {len(target.classes)} classes" if target.classes else "is an amount"
    if options.decision and len(target.classes) != 2:
        raise InputError(
            f"trainer.decision: it is for two classes, and {quote(target.label)} {kind}. Remove it."
        )
    if options.interval and target.classes:
        raise InputError(
            f"trainer.interval: it is for an amount, and {quote(target.label)} {kind}. Remove it, "
            "or set `task: regression`."
        )


def _too_many_classes(label: str) -> InputError:
    return InputError(
        f"label {quote(label)} has more than {MAX_CLASSES:,} distinct values, too many for "
        "classes. If it is an amount, make it a number and set `task: regression`."
    )


def usable_rows(
    batch: pa.RecordBatch, label: str, weight: str | None, receipt: Receipt
) -> tuple[np.ndarray, pa.Array, np.ndarray]:
    """A mask of the rows that have a label and a weight, and their labels and weights.

    `receipt` counts the other rows as dropped.
    """
    labels, weights = values_of(batch, label), np.ones(batch.num_rows, np.float32)
    keep = is_labelled(labels)
    count_dropped(receipt, "missing_label", int((~keep).sum()))
    if weight:
        weights = np.array(numbers_of(batch, weight, pa.float32()))
        count_dropped(receipt, "missing_weight", int((keep & np.isnan(weights)).sum()))
        keep = keep & ~np.isnan(weights)
        if (bad := weights[keep & ((weights < 0) | np.isinf(weights))]).size:
            raise InputError(
                f"weight {quote(weight)} holds {bad[0]}. Weights must be finite and not negative."
            )
    if keep.all():
        return keep, labels, weights
    return keep, labels.filter(pa.array(keep)), weights[keep]


def count_dropped(receipt: Receipt, reason: str, rows: int) -> None:
    if rows:
        receipt.dropped[reason] = receipt.dropped.get(reason, 0) + rows
