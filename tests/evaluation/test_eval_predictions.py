"""The Trainer scores eval once, and the Evaluator reuses those scores."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fullcount.data import examples
from fullcount.data.readers import planning
from fullcount.evaluation import accumulator
from fullcount.evaluation.eval_predictions import EVAL_PREDICTIONS, StoredScores
from fullcount.evaluation.scoring import Scoring
from tests.evaluation.support import shoppers
from tests.features.support import run

SECTIONS = {"examples": {"num_files": 3}, "evaluation": {"slices": ["town", "visits"]}}


@pytest.fixture
def scored_rows(monkeypatch):
    """The size of each batch on which the Evaluator's units run the new model."""
    sizes, score = [], Scoring._scores

    def counting(scoring, rows, to_run):
        sizes.extend([len(rows.labels)] * ("model" in to_run))
        return score(scoring, rows, to_run)

    monkeypatch.setattr(Scoring, "_scores", counting)
    return sizes


@pytest.mark.parametrize(
    ("classes", "method", "format"),
    [
        (2, "memory", "parquet"),
        (3, "streaming", "parquet"),
        (0, "memory", "parquet"),
        (2, "memory", "tfrecord"),
    ],
)
def test_eval_is_scored_once_and_has_one_value_for_each_metric(
    tmp_path, monkeypatch, scored_rows, classes, method, format
):
    monkeypatch.setattr(accumulator, "_RUN_CELLS", 300)
    monkeypatch.setattr(accumulator, "_LEAST_RUN_ROWS", 1)
    monkeypatch.setattr(examples, "_ROW_GROUP_BYTES", 5000)
    monkeypatch.setattr(planning, "MIN_UNIT_BYTES", 5000)
    monkeypatch.setattr("fullcount.evaluation.eval_predictions.CHUNK_BYTES", 10_000)
    monkeypatch.setattr("fullcount.model.training.matrices._SAMPLE_ROWS", (200, 200))
    data = shoppers(5000, classes=classes)
    data["w"] = np.random.default_rng(0).lognormal(0, 9, len(data))  # Their sums are not exact.
    data["y"] = (data["y"] + 10**6).where(data.index % 9 > 0)
    sections = SECTIONS | {
        "examples": {"num_files": 3, "format": format},
        "splits": {"train": 2, "eval": 2, "test": 1},
        "trainer": {"weight": "w", "method": method},
    }
    summary = run(tmp_path, data, **sections)
    evaluation = summary["evaluation"]
    assert sum(scored_rows) == evaluation["test"]["rows"]
    stored = json.loads((summary["model"] / "Format-Serving/metrics.json").read_text())["metrics"]
    assert len(stored) == 3 and stored == summary["metrics"]
    assert stored.items() <= evaluation["metrics"].items()
    assert pq.read_metadata(summary["model_run"] / EVAL_PREDICTIONS).num_rows == evaluation["rows"]

    monkeypatch.setattr(StoredScores, "open", lambda *_: None)
    rescored = run(tmp_path, None, "--output", tmp_path / "again", **sections)["evaluation"]
    assert rescored == evaluation


def with_column(table, name, values):
    return table.set_column(table.column_names.index(name), name, pa.array(values))


def flipped_last_label(table):
    labels = table["label"].to_pylist()
    return with_column(table, "label", [*labels[:-1], 1 - labels[-1]])


CHANGES = {
    "another model": lambda t: with_column(t, "probability_1", t["probability_0"].to_numpy()),
    "another label in the last unit": flipped_last_label,
    "other classes": lambda t: t.drop(["probability_0"]),
    "no counts": lambda t: t.replace_schema_metadata(),
    "a row too few": lambda t: t[:-1],
}


@pytest.mark.parametrize("change", CHANGES)
def test_scores_of_other_rows_or_models_are_not_reused(tmp_path, monkeypatch, scored_rows, change):
    expected = run(tmp_path, shoppers(900), **SECTIONS)["evaluation"]
    assert not scored_rows
    open_scores = StoredScores.open

    def open_changed(model_run, *arguments):
        table = CHANGES[change](pq.read_table(model_run / EVAL_PREDICTIONS))
        with pq.ParquetWriter(tmp_path / EVAL_PREDICTIONS, table.schema) as writer:
            for batch in table.to_batches():
                writer.write_batch(batch)
        return open_scores(tmp_path, *arguments)

    monkeypatch.setattr(StoredScores, "open", open_changed)
    monkeypatch.setattr("fullcount.evaluation.evaluator._SAMPLE_ROWS", 20)
    summary = run(tmp_path, None, "--output", tmp_path / "again", **SECTIONS)
    assert summary["evaluation"] == expected and scored_rows
    assert (len(scored_rows) == 1) == ("last unit" in change or "too few" in change)
