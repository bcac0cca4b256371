"""The models that can be evaluated, each as a function from raw rows to scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from fullcount.data.conversion import converted
from fullcount.errors import InputError, listing, quote
from fullcount.evaluation.labels import Labelled
from fullcount.features.labels import class_positions
from fullcount.imports import require_extra
from fullcount.model.predictor import Predictor
from fullcount.model.target import Target
from fullcount.model.tree_model import is_tree_model
from fullcount.model.versions import SAVED_MODEL_FILE
from fullcount.storage.layout import serving_folder


class Model(Protocol):
    """Gives each row a float64 value or float32 probabilities. Call `target_of` on it first."""

    @property
    def columns(self) -> Sequence[str]: ...

    @property
    def batch_rows(self) -> int: ...

    @property
    def needs_tensorflow(self) -> bool: ...

    def __call__(self, batch: pa.RecordBatch) -> np.ndarray: ...


@dataclass(frozen=True)
class TreeScorer:
    predictor: Predictor

    @property
    def columns(self) -> list[str]:
        return list(self.predictor.inputs)

    @property
    def batch_rows(self) -> int:
        return self.predictor.batch_rows

    @property
    def needs_tensorflow(self) -> bool:
        return self.predictor.graph is not None

    def features(self, batch: pa.RecordBatch) -> np.ndarray:
        return self.predictor.matrix(converted(batch, self.predictor.formats))

    def __call__(self, batch: pa.RecordBatch) -> np.ndarray:
        model = self.predictor.model
        return model.for_metrics(model.score(self.features(batch)))


def open_model(folder: Path, output: str | None) -> Model:
    if is_tree_model(folder):
        return TreeScorer(Predictor(folder, threads=1))
    if not (serving_folder(folder) / SAVED_MODEL_FILE).is_file():
        raise InputError(
            f"{folder} holds neither trees nor a SavedModel, so it cannot be scored. Have the "
            "run_fn export one with a serving signature, or remove `evaluation`."
        )
    require_extra("tfx", f"The model in {folder} is a SavedModel, and so")
    from fullcount.tensorflow.saved_model import Signature

    return Signature(serving_folder(folder), output)


def target_of(model: Any, label: str, sample: Labelled) -> Target:
    """What a model predicts. A SavedModel does not say, so the sample's stored labels have to."""
    if isinstance(model, TreeScorer):
        return model.predictor.model.target
    return Target(label, tuple(model.infer_classes(label, sample.batch, sample.labels)))


@dataclass(frozen=True)
class AlignedBaseline:
    """A baseline whose probabilities go to `places` in a row of `width`. The others are 0."""

    model: Model
    places: Sequence[int]
    width: int

    @classmethod
    def of(cls, model: Model, baseline: Target, new: Target) -> "AlignedBaseline":
        """The `new` model's classes come first, and then those that only the baseline has."""
        if (baseline.label, baseline.task) != (new.label, new.task):
            raise InputError(
                f"it is a {baseline.task} of {quote(baseline.label)}, and this model a "
                f"{new.task} of {quote(new.label)}."
            )
        places = class_positions(baseline.classes, new.classes)
        if baseline.classes and len(set(places[places >= 0])) < 2:
            raise InputError(f"it has other classes: {listing(map(str, baseline.classes))}.")
        width = len(new.classes) + int((places < 0).sum())
        places[places < 0] = np.arange(len(new.classes), width)
        return cls(model, places.tolist(), width)

    def __call__(self, batch: pa.RecordBatch) -> np.ndarray:
        scores = self.model(batch)
        if list(self.places) == list(range(self.width)):
            return scores
        aligned = np.zeros((len(scores), self.width), np.float32)
        for place, probabilities in zip(self.places, scores.T, strict=True):
            aligned[:, place] += probabilities  # An older model may have a class for each spelling.
        return aligned
