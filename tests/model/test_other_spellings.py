"""New rows with another decimal mark, time zone, key or container than training's."""

import datetime as dt
import json
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fullcount import InputError, Predictor, predict
from fullcount.read_options import ReadOptions
from fullcount.server.limits import Limits
from fullcount.server.tensors import read_inference
from tests.features.support import run

AMOUNTS = [0.5, 2.125, 7.25, 1500.5, 2125.0, 3000.25] * 30
OTHER_MARKS = str.maketrans(".,", ",.")
UTC = dt.timezone.utc


def predictions(model, rows):
    return [row["prediction"] for row in Predictor(model)(rows)]


def of_file(model, path, text, **options):
    path.write_text(text)
    predict(model, path, path.with_name("scores.parquet"), options=ReadOptions(**options))
    return pq.read_table(path.with_name("scores.parquet"))["prediction"].to_pylist()


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def with_mark(mark, text):
    """`text` has a decimal point."""
    return text.translate(OTHER_MARKS) if mark == "," else text


def trained_on_amounts(folder, mark, pattern, **sections):
    lines = [f"{with_mark(mark, pattern.format(x))};{'big' if x > 99 else 'low'}" for x in AMOUNTS]
    return run(folder, "\n".join(["x;y", *lines]), **sections)["model"]


def scorers(model, folder, mark):
    """Each way to score numbers as text. They take them with a point, and write `mark`."""

    def rows(texts):
        return [{"x": with_mark(mark, text)} for text in texts]

    def csv(texts):
        return "x;z\n" + "".join(f"{row['x']};a\n" for row in rows(texts))

    return [
        lambda *texts: predictions(model, rows(texts)),
        lambda *texts: list(Predictor(model)(pd.DataFrame(rows(texts * 40))).prediction)[:2],
        lambda *texts: of_file(model, folder / "new.csv", csv(texts)),
        lambda *texts: of_file(model, folder / "new.jsonl", json_lines(rows(texts))),
    ]


@pytest.mark.parametrize("marks", [",.", ".,"])
@pytest.mark.parametrize("pattern", ["{}", "{} EUR"])
def test_three_decimals_in_training_tell_what_the_other_mark_means(tmp_path, marks, pattern):
    model = trained_on_amounts(tmp_path, marks[0], pattern)
    for score in scorers(model, tmp_path, marks[1]):
        assert score("2.125", "0.5") == ["low", "low"]
        if marks[1] == ".":
            assert score("2.125", "7") == ["low", "low"]
        else:
            with pytest.raises(InputError, match="decimals or thousands"):
                score("2.125", "7")
    for score in scorers(model, tmp_path, marks[0]):
        assert score("2.125", "7") == ["low", "low"]
        assert score("2,125", "1,500.5") == ["big", "big"]
    mixed = json_lines([{"x": 2.125}, {"x": "3000"}, {"x": "n/a"}])
    assert of_file(model, tmp_path / "new.jsonl", mixed)[:2] == ["low", "big"]


@pytest.mark.parametrize("marks", [",.", ".,"])
def test_thousands_marks_in_training_hold_unless_other_values_contradict_them(tmp_path, marks):
    model = trained_on_amounts(tmp_path, marks[0], "{:,.2f}")
    for score in scorers(model, tmp_path, marks[0]):
        assert score("2,125", "7") == ["big", "low"]
    for score in scorers(model, tmp_path, marks[1]):
        for texts in ("2.125", "0.5"), ("2,125", "1,500.5"):
            with pytest.raises(InputError, match=r"column 'x'.*`decimal`"):
                score(*texts)


@pytest.mark.parametrize("trained_on", [",", ".", "parquet", "sql"])
def test_where_training_does_not_tell_other_values_must(tmp_path, trained_on):
    mark, other = ",." if trained_on == "," else ".,"
    sql = {"input": {"derive": {"twice": "2 * x"}}} if trained_on == "sql" else {}
    if trained_on == "parquet":
        table = pa.table({"x": AMOUNTS, "y": ["big" if x > 99 else "low" for x in AMOUNTS]})
        model = run(tmp_path, table)["model"]
    else:
        model = trained_on_amounts(tmp_path, mark, "{:.2f}", **sql)
    for score in scorers(model, tmp_path, mark):
        assert score("2,125", "7.25") == ["big", "low"]
    for score in scorers(model, tmp_path, other):
        assert score("2.125", "7.25") == ["low", "low"]
    predictor, unclear = Predictor(model), {"x": f"2{other}125"}
    assert predictor([unclear, {"x": f"7{other}25"}])[0]["prediction"] == "low"
    with pytest.raises(InputError, match=r"column 'x'.*'2.125' could have decimals or thousands"):
        predictor([unclear])
    text = f"x;z\n2{other}125;a\n"
    assert of_file(model, tmp_path / "new.csv", text, decimal=other) == ["low"]
    assert of_file(model, tmp_path / "new.csv", text, decimal=mark) == ["big"]


