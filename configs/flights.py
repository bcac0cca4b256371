"""Predicts an arrival more than 15 minutes late, from what is known before departure."""

from typing import Any

import tensorflow as tf
import tensorflow_transform as tft

NUMBERS = ["month", "day", "sched_dep_time", "sched_arr_time", "distance"]
CATEGORIES = ["carrier", "origin", "dest"]
LATE_MINUTES = 15


def filled(column: Any, default: Any) -> tf.Tensor:
    """One value per row. A column arrives dense when the schema says it is never missing."""
    if isinstance(column, tf.SparseTensor):
        one_wide = tf.SparseTensor(column.indices, column.values, [column.dense_shape[0], 1])
        column = tf.sparse.to_dense(one_wide, default)
    return tf.reshape(column, [-1])


def number(column: Any) -> tf.Tensor:
    return filled(tf.cast(column, tf.float32), float("nan"))


def preprocessing_fn(inputs: dict[str, Any]) -> dict[str, Any]:
    outputs = {name: number(inputs[name]) for name in NUMBERS}
    for name in CATEGORIES:
        outputs[name] = tft.compute_and_apply_vocabulary(
            filled(inputs[name], ""), vocab_filename=name
        )
    # Cancelled and diverted flights have no arr_delay. Transform writes their label as missing,
    # and the Trainer drops and counts them.
    outputs["late"] = tf.cast(number(inputs["arr_delay"]) > LATE_MINUTES, tf.int64)
    return outputs
