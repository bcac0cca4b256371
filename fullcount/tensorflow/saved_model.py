"""Scores raw rows with the serving signature that a run_fn exported."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from fullcount.data.feature_types import to_tfx_batch
from fullcount.data.readers.tf_example_encoder import encode_examples
from fullcount.engine.kernels.columns import as_floats
from fullcount.errors import InputError, listing, quote, require_known
from fullcount.features.columns import is_number
from fullcount.tensorflow.tensors import array_to_tensor

_SIGNATURE = "serving_default"
# How far from 1 a row of float32 probabilities may add up to.
_ROUNDING = 1e-3


class Signature:
    """A SavedModel's signature. It takes tf.Examples of every raw column, so `columns` is empty."""

    columns, batch_rows, needs_tensorflow = (), 2**12, True

    def __init__(self, folder: Path, output: str | None) -> None:
        self._folder, self._output, self._classes = folder, output, 0

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_loaded"}

    @cached_property
    def _loaded(self) -> tuple[Any, str, str]:
        """The model, and the names of its signature's input and output."""
        try:
            model = tf.saved_model.load(str(self._folder))
        except (OSError, ValueError, RuntimeError, tf.errors.OpError) as error:
            raise self._refusal(f"cannot be loaded ({str(error)[:200]})", "Train again") from None
        function = model.signatures.get(_SIGNATURE)
        inputs = function.structured_input_signature[1] if function else {}
        if [(spec.dtype, spec.shape.rank or 1) for spec in inputs.values()] != [(tf.string, 1)]:
            raise self._refusal(
                f"has no `{_SIGNATURE}` signature that takes serialised tf.Examples",
                "Export one that takes the raw rows, as TFX's examples do, or remove `evaluation`",
            )
        names = [n for n, spec in function.structured_outputs.items() if spec.dtype.is_floating]
        if self._output is not None:
            require_known(self._output, names, "evaluation.output: the signature has no floats {}")
        elif len(names) != 1:
            fault = f"has {len(names)} outputs of floats ({listing(names)})"
            raise self._refusal(fault, "Name the predictions in `evaluation.output`")
        return model, next(iter(inputs)), self._output or names[0]

    def infer_classes(self, label: str, batch: pa.RecordBatch, stored: pa.Array) -> Sequence[int]:
        """Several outputs are classes from 0. One is a value, unless the labels are 0 and 1."""
        if not is_number(stored.type):
            raise self._refusal(
                f"does not say which output stands for which text of {quote(label)}",
                "Make the label a number or an index in the preprocessing_fn",
            )
        labels, width = as_floats(stored), self._outputs(batch).shape[1]
        self._classes = width if width > 1 else 2 * bool(np.isin(labels, [0, 1]).all())
        if width > 1 and not np.isin(labels, range(width)).all():
            fault = f"has {width} outputs, and {quote(label)} is not always from 0 to {width - 1}"
            raise self._refusal(fault, "Number the classes from 0 in the preprocessing_fn")
        return range(self._classes)

    def __call__(self, batch: pa.RecordBatch) -> np.ndarray:
        outputs = self._outputs(batch)
        if not self._classes:
            return outputs[:, 0].astype(np.float64)
        scores = outputs.astype(np.float32)
        scores = np.hstack([1 - scores, scores]) if scores.shape[1] == 1 else scores
        if (scores < -_ROUNDING).any() or (np.abs(scores.sum(axis=1) - 1) > _ROUNDING).any():
            remedy = "If they are logits, apply a sigmoid or a softmax in the signature"
            raise self._refusal("gives outputs that are not probabilities", remedy)
        return scores.clip(0, 1)

    def _outputs(self, batch: pa.RecordBatch) -> np.ndarray:
        model, input, output = self._loaded
        records = array_to_tensor(encode_examples(to_tfx_batch(batch)))
        try:
            outputs = model.signatures[_SIGNATURE](**{input: records})[output].numpy()
        except tf.errors.OpError as error:
            cause = error.message.split("\n\t [[")[0].rsplit("\n", 1)[-1].strip(" .")[:300]
            raise self._refusal(f"fails on raw rows ({cause})", "Correct the signature") from None
        if not (outputs.shape[:1] == (len(batch),) and outputs.size and np.isfinite(outputs).all()):
            fault = "does not give finite numbers for every row"
            raise self._refusal(fault, "Check that the signature fills in missing values")
        return outputs.reshape(len(batch), -1)

    def _refusal(self, fault: str, remedy: str) -> InputError:
        return InputError(f"{self._folder}: the model {fault}. {remedy}.")
