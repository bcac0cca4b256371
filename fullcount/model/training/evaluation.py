"""Weighted eval metrics, accumulated a chunk at a time in constant memory.

Scores every eval row, a chunk at a time.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fullcount.engine import Parallelism, reconcile, run_units
from fullcount.model.training.job import TreeJob
from fullcount.model.training.matrices import CHUNK_BYTES
from fullcount.model.training.spool import Rows, Spool, row_bytes, spool_unit
from fullcount.model.tree_inference import Trees
from fullcount.model.tree_model import TreeModel
from fullcount.storage.files import atomic_path, check_disk

# Scores are counted in bins of log-odds. Only rows that share a bin, 0.00003 wide for two
# classes, are ranked as ties.
_AUC_BINS = 2**20
_MIN_AUC_BINS = 2**12
_LOG_ODDS_LIMIT = 17.0
SMALLEST_PROBABILITY = 1e-15


class ClassMetrics:
    """Log loss, accuracy, and AUC: for more than two classes, the mean of each against the rest."""

    def __init__(self, classes: int) -> None:
        self._ranked = [1] if classes == 2 else list(range(classes))
        bins = max(_MIN_AUC_BINS, _AUC_BINS // len(self._ranked))
        self._histograms = np.zeros((len(self._ranked), bins, 2))
        self._weight = self._loss = self._correct = 0.0

    def add(self, labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> None:
        labels, weights = labels.astype(np.intp), weights.astype(np.float64)
        likelihood = probabilities[np.arange(len(labels)), labels].astype(np.float64)
        self._weight += weights.sum()
        self._loss -= np.sum(weights * np.log(np.maximum(likelihood, SMALLEST_PROBABILITY)))
        self._correct += weights[probabilities.argmax(axis=1) == labels].sum()
        for histogram, label in zip(self._histograms, self._ranked, strict=True):
            score = probabilities[:, label].astype(np.float64)
            with np.errstate(divide="ignore"):
                position = np.log(score / (1 - score)) / (2 * _LOG_ODDS_LIMIT) + 0.5
            bins = np.clip(position * len(histogram), 0, len(histogram) - 1).astype(np.intp)
            cells = 2 * bins + (labels == label)
            histogram += np.bincount(cells, weights, histogram.size).reshape(histogram.shape)

    def result(self) -> dict[str, float]:
        if not self._weight:
            return {}
        areas = []
        for histogram in self._histograms:
            negative, positive = histogram.T
            if pairs := negative.sum() * positive.sum():
                areas.append(np.sum(positive * (negative.cumsum() - negative / 2)) / pairs)
        return {
            **({"auc": float(np.mean(areas))} if areas else {}),
            "logloss": float(self._loss / self._weight),
            "accuracy": float(self._correct / self._weight),
        }


class ValueMetrics:
    """Root mean squared error, mean absolute error and R squared."""

    def __init__(self) -> None:
        self._weight = self._squared = self._absolute = self._mean = self._spread = 0.0

    def add(self, labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> None:
        weights = weights.astype(np.float64)
        if not (weight := weights.sum()):
            return
        errors = predictions - labels
        self._squared += np.sum(weights * errors**2)
        self._absolute += np.sum(weights * np.abs(errors))
        # Merging means and spreads stays accurate where a sum of squared labels would not.
        mean = np.sum(weights * labels) / weight
        shift, total = mean - self._mean, self._weight + weight
        self._spread += np.sum(weights * (labels - mean) ** 2)
        self._spread += shift**2 * self._weight * weight / total
        self._mean += shift * weight / total
        self._weight = total

    def result(self) -> dict[str, float]:
        if not self._weight:
            return {}
        return {
            "rmse": math.sqrt(self._squared / self._weight),
            "mae": float(self._absolute / self._weight),
            **({"r2": float(1 - self._squared / self._spread)} if self._spread else {}),
        }


EVAL_PREDICTIONS = "eval_predictions.parquet"
# The metrics and the output take about this many floats for a row.
_LEAST_WORKING_WIDTH = 32


@dataclass(frozen=True)
class _Scores:
    """Takes the place of the features in a spool."""

    model: TreeModel

    @property
    def columns(self) -> list[str]:
        return self.model.feature_set.columns

    @property
    def width(self) -> int:
        return len(self.model.target.classes) or 1

    def matrix(self, batch: pa.RecordBatch) -> np.ndarray:
        return self.model.score(self.model.feature_set.matrix(batch)).reshape(-1, self.width)


def evaluate(
    model: TreeModel, rows: Spool, job: TreeJob, parallelism: Parallelism
) -> dict[str, float]:
    """Returns the metrics, and writes each row's label and prediction in the split's order."""
    classes = len(model.target.classes)
    metrics = ClassMetrics(classes) if classes else ValueMetrics()
    score: Callable[[np.ndarray], np.ndarray] = model.score
    if rows.rows < rows.all_rows:
        rows = _scored_by_workers(model, rows, job, parallelism)
        score = np.asarray if classes else np.ravel

    def scored(chunk: Rows) -> pa.Table:
        scores = score(chunk.features)
        metrics.add(chunk.labels, scores, chunk.weights)
        return pa.table({"label": model.target.spell(chunk.labels), **model.describe(scores)})

    schema = scored(Rows.empty(0, rows.width)).schema
    # With many classes or few features, the scores outweigh the rows they come from.
    working_width = max(rows.width + classes, _LEAST_WORKING_WIDTH)
    chunk_bytes = CHUNK_BYTES * row_bytes(rows.width) // row_bytes(working_width)
    with (
        atomic_path(job.run_dir / EVAL_PREDICTIONS) as path,
        pq.ParquetWriter(path, schema, use_dictionary=["label", "prediction"]) as writer,
    ):
        for chunk in rows.chunks(chunk_bytes):
            writer.write_table(scored(chunk))
    return metrics.result()


def _scored_by_workers(
    model: TreeModel, sample: Spool, job: TreeJob, parallelism: Parallelism
) -> Spool:
    scores, folder = (
        _Scores(replace(model, trees=Trees(model.trees.document))),
        job.work_dir / "scores",
    )
    check_disk(job.work_dir, sample.all_rows * row_bytes(scores.width), "the eval rows' scores")
    units = [replace(file.examples, kept_shares=(1.0, 1.0)) for file in sample.files]
    write = partial(spool_unit, inputs=scores, options=job.options, folder=folder)
    receipts = run_units(write, units, parallelism, folder, label="Scoring eval rows")
    reconcile(units, receipts)
    return Spool([receipt.value[0] for receipt in receipts], scores.width, sample.target)
