import json
import shutil
import types

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xgboost
from sklearn import metrics
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount import InputError, Parallelism
from fullcount.errors import FullDisk
from fullcount.evaluation.eval_predictions import EVAL_PREDICTIONS
from fullcount.model.predictor import Predictor
from fullcount.model.training import boosting, matrices

FEATURES = ["noise", "shop", "x", "z"]
SAMPLING = {"subsample": 0.7, "colsample_bynode": 0.6}


def schema_of(table, categories=None):
    schema = schema_pb2.Schema()
    for field in table.schema:
        kind = "INT" if pa.types.is_integer(field.type) else "FLOAT"
        feature = schema.feature.add(name=field.name, type=kind)
        if field.name in (categories or {}):
            domain = schema_pb2.IntDomain(
                min=-1, max=categories[field.name] - 1, is_categorical=True
            )
            feature.int_domain.CopyFrom(domain)
    return schema


def replaced(table, **columns):
    return pa.table({**dict(zip(table.column_names, table.columns, strict=True)), **columns})


def predictions(job):
    return pq.read_table(job.run_dir / EVAL_PREDICTIONS).to_pandas()


def model_bytes(job):
    return (job.model_dir / "model.json").read_bytes()


@pytest.fixture
def tables(make_table):
    return {"train": make_table(6000).drop(["score"]), "eval": make_table(3000, 1).drop(["score"])}


@pytest.fixture
def examples(tables, write_examples):
    return write_examples(tables)


@pytest.mark.parametrize("method", ["memory", "external"])
def test_each_method_matches_plain_xgboost(tables, examples, train, method):
    job, counts, report = train(examples, trees=16, method=method)
    fit, held = (table.to_pandas() for table in tables.values())
    plain = xgboost.XGBClassifier(n_estimators=16, n_jobs=1).fit(fit[FEATURES], fit.label)
    expected = metrics.roc_auc_score(held.label, plain.predict_proba(held[FEATURES])[:, 1])
    # Other bin edges alone move XGBoost's own AUC by 0.005.
    assert report["metrics"]["auc"] == pytest.approx(expected, abs=0.006)
    assert report["method"] == method
    assert (counts.rows_in, counts.rows_out, report["train_rows_used"]) == (9000, 9000, 6000)
    assert list(report["importances"])[-1] == "noise"
    assert not list(job.work_dir.glob("pages/*"))


@pytest.mark.parametrize("name", ["größe 漢😀", "domain\\user", "a\\u00e9", '"x"\t\x7f'])
def test_a_column_of_any_name_has_its_importance(write_examples, train, name):
    x, noise = np.random.default_rng(0).normal(size=(2, 500))
    table = pa.table({name: x, "noise": noise, "label": 1e9 + x})
    job, _, report = train(write_examples({"train": table, "eval": table}))
    booster = xgboost.Booster(model_file=str(job.model_dir / "model.json"))
    gains = dict(
        zip(sorted([name, "noise"]), booster.get_score("", "total_gain").values(), strict=True)
    )
    assert report["importances"][name] == pytest.approx(gains[name] / sum(gains.values()))
    assert report["importances"][name] > 0.99


@pytest.mark.parametrize(("memory", "learner"), [("512MB", "fullcount"), ("1GB", "xgboost")])
def test_own_trees_grow_where_xgboosts_histograms_would_not_fit(
    write_examples, train, memory, learner
):
    columns = np.random.default_rng(0).normal(size=(20, 300))
    table = pa.table(
        {f"x{at}": values for at, values in enumerate(columns)} | {"label": columns[0]}
    )
    examples, parallelism = write_examples({"train": table, "eval": table}), Parallelism(1, memory)
    _, _, report = train(examples, parallelism=parallelism, params={"max_depth": 12})
    assert report["learner"] == learner and report["metrics"]["r2"] > 0.99


