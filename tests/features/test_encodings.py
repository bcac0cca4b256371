"""Each encoding against pandas, scikit-learn or tf.Transform."""

import datetime as dt
import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import CountVectorizer

from fullcount.engine.kernels.farmhash import fingerprints
from fullcount.features import encodings, fitting
from fullcount.features.plan import Plan
from fullcount.pipeline.steps import plan_transform
from fullcount.statistics import merge
from tests.features.support import (
    MATERIALIZED,
    configure,
    features,
    frame,
    line_of,
    refusal,
    rows,
    run,
)

ROWS = 900
RANDOM = np.random.default_rng(0)
WORDS = ["late", "Late!", "café", "ÉTÉ", "on", "time", "x9", "gate"]
TABLE = pd.DataFrame(
    {
        "n": pd.array(
            np.where(RANDOM.random(ROWS) < 0.2, None, RANDOM.integers(-5, 60, ROWS)), "Int64"
        ),
        "x": RANDOM.normal(50, 900, ROWS),
        "town": [f"t{number}" if number < 90 else None for number in RANDOM.zipf(1.3, ROWS)],
        "zip": RANDOM.integers(5, 15, ROWS),
        "at": pd.Timestamp("2023-12-20") + pd.to_timedelta(RANDOM.integers(0, 10**7, ROWS), "s"),
        "note": [" ".join(RANDOM.choice(WORDS, number)) for number in RANDOM.integers(0, 9, ROWS)],
        "y": RANDOM.integers(0, 2, ROWS),
    }
)
FEATURES = {
    "n": ["number", {"fill": "median"}, {"fill": -1, "buckets": 4}, {"buckets": 7}],
    "x": [{"scale": "standard"}, {"number": {"log": True, "scale": "range"}}, {"buckets": 100}],
    "town": [{"category": {"min_count": 2, "top": 30}}, {"min_count": 1}, {"hash": 11}],
    "zip": "category",
    "at": {"time": ["elapsed", "year", "month", "day", "day_of_year", "weekday", "hour", "minute"]},
    "note": {"text": {"top": 5}},
}


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    return run(tmp_path_factory.mktemp("all"), TABLE, features=FEATURES, **MATERIALIZED)


@pytest.fixture(scope="module")
def tables(summary):
    """The raw train rows, and the eval rows before and after."""
    return (
        frame(summary),
        frame(summary, split="eval"),
        frame(summary, "transformed_examples", "eval"),
    )