def test_a_category_that_pandas_reads_as_missing_is_noted(tmp_path, caplog):
    text = "garage,y\n" + "None,low\nAttached,high\n" * 50
    (tmp_path / "new.csv").write_text(text)
    predictor = Predictor(
        run(tmp_path, pd.read_csv(tmp_path / "new.csv", na_filter=False))["model"]
    )
    predictor(pd.read_csv(tmp_path / "new.csv", na_filter=False))
    assert "are missing" not in caplog.text
    predictor(pd.read_csv(tmp_path / "new.csv", na_values="None"))
    assert "In 'garage', 50 of 100 values are missing (50%), against 0% in" in caplog.text


@pytest.mark.parametrize("ignored", [{}, {"T": "ignore"}])
def test_json_keys_that_were_apart_in_training_stay_apart(tmp_path, ignored):
    rows = [{"t": 5}, {"T": 5}] * 60
    labels = ["lower", "upper"] * 60
    text = json_lines(row | {"y": y} for row, y in zip(rows, labels, strict=True))
    model = run(tmp_path, text, features={"t": "number", "T": "number"} | ignored)["model"]
    assert of_file(model, tmp_path / "new.jsonl", json_lines(rows)) == labels
    assert of_file(model, tmp_path / "new.jsonl", json_lines(rows[1:2])) == ["upper"]
    with pytest.raises(InputError, match="lacks 't'"):
        predictions(model, rows[1:2])
    request = {"inputs": [{"name": "T", "shape": [1], "datatype": "FP64", "data": [5]}]}
    limits = Limits(body_bytes=1000, rows=1, seconds=1, reply_bytes=1000)
    with pytest.raises(InputError, match="lacks 't'"):
        read_inference(json.dumps(request).encode(), None, Predictor(model), limits)


@pytest.mark.parametrize("neighbour", [{"x": 1}, {"X": 2000, "x": 1}])
def test_each_json_row_may_spell_a_models_column_in_its_own_way(tmp_path, neighbour):
    model, rows = trained_on_amounts(tmp_path, ".", "{}"), [{"X": 2000}, neighbour, {"X": 1}]
    assert of_file(model, tmp_path / "new.jsonl", json_lines(rows)) == ["big", "low", "low"]


def instants(seed, year):
    seconds = np.random.default_rng(seed).integers(365 * 86_400, size=600)
    return [dt.datetime(year, 1, 1, tzinfo=UTC) + dt.timedelta(seconds=int(s)) for s in seconds]


@pytest.mark.parametrize(
    ("zone", "sections"),
    [
        ("America/New_York", {}),
        ("Europe/London", {}),
        ("Australia/Sydney", {"input": {"derive": {"h": "hour(t)"}}, "features": {"t": "ignore"}}),
        pytest.param("Europe/Berlin", {"transform": {"graph": True}}, marks=pytest.mark.tfx),
    ],
)
def test_a_time_in_utc_scores_as_on_the_clock_that_training_had(tmp_path, zone, sections):
    times = [time.astimezone(ZoneInfo(zone)) for time in instants(0, 2023)]
    data = pd.DataFrame({"t": [t.isoformat() for t in times], "y": [t.hour for t in times]})
    model, new = run(tmp_path, data, trainer={"trees": 30}, **sections)["model"], instants(1, 2024)
    expected = predictions(model, [{"t": t.astimezone(ZoneInfo(zone)).isoformat()} for t in new])
    assert len({round(hour) for hour in expected}) > 12
    in_utc = [f"{time:%Y-%m-%dT%H:%M:%S}Z" for time in new]
    assert predictions(model, [{"t": text} for text in in_utc]) == expected
    assert predictions(model, [{"t": time} for time in new]) == expected
    assert Predictor(model)(pa.table({"t": new}))["prediction"].to_pylist() == expected
    assert of_file(model, tmp_path / "new.csv", "\n".join(["t", *in_utc])) == expected


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_map_may_be_a_dict(tmp_path, is_nested):
    maps = [{"a": 1}, {"b": 1}, {"a": 9, "value": 1}, {"key": 9, "value": 9}, {}, None] * 30
    values = pa.struct([("n", pa.int64())]) if is_nested else pa.int64()
    if is_nested:
        maps = [each and {key: {"n": n} for key, n in each.items()} for each in maps]
    pairs = [each if each is None else list(each.items()) for each in maps]
    table = pa.table({"m": pa.array(pairs, pa.map_(pa.string(), values)), "y": [*range(6)] * 30})
    model = run(tmp_path, table, trainer={"task": "regression"})["model"]
    assert len(Predictor(model).inputs) == 2
    expected = Predictor(model)(table)["prediction"].to_pylist()
    assert len(set(expected)) >= 5
    for column in maps, pairs:
        for name in "m", "M":
            assert predictions(model, [{name: each} for each in column]) == expected
        assert list(Predictor(model)(pd.DataFrame({"m": column})).prediction) == expected


def test_a_field_named_value_is_no_map(tmp_path):
    table = pa.table({"price": [{"value": x} for x in AMOUNTS], "y": [x > 99 for x in AMOUNTS]})
    model = run(tmp_path, table)["model"]
    assert predictions(model, [{"price": {"value": 2000, "tax": 1}}]) == [True]
    with pytest.raises(InputError, match=r"lacks 'price\.value'"):
        predictions(model, [{"price": {"tax": 1}}])