@pytest.mark.parametrize("factor", [1e-9, 1e20])
@pytest.mark.parametrize("options", [{}, {"method": "streaming"}, {"params": {"max_depth": 3}}])
def test_the_unit_of_an_amount_does_not_matter(write_examples, train, factor, options):
    x, noise = np.random.default_rng(0).normal(size=(2, 500))
    tables = (pa.table({"x": x, "label": unit * (x + noise / 2)}) for unit in (1, factor))
    usual, scaled = (train(write_examples({"train": t, "eval": t}), **options)[2] for t in tables)
    assert scaled["metrics"]["r2"] == pytest.approx(usual["metrics"]["r2"], abs=0.005)
    curves = (report["learning_curve"]["rmse"] for report in (scaled, usual))
    assert np.divide(*curves) == pytest.approx(factor, rel=0.02)


def test_saved_model_is_standard_and_its_metrics_are_right(tables, examples, train):
    job, _, report = train(examples)
    held = tables["eval"].to_pandas()
    booster = xgboost.Booster(model_file=str(job.model_dir / "model.json"))
    scores = booster.predict(xgboost.DMatrix(held[FEATURES]))
    np.testing.assert_array_equal(predictions(job).probability_1, scores)
    assert report["metrics"] == pytest.approx(
        {
            "auc": metrics.roc_auc_score(held.label, scores),
            "logloss": metrics.log_loss(held.label, scores),
            "accuracy": metrics.accuracy_score(held.label, scores > 0.5),
        },
        abs=1e-5,
    )
    assert report["learning_curve"]["logloss"][-1] == pytest.approx(report["metrics"]["logloss"])
    stored = json.loads((job.model_dir / "metrics.json").read_text())
    assert stored == {"version": 3, **report, "data": stored["data"]}


@pytest.mark.parametrize("classes", [2, 3])
def test_workers_do_not_change_the_model(make_table, write_examples, train, classes):
    table = make_table(30_000)
    label = np.digitize(table["score"], [-0.5, 0.5][: classes - 1])
    uri = write_examples(dict.fromkeys(["train", "eval"], replaced(table, label=label)), files=3)
    one, three = (
        train(uri, None, Parallelism(n, "8GB"), trees=4, exclude=["score"], params=SAMPLING)
        for n in (1, 3)
    )
    assert model_bytes(one[0]) == model_bytes(three[0])
    assert one[1:] == three[1:]


def test_external_memory_over_many_pages_equals_memory(examples, train, monkeypatch):
    monkeypatch.setattr("fullcount.model.training.memory._MAX_PAGE_BYTES", 20_000)
    jobs = [train(examples, method=method)[0] for method in ("memory", "external")]
    assert predictions(jobs[0]).equals(predictions(jobs[1]))


def test_tfrecord_trains_as_parquet_does(tables, write_examples, train):
    schema = schema_of(tables["train"], {"shop": 12})
    jobs = [train(write_examples(tables, form), schema)[0] for form in ("parquet", "tfrecord")]
    assert model_bytes(jobs[0]) == model_bytes(jobs[1])


@pytest.mark.parametrize(
    "labels",
    [
        pa.array([0, 1, None, 1, None]),
        pa.array([0.0, 1.0, np.nan, 1.0, None]),
        pa.array(["no", "sí", "", "sí", None]),
        pa.array([b"no", b"yes", b"", b"yes", None]),
        pa.array([False, True, None, True, None]),
        pa.array([[0], [1], [], [1], None]),
    ],
    ids=lambda labels: str(labels.type),
)
def test_rows_without_a_label_are_dropped_and_counted(write_examples, train, labels):
    table = pa.concat_tables([pa.table({"x": [0, 1, 1, 1, 1], "label": labels})] * 40)
    job, counts, report = train(write_examples({"train": table, "eval": table}))
    assert (counts.rows_in, counts.rows_out) == (400, 240)
    assert counts.rows_dropped == {"missing_label": 160}
    assert report["metrics"]["accuracy"] == 1
    assert predictions(job).iloc[:, -1].max() > 0.9  # It would be 0.5 had they counted as negative.


def test_text_classes_that_differ_by_file_keep_their_spelling(make_table, write_examples, train):
    table = make_table(3000).sort_by("score")
    names = np.array(["low", "Mid é", "high"])[np.digitize(table["score"], [-0.7, 0.7])]
    table = replaced(table, label=names).drop(["score"])
    job, _, report = train(write_examples({"train": table, "eval": table}, files=5))
    predicted = predictions(job)
    assert predicted.label.tolist() == names.tolist()
    shares = predicted[["probability_Mid é", "probability_high", "probability_low"]].to_numpy()
    expected = metrics.roc_auc_score(names, shares, multi_class="ovr")
    assert report["metrics"]["auc"] == pytest.approx(expected, abs=1e-5)
    assert report["metrics"]["accuracy"] == pytest.approx((predicted.prediction == names).mean())
    assert report["metrics"]["accuracy"] > 0.85


