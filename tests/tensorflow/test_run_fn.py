"""A user's run_fn: the contract, and the Keras example on two real workers."""

import functools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import portpicker
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from tfx import v1 as tfx
from tfx.components.trainer.fn_args_utils import DataAccessor, FnArgs

from fullcount import InputError, Parallelism
from fullcount.components import ExampleGen, StatisticsGen, Trainer, Transform
from fullcount.data.examples import open_examples
from fullcount.data.manifest import read_manifest
from fullcount.engine.processes import call_in_fresh_process
from fullcount.engine.user_modules import UserModule
from fullcount.tensorflow.run_fn import call_run_fn
from tests.model.conftest import write_examples as write_examples  # A fixture.

EXAMPLE = Path(__file__).parents[2] / "examples" / "keras_flights" / "flights_keras.py"
# The example, with a note of the rows that reach each training step.
WATCHED_EXAMPLE = """
import json, runpy
import tensorflow as tf
from tensorflow.python.autograph.core import config

# AutoGraph skips `keras` but not `tf_keras`, and rewriting all of it takes most of a minute.
config.CONVERSION_RULES += (config.DoNotConvert("tf_keras"),)

def run_fn(fn_args):
    steps, train_step = [], tf.keras.Model.train_step
    def watched(model, data):
        tf.numpy_function(lambda rows: steps.append(rows.tolist()), [data[0]["distance"]], [])
        return train_step(model, data)
    tf.keras.Model.train_step = watched
    runpy.run_path(fn_args.custom_config["example"])["run_fn"](fn_args)
    with open(fn_args.model_run_dir, "w") as file:
        json.dump(steps, file)
"""
REPORTER = """
import json, pathlib
from tfx_bsl.public import tfxio

def run_fn(fn_args):
    options = tfxio.RecordBatchesOptions(4, num_epochs=2, shuffle=False)
    batches = list(fn_args.data_accessor.record_batch_factory(fn_args.train_files, options, None))
    pathlib.Path(fn_args.serving_model_dir).mkdir(parents=True)
    pathlib.Path(fn_args.serving_model_dir, "seen").write_text(json.dumps({
        "x": [batch["x"].to_pylist() for batch in batches],
        "type": str(batches[0]["x"].type),
        "steps": [fn_args.train_steps, fn_args.eval_steps],
        "config": fn_args.custom_config,
    }))
"""


def run_trainer(tmp_path, uri, source, **arguments):
    """Runs the component's executor on a module with this source. Returns the model's folder."""
    (tmp_path / "module.py").write_text(source)
    kinds = tfx.types.standard_artifacts
    examples, model, model_run = kinds.Examples(), kinds.Model(), kinds.ModelRun()
    examples.uri, examples.split_names = str(uri), json.dumps(list(open_examples(uri).splits))
    model.uri, model_run.uri = str(tmp_path / "model"), str(tmp_path / "model_run")
    channel = ExampleGen(input_base=".").outputs["examples"]
    trainer = Trainer(examples=channel, module_file=tmp_path / "module.py", **arguments)
    trainer.EXECUTOR_SPEC.executor_class().Do(
        {"examples": [examples]},
        {"model": [model], "model_run": [model_run]},
        trainer.exec_properties,
    )
    return tmp_path / "model"


@pytest.fixture
def rows():
    return pa.table({"x": range(6), "y": ["a", None, "b", "", "a", "b"]})


@pytest.mark.parametrize("format", ["parquet", "tfrecord"])
def test_the_stock_contract_with_unlabelled_rows_left_out(tmp_path, write_examples, rows, format):
    model = run_trainer(
        tmp_path,
        write_examples({"first": rows[:5], "second": rows[5:], "eval": rows}, format),
        REPORTER,
        label="y",
        train_args=tfx.proto.TrainArgs(splits=["first", "second"], num_steps=7),
        custom_config={"rate": 0.5},
    )
    assert json.loads((model / "Format-Serving" / "seen").read_text()) == {
        "x": [[[0], [2], [4], [5]]] * 2,
        "type": "large_list<item: int64>",
        "steps": [7, None],
        "config": {"rate": 0.5},
    }
    manifest = read_manifest(model)
    assert manifest.ledger.total.rows_dropped == {"missing_label": 4}
    assert (manifest.details["rows_offered"], manifest.details["rows_read_by_split"]) == (
        8,
        {"train": 8},
    )


