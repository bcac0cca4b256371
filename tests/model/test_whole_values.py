"""Values reach the model whole, and a row scores the same whatever stands beside it."""

import csv
import datetime as dt
import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xgboost

from fullcount import InputError, Predictor, predict
from fullcount.read_options import ReadOptions
from tests.compatibility.surface import printed

ROWS = 600
NOISE = np.random.default_rng(0).random(ROWS)
FILLED = """
import tensorflow as tf, tensorflow_transform as tft

def filled(column):
    return tf.sparse.to_dense(tf.sparse.reset_shape(column, [column.dense_shape[0], 1]))[:, 0]

def preprocessing_fn(inputs):
"""


def train(folder, data, module=None, format="parquet", features=None, **trainer):
    """Gives the run's summary, with the model's folder under `model`."""
    if isinstance(data, str):
        (folder / "data").write_text(data)
    elif isinstance(data, pd.DataFrame):
        data.to_parquet(folder / "data")
    else:
        pq.write_table(pa.table(data), folder / "data", version="2.6")
    config = {"name": "t", "input": {"path": "data"}, "transform": {"statistics": False}}
    config["examples"] = {"format": format}
    if features:
        config["features"] = features
    if module:
        (folder / "module.py").write_text(FILLED + module)
        config["transform"]["module_file"] = "module.py"
    config["trainer"] = {"label": "y", "trees": 30, **trainer}
    (folder / "t.yaml").write_text(json.dumps(config))
    summary = json.loads(printed("run", folder / "t.yaml", "--json"))
    return summary | summary["components"]["Trainer"]["artifacts"]


