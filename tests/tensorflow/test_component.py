"""The component's arguments, its ledger and its errors."""

import dataclasses
import functools
import hashlib
import math
import os

import numpy as np
import pyarrow as pa
import pytest
import tensorflow_data_validation as tfdv
import tensorflow_transform as tft
from tensorflow_metadata.proto.v0 import anomalies_pb2
from tfx.proto import transform_pb2

from fullcount import InputError, LedgerError, Parallelism
from fullcount.data.manifest import read_manifest
from fullcount.engine import Unit
from fullcount.features import materialize
from fullcount.tensorflow.transform import analysis
from fullcount.tensorflow.transform.accumulators import CountTokens
from fullcount.tensorflow.transform.apply import SavedTransform
from fullcount.tensorflow.transform.cache import analyzer_key, unit_key
from tests.tensorflow.support import (
    assets,
    details,
    feature,
    module_file,
    read_split,
    run_transform,
    schema_of,
    transformed_schema,
    write_examples,
)

SCHEMA = schema_of(
    feature("n", "INT", []) + feature("delay", "FLOAT") + feature("city name é", "BYTES")
)
TRAIN = [
    {"n": 1, "delay": 20.0, "city name é": "Oslo"},
    {"n": 2, "delay": None, "city name é": "Bern"},
    {"n": 3, "delay": 5.0, "city name é": "Oslo"},
    {"n": 6, "delay": math.nan, "city name é": None},
]
EVAL = [{"n": 10, "delay": None, "city name é": "Rome"}, TRAIN[0]]
LATE = """
def preprocessing_fn(inputs, custom_config):
    delay = inputs["delay"]
    delay = tf.SparseTensor(delay.indices, delay.values, [delay.dense_shape[0], 1])
    delay = tf.sparse.to_dense(delay)
    return {
        "late": tf.cast(delay[:, 0] > custom_config.get("minutes", 15), tf.int64),
        "centered": tf.cast(inputs["n"], tf.float32) - tft.mean(inputs["n"]),
    }
"""


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    splits = {"train": [TRAIN[:2], TRAIN[2:]], "eval": [EVAL]}
    return write_examples(tmp_path_factory.mktemp("examples"), splits)


@pytest.fixture
def run(tmp_path, examples):
    def run(body, name="run", examples=examples, **arguments):
        module = module_file(tmp_path / "code", body)
        return run_transform(tmp_path / name, examples, SCHEMA, module_file=module, **arguments)

    return run


def returning(expression):
    return f"def preprocessing_fn(inputs):\n    n = inputs['n']\n    return {expression}\n"


def test_a_filled_in_label_is_written_as_missing_and_counted(run, caplog):
    folder = run(LATE, label="late", output_format="tfrecord")
    assert read_split(folder, "train")["late"] == [[1], None, [0], None]
    assert "3 rows have no value in 'delay'" in caplog.text
    assert details(folder)["output_sources"] == {"late": ["delay"], "centered": ["n"]}
    total = read_manifest(folder / "transformed_examples").ledger.total
    assert (total.rows_in, total.rows_out) == (6, 6)


def test_custom_config_splits_config_and_kept_labels(run):
    folder = run(
        LATE,
        label="late",
        keep_filled_labels=True,
        custom_config={"minutes": -1},
        splits_config=transform_pb2.SplitsConfig(analyze=["train", "eval"], transform=["eval"]),
    )
    columns = read_split(folder)
    assert columns["late"] == [[1], [1]]
    np.testing.assert_allclose(columns["centered"], [[10 - 23 / 6], [1 - 23 / 6]], rtol=1e-6)
    assert not (folder / "transformed_examples/Split-train").exists()


def test_statistics_without_materializing(run):
    updater = """
def stats_options_updater_fn(stats_type, options):
    if stats_type.name == "POST_TRANSFORM":
        options.schema.feature[0].float_domain.max = 5
    return options
"""
    folder = run(LATE + updater, label="late", disable_statistics=False, materialize=False)
    before, after = (
        tfdv.load_stats_binary(str(folder / f"{stage}_transform_stats/FeatureStats.pb")).datasets[0]
        for stage in ("pre", "post")
    )
    assert (before.num_examples, after.num_examples) == (4, 6)
    assert {f.path.step[0] for f in before.features} == {"n", "delay"}
    assert {f.path.step[0]: f.num_stats.max for f in after.features} == {"centered": 7, "late": 1}
    stored = (folder / "post_transform_anomalies/SchemaDiff.pb").read_bytes()
    assert list(anomalies_pb2.Anomalies.FromString(stored).anomaly_info) == ["centered"]
    assert tfdv.load_schema_text(str(folder / "pre_transform_schema/schema.pbtxt")) == SCHEMA
    assert not (folder / "transformed_examples").exists()


def test_without_features_or_a_function_it_does_auto(tmp_path, examples):
    default = run_transform(tmp_path / "default", examples, SCHEMA, label="n")
    auto = run_transform(tmp_path / "auto", examples, SCHEMA, label="n", features="auto")
    np.testing.assert_equal(read_split(default, "train"), read_split(auto, "train"))
    assert read_split(default, "train")["city name é"] == [[0], [1], [0], [-1]]
    assert (default / "transform_graph" / "transform_fn").is_dir()


