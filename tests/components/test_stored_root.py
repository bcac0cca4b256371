"""A TFX pipeline whose root is in S3."""

import pandas as pd
import pytest
from tfx import v1 as tfx

from fullcount import Parallelism, Predictor
from fullcount.components import Evaluator, ExampleGen, Pusher, StatisticsGen, Trainer, Transform
from fullcount.components.local import run_local
from fullcount.storage import locations, objects
from fullcount.storage.paths import Url
from tests.evaluation.support import shoppers
from tests.features.support import run

RUN_FN = """
import os, tensorflow as tf, tensorflow_transform as tft

def run_fn(fn_args):
    assert tft.TFTransformOutput(fn_args.transform_graph_path).transformed_feature_spec()
    assert tf.io.gfile.glob(fn_args.train_files[0])
    os.makedirs(fn_args.serving_model_dir)
    with open(os.path.join(fn_args.serving_model_dir, "note"), "w") as file:
        file.write("trained")
"""


@pytest.fixture
def pipeline(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["pipeline.py"])
    by_config = run(tmp_path, shoppers(400).drop(columns="seen"))
    (tmp_path / "run_fn.py").write_text(RUN_FN)

    def build(root, beam_args=(), **settings):
        schema = tfx.components.ImportSchemaGen(str(by_config["schema"] / "schema.pbtxt"))
        rows = ExampleGen(input_base=str(tmp_path / "data"))
        fed = {"examples": rows.outputs["examples"], "schema": schema.outputs["schema"]}
        transform = Transform(**fed, features="auto", label="y", graph=True)
        fed = {
            "examples": transform.outputs["transformed_examples"],
            "transform_graph": transform.outputs["transform_graph"],
        }
        trainer = Trainer(**fed, label="y", trees=5)
        by_run_fn = Trainer(**fed, module_file=str(tmp_path / "run_fn.py")).with_id("Own")
        judge = Evaluator(examples=rows.outputs["examples"], model=trainer.outputs["model"])
        pusher = Pusher(trainer.outputs["model"], judge.outputs["blessing"], to=f"{root}/serving")
        described = StatisticsGen(rows.outputs["examples"])
        connection = tfx.orchestration.metadata.sqlite_metadata_connection_config
        return tfx.dsl.Pipeline(
            "stored",
            root,
            connection(str(tmp_path / "metadata.sqlite")),
            [schema, rows, described, transform, trainer, by_run_fn, judge, pusher],
            beam_pipeline_args=Parallelism(beam_args=beam_args).to_beam_args(),
            **settings,
        )

    return build, by_config


@pytest.mark.slow
def test_the_components_give_the_configs_model_and_reuse_each_others_cache(
    s3, pipeline, far_workers
):
    (build, by_config), root = pipeline, Url("s3://data/root")
    first = run_local(build(root, far_workers))
    model = Url(first["components"]["Trainer"]["artifacts"]["model"])
    expected = (by_config["model"] / "Format-Serving" / "model.json").read_bytes()
    assert (
        model.is_relative_to(root) and objects.read(model / "Format-Serving/model.json") == expected
    )
    noted = Url(first["components"]["Own"]["artifacts"]["model"])
    assert objects.read(noted / "Format-Serving/note") == b"trained"
    rows = shoppers(20, 1)
    pd.testing.assert_frame_equal(
        Predictor(root / "serving")(rows), Predictor(by_config["model"])(rows)
    )

    second = run_local(build(root, enable_cache=True))["components"]
    for name in "ExampleGen", "Transform", "Trainer":
        assert second[name]["cached"], second[name]["reason"]
    copy = second["Trainer"]["artifacts"]["model"]
    assert copy != model and locations.contents(copy) == locations.contents(model)
