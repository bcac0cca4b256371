"""The Evaluator in a config's run: slices, the test split, leaks and refusals."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from fullcount import Predictor
from tests.evaluation.support import expected_metrics, outcome, shoppers
from tests.features.support import configure, line_of, refusal, rows, run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SLICES = ["town", ["town", "is_dear"], {"price": {"buckets": [20, 50.5]}}, {"seen": "day"}]
SPLITS = {"train": 2, "eval": 1, "test": 1}
MODULE = """
import tensorflow as tf
import tensorflow_transform as tft


def preprocessing_fn(inputs):
    def dense(name):
        column = inputs[name]
        shape = [column.dense_shape[0], 1]
        return tf.sparse.to_dense(tf.SparseTensor(column.indices, column.values, shape))[:, 0]

    keep = inputs["visits"][:, 0] > 1
    label = tft.compute_and_apply_vocabulary(tf.strings.upper(dense("y")), frequency_threshold=99)
    outputs = {"price": dense("price"), "heft": inputs["w"][:, 0] + 1, "label": label}
    return {name: tf.boolean_mask(output, keep) for name, output in outputs.items()}
"""


def scored(summary, split):
    """The split's labelled rows, with their slices' values, and the model's scores for them."""
    table = rows(summary, split=split)
    table = table.filter(table["y"].is_valid()).combine_chunks()
    predicted = Predictor(summary["model"])(table.to_batches()[0]).to_pandas()
    frame = pd.DataFrame(table.to_pydict())
    frame["seen"] = pd.to_datetime(frame["seen"]).dt.strftime("%Y-%m-%d")
    names = ["[-inf, 20)", "[20, 50.5)", "[50.5, inf)"]
    frame["price"] = pd.cut(frame["price"], [-np.inf, 20, 50.5, np.inf], right=False, labels=names)
    scores = predicted.filter(like="probability").to_numpy()
    return frame.astype(object), scores if scores.size else predicted["prediction"].to_numpy(float)


@pytest.mark.parametrize(("classes", "format"), [(2, "parquet"), (3, "tfrecord"), (0, "parquet")])
def test_each_slice_of_eval_and_test_has_scikit_learns_metrics(tmp_path, classes, format):
    data = shoppers(3000, classes=classes)
    data.loc[::50, "y"] = None
    sections = {
        "input": {"derive": {"is_dear": "CAST(price > 40 AS INT)"}},
        "splits": SPLITS,
        "trainer": {"weight": "w"},
        "evaluation": {"slices": SLICES},
    }
    summary = run(tmp_path / "parquet", data, **sections)
    evaluated = (
        summary
        if format == "parquet"
        else run(tmp_path, data, examples={"format": format}, **sections)
    )
    evaluation = evaluated["evaluation"]
    assert evaluation["blessed"] is evaluation["baseline"] is None
    assert (
        len(evaluated["metrics"]) == 3
        and evaluated["metrics"].items() <= evaluation["metrics"].items()
    )
    for split, result in {"eval": evaluation, "test": evaluation["test"]}.items():
        frame, scores = scored(summary, split)
        assert len(result["slices"]) == 5 + 15 + 4 + 3
        assert sum(figures["rows"] for figures in result["slices"]) == len(SLICES) * len(frame)
        for figures in [{"slice": {}, **result}, *result["slices"]]:
            chosen = np.ones(len(frame), bool)
            for column, value in figures["slice"].items():
                chosen &= frame[column].isna() if value is None else frame[column] == value
            labels, weights = (frame[name][chosen].to_numpy(float) for name in "yw")
            expected = expected_metrics(
                labels.astype(int) if classes else labels, scores[chosen], weights
            )
            assert figures["rows"] == chosen.sum()
            assert figures["metrics"] | expected == pytest.approx(figures["metrics"], abs=1e-6)
    ledger = evaluated["components"]["Evaluator"]
    assert ledger["rows_in"] == sum(len(rows(summary, split=split)) for split in ("eval", "test"))
    assert ledger["rows_out"] == evaluation["rows"] + evaluation["test"]["rows"]
    assert list(ledger["rows_dropped"]) == ["missing_label"]