READS_A_DENSE_Y = """
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.public import tfxio

def run_fn(fn_args):
    y = {"name": "y", "type": "BYTES", "shape": {}, "presence": {"min_fraction": 1}}
    options = tfxio.TensorFlowDatasetOptions(2, num_epochs=1)
    schema = schema_pb2.Schema(feature=[y])
    list(fn_args.data_accessor.tf_dataset_factory(fn_args.train_files, options, schema))
"""


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "no function named run_fn"),
        ("def run_fn(fn_args):\n    pass", "without writing a model"),
        ("def run_fn(fn_args):\n    1 / 0", "module.py, line 2: ZeroDivisionError"),
        (READS_A_DENSE_Y, "^a row has 0 values for 'y'"),
    ],
)
def test_faults_are_reported_plainly(tmp_path, write_examples, rows, source, message):
    with pytest.raises(InputError, match=message):
        run_trainer(tmp_path, write_examples({"train": rows, "eval": rows}), source)


@pytest.mark.slow
def test_two_keras_workers_take_equal_steps_and_see_each_row_once(tmp_path, run_pipeline):
    header = "month,day,sched_dep_time,sched_arr_time,distance,carrier,origin,dest,arr_delay\n"
    for split, rows in {"train": 136, "eval": 40}.items():
        (tmp_path / "data" / split).mkdir(parents=True)
        lines = [
            f"1,{i % 28},9,11,{i},C{i % 3},EWR,D{i % 5},{i % 20 * 2 or ''}\n" for i in range(rows)
        ]
        (tmp_path / "data" / split / "rows.csv").write_text(header + "".join(lines))
    splits = [tfx.proto.Input.Split(name=name, pattern=f"{name}/*") for name in ("train", "eval")]
    raw = ExampleGen(input_base=str(tmp_path / "data"), input_config=tfx.proto.Input(splits=splits))
    statistics = StatisticsGen(examples=raw.outputs["examples"])
    schema = tfx.components.SchemaGen(statistics=statistics.outputs["statistics"])
    transform = Transform(
        examples=raw.outputs["examples"],
        schema=schema.outputs["schema"],
        module_file=str(EXAMPLE),
        label="late",
        disable_statistics=True,
    )
    output = run_pipeline(tmp_path, [raw, statistics, schema, transform])
    transformed = output("Transform", "transformed_examples")
    table = pq.read_table(transformed / "Split-train")
    uneven = tmp_path / "uneven" / "Split-train"
    uneven.mkdir(parents=True)
    for number, part in enumerate([table[:120], table[120:133], table[133:]]):
        pq.write_table(part, uneven / f"{number}.parquet")
    datasets = {
        "train": [open_examples(uneven.parent).dataset("train")],
        "eval": [open_examples(transformed).dataset("eval")],
    }
    (tmp_path / "watched.py").write_text(WATCHED_EXAMPLE)
    cluster = {"worker": [f"127.0.0.1:{portpicker.pick_unused_port()}" for _ in range(2)]}

    def worker(index):
        fn_args = FnArgs(
            train_files=["train"],
            eval_files=["eval"],
            data_accessor=DataAccessor(None, None, None),
            transform_graph_path=str(output("Transform", "transform_graph")),
            serving_model_dir=str(tmp_path / f"model{index}"),
            model_run_dir=str(tmp_path / f"steps{index}"),
            custom_config={"example": str(EXAMPLE), "batch_size": 16, "epochs": 1},
        )
        module = UserModule(tmp_path / "watched.py")
        call = functools.partial(
            call_run_fn, module, "run_fn", fn_args, datasets, "late", Parallelism(1)
        )
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        ledger, _ = call_in_fresh_process(call, {**os.environ, "TF_CONFIG": config})
        assert ledger.total.rows_dropped == {"missing_label": 9}
        return json.loads((tmp_path / f"steps{index}").read_text())

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(worker, range(2))
    # 129 rows have a label, so the last step leaves the second worker with none.
    assert [len(step) for step in first] == [16, 16, 16, 16, 1]
    assert [len(step) for step in second] == [16, 16, 16, 16, 0]
    labelled = table.filter(table["late"].is_valid())["distance"].to_pylist()
    assert len(set(labelled)) == 129
    assert sorted(row for step in first + second for row in step) == sorted(labelled)

    assert not (tmp_path / "model1").exists()
    flight = tf.train.Example()
    for name in ("month", "day", "sched_dep_time", "sched_arr_time", "distance"):
        flight.features.feature[name].int64_list.value.append(1)
    for name in ("carrier", "origin", "dest"):
        flight.features.feature[name].bytes_list.value.append(b"never seen")
    served = tf.saved_model.load(str(tmp_path / "model0"))
    answer = served.signatures["serving_default"](tf.constant([flight.SerializeToString()]))
    assert np.all((answer["probability"].numpy() > 0) & (answer["probability"].numpy() < 1))
