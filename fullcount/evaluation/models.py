"""The models that can be evaluated, each as a function from raw rows to scores."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from fullcount.data.conversion import converted
from fullcount.data.names import renames
from fullcount.engine.kernels.columns import make_batch, named_columns
from fullcount.errors import InputError
from fullcount.evaluation.labels import Labelled
from fullcount.imports import require_extra
from fullcount.model.predictor import Predictor
from fullcount.model.target import Target
from fullcount.model.tree_model import is_tree_model
from fullcount.model.versions import SAVED_MODEL_FILE
from fullcount.storage.layout import serving_folder

# Starts the names of the baseline's features from related tables, if it needs its own.
JOINED_AGAIN = "baseline's "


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
    """`spellings` has the rows' name for each input that training spelled otherwise."""

    predictor: Predictor
    spellings: Mapping[str, str] = field(default_factory=dict)

    def reading(self, names: Collection[str]) -> "TreeScorer":
        """For rows with these columns."""
        found = renames(names, self.predictor.inputs, self.predictor.formats)
        found |= {n: name for name in self.predictor.inputs if (n := JOINED_AGAIN + name) in names}
        return replace(self, spellings={trained: name for name, trained in found.items()})

    @property
    def columns(self) -> list[str]:
        return [self.spellings.get(name, name) for name in self.predictor.inputs]

    @property
    def batch_rows(self) -> int:
        return self.predictor.batch_rows

    @property
    def needs_tensorflow(self) -> bool:
        return self.predictor.graph is not None

    def as_trained(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """With the names and formats of training."""
        if self.spellings:
            respelled = {trained: batch[name] for trained, name in self.spellings.items()}
            batch = make_batch(named_columns(batch) | respelled, len(batch))
        return converted(batch, self.predictor.formats)

    def features(self, batch: pa.RecordBatch) -> np.ndarray:
        return self.predictor.matrix(self.as_trained(batch))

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