def test_the_result_is_the_same_for_any_workers(tmp_path, never_inline):
    sections = {"examples": {"num_files": 4}, "evaluation": {"slices": [{"price": {"buckets": 4}}]}}
    results = [
        run(tmp_path, shoppers(2000), "--no-cache", *flags, **sections)["evaluation"]
        for flags in (["--output", tmp_path / "a", "--workers=1"], ["--mode=processes"])
    ]
    assert results[0] == results[1]
    counts = [figures["rows"] for figures in results[0]["slices"] if figures["slice"]["price"]]
    assert len(counts) == 4 and max(counts) < 1.2 * min(counts)


def test_a_time_that_a_wandering_label_follows_is_no_leak(tmp_path):
    rows = pd.DataFrame({"day": pd.date_range("2020", periods=900), "y": np.arange(900) / 7})
    settings = {"features": {"day": {"time": {"parts": ["elapsed"]}}}, "trainer": {"trees": 30}}
    summary = run(tmp_path, rows, examples={"split_by_time": "day"}, **settings)
    assert summary["metrics"]["r2"] < 0 and not summary["leaks"]


def test_boundaries_and_bounds_may_be_whole_numbers_beyond_64_bits(tmp_path):
    evaluation = {"slices": [{"price": {"buckets": [10**19]}}], "gate": {"auc": {"max": 10**19}}}
    figures = run(tmp_path, shoppers(300), evaluation=evaluation)["evaluation"]
    assert figures["blessed"] and "[-inf, 1e+19)" in str(figures["slices"])


def test_the_test_split_steers_nothing(tmp_path):
    results = []
    for name, test in {"a": shoppers(300, 2), "b": shoppers(300, 3, classes=4)}.items():
        (tmp_path / name / "data").mkdir(parents=True)
        for split, data in {"train": shoppers(900), "eval": shoppers(300, 1), "test": test}.items():
            data.to_csv(tmp_path / name / "data" / f"{split}.csv", index=False)
        splits = {split: f"{split}.csv" for split in SPLITS}
        gate = {"accuracy": {"min": 0.7}}
        evaluation = {"slices": [{"price": {"buckets": 3}}], "gate": gate}
        results.append(run(tmp_path / name, None, splits=splits, evaluation=evaluation))
    assert (
        len({(summary["model"] / "Format-Serving/model.json").read_bytes() for summary in results})
        == 1
    )
    first, second = (summary["evaluation"] for summary in results)
    assert second["blessed"] and second["test"]["metrics"]["accuracy"] < 0.7
    assert first["slices"] == second["slices"]
    unknown = results[1]["components"]["Evaluator"]["rows_dropped"]["unknown_class"]
    assert unknown == (shoppers(300, 3, classes=4)["y"] > 1).sum()


@pytest.mark.tfx
def test_a_module_files_labels_weights_and_filter_are_the_trainers(tmp_path, only_in_processes):
    data = shoppers(2000, classes=3)
    data["y"] = data["y"].map({0: "low", 1: "mid", 2: "high"}).where(data.index % 40 > 0)
    (tmp_path / "module.py").write_text(MODULE)
    sections = {
        "features": None,
        "transform": {"module_file": "module.py", "statistics": False},
        "trainer": {"label": "label", "weight": "heft"},
        "evaluation": {"slices": ["visits"], "parallelism": {"mode": "processes", "workers": 2}},
    }
    run(tmp_path, data, "--until=Trainer", **sections)
    only_in_processes()
    summary = run(tmp_path, None, **sections)
    evaluation, held = summary["evaluation"], rows(summary, split="eval").to_pandas()
    assert sorted(evaluation["classes"]) == ["HIGH", "LOW", "MID"]
    assert summary["metrics"].items() <= evaluation["metrics"].items()
    assert [figures["slice"] for figures in evaluation["slices"]] == [{"visits": 2}, {"visits": 3}]
    assert summary["components"]["Evaluator"]["rows_dropped"] == {
        "filtered_by_preprocessing_fn": (held["visits"] == 1).sum(),
        "missing_label": (held["y"].isna() & (held["visits"] > 1)).sum(),
    }


