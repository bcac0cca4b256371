"""The transform graph that is generated from a plan gives what the plan gives."""

import datetime as dt

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
import tensorflow_transform as tft
from tfx import v1 as tfx

from fullcount import Predictor
from fullcount.components import ExampleGen, StatisticsGen, Trainer, Transform
from fullcount.data.conversion import converted
from fullcount.engine.kernels.columns import list_parts, single_batch
from fullcount.features.plan import Plan
from fullcount.statistics.files import graph_schema
from fullcount.tensorflow.transform.apply import SavedTransform
from tests.features.support import configure, frame, refusal, rows, run

ZONE = dt.timezone(dt.timedelta(hours=-5, minutes=-30))
AWKWARD = {
    "n": [0, -1, None, 2**53 + 1, -(2**63), 7, 7, 3],
    "x": [0.5, -0.0, None, np.nan, np.inf, -np.inf, 1e30, 2.5],
    "flag": [True, False, None, True, True, False, None, True],
    "wait": pa.array([0, 1500, None, -3, 10**9, 1, 2, 3], pa.duration("ms")),
    "town": ["a", "", None, "a\nb", "é", " a", "a", "x" * 100],
    "raw": [b"\xff", b"a", None, b"", b"\r", b"a", b"b", b"\xff"],
    "at": pa.array(
        [0, -1, None, 10**15 + 123456, 951782400 * 10**6, 5, 4 * 10**15, 9],
        pa.timestamp("us", "UTC"),
    ),
    "local": pa.array(
        [0, None, *(1711846800 + 1800 * n for n in range(-2, 3)), 1729992600],
        pa.timestamp("s", "Europe/Oslo"),
    ),
    "offsets": [f"2024-03-0{n + 1}T23:30:00{['-08:00', '+05:45'][n % 2]}" for n in range(8)],
    "seasons": [f"2024-0{n + 1}-15T23:30:00{'Z' if n < 3 else '+01:00'}" for n in range(8)],
    "day": pa.array([0, -1, None, 19782, 19783, 11016, -25508, 2932896], pa.date32()),
    "written": [
        None if n == 2 else dt.datetime(2024, 2, 28 + n % 2, 3 * n, 59, tzinfo=ZONE).isoformat()
        for n in range(8)
    ],
    "note": ["ΟΔΟΣ ΟΔΟΣ.", "", None, "İstanbul's\n2nd", "a-b a", "  ", "東京 ÉTÉ été", "a\u00a0b"],
    "tags": [["a", "b", "a"], [], None, [None, "b"], [""], ["c"], ["a\n"], ["b"]],
    "ids": [[1, 2, 2], [], None, [None, 4], [-1], [2], [3], [1]],
    "pair": [[1.0, None], None, [3.0, 4.0], [5.0, 6.0]] * 2,
    "codes": [["a", "b"], None, ["b", None], ["c", "a"]] * 2,
    "code": [4 * 10**9 + n if n else 0 for n in range(8)],
    "serials": [[10**12 + n, 10**12 + 2 * n][: n % 3] for n in range(8)],
    "tick": pa.array([0, *range(10**15, 10**15 + 7)], pa.timestamp("us")),
    "zip": ["01", "02", None, "010", "7", "07", "150", "11"],
    "place": ["Zürich", "ab", "AB", "Straße 1", "서울", "İzmir", "007", "ΟΔΟΣ"],
    "review": ["很好👍", "ดีมาก ok", ":) c++", None, "❤️x", "がっこう", "a\u200db", "好"],
    "y": [0, 1, None, 1, 0, 1, 0, 1],
}
TABLE = pa.concat_tables([pa.table(AWKWARD)] * 30)
FEATURES = {
    "n": [
        "number",
        "log",
        {"fill": "mean", "scale": True},
        {"buckets": 3},
        "category",
        {"hash": 5},
        "label_mean",
    ],
    "x": [
        "number",
        {"fill": 2, "log": True, "scale": "range"},
        {"buckets": 5},
        {"fill": 0, "buckets": 80},
    ],
    "flag": ["number", "category"],
    "town": ["category", {"top": 2}, {"hash": 1000}, {"min_count": 999}, "label_mean"],
    "raw": "category",
    "at": [{"time": ["elapsed", "year", "day_of_year", "minute"]}, "time", "category"],
    "note": ["text", {"text": {"hash": 7}}, {"text": {"top": 1}}, "word_score"],
    "ids": ["list", {"list": {"top": 3}}, "word_score"],
    "pair": [{"fill": 0}, "list"],
    "codes": ["category", "list"],
    "code": ["number", {"buckets": 4}, {"log": True, "scale": True}],
    "serials": "list",
    "place": ["category", "label_mean"],
    "review": ["text", "word_score"],
}
# Other spellings of those values, and some new ones.
LATER = {
    "town": ["z", "A", "a ", " ", "E\u0301", "A\r\nB", "X" * 100, "s"],
    "n": range(8),
    "seasons": [f"2024-0{n + 1}-15T23:30:00{['Z', '', '+09:00'][n % 3]}" for n in range(8)],
    "code": [-1, 5, 4 * 10**9, 4 * 10**9 + 3, 5 * 10**9, None, 0, 1],
    "zip": ["1", " 2.0", "x", "+10", "\uff17", "1.5", "-0", ""],
    "place": [
        "ZU\u0308RICH",
        "Ab",
        "AB\xa0",
        "STRASSE  1",
        "\u1109\u1165울",
        "izmir",
        "7.00",
        "οδος",
    ],
    "review": ["好很 👍👍", "มากดี", "C++:(", "\uff4f\uff4b", "❤", "か\u3099っ", "\t", "新"],
}


