"""A Predictor on every kind of table, against the training run's own eval predictions."""

import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from fullcount import InputError, Predictor
from tests.features.support import rows, run

FEATURES = {
    "price": ["number", {"buckets": 5}],
    "visits": {"number": {"log": True, "fill": "median", "scale": True}},
    "shop": ["number", "label_mean"],
    "town": ["category", "label_mean"],
    "seen": "time",
    "remark": ["text", "word_score"],
    "tags": "list",
    "size.width": "number",
    "member": "number",
    "each": "number",
    "*": "ignore",
}


def table(count):
    random = np.random.default_rng(0)
    price, town = random.gamma(2, 20, count).round(2), random.zipf(1.5, count) % 40
    words = np.array(["good", "bad", "dear", "späť"])[random.integers(0, 4, (count, 3))]
    gaps = random.random((4, count)) < 0.1
    signal = price / 30 + town % 3 + (words[:, 0] == "bad") + random.normal(size=count)
    return pa.table(
        {
            "price": pa.array(price, mask=gaps[0]),
            "visits": pa.array(random.integers(1, 9, count), mask=gaps[1]),
            "shop": random.integers(0, 30, count),
            "town": pa.array(town.astype(str), mask=gaps[2]),
            "seen": pa.array(random.integers(0, 10**7, count) * 10**6, pa.timestamp("us"), gaps[3]),
            "remark": [" ".join(row_words) for row_words in words],
            "tags": [list(row_words[: at % 4]) for at, row_words in enumerate(words)],
            "size": [{"width": at % 7} for at in range(count)],
            "member": random.random(count) < 0.5,
            "y": np.array(["low", "mid", "high"])[np.digitize(signal, [2, 3])],
        }
    )


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    sections = {"input": {"derive": {"each": "price / visits"}}, "trainer": {"trees": 20}}
    return run(tmp_path_factory.mktemp("model"), table(1500), features=FEATURES, **sections)


@pytest.fixture(scope="module")
def predictor(summary):
    return Predictor(summary["model"])


@pytest.fixture(scope="module")
def held(summary):
    return rows(summary, split="eval").drop(["y", "each"]).combine_chunks()


@pytest.fixture(scope="module")
def expected(summary):
    return pd.read_parquet(summary["model_run"] / "eval_predictions.parquet").drop(columns="label")


KINDS = {
    "batch": (lambda t: t.to_batches()[0], pa.RecordBatch),
    "table": (lambda t: pa.concat_tables([t[:1], t[1:]]), pa.Table),
    "pandas": (lambda t: t.to_pandas(), pd.DataFrame),
    "nullable": (
        lambda t: t.to_pandas().convert_dtypes().astype({"town": "category"}),
        pd.DataFrame,
    ),
    "polars": (lambda t: pl.from_arrow(t).cast({"town": pl.Categorical}), pl.DataFrame),
    "dicts": (lambda t: t.to_pylist(), list),
    "records": (lambda t: t.to_pandas().to_dict("records"), list),
}


def as_frame(outputs):
    return outputs.to_pandas() if hasattr(outputs, "to_pandas") else pd.DataFrame(outputs)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [1, 7, None])
def test_each_kind_gets_the_eval_predictions_in_its_own_kind(
    predictor, held, expected, kind, count
):
    make, result = KINDS[kind]
    for _ in range(2):  # The second time, from the cache.
        outputs = predictor(make(held[:count]))
        assert type(outputs) is result
        pd.testing.assert_frame_equal(
            as_frame(outputs), expected[:count], check_dtype=False, check_exact=True
        )


def test_no_rows_give_no_predictions(predictor, held, expected):
    assert predictor([]) == []
    for empty in (held[:0], held.to_pandas()[:0], pl.from_arrow(held)[:0]):
        assert list(as_frame(predictor(empty))) == list(expected)


def test_pandas_keeps_its_index(predictor, held):
    frame = held.to_pandas().set_axis(
        pd.MultiIndex.from_arrays([[7] * len(held), held["shop"].to_numpy()])
    )
    assert predictor(frame).index.equals(frame.index)