@pytest.mark.parametrize("classes", [0, 2, 5])
def test_a_feature_that_alone_tells_the_label_is_a_likely_leak(tmp_path, classes):
    data = shoppers(1500, classes=classes).sort_values("y")
    sections = {"evaluation": {}, "examples": {"shuffle": False}}
    assert run(tmp_path, data, **sections)["evaluation"]["notes"] == []
    data["paid"] = (
        data["y"].map(lambda label: f"k{label * 3 % 5}") if classes > 2 else np.exp(data["y"])
    )
    (note,) = (summary := run(tmp_path, data, **sections))["leaks"]
    assert note.startswith("Likely leak: 'paid' alone") and note in summary["evaluation"]["notes"]


@pytest.mark.parametrize(
    ("slices", "fault"),
    [
        (["twon"], "no column 'twon'. Did you mean 'town'?"),
        (["visits", ["price", "town"]], "more than 50 slices, most of them from 'price' by 'town'"),
        ([{"town": {"buckets": 3}}], "column 'town' holds no numbers"),
        ([{"price": "day"}], "column 'price' holds numbers, which have no day"),
        ([{"town": "day"}], "column 'town' cannot be read as time"),
    ],
)
def test_bad_slices_are_refused_before_training(tmp_path, capfd, slices, fault):
    config = configure(tmp_path, shoppers(900), evaluation={"slices": slices, "max_slices": 50})
    message = refusal(capfd, "run", config)
    assert fault in message and f"line {line_of(config, 'slices')}: evaluation.slices" in message
    assert not (tmp_path / "runs/t/Trainer/model").exists()
    status, _, notes = outcome(capfd, "check", config)
    assert "evaluation.slices: " in notes and status == (0 if "more than" in fault else 2)


@pytest.mark.parametrize(
    ("evaluation", "fault"),
    [
        ({"gate": {"auk": {"min": 0.5}}}, "gate.auk: there is no such metric. Did you mean 'auc'?"),
        ({"gate": {"auc": 0.7}}, "gate.auc: a rule needs min, max"),
        ({"gate": {"auc": {"minn": 0.7}}}, "unknown key 'minn'. Did you mean 'min'?"),
        ({"gate": {"auc": {"min": "high"}}}, "min must be a number"),
        ({"gate": {"auc": {"min": 0.7, "each_slice": True}}}, "each_slice needs `slices`"),
        ({"gate": {"auc": {"min": 0.7, "min_rows": 5}}}, "min_rows needs `each_slice: true`"),
        ({"gate": {"rmse": {"max": 1}}}, "gate.rmse: classification has no such metric"),
        ({"slices": [{"price": {"buckets": [2, 1]}}]}, "rising boundaries"),
        ({"slices": [["town", "town"]]}, "each of its columns once"),
        ({"slices": [True]}, "Quote a name"),
        ({"output": "scores"}, "output is for a run_fn"),
    ],
)
def test_bad_settings_are_refused_at_their_line(tmp_path, capfd, evaluation, fault):
    config = configure(tmp_path, shoppers(300), evaluation=evaluation)
    for command in ("check", "run"):
        message = refusal(capfd, command, config)
        assert fault in message and ", line " in message


