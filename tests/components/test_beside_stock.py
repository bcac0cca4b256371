"""Our components in pipelines that lean on more of TFX."""

import os
import subprocess
import sys

import pytest
import tensorflow as tf
from tfx import v1 as tfx

from fullcount.components import ExampleGen, StatisticsGen
from fullcount.statistics.files import read_statistics
from tests.components.test_drop_in import run
from tests.support import write_project

TUNED = """
import sys
from fullcount.cli import run_script

def build():
    from tfx import v1 as tfx
    from fullcount.components import CsvExampleGen

    rows = CsvExampleGen("data")
    train, held = tfx.proto.TrainArgs(num_steps=1), tfx.proto.EvalArgs(num_steps=1)
    tuner = tfx.components.Tuner(
        rows.outputs["examples"], tuner_fn="tuning.tuner_fn", train_args=train, eval_args=held
    )
    store = tfx.orchestration.metadata.sqlite_metadata_connection_config("db")
    return tfx.dsl.Pipeline("tuned", "out", store, [rows, tuner])

sys.exit(run_script(build))
"""
TUNING = """
import keras_tuner, numpy as np, tensorflow as tf
from tfx import v1 as tfx

def model(choices):
    layers = [tf.keras.layers.Dense(choices.Choice("width", [2])), tf.keras.layers.Dense(1)]
    built = tf.keras.Sequential(layers)
    built.compile(loss="mse")
    return built

def tuner_fn(args):
    tuner = keras_tuner.RandomSearch(model, "loss", max_trials=1, directory=args.working_dir)
    return tfx.components.TunerFnResult(tuner, {"x": np.ones((4, 1)), "y": np.ones(4)})
"""


@pytest.mark.slow
def test_stock_tuner_runs_in_a_script_of_ours(tmp_path):
    write_project(tmp_path, 50)
    (tmp_path / "tuning.py").write_text(TUNING)
    environment = {k: v for k, v in os.environ.items() if k != "TF_USE_LEGACY_KERAS"}
    command = [sys.executable, "-c", TUNED]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    (best,) = tmp_path.glob("out/Tuner/best_hyperparameters/*/*")
    assert '"width": 2' in best.read_text()


def test_a_schema_may_be_imported_from_any_file_system_of_tensorflow(tmp_path):
    write_project(tmp_path, 50)
    with tf.io.gfile.GFile("ram://curated/schema.pbtxt", "w") as file:
        file.write('feature { name: "visits" type: INT int_domain { is_categorical: true } }')
    schema = tfx.dsl.Importer("ram://curated", tfx.types.standard_artifacts.Schema).with_id("in")
    rows = ExampleGen(str(tmp_path / "data"))
    statistics = StatisticsGen(rows.outputs["examples"], schema.outputs["result"])
    found = run(tmp_path, [schema, rows, statistics])["StatisticsGen"]["artifacts"]["statistics"]
    (train,) = read_statistics(f"{found}/Split-train/FeatureStats.pb").datasets
    assert [f.HasField("string_stats") for f in train.features if f.path.step == ["visits"]] == [
        True
    ]