def test_numbers_are_fitted_on_the_train_split_alone(tables):
    train, raw, encoded = tables
    logs = [np.sign(split.x) * np.log1p(split.x.abs()) for split in (train, raw)]
    expected = {
        "n": raw.n,
        "n_filled": raw.n.fillna(train.n.quantile(0.5, "higher")),
        "x": (raw.x - train.x.mean()) / train.x.std(ddof=0),
        "x_log": (logs[1] - logs[0].min()) / (logs[0].max() - logs[0].min()),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(encoded[name], values, rtol=1e-6, err_msg=name)
    assert ((encoded.n_bucketized_ == -1) == raw.n.isna()).all()


def test_times_become_their_calendar_parts(tables):
    train, raw, encoded = tables
    at = pd.to_datetime(raw["at"])
    elapsed = (at - pd.to_datetime(train["at"]).min()) / pd.Timedelta(days=1)
    np.testing.assert_allclose(encoded.at_elapsed, elapsed, rtol=1e-6)
    for part in ("year", "month", "day", "day_of_year", "hour", "minute"):
        assert list(encoded[f"at_{part}"]) == list(getattr(at.dt, part))
    assert list(encoded.at_weekday) == list(at.dt.weekday + 1)


@given(st.datetimes())
def test_the_calendar_is_pythons(moment):
    ticks = (moment - dt.datetime(1970, 1, 1)) // dt.timedelta(microseconds=1)
    parts = {name: part.item() for name, part in encodings.parts_of(np.array([ticks])).items()}
    expected = {name: getattr(moment, name) for name in ("year", "month", "day", "hour", "minute")}
    assert parts == expected | {
        "weekday": moment.isoweekday(),
        "day_of_year": moment.timetuple().tm_yday,
    }


def test_text_counts_its_commonest_words(summary, tables):
    train, raw, encoded = tables
    analyse = CountVectorizer(token_pattern=r"\w+|!").build_analyzer()
    counts = Counter(word for note in train.note.dropna() for word in set(analyse(note)))
    top = sorted(counts, key=lambda word: (counts[word], word.encode()), reverse=True)[:5]
    counter = CountVectorizer(token_pattern=r"\w+|!", vocabulary=top)
    assert list(encoded.note_counts) == counter.transform(raw.note.fillna("")).toarray().tolist()
    assert list(encoded.note_length) == [len(analyse(note)) for note in raw.note.fillna("")]


@pytest.mark.tfx
def test_vocabularies_buckets_and_hashes_are_tf_transforms(summary, tables, tmp_path):
    import tensorflow_transform as tft

    from tests.tensorflow import support

    def function(inputs):
        return {
            "n_bucketized": tft.bucketize(inputs["n"], 4, epsilon=1e-5),
            "x_bucketized": tft.bucketize(inputs["x"], 100, epsilon=1e-5),
            "town": tft.compute_and_apply_vocabulary(
                inputs["town"], top_k=30, frequency_threshold=2, num_oov_buckets=1
            ),
            "town_id": tft.compute_and_apply_vocabulary(inputs["town"], num_oov_buckets=1),
            "town_hashed": tft.hash_strings(inputs["town"], 11),
            "zip": tft.compute_and_apply_vocabulary(inputs["zip"]),
        }

    def records(raw):
        filled = raw[["n", "x", "town", "zip"]].fillna({"n": -1, "town": ""}).astype({"n": int})
        return [[row | {"town": row["town"].encode()} for row in filled.to_dict("records")]]

    train, raw, encoded = tables
    splits = {"train": records(train), "eval": records(raw)}
    examples = support.write_examples(tmp_path / "examples", splits, "tfrecord")
    kinds = {"n": "INT", "x": "FLOAT", "town": "BYTES", "zip": "INT"}
    schema = support.schema_of("".join(support.feature(*entry, []) for entry in kinds.items()))
    stock = support.read_split(support.run_stock(tmp_path / "stock", examples, schema, function))
    stock = pd.DataFrame({name: np.ravel(values) for name, values in stock.items()})
    stock.loc[raw.town.isna(), ["town", "town_id", "town_hashed"]] = -1
    pd.testing.assert_frame_equal(encoded[stock.columns], stock)


@pytest.mark.tfx
def test_fingerprints_are_tensorflows_at_every_length():
    import tensorflow as tf

    texts = [RANDOM.bytes(length) for length in range(300)]
    expected = tf.strings.to_hash_bucket_fast(texts, 2**63 - 1).numpy()
    assert (fingerprints(pa.array(texts)) % np.uint64(2**63 - 1)).tolist() == expected.tolist()


def test_lists_are_counted_summarised_or_kept_in_place(tmp_path):
    tags, sizes = [["a", "b", "a"], [], None, ["b", None]], [[1, 5, None], [], None, [2]]
    pairs = [[1.0, None], None, [3.0, 4.0], [5.0, 6.0]]
    table = pa.table({"tags": tags * 30, "sizes": sizes * 30, "pair": pairs * 30, "y": range(120)})
    encoded = frame(
        run(tmp_path, table, splits={"train": 1, "eval": 1}, **MATERIALIZED), "transformed_examples"
    )
    first = encoded.assign(y=encoded.y % 4).drop_duplicates("y").set_index("y").sort_index()
    assert sorted(first.tags_counts[0]) == [1, 2]
    assert list(first.tags_length) == [3, 0, 0, 1]
    parts = first[["sizes_length", "sizes_min", "sizes_mean", "sizes_max"]].fillna(-1)
    assert parts.to_numpy().tolist() == [
        [2, 1, 3, 5],
        [0, -1, -1, -1],
        [0, -1, -1, -1],
        [1, 2, 2, 2],
    ]
    assert np.nan_to_num(list(first.pair), nan=-1).tolist() == [[1, -1], [-1, -1], [3, 4], [5, 6]]


def test_auto_tells_numbers_categories_times_and_text_apart(tmp_path):
    assert features(run(tmp_path, TABLE)) == [
        *("at_day", "at_day_of_year", "at_elapsed", "at_hour", "at_month", "at_weekday"),
        *("n", "note", "note_counts", "note_length", "town", "x", "zip"),
    ]


def test_without_the_tfx_extra_the_default_is_a_plan_and_no_graph(tmp_path, monkeypatch):
    def with_defaults(settings, execution):
        plan_transform.transform_by_plan(replace(settings, features=None, graph=None), execution)

    table = TABLE.drop(columns="at")  # Times are spelled out wherever a graph may be written.
    auto = run(tmp_path / "auto", table)
    monkeypatch.setattr(plan_transform, "has_extra", lambda extra: False)
    monkeypatch.setattr("fullcount.pipeline.steps.transform.transform_by_plan", with_defaults)
    default = run(tmp_path / "default", table, features={"*": "ignore", "x": "number"})
    assert plan_files(default) == plan_files(auto)
    assert not (default["transform_graph"] / "transform_fn").exists()


def test_a_stored_plan_may_keep_lists_and_count_a_durations_own_unit(tmp_path):
    columns = {
        "wait": {"type": "int", "is_list": False, "reading": {"type": "duration", "unit": "ms"}},
        "ids": {"type": "int", "is_list": True, "reading": {"type": "int"}},
    }
    stored = [
        {"kind": "number", "column": "wait", "name": "wait", "in_seconds": False},
        {"kind": "kept", "column": "ids", "name": "ids", "dtype": "int64"},
    ]
    plan = {"version": 1, "derivation": None, "digests": {}, "columns": columns}
    (tmp_path / "plan.json").write_text(json.dumps(plan | {"encodings": stored}))
    batch = pa.RecordBatch.from_pydict({"wait": pa.array([1500], pa.duration("ms")), "ids": [[7]]})
    assert Plan.load(tmp_path).apply(batch).to_pydict() == {"ids": [[7]], "wait": [1500.0]}


def counted_again(summary):
    manifest = json.loads((summary["transform_graph"] / "_fullcount.json").read_text())
    return manifest["details"]["counted_again"]


def plan_files(summary):
    files = (summary["transform_graph"] / "plan").rglob("*")
    return {path.name: path.read_bytes() for path in files if path.is_file()}


def test_counting_again_gives_the_plan_that_the_statistics_do(summary, tmp_path, monkeypatch):
    assert counted_again(summary) == ["at", "note", "town", "zip"]  # Single rows are not saved.
    monkeypatch.setattr(fitting.PlanFitter, "_has_table", lambda self, encoding: False)
    again = run(tmp_path, TABLE, features=FEATURES)
    assert counted_again(again) == sorted(FEATURES)
    assert plan_files(again) == plan_files(summary)


def test_a_vocabulary_is_exact_where_the_statistics_were_not(summary, tmp_path, monkeypatch):
    monkeypatch.setattr(merge, "table_limit", lambda memory: 300)
    thinned = run(tmp_path, TABLE, features={"town": FEATURES["town"], "*": "ignore"})
    assert counted_again(thinned) == ["town"]
    assert plan_files(thinned)["town_id"] == plan_files(summary)["town_id"]


@pytest.mark.parametrize("flags", [["--workers=1"], ["--workers=3", "--mode=processes"]])
def test_workers_and_mode_change_nothing(summary, tmp_path, never_inline, flags):
    other = run(tmp_path, TABLE, *flags, features=FEATURES)
    assert plan_files(other) == plan_files(summary)
    assert other["metrics"] == summary["metrics"]


def test_vocabularies_beyond_the_budget_are_refused(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(fitting, "_LOOKUP_SHARE", 1e-9)
    config = configure(tmp_path, TABLE, features={"town": "category"})
    assert "The largest is that of 'town'. Give it `min_count`" in refusal(capfd, "run", config)


def test_a_name_beats_a_pattern_and_a_longer_pattern_a_shorter(tmp_path):
    table = pd.DataFrame(dict.fromkeys(("a1", "a2", "b", "c[0]", "w"), TABLE.x))
    asked = {"*": "ignore", "a*": "number", "a2": "ignore", "c[0]": "number"}
    summary = run(tmp_path, table.assign(y=TABLE.y, w=1.5), features=asked, trainer={"weight": "w"})
    assert features(summary) == ["a1", "c[0]"]


def test_an_output_never_takes_another_columns_name(tmp_path):
    table = TABLE[["at", "y"]].assign(at_hour=TABLE.x)
    summary = run(
        tmp_path, table, features={"at": {"time": ["hour"]}}, trainer={"trees": 1}, **MATERIALIZED
    )
    assert features(summary) == ["at__hour", "at_hour"]
    assert rows(summary, "transformed_examples")["at_hour"].to_pylist() == pytest.approx(
        rows(summary)["at_hour"].to_pylist()
    )


def test_the_trainer_leaves_out_all_that_a_column_became(tmp_path):
    summary = run(tmp_path, TABLE[["at", "x", "y"]], trainer={"exclude": ["at"]})
    assert features(summary) == ["x"]


@pytest.mark.parametrize("command", ["check", "run"])
@pytest.mark.parametrize(
    ("name", "encoding", "message"),
    [
        ("twon", "category", "no column 'twon'. Did you mean 'town'?"),
        ("q*", "number", "no column matches 'q*'"),
        ("town", "categroy", "no encoding 'categroy'. Did you mean 'category'?"),
        ("town", {"category": {"mincount": 2}}, "no option 'mincount'"),
        ("town", {"hash": 9, "top": 3}, "with hash, top would change nothing"),
        ("town", {"top": 3, "log": True}, "are not one encoding"),
        ("town", ["ignore", "category"], "cannot stand beside"),
        ("town", None, "name an encoding"),
        ("town", "list", "holds one value a row"),
        ("x", {"buckets": 1}, "buckets must be a whole number from 2 to 10,000"),
        ("x", {"fill": [1]}, "fill must be a number, mean or median"),
        ("x", "time", "not times"),
        ("x", "text", "holds numbers"),
        ("at", "number", "holds times"),
        ("y", "number", "is the label"),
    ],
)
def test_a_mistake_is_refused_with_its_line(tmp_path, capfd, command, name, encoding, message):
    config = configure(tmp_path, TABLE[:90], features={"n": "number", name: encoding})
    error = refusal(capfd, command, config)
    assert error.startswith(
        f"{config}, line {line_of(config, f'{json.dumps(name)}:')}: features.{name}:"
    )
    assert message in error


@pytest.mark.parametrize("command", ["check", "run"])
@pytest.mark.parametrize("encoding", ["number", "time"])
def test_a_value_that_does_not_fit_its_encoding_is_quoted(tmp_path, capfd, command, encoding):
    error = refusal(capfd, command, configure(tmp_path, TABLE, features={"town": encoding}))
    assert "column 'town' cannot be read as" in error
    assert "'t" in error.partition("cannot be read as")[2]
