"""Rows with nulls, NaN, ties, all-missing columns and odd tokens, in every kind of feature."""

import numpy as np

from tests.tensorflow.support import feature, schema_of

TOKENS = [b"", b"a\nb", b"c\rd", b"\xff\xfe", b"nul\x00", "é".encode(), b"two words", b"<pad>"]
TOKENS += [b"t%d" % number for number in range(40)]
SCHEMA = schema_of(
    feature("x", "FLOAT", [])
    + feature("gaps", "FLOAT")
    + feature("n", "INT", [])
    + feature("vector", "FLOAT", [3])
    + feature("weight", "FLOAT", [])
    + feature("key", "BYTES", [])
    + feature("token", "BYTES", [])
    + feature("tokens", "BYTES")
    + feature("no_text", "BYTES")
    + feature("no_number", "FLOAT")
    + feature("label", "INT", [])
    + feature("unread", "INT", [])
    + "".join(feature(name, "INT") for name in ("word_counts", "cell_index"))
    + feature("words", "BYTES")
    + feature("cell_value", "FLOAT")
    + feature("city", "BYTES")
    + """
    tensor_representation_group { key: "" value {
      tensor_representation { key: "sentences" value { ragged_tensor {
        feature_path {step: "words"} partition {row_length: "word_counts"} }}}
      tensor_representation { key: "cells" value { sparse_tensor {
        index_column_names: "cell_index" value_column_name: "cell_value"
        dense_shape {dim {size: 4}} }}}
      tensor_representation { key: "city" value { dense_tensor {
        column_name: "city" shape {} default_value {bytes_value: "nowhere"} }}}
    }}"""
)


def make_rows(count, seed):
    random = np.random.default_rng(seed)

    def pick(options, size):
        return [options[index] for index in random.integers(len(options), size=size)]

    def row():
        word_counts = random.integers(3, size=random.integers(3)).tolist()
        cell_index = np.flatnonzero(random.random(4) < 0.5).tolist()
        return {
            "x": float(np.float32(random.lognormal())),
            "gaps": pick([None, float("nan"), 1.5, -2.0, 7.25], 1)[0],
            "n": int(random.integers(-12, 12)),
            "vector": (random.normal(size=3) * [1, 3, 9]).astype("f4").tolist(),
            "weight": float(random.integers(1, 9) / 4),
            "key": pick([b"k1", b"k2", b"k3"], 1)[0],
            "token": pick(TOKENS, 1)[0],
            "tokens": pick(TOKENS, random.integers(4)),
            "no_text": None,
            "no_number": None,
            "label": int(random.integers(2)),
            "unread": None,  # Against the schema, so that decoding it would fail.
            "word_counts": word_counts,
            "words": pick(TOKENS[5:12], sum(word_counts)),
            "cell_index": cell_index,
            "cell_value": [float(index) + 0.5 for index in cell_index],
            "city": pick([None, b"Oslo", b"Bern"], 1)[0],
        }

    return [row() for _ in range(count)]
