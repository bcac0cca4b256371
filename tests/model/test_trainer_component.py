"""The tree Trainer in a TFX pipeline, beside stock components."""

import json
import types

import pandas as pd
import pytest

from fullcount import InputError, predict
from fullcount.data.manifest import read_manifest
from fullcount.evaluation.scoring import Scoring
from fullcount.pipeline.artifact import read_evaluation
from tests.model.test_prediction import LABEL, SHARES, write_fares

pytestmark = pytest.mark.tfx
INDEXING = """
import tensorflow as tf, tensorflow_transform as tft

def filled(column):
    shape = [column.dense_shape[0], 1]
    return tf.sparse.to_dense(tf.SparseTensor(column.indices, column.values, shape))[:, 0]

def preprocessing_fn(inputs):
    return {
        "fare": filled(inputs["fare"]),
        "zip": tft.compute_and_apply_vocabulary(filled(inputs["zip code"]), vocab_filename="a"),
        "class": tft.compute_and_apply_vocabulary(filled(inputs["état final"]), vocab_filename="b"),
    }
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory, run_pipeline):
    from tfx import v1 as tfx

    from fullcount.components import Evaluator, ExampleGen, StatisticsGen, Trainer, Transform

    data = write_fares(folder := tmp_path_factory.mktemp("trees"))
    examples = ExampleGen(input_base=str(folder / "data"))
    statistics = StatisticsGen(examples=examples.outputs["examples"])
    schema = tfx.components.SchemaGen(statistics=statistics.outputs["statistics"])
    transform = Transform(
        examples=examples.outputs["examples"],
        schema=schema.outputs["schema"],
        label=LABEL,
        disable_statistics=True,
    )
    graph = transform.outputs["transform_graph"]
    with pytest.raises(InputError, match="these are raw"):
        Trainer(examples=examples.outputs["examples"], transform_graph=graph, label=LABEL)
    trainer = Trainer(
        examples=transform.outputs["transformed_examples"],
        transform_graph=graph,
        label=LABEL,
        exclude=["id"],
        trees=8,
    )
    (folder / "indexing.py").write_text(INDEXING)
    indexing = Transform(
        examples=examples.outputs["examples"],
        schema=schema.outputs["schema"],
        module_file=str(folder / "indexing.py"),
        label="class",
        disable_statistics=True,
    ).with_id("Indexing")
    (folder / "tuned").mkdir()
    (folder / "tuned" / "best.txt").write_text('{"space": [], "values": {"max_depth": 1}}')
    tuned = tfx.dsl.Importer(str(folder / "tuned"), tfx.types.standard_artifacts.HyperParameters)
    second = Trainer(
        examples=indexing.outputs["transformed_examples"],
        transform_graph=indexing.outputs["transform_graph"],
        hyperparameters=tuned.outputs["result"],
        label="class",
        trees=8,
    ).with_id("Second")
    destination = tfx.proto.PushDestination.Filesystem(base_directory=str(folder / "pushed"))
    pusher = tfx.components.Pusher(
        model=trainer.outputs["model"],
        push_destination=tfx.proto.PushDestination(filesystem=destination),
    )
    evaluator = Evaluator(
        examples.outputs["examples"], second.outputs["model"], slices=["zip code"]
    )
    components = [examples, statistics, schema, transform, trainer, pusher]
    scored, score = [], Scoring._scores
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Scoring, "_scores", lambda *args: scored.append(list(args[-1])) or score(*args)
        )
        output = run_pipeline(folder, [*components, indexing, tuned, second, evaluator])
    return types.SimpleNamespace(
        folder=folder,
        data=data,
        output=output,
        models_scored=scored,
        model=output("Trainer", "model"),
        pushed=next((folder / "pushed").iterdir()),
        held_out=output("ExampleGen", "examples") / "Split-eval",
    )


def test_a_trainer_alone_has_its_ledger_metrics_and_predictions(run, tmp_path):
    manifest = read_manifest(run.model)
    total = manifest.ledger.total
    assert (total.rows_in, total.rows_dropped) == (3000, {"missing_label": 60})
    assert manifest.details["metrics"]["auc"] > 0.9
    assert not list((run.folder / "root" / ".work").glob("*/[!.]*"))
    predict(run.pushed, run.held_out, tmp_path / "out.parquet", keep=[LABEL])
    labelled = pd.read_parquet(tmp_path / "out.parquet").dropna().reset_index(drop=True)
    expected = pd.read_parquet(run.output("Trainer", "model_run") / "eval_predictions.parquet")
    pd.testing.assert_frame_equal(labelled.iloc[:, 1:], expected.iloc[:, 1:], check_exact=True)


def test_the_evaluator_reuses_the_trainers_scores(run):
    metrics = read_manifest(run.output("Second", "model")).details["metrics"]
    evaluation = read_evaluation(run.output("Evaluator", "evaluation"))
    assert len(metrics) == 3 and metrics.items() <= evaluation["metrics"].items()
    assert run.models_scored and not any(run.models_scored)


def test_a_label_indexed_by_the_users_function_is_spelled_as_in_the_data(run, tmp_path):
    model = run.output("Second", "model")
    predict(model, run.folder / "data", tmp_path / "out.csv")
    predicted = pd.read_csv(tmp_path / "out.csv")
    assert sorted(predicted)[1:] == SHARES
    assert (predicted.prediction == run.data[LABEL]).mean() > 0.7
    assert read_manifest(model).ledger.total.rows_dropped == {"missing_label": 60}


def test_tuned_hyperparameters_reach_xgboost(run):
    saved = json.loads(
        (run.output("Second", "model") / "Format-Serving" / "model.json").read_text()
    )
    trees = saved["learner"]["gradient_booster"]["model"]["trees"]
    assert {len(tree["parents"]) for tree in trees} == {3}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs `label`"),
        ({"label": "y", "tree": 3}, "Did you mean 'trees'"),
        ({"label": "y", "custom_config": {"a": 1}}, "only a run_fn receives it"),
        ({"label": "y", "train_args": {"num_steps": 5}}, "set `trees`"),
        ({"label": "y", "window_rows": 9}, "`windows` method is gone, so remove `window_rows`"),
        ({"label": "y", "method": "windows"}, "`windows` is gone, so remove this key"),
        ({"run_fn": "a.b", "trees": 3}, "'trees': only trees use these"),
        ({"module_file": "absent.py"}, "there is no file"),
    ],
)
def test_arguments_that_would_be_ignored_are_refused(arguments, message):
    from tfx.proto import trainer_pb2

    from fullcount.components import ExampleGen, Trainer

    if "train_args" in arguments:
        arguments = arguments | {"train_args": trainer_pb2.TrainArgs(**arguments["train_args"])}
    examples = ExampleGen(input_base=".").outputs["examples"]
    with pytest.raises(InputError, match=message):
        Trainer(examples=examples, **arguments)