def test_weighted_regression(write_examples, train):
    table = pa.table(
        {"x": [1] * 400, "label": [0.5, 10.5, 7.0, 3.0] * 100, "w": [3, 1, None, 0] * 100}
    )
    job, counts, report = train(write_examples({"train": table, "eval": table}), weight="w")
    assert counts.rows_dropped == {"missing_weight": 200}
    assert predictions(job).prediction.to_numpy() == pytest.approx(3.0)
    assert report["metrics"] == pytest.approx({"rmse": 18.75**0.5, "mae": 3.75, "r2": 0}, abs=1e-5)
    assert list(report["importances"]) == ["x"]


@pytest.mark.parametrize("objective", ["reg:absoluteerror", "count:poisson"])
def test_other_objectives_pass_through(make_table, write_examples, train, objective):
    table = make_table(3000)
    table = replaced(table, label=np.round(np.array(table["score"]) + 7)).drop(["score"])
    uri = write_examples({"train": table, "eval": table})
    job, _, report = train(uri, trees=24, params={"objective": objective}, method="external")
    assert report["task"] == "regression" and report["metrics"]["r2"] > 0.7
    assert json.loads(model_bytes(job))["learner"]["objective"]["name"] == objective


def test_one_categorical_split_does_what_a_threshold_cannot(write_examples, train):
    shop = np.arange(4000) % 21 - 1
    table = pa.table({"shop": shop, "label": shop % 2})
    uri, schema = write_examples({"train": table, "eval": table}), schema_of(table, {"shop": 20})
    stump = {"trees": 1, "params": {"max_depth": 1}}
    job, _, report = train(uri, schema, **stump)
    assert report["metrics"]["auc"] == 1
    assert train(uri, schema, max_categories=19, **stump)[2]["metrics"]["auc"] < 0.6
    unseen = Predictor(job.model_dir)(pa.record_batch([pa.array([-1, None, 500])], ["shop"]))
    assert len(set(unseen["probability_1"].to_pylist())) == 1


def test_a_flag_too_rare_for_the_sample_is_still_learned(write_examples, train, monkeypatch):
    monkeypatch.setattr(matrices, "_SAMPLE_ROWS", (4, 4))
    flag = np.arange(4000) % 20 == 0
    table = pa.table({"flag": flag, "label": flag})
    assert train(write_examples({"train": table, "eval": table}))[2]["metrics"]["auc"] == 1


def test_vectors_infinities_and_awkward_names(write_examples, train):
    sign = np.arange(200) % 2
    vector = pa.array(
        [[0.0, s] if i % 10 else None for i, s in enumerate(sign)], pa.list_(pa.float32())
    )
    table = pa.table(
        {"v[é]": vector, "a<b": np.where(sign, np.inf, -np.inf), "a_b": sign * 0, "label": sign}
    )
    schema = schema_of(table)
    schema.feature[0].shape.dim.add(size=2)
    report = train(write_examples({"train": table, "eval": table}), schema)[2]
    assert report["metrics"]["auc"] == 1
    assert sorted(report["importances"]) == ["a<b", "a_b", "v[é].0", "v[é].1"]
    assert report["importances"]["a<b"] == 1


@pytest.mark.parametrize(("metric", "best"), [("logloss", np.argmin), ("auc", np.argmax)])
def test_early_stopping_keeps_the_best_round(examples, train, metric, best):
    report = train(examples, trees=300, early_stopping=4, params={"eval_metric": metric})[2]
    curve = report["learning_curve"][metric]
    assert report["trees"] == best(curve) + 1 == len(curve) - 4
    assert report["held_out"]["loss"] == curve[report["trees"] - 1]
    assert report["train_rows_used"] == report["train_rows"]


