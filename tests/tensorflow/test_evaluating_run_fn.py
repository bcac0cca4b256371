"""A run_fn's model is scored through its serving signature, or refused."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from tests.evaluation.support import expected_metrics, shoppers
from tests.features.support import configure, frame, refusal, run

MODULE = """
import tensorflow as tf


def run_fn(fn_args):
    model, spec = tf.Module(), {{"visits": tf.io.FixedLenFeature([1], tf.int64)}}

    @tf.function(input_signature=[tf.TensorSpec([None], {input})])
    def serve(examples):
        x = tf.cast(tf.io.parse_example(tf.strings.as_string(examples), spec)["visits"], tf.float32)
        return {outputs}

    tf.saved_model.save(model, fn_args.serving_model_dir, {{"serving_default": serve}})
"""


def sections(folder, outputs, input="tf.string", **evaluation):
    (folder / "module.py").write_text(MODULE.format(outputs=outputs, input=input))
    return {
        "trainer": {"trees": None, "module_file": "module.py"},
        "features": {"visits": "number", "*": "ignore"},
        "evaluation": evaluation,
    }


def looked_up(formula):
    """Computed for each row, the last bit would depend on its place in a batch, and break ties."""
    return f"tf.gather({formula.format('tf.range(4.0)[:, None]')}, tf.cast(x[:, 0], tf.int32))"


@pytest.mark.parametrize(
    ("classes", "outputs", "expected"),
    [
        (2, looked_up("tf.sigmoid({} - 2)"), lambda x: np.hstack([expit(2 - x), expit(x - 2)])),
        (
            3,
            looked_up("tf.nn.softmax({} * [0.0, 0.3, 0.4])"),
            lambda x: softmax(x * [0, 0.3, 0.4], axis=1),
        ),
        (0, "x[:, 0] + 1", lambda x: x[:, 0] + 1.0),
    ],
)
def test_a_signature_is_scored(tmp_path, classes, outputs, expected):
    settings = sections(tmp_path, f'{{"p": {outputs}, "other": x}}', output="p", slices=["town"])
    summary = run(tmp_path, shoppers(900, classes=classes), push={"to": "serving"}, **settings)
    held = frame(summary, split="eval")
    reference = expected_metrics(
        held["y"].values, expected(held[["visits"]].values), np.ones(len(held))
    )
    assert summary["metrics"] | reference == pytest.approx(summary["metrics"], abs=1e-6)
    assert len(summary["evaluation"]["slices"]) == 5
    assert (tmp_path / "serving/1/saved_model.pb").exists()
    if classes == 2:
        settings = sections(tmp_path, '{"p": tf.sigmoid(x - 2.1)}', output="p")
        second = run(tmp_path, None, **settings)
        assert second["evaluation"]["baseline"]["metrics"] == pytest.approx(summary["metrics"])


@pytest.mark.parametrize(
    ("outputs", "input", "fault"),
    [
        ('{"p": x - 2}', "tf.string", "not probabilities. If they are logits"),
        ('{"p": x, "q": x}', "tf.string", "Name the predictions in `evaluation.output`"),
        ('{"p": x}', "tf.float32", "signature that takes serialised tf.Examples"),
        ('{"p": x / 0 * 0}', "tf.string", "does not give finite numbers"),
    ],
)
@pytest.mark.slow
def test_other_signatures_are_refused(tmp_path, capfd, outputs, input, fault):
    config = configure(tmp_path, shoppers(300), **sections(tmp_path, outputs, input))
    assert fault in refusal(capfd, "run", config)