def test_a_plans_graph_applies_to_new_rows(tmp_path, examples):
    features = {"city name é": "category"}
    folder = run_transform(tmp_path, examples, SCHEMA, label="n", features=features)
    train = read_split(folder, "train")
    assert train["n"] == [[1], [2], [3], [6]]
    assert train["city name é"] == [[0], [1], [0], [-1]]
    np.testing.assert_equal(train["delay"], [[20], [np.nan], [5], [np.nan]])
    domain = transformed_schema(folder).feature[0].int_domain
    assert (domain.is_categorical, domain.min, domain.max) == (True, -1, 1)

    saved = SavedTransform(folder / "transform_graph")
    new = pa.RecordBatch.from_pydict({"city name é": ["Rome", None], "other": [1, 2]})
    assert saved.apply(new, ["city name é"]).to_pydict() == {"city name é": [1, -1]}
    assert np.isnan(saved.apply(new, ["delay"]).column("delay")).all()
    assert saved.apply(new.slice(0, 0), ["delay"]).schema == saved.apply(new, ["delay"]).schema


def test_a_required_column_may_be_absent_if_no_wanted_output_needs_it(run):
    body = returning("{'id': tft.compute_and_apply_vocabulary(n), 'delay': inputs['delay']}")
    saved = SavedTransform(run(body) / "transform_graph")
    new = pa.RecordBatch.from_pydict({"delay": [1, None]})
    assert saved.apply(new, ["delay"]).to_pydict() == {"delay": [[1.0], []]}
    with pytest.raises(InputError, match="no column 'n', which 'id' is computed from"):
        saved.apply(new, ["id"])


def test_the_cache_spares_old_spans_and_notices_an_edit(run, tmp_path, examples, caplog):
    body = returning(
        "{'z': tft.scale_to_z_score(n + 2), 'id': tft.compute_and_apply_vocabulary(n)}"
    )
    cache = run(body, "first") / "updated_analyzer_cache"
    spans = [examples, write_examples(tmp_path / "new", {"train": [EVAL], "eval": [EVAL]})]
    cached, fresh = run(body, "cached", spans, cache=cache), run(body, "fresh", spans)
    assert details(cached)["analysis"]["cached_rows"] == 4
    assert details(cached)["analysis"]["ledger"] == details(fresh)["analysis"]["ledger"]
    assert assets(cached) == assets(fresh)
    for span, rows in enumerate((4, 2)):
        results = [read_split(f, "train", f"transformed_examples/{span}") for f in (cached, fresh)]
        assert results[0] == results[1]
        assert len(results[0]["z"]) == rows

    cache = cached / "updated_analyzer_cache"
    edited = run(body.replace("n + 2", "n * 2"), "edited", spans, cache=cache)
    assert details(edited)["analysis"]["cached_rows"] == 0
    assert "The analyzer cache is not used" in caplog.text
    pruned = run(body.replace("vocabulary(n)", "vocabulary(n, top_k=1)"), "top", spans, cache=cache)
    assert details(pruned)["analysis"]["cached_rows"] == 6
    assert list(assets(pruned).values()) == [b"1\n"]
    spill = max(cache.glob("*.spill"), key=lambda path: path.stat().st_mtime_ns)
    spill.write_bytes(spill.read_bytes()[::-1])
    repaired = run(body, "repaired", spans, cache=cache)
    assert details(repaired)["analysis"]["cached_rows"] == 4
    assert assets(repaired) == assets(fresh)


