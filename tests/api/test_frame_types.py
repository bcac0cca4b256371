"""Whatever kind of column `fit` takes, its model scores: in a frame, alone and as a dict."""

import uuid
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import fullcount

KINDS = np.random.default_rng(0).integers(0, 5, 300)
IDS = [uuid.UUID(int=77**19 * kind) for kind in range(4)]


def column(values, dtype=object):
    """The last kind of row has no value."""
    by_kind = [*values, None]
    return pd.Series([by_kind[kind] for kind in KINDS], dtype=dtype)


COLUMNS = {
    "uuids": column(IDS),
    "fractions": column(Fraction(kind, 7) for kind in range(1, 5)),
    "mixed categories": column([1, "a", 2.5, "b"], "category"),
    "sparse": column([0.0, 0.0, 1.0, 2.0], pd.SparseDtype(float, 0.0)),
    "pairs": column([kind, 1] for kind in range(4)),
    "vectors": column(np.full(3, kind, np.float32) for kind in range(4)),
    "pairs of words": column([word, "x"] for word in "abcd"),
    "sets": column({word} for word in "abcd"),
    "periods": column(pd.period_range("2020-01", periods=4, freq="Q"), "period[Q]"),
    "intervals": pd.cut(column(range(4), float), 4),
    "polars objects": pl.Series(column(IDS).tolist(), dtype=pl.Object),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_every_form_of_a_row_gets_one_score(name):
    is_polars = isinstance(COLUMNS[name], pl.Series)
    frame = (pl if is_polars else pd).DataFrame({"x": COLUMNS[name], "y": KINDS >= 2})
    model = fullcount.fit(frame, label="y", trees=5, split_by=None)
    expected = model(frame)["probability_1"].to_numpy()
    assert ((expected > 0.5) == (KINDS >= 2)).all()
    records = frame.to_dicts() if is_polars else frame.to_dict("records")
    assert [row["probability_1"] for row in model(records)] == pytest.approx(expected)
    for row in np.unique(KINDS, return_index=True)[1].tolist():
        assert model(frame[row : row + 1])["probability_1"].item() == expected[row]
        assert model([records[row]])[0]["probability_1"] == pytest.approx(expected[row])


def test_a_file_in_which_no_row_has_its_list_is_scored(tmp_path):
    model = fullcount.fit(
        pd.DataFrame({"x": COLUMNS["pairs"], "y": KINDS >= 2}), label="y", trees=5
    )
    (tmp_path / "new.jsonl").write_text('{"x": null}\n')
    fullcount.predict(model.folder, tmp_path / "new.jsonl", tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["prediction"].tolist() == [True]


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"x": pd.Series(["a\udc80"], dtype=object)}),
        pd.DataFrame({"x": [object()]}),
        pl.DataFrame({"x": pl.Series([object()], dtype=pl.Object)}),
        pl.DataFrame({"x": pl.Series([1], dtype=pl.Int128)}),
    ],
)
def test_a_column_that_cannot_be_read_is_named(frame):
    with pytest.raises(fullcount.InputError, match="column 'x' cannot be read"):
        fullcount.fit(frame, label="x")


@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
def test_durations_that_were_learned_from_tfrecord_are_scored_in_the_same_unit(unit):
    waits = pa.array(KINDS * 3600).cast(pa.duration("s")).cast(pa.duration(unit))
    rows = pa.table({"x": waits, "y": KINDS % 2})
    model = fullcount.fit(
        rows, label="y", trees=5, examples={"format": "tfrecord", "split_by": None}
    )
    assert model(rows)["prediction"].equals(rows["y"])


@pytest.mark.parametrize("encoding", ["category", {"category": {"hash": 999}}, "label_mean"])
@pytest.mark.parametrize("kind", [pa.float32(), pa.decimal128(9, 2)], ids=str)
def test_fractions_are_the_same_categories_in_any_type(kind, encoding):
    texts = pa.array([f"{number / 10}" for number in KINDS])
    numbers = (
        pa.array(map(Decimal, texts.to_pylist()), kind) if "dec" in str(kind) else texts.cast(kind)
    )
    rows = pa.table({"x": numbers, "y": KINDS % 2})
    model = fullcount.fit(rows, label="y", trees=5, features={"x": encoding}, split_by=None)
    assert model.metrics["accuracy"] == 1
    for form in numbers, texts, texts.cast(pa.float64()):
        assert model(pa.table({"x": form}))["prediction"].equals(rows["y"])