@pytest.fixture(scope="module", params=[FEATURES, {"town": "category"}], ids=["features", "auto"])
def summary(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("graph")
    return run(folder, TABLE, features=request.param, transform={"graph": True})


@pytest.mark.slow
def test_the_graph_equals_the_plan_on_awkward_rows(summary):
    plan = Plan.load(summary["transform_graph"] / "plan")
    unseen = pa.table(AWKWARD | LATER).cast(TABLE.schema)
    batch = single_batch(pa.concat_tables([TABLE[:8], unseen]))
    batch = converted(batch, {name: result.column_format for name, result in plan.columns.items()})
    names = [output.name for output in plan.outputs if output.name != "y"]
    ours, graph = plan.apply(batch), SavedTransform(summary["transform_graph"]).apply(batch, names)
    for name in names:
        (lengths, values), (graph_lengths, graph_values) = (
            list_parts(result[name]) for result in (ours, graph)
        )
        assert (lengths.tolist(), values.type) == (graph_lengths.tolist(), graph_values.type), name
        np.testing.assert_allclose(values, graph_values, rtol=1e-6, err_msg=name)


def test_the_plan_describes_its_outputs_as_tf_transform_does(summary):
    traced = graph_schema(summary["transform_graph"], raw=False)
    for feature in traced.feature:
        feature.ClearField("annotation")
    assert list(Plan.load(summary["transform_graph"] / "plan").schema().feature) == list(
        traced.feature
    )


def test_stock_tf_transform_opens_it(summary):
    stored = tft.TFTransformOutput(str(summary["transform_graph"]))
    size = stored.vocabulary_size_by_name("town")
    assert (size, len(stored.vocabulary_by_name("town"))) == (5, 5)
    example = tf.train.Example()
    example.features.feature["town"].bytes_list.value.append(b"a")
    parsed = tf.io.parse_example([example.SerializeToString()], stored.raw_feature_spec())
    assert stored.transform_features_layer()(parsed)["town"].numpy().tolist() == [0]


def test_scoring_gives_the_runs_own_eval_predictions(summary):
    raw = rows(summary, split="eval")
    scored = Predictor(summary["model"])(single_batch(raw.filter(raw["y"].is_valid())))
    expected = pd.read_parquet(summary["model_run"] / "eval_predictions.parquet")
    assert scored["probability_1"].to_pylist() == expected["probability_1"].tolist()


@pytest.mark.parametrize("command", ["check", "run"])
@pytest.mark.parametrize(
    ("value", "encoding", "cause"),
    [
        ("25/12/2024", "time", "read times that are not written as"),
        ("12:30", "number", "read the text as durations"),
        ("1.5", "category", "tell apart the fractions"),
    ],
)
def test_what_a_graph_cannot_do_is_refused_by_name(
    tmp_path, capfd, command, value, encoding, cause
):
    data = "odd,y\n" + f"{value},0\n{value},1\n" * 20
    config = configure(tmp_path, data, features={"odd": encoding}, transform={"graph": True})
    error = refusal(capfd, command, config)
    assert f"transform.graph: a transform graph cannot {cause}" in error
    assert "'odd'" in error


@pytest.mark.parametrize("counts", [False, True])
def test_a_tfx_dag_gives_what_the_config_does(tmp_path, run_pipeline, counts):
    days = pd.date_range("2024-01-01", periods=400, freq="5h")
    data = pd.DataFrame({"at": days, "x": np.arange(400) % 17, "town": list("abcd") * 100})
    sql = {"derive": {"y": "x > 8", "half": 'hour("at") // 12'}, "where": "town <> 'd'"}
    asked, splits = (
        {"town": "category", "half": [{"scale": True}, {"buckets": 2}]},
        {"train": "rest", "eval": "20d"},
    )
    by_time = {"split_by_time": "at", "shuffle": True}
    sections = {"examples": by_time, "transform": {"materialize": True}}
    summary = run(tmp_path, data, input=sql, features=asked, splits=splits, **sections)
    examples = ExampleGen(str(tmp_path / "data"), **sql, **by_time, splits=splits)
    rows = examples.outputs["examples"]
    statistics = StatisticsGen(rows, keep_counts=counts)
    schema = tfx.components.SchemaGen(statistics.outputs["statistics"])
    inputs = {"statistics": statistics.outputs["statistics"]} if counts else {}
    transform = Transform(rows, schema.outputs["schema"], features=asked, label="y", **inputs)
    outputs = transform.outputs
    trainer = Trainer(
        outputs["transformed_examples"],
        transform_graph=outputs["transform_graph"],
        label="y",
        trees=5,
    )
    output = run_pipeline(tmp_path, [examples, statistics, schema, transform, trainer])
    from_dag = {"transformed_examples": output("Transform", "transformed_examples")}
    pd.testing.assert_frame_equal(
        *(frame(artifacts, "transformed_examples") for artifacts in (summary, from_dag))
    )
    models = (summary["model"], output("Trainer", "model"))
    assert len({(model / "Format-Serving" / "model.json").read_bytes() for model in models}) == 1
    assert (output("Transform", "transform_graph") / "transform_fn").is_dir()