@pytest.mark.parametrize(
    "options",
    [
        {"method": "memory"},
        {"method": "external"},
        {"params": {"subsample": 0.7}},
    ],
)
def test_interrupted_training_continues_to_the_same_model(
    examples, train, monkeypatch, tmp_path, options
):
    options = {"params": SAMPLING, "trees": 12, **options}
    undisturbed = train(examples, **options)
    update, grown = xgboost.Booster.update, []

    def interrupted(booster, matrix, iteration, **rest):
        if matrix.num_row() > 2:  # Not the trial of the parameters.
            grown.append(iteration)
            if len(grown) == 7:
                raise KeyboardInterrupt
        update(booster, matrix, iteration, **rest)

    monkeypatch.setattr(xgboost.Booster, "update", interrupted)
    monkeypatch.setattr(boosting, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(boosting, "time", types.SimpleNamespace(monotonic=lambda: 0))
    with pytest.raises(KeyboardInterrupt):
        train(examples, work_dir=tmp_path / "kept", **options)
    resumed = train(examples, work_dir=tmp_path / "kept", **options)
    assert len(grown) == 7 + 6
    assert model_bytes(resumed[0]) == model_bytes(undisturbed[0])
    assert resumed[2] == undisturbed[2]


def test_base_model_is_continued(examples, train):
    first, _, before = train(examples, trees=4)
    continued, _, report = train(examples, trees=6, base_model=first.model_dir)
    assert report["trees"] == 10
    assert predictions(continued).equals(predictions(train(examples, trees=10)[0]))
    assert report["metrics"]["logloss"] < before["metrics"]["logloss"]
    with pytest.raises(InputError, match="other features"):
        train(examples, base_model=first.model_dir, exclude=["z"])


def test_no_eval_split_gives_a_model_without_metrics(tables, write_examples, train, caplog):
    uri = write_examples({"train": tables["train"]})
    assert train(uri)[2]["metrics"] == {}
    assert "no labelled eval rows" in caplog.text


def test_too_little_disk_is_refused_first(examples, train, monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1000))
    with pytest.raises(FullDisk, match="float32 copy of the rows, and the disk has"):
        train(examples)
    assert not [path for path in tmp_path.glob("run*/**/*") if path.is_file()]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"label": "lable"}, "no column 'lable'. Did you mean 'label'"),
        ({}, {"exclude": ["y"]}, "exclude: the examples have no column 'y'"),
        ({}, {"exclude": ["x"]}, "No column is left"),
        ({"city": ["a", "b"]}, {}, "'city' do not hold"),
        ({"tags": [[1], [1, 2]]}, {}, r"0.parquet: column 'tags' holds 2 values"),
        ({"label": [1, 1]}, {}, "is 1 in every training row"),
        ({"label": [np.nan, None]}, {}, "None of the 2 training rows"),
        ({"label": [np.inf, 1]}, {}, "0.parquet: label 'label' holds inf"),
        ({"label": ["a", "b"]}, {"task": "regression"}, "regression needs numbers"),
        ({"label": [b"\xff", b"b"]}, {}, "neither numbers nor UTF-8"),
        ({"w": [1, -2]}, {"weight": "w"}, "weight 'w' holds -2"),
        ({"w": [0, 0]}, {"weight": "w"}, "weight of 0"),
        ({}, {"params": {"max_dept": 3}}, 'does not use "max_dept"'),
        ({}, {"params": {"eta": "fast"}}, "XGBoost refused"),
        ({}, {"params": {"monotone_constraints": {"y": 1}}}, "there is no feature 'y'"),
        ({"label": [-1, 3]}, {"params": {"objective": "count:poisson"}}, "XGBoost refused"),
        ({}, {"params": {"objective": "rank:ndcg"}}, "not supported"),
        ({}, {"params": {"n_estimators": 5}}, "set `trees`"),
        ({}, {"method": "windows"}, "method: `windows` is gone, so remove this key"),
        ({}, {"trees": 0, "method": "extrnal"}, "(?s)Did you mean 'external'.*at least 1"),
    ],
)
def test_bad_input_is_named(write_examples, train, columns, options, message):
    table = pa.table({"x": [1, 2], "label": [0, 1], **columns})
    with pytest.raises(InputError, match=message):
        train(write_examples({"train": table}, files=1), **options)
