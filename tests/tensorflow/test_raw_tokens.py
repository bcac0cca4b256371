import pytest
import tensorflow as tf

from fullcount.tensorflow.transform.graph import feature_behind


def filled(inputs, blank="", **options):
    return tf.reshape(tf.sparse.to_dense(inputs["sparse"], blank, **options), [-1])


CASES = {
    "dense": (lambda x: tf.squeeze(x["dense"], 1), False, "dense"),
    "sparse": (lambda x: x["sparse"].values, False, "sparse"),
    "gaps that are skipped": (filled, True, "sparse"),
    "gaps that count": (filled, False, None),
    "gaps with a name": (lambda x: filled(x, "none"), True, None),
    "unchecked indices": (lambda x: filled(x, validate_indices=False), True, None),
    "changed": (lambda x: tf.reshape(tf.strings.lower(x["dense"]), [-1]), True, None),
    "some rows": (lambda x: x["dense"][1:], True, None),
}


@pytest.mark.parametrize("case", CASES)
def test_only_a_features_own_values_bypass_the_graph(case):
    tokens, skips_empty, expected = CASES[case]
    with tf.Graph().as_default():
        inputs = {
            "dense": tf.compat.v1.placeholder(tf.string, [None, 1]),
            "sparse": tf.compat.v1.sparse_placeholder(tf.string, [None, None]),
        }
        assert feature_behind(tokens(inputs), inputs, skips_empty) == expected