def scored(model, text, folder, **settings):
    (folder / "new.csv").write_text(text)
    predict(model, folder / "new.csv", folder / "scores.csv", **settings)
    with (folder / "scores.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def features(summary):
    signature = Path(summary["model"], "Format-Serving", "signature.json")
    return [feature["name"] for feature in json.loads(signature.read_text())["features"]]


@pytest.mark.parametrize("kind", [pa.uint64(), pa.decimal128(38)])
def test_codes_beyond_64_bits_stay_apart_and_amounts_stay_numbers(tmp_path, kind):
    random = np.random.default_rng(0)
    places, sizes = random.integers(8, size=ROWS), random.random(ROWS)
    codes, amounts = [2**63 + int(at) for at in places], [int(size * 2**64) for size in sizes]
    labels = (places % 2 == 1) & (abs(sizes - 0.5) > 0.25)
    columns = {"code": pa.array(codes, kind), "amount": pa.array(amounts, kind)}
    summary = train(tmp_path, columns | {"y": labels})
    predictor = Predictor(summary["model"])
    rows = [{"code": 2**63 + at, "amount": amount} for at in (2, 3) for amount in (2**63, 10**5)]
    expected, table = (
        [False, False, False, True],
        pa.Table.from_pylist(rows, pa.table(columns).schema),
    )
    assert [predictor([row])[0]["prediction"] for row in rows] == expected
    assert predictor(table)["prediction"].to_pylist() == expected
    text = "code,amount\n" + "".join("{code},{amount}\n".format(**row) for row in rows)
    scores = scored(summary["model"], text, tmp_path)
    assert [row["prediction"] == "true" for row in scores] == expected


def test_a_column_that_was_whole_in_training_may_have_a_fraction(tmp_path):
    prices = np.arange(ROWS) % 50
    features = {"price": ["number", "label_mean"]}
    model = train(tmp_path, {"price": prices, "y": 2 * prices}, features=features)["model"]
    predictor = Predictor(model)

    def predicted(prices):
        return [row["prediction"] for row in predictor([{"price": price} for price in prices])]

    expected = predicted([7]) + predicted([30.5]) + predicted([None])
    assert predicted([7, 30.5, None]) == predicted(["7", "30.5", ""]) == expected
    assert expected[0] == pytest.approx(14, abs=1) and 35 < expected[1] < 65
    table = pa.table({"price": [7, 30.5, None], "y": [14, 61.25, 3]})
    assert predictor(table)["prediction"].to_pylist() == expected
    rows = scored(model, "price,x\n7,\n30.5,\n,1\n", tmp_path)
    assert [float(row["prediction"]) for row in rows] == pytest.approx(expected)
    pq.write_table(table, tmp_path / "new.parquet")
    judged = json.loads(
        printed("evaluate", tmp_path / "t.yaml", tmp_path / "new.parquet", "--json")
    )
    assert judged["metrics"]["mae"] == pytest.approx(
        np.abs(expected - table["y"].to_numpy()).mean()
    )


def test_a_duration_in_text_is_an_amount_to_predict(tmp_path):
    rows = pd.DataFrame({"x": NOISE, "y": pd.to_timedelta((NOISE * 50).round(), "min")})
    summary = train(tmp_path, rows.to_csv(index=False))
    predicted = Predictor(summary["model"])(rows)["prediction"]
    assert np.abs(pd.to_timedelta(predicted, "us") - rows["y"]).max() < pd.Timedelta("3min")
    judged = json.loads(printed("evaluate", tmp_path / "t.yaml", tmp_path / "data", "--json"))
    assert judged["rows"] == ROWS and judged["metrics"]["r2"] > 0.99


def test_booleans_may_come_back_as_pandas_writes_them_with_gaps(tmp_path):
    rows = pd.DataFrame({"flag": NOISE > 0.5, "y": 5.5 * (NOISE > 0.5)})
    model = train(tmp_path, rows.to_csv(index=False))["model"]
    words, numbers = (
        scored(model, f"flag\n{pair}\n", tmp_path) for pair in ("True\nFalse", "1.0\n0.0")
    )
    assert words == numbers


def test_each_awkward_type_can_decide_the_label(tmp_path):
    """The label is the one column that is not in its usual state."""
    states = {
        "hash": (pa.uint64(), 2**63, 2**64 - 1),
        "serial": (pa.decimal128(38), Decimal(5), Decimal(10**30)),
        "wait": (pa.duration("ms"), dt.timedelta(1), dt.timedelta(2)),
        "note": (pa.string(), "a\r\nb", "a\rb"),
        "counts": (pa.list_(pa.int32()), [None, 3, None], [None, None, 3]),
        "words": (pa.list_(pa.string()), ["a\nb", None], [None, "a\rb"]),
        "vector": (pa.list_(pa.float32()), [1, 2], None),
    }
    labels = np.random.default_rng(0).choice(list(states), ROWS).tolist()
    columns = {
        name: pa.array([odd if label == name else usual for label in labels], kind)
        for name, (kind, usual, odd) in states.items()
    }
    summary = train(tmp_path, columns | {"y": labels})
    importances = json.loads(Path(summary["model"], "Format-Serving/metrics.json").read_text())
    assert {name for name, gain in importances["column_importances"].items() if gain} == set(states)
    assert Predictor(summary["model"])(pa.RecordBatch.from_pydict(columns))[0].to_pylist() == labels


@pytest.mark.parametrize(
    ("labels", "module"),
    [
        ([Decimal("16777216.25"), Decimal("16777216.75")], None),
        *(
            pytest.param(
                labels, f'    return {{"x": inputs["x"], "y": {y}}}', marks=pytest.mark.tfx
            )
            for labels, y in [
                ([2.0**40, 2.0**40 + 1], 'tf.reshape(inputs["y"], [-1])'),
                ([2**40, 2**40 + 1], 'tf.cast(inputs["y"], tf.float32)'),
                ([2.0**40, 2.0**40 + 1], 'tf.cast(inputs["y"], tf.int64)'),
            ]
        ),
    ],
)
def test_classes_that_float32_would_merge_stay_apart(tmp_path, labels, module):
    data = {"x": NOISE, "y": [labels[x > 0.5] for x in NOISE.tolist()]}
    model = train(tmp_path, data, module, task="classification")["model"]
    predicted = Predictor(model)(pa.record_batch([[0.1, 0.9]], ["x"]))
    assert predicted["prediction"].to_pylist() == labels


@pytest.mark.parametrize(
    ("module", "format"),
    [pytest.param("    return inputs", "parquet", marks=pytest.mark.tfx), (None, "tfrecord")],
)
def test_nulls_keep_their_places_for_a_module_and_in_records(tmp_path, module, format):
    pairs = [[None, 7], [7, None]]
    model = train(tmp_path, {"pair": pairs * 200, "y": [0, 1] * 200}, module, format)["model"]
    assert Predictor(model)(pa.record_batch([pairs], ["pair"]))[0].to_pylist() == [0, 1]


def test_an_amount_far_from_zero_is_learned_as_well_as_one_near_it(tmp_path):
    results = []
    for base in (0, -3e12):
        (tmp_path / str(base)).mkdir()
        summary = train(tmp_path / str(base), {"x": NOISE, "y": base + 10 * NOISE})
        predicted = Predictor(summary["model"])(pa.record_batch([NOISE], ["x"]))["prediction"]
        evaluated = pd.read_parquet(Path(summary["model_run"], "eval_predictions.parquet"))
        assert set(evaluated.label) <= set(base + 10 * NOISE)
        alone = xgboost.Booster(model_file=f"{summary['model']}/Format-Serving/model.json")
        assert alone.inplace_predict(NOISE[:, None]) == pytest.approx(
            predicted.to_numpy(), rel=1e-6
        )
        results += [
            summary["metrics"]["rmse"],
            np.abs(predicted.to_numpy() - base - 10 * NOISE).mean(),
        ]
    assert max(results) < 0.05


def test_one_instant_in_several_spellings_is_one_category(tmp_path):
    spelled = {
        "a": ["2024-03-01T08:00:00Z", "2024-03-01 08:00+00:00"],
        "b": ["2024-03-01T09:00:00Z"] * 2,
    }
    lines = [f"{spelled[y][row % 2]},{y}\n" for row, y in enumerate("aabb" * 100)]
    summary = train(tmp_path, "at,y\n" + "".join(lines), features={"at": "category"})
    (feature,) = Predictor(summary["model"]).model.feature_set.features
    assert feature.categories == 2 + 1  # And one for unseen values.
    rows = scored(summary["model"], "at\n2024-03-01T03:00:00-05:00\n1.3.2024 9:00\n", tmp_path)
    assert [row["prediction"] for row in rows] == ["a", "b"]


@pytest.mark.tfx
def test_a_module_sees_text_as_written_and_other_formats_in_that_spelling(tmp_path):
    module = """
    hour = tf.strings.to_number(tf.strings.substr(inputs["at"], 11, 2))
    return {"hour": hour, "vip": tf.cast(inputs["vip"] == "TRUE", tf.int64), "y": inputs["y"]}"""
    cases = [(hour, vip) for hour in (9, 21) for vip in (True, False)]
    lines = [f"13/02/2024 {hour:02}:00,{str(vip).upper()},c{hour}{vip}\n" for hour, vip in cases]
    model = train(tmp_path, "at,vip,y\n" + "".join(lines * 100), module)["model"]
    rows = [{"at": dt.datetime(2024, 2, 1, hour), "vip": vip} for hour, vip in cases]
    predicted = Predictor(model)(pa.RecordBatch.from_pylist(rows))["prediction"]
    assert predicted.to_pylist() == [f"c{hour}{vip}" for hour, vip in cases]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """From a German file with an index, where `null` is missing and `NA` is a country."""
    cases = {"1.500;NA": "big", "1,5;NA": "small", "null;NA": "unknown", "1,5;null": "=nowhere()"}
    lines = [f"{row};{cells};{y}\n" for row, (cells, y) in enumerate([*cases.items()] * 100)]
    summary = train(tmp_path_factory.mktemp("german"), ";price;land;y\n" + "".join(lines))
    assert features(summary) == ["land", "price"]
    return summary["model"]


def test_a_row_scores_alone_as_it_does_among_others(model, tmp_path):
    lines = ["1.500,NA", "NA,NA", '"1,500",null', '"1,5",']
    together = scored(model, "\n".join(["price,land", *lines]), tmp_path, raw_cells=True)
    assert [row["prediction"] for row in together] == ["big", "unknown", "=nowhere()", "=nowhere()"]
    for line, expected in zip(lines, together, strict=True):
        assert scored(model, f"price,land\n{line}", tmp_path, raw_cells=True) == [expected]


def test_another_decimal_mark_is_read_unless_a_number_could_be_misread(model, tmp_path):
    assert scored(model, "price,land\n1.5,NA\n", tmp_path)[0]["prediction"] == "small"
    with pytest.raises(InputError, match=r"column 'price': its decimal mark.*Set `decimal`"):
        scored(model, "price,land\n1.5,NA\n1.500,NA\n", tmp_path)
    rows = scored(
        model, "price,land\n1.5,NA\n1.500,NA\n", tmp_path, options=ReadOptions(decimal=".")
    )
    assert [row["prediction"] for row in rows] == ["small", "small"]


def test_a_number_is_not_read_as_text_because_another_row_holds_text(model, tmp_path):
    (tmp_path / "in").mkdir()
    for name, price in ("a", 1.125), ("b", "1.500"):
        pq.write_table(pa.table({"price": [price], "land": ["NA"]}), tmp_path / "in" / name)
    predict(model, tmp_path / "in", tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet").prediction.tolist() == ["small", "big"]
    (tmp_path / "a.jsonl").write_text('{"price": 1.125, "land": "NA"}\n{"price": "null"}\n')
    with pytest.raises(InputError, match=r"'1\.125' is not a number.*`decimal`"):
        predict(model, tmp_path / "a.jsonl", tmp_path / "out.parquet")


def test_kept_cells_are_copied_and_formulas_stay_text(model, tmp_path):
    cells = ["NA", "null", "1e3", " 7", "0.50", "-5", "+cmd|x", "-A1!B", "@a\n(", "=", "a=1"]
    text = "price,land,=note,id\n" + "".join(f'1.500,null,"{c}",{n}\n' for n, c in enumerate(cells))
    keep = ["=note", "price", "land", "id"]
    raw = scored(model, text, tmp_path, keep=keep, raw_cells=True)
    assert [row["=note"] for row in raw] == cells
    assert (raw[0]["price"], raw[0]["land"]) == ("1.500", "null")
    safe = [row["'=note"] for row in scored(model, text, tmp_path, keep=keep)]
    assert safe == [*cells[:6], *(f"'{cell}" for cell in cells[6:10]), "a=1"]
    assert scored(model, 'price,land\n"1,5",\n', tmp_path)[0]["prediction"] == "'=nowhere()"
    (tmp_path / "new.csv").write_text(text)
    predict(model, tmp_path / "new.csv", tmp_path / "typed.parquet", keep=keep)
    assert pq.read_schema(tmp_path / "typed.parquet").types[:4] == [pa.string()] * 3 + [pa.int64()]


def test_typed_columns_are_kept_in_csv(model, tmp_path):
    kept = {"wait": [dt.timedelta(hours=26)], "cost": [Decimal("1.10")], "blob": [b"=1"]}
    kept["at"] = pa.array([0], pa.timestamp("ms", "Asia/Tokyo"))
    pq.write_table(pa.table({"price": [1.5], "land": ["NA"], **kept}), tmp_path / "in")
    predict(model, tmp_path / "in", tmp_path / "out.csv", keep=list(kept))
    cells = pd.read_csv(tmp_path / "out.csv", dtype=str).iloc[0, :4].tolist()
    assert cells == ["1 days 02:00:00", "1.10", "'=1", "1970-01-01 00:00:00.000Z"]


def test_a_partition_that_the_path_spells_out_is_still_the_models_column(model, tmp_path):
    (tmp_path / "land=NA").mkdir()
    (tmp_path / "land=NA" / "a.csv").write_text('price\n"1,5"\n')
    predict(model, tmp_path / "land=NA" / "a.csv", tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet").prediction.tolist() == ["small"]


def test_a_named_index_is_a_feature_and_a_weight_is_not(tmp_path, capfd):
    frame = pd.DataFrame({"x": NOISE, "w": 1.0, "y": NOISE > 0.5}, pd.Index(NOISE * 2, name="key"))
    assert features(train(tmp_path, frame, weight="w")) == ["key", "x"]
    assert "'w' weighs the rows, and so is not a feature" in capfd.readouterr().err


FILTERS = {
    "by the label": "{k: tf.boolean_mask(v, low) for k, v in outputs.items()}",
    "by gathering": "{k: tf.gather(v, tf.where(low)[:, 0]) for k, v in outputs.items()}",
    "twice": "{k: v[use][low[use]] for k, v in outputs.items()}",
}


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.tfx
def test_a_filtering_module_keeps_the_label_guard_and_scores_every_row(tmp_path, name):
    module = f"""
    outputs = {{"x": inputs["x"][:, 0], "y": filled(inputs["y"])}}
    use, low = inputs["use"][:, 0] > 0, outputs["y"] < 1000
    return {FILTERS[name]}"""
    y = [
        None if row % 3 == 0 else 5000.0 if row % 3 == 1 else 0.1 + x for row, x in enumerate(NOISE)
    ]
    use = (np.arange(ROWS) % 2 if name == "twice" else np.ones(ROWS, int)).tolist()
    summary = train(tmp_path, {"x": NOISE, "use": use, "y": y}, module)
    counts = summary["components"]["Trainer"]
    assert counts["rows_out"] == counts["rows_dropped"]["missing_label"] == sum(use) // 3
    evaluated = pd.read_parquet(Path(summary["model_run"], "eval_predictions.parquet"))
    assert set(evaluated.label) <= set(y)
    rows = scored(summary["model"], "x\n0.2\n0.8\n", tmp_path)
    assert [float(row["prediction"]) for row in rows] == pytest.approx([0.3, 0.9], abs=0.05)


@pytest.mark.tfx
def test_a_filter_that_scoring_cannot_skip_is_refused_at_training(tmp_path, capfd):
    module = "    return {name: column[::2] for name, column in inputs.items()}"
    with pytest.raises(AssertionError):
        train(tmp_path, {"x": NOISE, "y": (NOISE > 0.5).astype(int)}, module)
    assert "in a way that scoring cannot skip" in capfd.readouterr().err