def test_typed_columns_are_slices_too(tmp_path):
    data = pa.Table.from_pandas(shoppers(400)[["price", "y"]])
    columns = {
        "flag": pa.array([True, None, False, True] * 100),
        "day": pa.array([0, None, 1, 1] * 100, pa.date32()),
        "ratio": pa.array([-0.0, np.nan, 0.0, np.inf] * 100, pa.float32()),
        "code": pa.array([b"\xff", b"", None, b"a"] * 100),
        "kind": pa.array(["b", "a", None, "a"] * 100).dictionary_encode(),
        "none": pa.nulls(400),
    }
    for name, column in columns.items():
        data = data.append_column(name, column)
    features = {"price": "number", "*": "ignore"}
    summary = run(tmp_path, data, features=features, evaluation={"slices": list(columns)})
    assert [
        value for figures in summary["evaluation"]["slices"] for value in figures["slice"].values()
    ] == [
        *(False, True, None, "1970-01-01", "1970-01-02", None, 0.0, "inf", None),
        *("a", "\\xff", None, "a", "b", None, None),
    ]


@pytest.mark.parametrize("classes", [0, 2])
def test_eval_rows_without_labels_pass_no_threshold(tmp_path, capfd, classes):
    (tmp_path / "data").mkdir()
    shoppers(300, classes=classes).to_csv(tmp_path / "data/train.csv", index=False)
    shoppers(50).assign(y=None).to_csv(tmp_path / "data/eval.csv", index=False)
    shoppers(50)[:0].to_csv(tmp_path / "data/test.csv", index=False)
    evaluation = {"slices": ["town"], "gate": {"bias": {"max": 1}}}
    splits = {split: f"{split}.csv" for split in SPLITS}
    config = configure(tmp_path, None, splits=splits, evaluation=evaluation)
    status, summary, notes = outcome(capfd, "run", config, "--json")
    assert status == 2 and "bias is undefined on all rows (0 rows)" in notes
    assert summary["evaluation"]["slices"] == [] and summary["evaluation"]["test"]["rows"] == 0


@pytest.mark.parametrize("split", ["eval", "test"])
def test_a_column_that_is_empty_in_another_split_is_still_learned_from(tmp_path, capfd, split):
    models, splits = [], {name: f"{name}.csv" for name in SPLITS}
    for folder, emptied in (tmp_path / "whole", None), (tmp_path / "emptied", split):
        (folder / "data").mkdir(parents=True)
        for name in SPLITS:
            rows = shoppers(300, len(name) + (name == "test") * 9).assign(
                **{"town": None} if name == emptied else {}
            )
            rows.to_csv(folder / f"data/{name}.csv", index=False)
        config = configure(folder, None, splits=splits, evaluation={})
        status, summary, _ = outcome(capfd, "run", config, "--json")
        model = summary["components"]["Trainer"]["artifacts"]["model"]
        models.append((status, Path(model, "Format-Serving/model.json").read_bytes()))
    assert models[0] == models[1] and b"town" in models[0][1]
    assert ("town", split) in {
        (finding["feature"], finding["split"]) for finding in summary["findings"]
    }


def test_an_interrupted_evaluator_continues_to_the_same_figures(tmp_path, capfd, monkeypatch):
    from fullcount.evaluation.scoring import Scoring

    def once(scoring, unit, score=Scoring.__call__, scored=[]):  # noqa: B006
        scored.append(unit)
        if len(scored) == 3:
            raise KeyboardInterrupt
        return score(scoring, unit)

    sections = {"examples": {"num_files": 4}, "evaluation": {"slices": ["town"]}}
    expected = run(tmp_path, shoppers(900), "--output", tmp_path / "whole", **sections)[
        "evaluation"
    ]
    monkeypatch.setattr(Scoring, "__call__", once)
    assert outcome(capfd, "run", tmp_path / "t.yaml")[0] == 1
    _, summary, notes = outcome(capfd, "run", tmp_path / "t.yaml", "--json")
    assert "Scoring: continuing with 2 of 4" in notes and summary["evaluation"] == expected