def test_threads_and_spills_change_nothing_and_quantiles_keep_their_bound(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    values = random.lognormal(size=120_000).astype("f4")
    table = pa.table({"x": values, "n": random.zipf(1.3, len(values))})
    files = [table.slice(0, 70_000), table.slice(70_000, 30_000), table.slice(100_000)]
    examples = write_examples(tmp_path / "examples", {"train": files})
    schema = schema_of(feature("x", "FLOAT", []) + feature("n", "INT", []))
    body = "{'id': tft.compute_and_apply_vocabulary(n), 'b': tft.bucketize(inputs['x'], 10, 0.01)}"
    module = module_file(tmp_path, returning(body))
    results = []
    for workers in (1, 2):
        parallelism = Parallelism(workers=workers)
        folder = tmp_path / str(workers)
        run_transform(folder, examples, schema, module_file=module, parallelism=parallelism)
        results.append((assets(folder), read_split(folder, "train")))
        monkeypatch.setattr(analysis, "HELD_BYTES", 1)
    assert results[0] == results[1]
    ranks = np.cumsum(np.bincount(np.ravel(results[0][1]["b"]))) / len(values)
    np.testing.assert_allclose(ranks, np.arange(1, 11) / 10, atol=0.01)


def test_rows_that_the_function_filters_out_are_counted(run):
    folder = run(returning("{'n': tf.boolean_mask(n, n > 1)}"))
    total = read_manifest(folder / "transformed_examples").ledger.total
    assert (total.rows_out, total.rows_dropped) == (4, {"filtered_by_preprocessing_fn": 2})


@pytest.mark.parametrize("stage", [analysis, materialize])
@pytest.mark.parametrize(
    ("tamper", "fault"),
    [
        (lambda receipts: receipts[1:], "is missing"),
        (lambda receipts: receipts + receipts[:1], "was repeated"),
        (lambda r: [dataclasses.replace(r[0], rows_in=1, rows_out=1), *r[1:]], "read 1 rows"),
    ],
)
def test_a_lost_repeated_or_short_unit_publishes_nothing(
    run, tmp_path, monkeypatch, stage, tamper, fault
):
    run_units = stage.run_units
    monkeypatch.setattr(stage, "run_units", lambda *a, **k: tamper(run_units(*a, **k)))
    with pytest.raises(LedgerError, match=rf"0\.parquet: work unit .* {fault}"):
        run(returning("{'n': n - tft.min(n)}"))
    left = {path.name for path in (tmp_path / "run").rglob("*") if path.is_file()}
    assert left - {".lock", "digests.json"} == {"schema.pbtxt"}


CITY_AS_NUMBER = "{'x': n + tft.sum(tf.strings.to_number(inputs['city name é'].values, tf.int64))}"
BAD_KEY_FN = "{'n': tft.compute_and_apply_vocabulary(n, key_fn=lambda _: 1 / 0, coverage_top_k=1)}"
UNSTABLE = """
names = ["n", "delay"]
def preprocessing_fn(inputs):
    names.reverse()
    return {name: tft.scale_to_z_score(inputs[name]) for name in names}
"""


@pytest.mark.parametrize(
    ("body", "arguments", "message"),
    [
        ("def preprocessing_fn(:", {}, r"user_module\.py, line 3: SyntaxError"),
        ("import nowhere", {}, r"user_module\.py, line 3: ModuleNotFoundError"),
        ("", {}, "has no function named preprocessing_fn"),
        (returning("inputs['m']"), {}, r"user_module\.py, line 5: KeyError: 'm'"),
        (returning("{'x': n + 0.5}"), {}, r"user_module\.py, line 5: TypeError"),
        (returning("[n]"), {}, "must be a dict of tensors"),
        (returning("{'x': n > 0}"), {}, "invalid dtype"),
        (returning("{'x': n, 'y': n[:1]}"), {}, r"\.parquet: .* 1 rows for 'y' and 2 for 'x'"),
        (returning("{'x': tf.tile(n, [2])}"), {}, "turned 2 rows into 4"),
        (returning("{'late': n}"), {"label": "lat"}, "no output 'lat'.*Did you mean 'late'"),
        (returning(CITY_AS_NUMBER), {}, r"module\.py, line 5: on the rows of .*0\.parquet.*Oslo"),
        (returning(CITY_AS_NUMBER), {"force_tf_compat_v1": True}, r"module\.py, line 5: .*Oslo"),
        (returning(BAD_KEY_FN), {}, r"module\.py, line 5: ZeroDivisionError"),
        (UNSTABLE, {}, "different order each time"),
        (
            returning("{k: tft.compute_and_apply_vocabulary(n, vocab_filename='v') for k in 'ab'}"),
            {},
            "both write the vocabulary 'v'",
        ),
        (LATE, {"exclude": ["n"]}, "exclude only shapes a plan"),
    ],
)
def test_faults_are_reported_where_they_are(run, body, arguments, message):
    with pytest.raises(InputError, match=message):
        run(body, **arguments)


def test_a_gap_in_a_required_column_names_the_file_and_the_column(run, tmp_path):
    examples = write_examples(tmp_path / "gaps", {"train": [[*TRAIN, {"delay": 1.0}]]})
    with pytest.raises(InputError, match=r"0\.parquet: a row has 0 values for 'n'"):
        run(returning("{'n': n}"), examples=examples)


def test_the_cache_keeps_the_keys_of_its_first_format():
    def digest(*parts):
        return hashlib.sha256(b"".join(parts)).hexdigest()

    pickled = (
        b"\x80\x04\x95o\x00\x00\x00\x00\x00\x00\x00\x8c\tfunctools\x94\x8c\x07partial\x94\x93\x94"
        b"\x8c fullcount.transform.accumulators\x94\x8c\x0bCountTokens\x94\x93\x94\x85\x94R\x94"
        b"(h\x05)}\x94\x8c\x10drop_line_breaks\x94\x88sNt\x94b."
    )
    create = functools.partial(CountTokens, drop_line_breaks=True)
    assert analyzer_key(create, b"graph") == digest(pickled, b"graph")

    unit, status = Unit("0", __file__, size=5, rows=2), os.stat(__file__)
    stamp = status.st_ino, status.st_size, status.st_mtime_ns
    described = repr((1, tft.__version__, [None, None, 5, 2], stamp))
    assert unit_key(unit, {}) == digest(described.encode())
