"""A Keras model of late arrivals: a preprocessing_fn for Transform and a run_fn for the Trainer.

It trains alone, or on several workers if TF_CONFIG is set. See docs/tfx.md.
"""

import tempfile
from typing import Any

import tensorflow as tf
import tensorflow_transform as tft
from tfx_bsl.public import tfxio

from fullcount.sharding import worker_shard

NUMBERS = ("month", "day", "sched_dep_time", "sched_arr_time", "distance")
CATEGORIES = ("carrier", "origin", "dest")
DELAY = "arr_delay"
LABEL = "late"


def preprocessing_fn(inputs: dict[str, Any]) -> dict[str, tf.Tensor]:
    outputs = {name: tft.scale_to_z_score(_filled(inputs[name])) for name in NUMBERS}
    for name in CATEGORIES:
        outputs[name] = tft.compute_and_apply_vocabulary(
            _filled(inputs[name]), num_oov_buckets=1, vocab_filename=name
        )
    # A flight with no delay recorded does not count as on time: `label: late` drops the row.
    outputs[LABEL] = tf.cast(_filled(inputs[DELAY]) > 15, tf.int64)
    return outputs


def run_fn(fn_args: Any) -> None:
    workers, index = worker_shard()
    # The strategy has to exist before any other TensorFlow operation runs.
    strategy = (
        tf.distribute.MultiWorkerMirroredStrategy() if workers > 1 else tf.distribute.get_strategy()
    )
    settings = {"batch_size": 256, "epochs": 3, **(fn_args.custom_config or {})}
    transform = tft.TFTransformOutput(fn_args.transform_graph_path)

    def batches(files: list[str], limit: int | None, shuffle: bool) -> tuple[Any, int]:
        """This worker's shard, repeated, and how many steps an epoch takes on every worker."""
        options = tfxio.TensorFlowDatasetOptions(
            settings["batch_size"], num_epochs=1, shuffle=shuffle, shuffle_seed=0, label_key=LABEL
        )
        schema = transform.transformed_metadata.schema
        epoch = fn_args.data_accessor.tf_dataset_factory(files, options, schema)
        repeated = strategy.distribute_datasets_from_function(lambda _: epoch.repeat())
        return repeated, limit or len(epoch)

    train, train_steps = batches(fn_args.train_files, fn_args.train_steps, shuffle=True)
    held_out, eval_steps = batches(fn_args.eval_files, fn_args.eval_steps, shuffle=False)
    with strategy.scope():
        model = _build_model(transform)
    model.fit(
        train,
        epochs=settings["epochs"],
        steps_per_epoch=train_steps,
        validation_data=held_out,
        validation_steps=eval_steps,
        verbose=2,
    )
    # Saving reads variables across workers, so all take part; only the chief's copy is kept.
    with tempfile.TemporaryDirectory() as scratch:
        _export(model, transform, fn_args.serving_model_dir if index == 0 else scratch)


def _filled(column: tf.Tensor | tf.SparseTensor) -> tf.Tensor:
    """One value a row, with zero or the empty string where there is none."""
    if isinstance(column, tf.SparseTensor):
        shape = [column.dense_shape[0], 1]
        column = tf.sparse.to_dense(tf.SparseTensor(column.indices, column.values, shape))
    return tf.reshape(column, [-1])


def _build_model(transform: tft.TFTransformOutput) -> tf.keras.Model:
    layers = tf.keras.layers
    inputs = {name: layers.Input((), name=name) for name in NUMBERS}
    inputs |= {name: layers.Input((), name=name, dtype=tf.int64) for name in CATEGORIES}
    parts = [tf.stack([inputs[name] for name in NUMBERS], axis=1)]
    for name in CATEGORIES:
        indices = transform.num_buckets_for_transformed_feature(name)
        parts.append(layers.Embedding(indices, 8)(inputs[name]))
    hidden = layers.Dense(64, activation="relu")(layers.concatenate(parts))
    hidden = layers.Dense(32, activation="relu")(hidden)
    model = tf.keras.Model(inputs, layers.Dense(1, activation="sigmoid")(hidden))
    model.compile("adam", "binary_crossentropy", metrics=[tf.keras.metrics.AUC(name="auc")])
    return model


def _export(model: tf.keras.Model, transform: tft.TFTransformOutput, folder: str) -> None:
    """Saves a model that takes raw, serialised tf.Examples."""
    served = tf.Module()
    served.model = model
    served.transform = transform.transform_features_layer()
    spec = transform.raw_feature_spec()
    spec = {name: spec[name] for name in NUMBERS + CATEGORIES}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="examples")])
    def serve(examples: tf.Tensor) -> dict[str, tf.Tensor]:
        features = served.transform(tf.io.parse_example(examples, spec))
        return {"probability": model({name: features[name] for name in spec})[:, 0]}

    tf.saved_model.save(served, folder, signatures={"serving_default": serve})
