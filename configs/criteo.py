"""The preprocessing of Beam's Criteo benchmark: 13 counts, 26 categories and a label in, 53 out."""

from typing import Any

import tensorflow as tf
import tensorflow_transform as tft

COUNTS = [f"I{number}" for number in range(1, 14)]
CATEGORIES = [f"C{number}" for number in range(1, 27)]
BUCKETS = 10


def filled(column: Any, default: Any) -> tf.Tensor:
    """One value per row. A column arrives dense when the schema says it is never missing."""
    if isinstance(column, tf.SparseTensor):
        one_wide = tf.SparseTensor(column.indices, column.values, [column.dense_shape[0], 1])
        column = tf.sparse.to_dense(one_wide, default)
    return tf.reshape(column, [-1])


def preprocessing_fn(inputs: dict[str, Any], custom_config: dict[str, Any]) -> dict[str, Any]:
    threshold = custom_config.get("frequency_threshold", 5)
    outputs = {"label": filled(inputs["label"], 0)}
    for name in COUNTS:
        outputs[name] = filled(inputs[name], -1)
        outputs[f"{name}_bucketized"] = tft.bucketize(outputs[name], BUCKETS)
    for name in CATEGORIES:
        outputs[f"{name}_id"] = tft.compute_and_apply_vocabulary(
            filled(inputs[name], ""), frequency_threshold=threshold, vocab_filename=name
        )
    return outputs
