"""Preprocessing functions that between them use every family of analyzer."""

import apache_beam as beam
import tensorflow as tf
import tensorflow_transform as tft


def _on_every_row(inputs, results):
    """Analyzer results as outputs, which is how a test gets to see them."""
    rows = tf.shape(inputs["x"], tf.int64)[0]
    outputs = {}
    for name, result in results.items():
        flat = tf.reshape(result, [-1])
        flat = flat if flat.dtype in (tf.string, tf.int64) else tf.cast(flat, tf.float32)
        splits = tf.range(rows + 1) * tf.size(flat, tf.int64)
        outputs[name] = tf.RaggedTensor.from_row_splits(tf.tile(flat, [rows]), splits, None, False)
    return outputs


def common(inputs):
    """One of each kind, two of them chained. It is also run in TF1 mode and on no rows."""
    keys, counts = tft.count_per_key(inputs["key"])
    results = {
        "min": tft.min(inputs["n"]),
        "sum": tft.sum(inputs["x"]),
        "quantiles": tft.quantiles(inputs["x"], 5, 0.01),
        "covariance": tft.covariance(inputs["vector"], tf.float64),
        "keys": keys,
        "counts_per_key": counts,
    }
    ids = tft.compute_and_apply_vocabulary(inputs["token"], num_oov_buckets=3, vocab_filename="all")
    return {
        **_on_every_row(inputs, results),
        "ids": ids,
        "z_of_ids": tft.scale_to_z_score(ids),
        "top_ids": tft.compute_and_apply_vocabulary(
            inputs["tokens"], top_k=5, reserved_tokens=["<pad>", "<unk>"], vocab_filename="top"
        ),
        "z_of_gaps": tft.scale_to_z_score(inputs["gaps"]),
    }


def numeric(inputs):
    x, key, vector = inputs["x"], inputs["key"], inputs["vector"]
    results = {
        "max_with_nan": tft.max(inputs["gaps"]),
        "max_by_cell": tft.max(inputs["cells"], reduce_instance_dims=False),
        "max_of_nothing": tft.max(inputs["no_number"]),
        "mean_of_nothing": tft.mean(inputs["no_number"]),
        "size": tft.size(inputs["tokens"]),
        "var_by_element": tft.var(vector, reduce_instance_dims=False),
        "quantiles_with_nan": tft.quantiles(inputs["gaps"].values, 3, 0.01),
        "quantiles_of_nothing": tft.quantiles(inputs["no_number"].values, 3, 0.01),
        "weighted_quantiles": tft.quantiles(x, 4, 0.01, weights=inputs["weight"]),
        "quantiles_by_element": tft.quantiles(vector, 4, 0.01, reduce_instance_dims=False),
        "histogram": tft.histogram(x, 6)[0],
        "pca": tf.abs(tft.pca(vector, 2, tf.float64)),
        "tukey": tft.tukey_location(x),
    }
    return {
        **_on_every_row(inputs, results),
        "buckets_with_ties": tft.bucketize(inputs["n"], 6),
        "z_per_key": tft.scale_to_z_score_per_key(x, key),
        "z_per_key_by_element": tft.scale_to_z_score_per_key(vector, key, elementwise=True),
        "range_per_key": tft.scale_to_0_1_per_key(x, key, key_vocabulary_filename="ranges"),
        "buckets_per_key": tft.bucketize_per_key(x, key, 3),
    }


def vocabularies(inputs):
    token, tokens, weight = inputs["token"], inputs["tokens"], inputs["weight"]
    # Stock cannot store the frequency of a token that is not UTF-8.
    text = tf.where(tf.equal(token, b"\xff\xfe"), "valid", token)
    for name, (values, options) in {
        "threshold": (tokens, {"frequency_threshold": 19}),
        "stored": (text, {"store_frequency": True, "reserved_tokens": ["t3"]}),
        "weighted": (text, {"weights": weight, "store_frequency": True, "top_k": 30}),
        "integers": (inputs["n"], {"store_frequency": True}),
        "shuffled": (token, {"fingerprint_shuffle": True, "top_k": 20}),
        "nothing": (inputs["no_text"], {"top_k": 3}),
        "coverage": (token, {"top_k": 2, "key_fn": lambda t: t[:1], "coverage_top_k": 1}),
        "informative": (inputs["key"], {"labels": inputs["label"], "min_diff_from_avg": 0}),
    }.items():
        tft.vocabulary(values, vocab_filename=name, **options)
    tft.experimental.approximate_vocabulary(text, 100, vocab_filename="rough", store_frequency=True)
    tft.count_per_key(inputs["key"], key_vocabulary_filename="key_counts")
    (batches,) = tft.experimental.ptransform_analyzer(
        [inputs["n"]], _Total(), [tf.int64], [[]], name="custom"
    )
    cells = tf.sparse.expand_dims(inputs["cells"], 1)
    return {
        **_on_every_row(inputs, {"custom": batches}),
        "record_ids": tft.compute_and_apply_vocabulary(
            token, file_format="tfrecord_gzip", vocab_filename="records"
        ),
        "sentence_ids": tft.compute_and_apply_vocabulary(
            inputs["sentences"], vocab_filename="words"
        ),
        "sentences": inputs["sentences"],
        "pairs": tf.RaggedTensor.from_row_lengths(
            tf.stack([tokens.values] * 2, axis=1), tf.RaggedTensor.from_sparse(tokens).row_lengths()
        ),
        "cells": cells,
        "tokens": tokens,
        "city": inputs["city"],
    }


def everything(inputs):
    return {**common(inputs), **numeric(inputs), **vocabularies(inputs)}


class _Total(beam.PTransform):
    def expand(self, batches):
        return batches | beam.Map(lambda batch: batch[0].sum()) | beam.CombineGlobally(sum)
