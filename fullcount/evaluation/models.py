"""The models that can be evaluated, each as a function from raw rows to scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from fullcount.data.conversion import converted
from fullcount.errors import InputError
from fullcount.evaluation.labels import Labelled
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
        return TreeScorer(Predictor(folder, threads=1, is_joined=True))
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