def test_a_value_scores_alike_however_it_is_written(predictor, held):
    row = held.to_pylist()[0] | {"visits": 3, "price": 14.0, "town": "2", "member": True}
    row["seen"] = pd.Timestamp("1970-02-03 04:05:06")
    spellings = {
        "visits": ["3", 3.0, " 3.0", np.int8(3)],
        "price": ["14", 14, np.float32(14), "1.4e1"],
        "town": [2, 2.0, b"2"],
        "member": ["true", 1, "Yes"],
        "seen": ["1970-02-03T04:05:06Z", "1970-02-03 04:05:06+01:00", row["seen"].to_pydatetime()],
    }
    others = [row | {name: value} for name, values in spellings.items() for value in values]
    others.append(
        {k: v for k, v in row.items() if k != "size.width"} | {"size": {"width": row["size.width"]}}
    )
    (usual,) = predictor([row])
    assert predictor(others) == [predictor([other])[0] for other in others] == [usual] * len(others)
    assert predictor(pd.DataFrame(others[:-1] * 3)).to_dict("records") == [usual] * 3 * (
        len(others) - 1
    )
    gaps = [row | {"price": gap, "town": gap} for gap in (None, np.nan, pd.NA, "")]
    assert predictor(gaps) == predictor(gaps[:1]) * 4 != [usual] * 4


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("visits", value) for value in ("many", 1.5, [1, 2], {"a": 1}, 10**30, float("inf"))),
        *(("town", value) for value in (["a", "b"], {"a": 1}, "\ud800", object())),
        *(("seen", value) for value in ("soon", 12)),
        ("member", 2),
        ("price", "dear"),
    ],
)
def test_a_value_that_does_not_fit_is_named(predictor, held, name, value):
    records = held.to_pylist()
    records[1][name] = value
    for inputs in (records[1:2], records, pd.DataFrame(records, dtype=object)):
        with pytest.raises(InputError, match=f"column '{name}'"):
            predictor(inputs)


@pytest.mark.parametrize("kind", ["batch", "table", "pandas", "polars", "dicts"])
def test_an_absent_column_is_named(predictor, held, kind):
    with pytest.raises(InputError, match="lacks 'shop', which the model uses"):
        predictor(KINDS[kind][0](held.drop(["shop"])))


def test_other_mistakes_are_named(predictor, held):
    first, second = held[:2].to_pylist()
    del second["town"]
    twice = pd.concat([held.to_pandas(), held.to_pandas()["shop"]], axis=1)
    for inputs, fault in [
        ([first, second], "Row 1 lacks 'town'"),
        ([first, 3], "Row 1 is int"),
        (first, "not a dict"),
        (twice, "two columns named 'shop'"),
    ]:
        with pytest.raises(InputError, match=fault):
            predictor(inputs)


def test_threads_share_one_whose_memory_is_small(summary, held, expected, monkeypatch):
    monkeypatch.setattr("fullcount.model.row_encoder._CACHE_BYTES", 50_000)
    predictor, records = Predictor(summary["model"]), held[:200].to_pylist()
    with ThreadPoolExecutor(8) as pool:
        outputs = [
            row
            for part in pool.map(lambda at: predictor(records[at : at + 2]), range(0, 200, 2))
            for row in part
        ]
    assert outputs == expected[:200].to_dict("records")
    assert all(0 < group.capacity >= len(group.cache) for group in predictor._encoder._groups)


def test_its_pickle_needs_no_folder_and_scoring_no_tensorflow(summary, held, expected, tmp_path):
    stored = pickle.dumps((Predictor(shutil.copytree(summary["model"], tmp_path / "m")), held))
    shutil.rmtree(tmp_path / "m")
    script = (
        "import pickle, sys; predictor, rows = pickle.load(sys.stdin.buffer);"
        "pickle.dump((predictor(rows), list(sys.modules)), sys.stdout.buffer)"
    )
    done = subprocess.run([sys.executable, "-c", script], input=stored, capture_output=True)
    outputs, modules = pickle.loads(done.stdout)
    assert outputs.to_pandas().equals(expected)
    heavy = {"tensorflow", "tensorflow_metadata", "tfx", "apache_beam", "ml_metadata", "xgboost"}
    assert not heavy & set(modules)


def test_a_table_in_the_plan_is_never_unpickled(summary, tmp_path):
    from fullcount.storage.digests import file_digest

    plan = shutil.copytree(summary["model"], tmp_path / "m") / "Format-Serving/plan"
    path = next(plan.glob("tables/*.npy"))
    before = file_digest(str(path))
    np.save(path, np.array([print], object), allow_pickle=True)
    listed = (plan / "plan.json").read_text().replace(before, file_digest(str(path)))
    (plan / "plan.json").write_text(listed)
    with pytest.raises(InputError, match="damaged"):
        Predictor(tmp_path / "m")
