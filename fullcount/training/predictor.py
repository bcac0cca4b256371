"""Scores raw rows with a tree model, through the transform it was trained behind."""

import shutil
import tempfile
import weakref
from pathlib import Path

import pyarrow as pa
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.engine.storage import StrPath
from fullcount.formats.columns import make_batch
from fullcount.training.model import TreeModel, unpack_transform

_TYPE_NAMES = {schema_pb2.INT: "int", schema_pb2.FLOAT: "float"}


class Predictor:
    """A Model artifact, or a folder that Pusher wrote, ready to score. Threads may share one.

    Attributes:
        inputs: The raw columns that predictions depend on, each "int", "float" or "string".
        label_inputs: The raw columns that only the label was made from.
    """

    def __init__(self, model_path: StrPath, threads: int = 0) -> None:
        self.model = TreeModel.load(model_path)
        self.model.booster.set_param({"nthread": threads})
        scratch = Path(tempfile.mkdtemp(prefix="fullcount-"))
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        features, label = self.model.layout.columns, self.model.target.label
        self._transform = None
        self.inputs = dict.fromkeys(features, "float")
        self.label_inputs = [label]
        if graph := unpack_transform(model_path, scratch):
            from fullcount.transform.apply import SavedTransform

            self._transform = SavedTransform(graph)
            types = self._transform.input_types(features)
            self.inputs = {name: _TYPE_NAMES.get(kind, "string") for name, kind in types.items()}
            self.label_inputs = [c for c in self._transform.input_types([label]) if c not in types]

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """`prediction` for each row and, for classes, `probability_<class>`."""
        if self._transform is not None:
            batch = self._transform.apply(batch, self.model.layout.columns)
        scores = self.model.score(self.model.layout.matrix(batch))
        return make_batch(self.model.describe(scores), len(scores))
