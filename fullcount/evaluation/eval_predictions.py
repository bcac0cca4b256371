"""eval_predictions.parquet: the Trainer scores eval into it, and the Evaluator reads it back.

Its metadata counts the labelled rows of each unit of raw rows, and no row group spans two. So each
of the Evaluator's units finds its own scores there.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fullcount.data.readers.dataset import ChainUnit
from fullcount.data.readers.streams import random_access
from fullcount.engine import Parallelism, Receipt, reconcile, run_units
from fullcount.evaluation.accumulator import accumulating, summarize
from fullcount.evaluation.metrics import CENTER_ROWS, MetricSpec, center_of
from fullcount.evaluation.options import OWN_METRICS
from fullcount.evaluation.ranking import record_bytes
from fullcount.model.options import TreeOptions
from fullcount.model.target import LabelReader, Target
from fullcount.model.training.job import TreeJob
from fullcount.model.training.labelled_rows import TRAIN, TrainingUnit, labelled_rows
from fullcount.model.training.matrices import watched_rows
from fullcount.model.training.row_copy import (
    CHUNK_BYTES,
    RowCopy,
    Rows,
    copying,
    row_bytes,
    sample_share,
)
from fullcount.model.tree_inference import Trees, refuse_overflow
from fullcount.model.tree_model import TreeModel
from fullcount.storage.files import atomic_path, check_disk

EVAL_PREDICTIONS = "eval_predictions.parquet"
_ROWS_BY_FILE = b"fullcount.rows_by_file"
_TRAINER_METRICS = ("auc", "logloss", "accuracy", "rmse", "mae", "r2", *OWN_METRICS)
_WITH_A_DECISION = ("precision", "recall")
# The metrics and the output take about this many floats for a row.
_LEAST_WORKING_WIDTH = 32


def score_eval(
    model: TreeModel, rows: RowCopy, job: TreeJob, parallelism: Parallelism
) -> tuple[dict[str, Any], RowCopy]:
    """Writes each row's label and prediction in the split's order.

    Returns the main `metrics`, those of a `constant`, and for two classes some `thresholds`.
    Beside them are the `rows` or, if those were only counted, a sample.
    """
    if rows.rows == rows.all_rows:
        return _write_predictions(model, rows, model.score, job, parallelism), rows
    scores, sample = _scored_by_workers(model, rows, job, parallelism)
    as_scores = np.asarray if model.score_width > 1 else np.ravel
    return _write_predictions(model, scores, as_scores, job, parallelism), sample


def _write_predictions(
    model: TreeModel,
    rows: RowCopy,
    score: Callable[[np.ndarray], np.ndarray],
    job: TreeJob,
    parallelism: Parallelism,
) -> dict[str, Any]:
    classes, folder = len(model.target.classes), job.work_dir / "metrics"
    rows = replace(rows, target=replace(rows.target, offset=0.0))  # Gives labels as they were read.
    spell_labels = replace(model.target, offset=0.0).spell
    first = next(rows.chunks(CENTER_ROWS * row_bytes(rows.width)), Rows.empty(0, 0))
    spec = MetricSpec.of(1, model.target, center_of(first.labels, first.weights, model.target))
    check_disk(job.work_dir, rows.rows * len(spec.ranked) * record_bytes(0), "the sorted scores")

    # Transform writes a file for each unit of raw rows.
    by_source = groupby(
        rows.files, lambda file: file.path if job.encoders else file.examples.source
    )
    parts, results = [replace(rows, files=list(files)) for _, files in by_source], []
    schema = model.output_schema.insert(0, pa.field("label", spell_labels(np.empty(0)).type))
    schema = schema.with_metadata({_ROWS_BY_FILE: json.dumps([part.rows for part in parts])})
    # With many classes or few features, the scores outweigh the rows they come from.
    working_width = max(rows.width + classes, _LEAST_WORKING_WIDTH)
    chunk_bytes = CHUNK_BYTES * row_bytes(rows.width) // row_bytes(working_width)
    with (
        atomic_path(job.run_dir / EVAL_PREDICTIONS) as path,
        pq.ParquetWriter(path, schema, use_dictionary=["label", "prediction"]) as writer,
        ThreadPoolExecutor(1) as background,
    ):
        for number, part in enumerate(parts):
            with accumulating(spec, folder / str(number)) as accumulator:
                for features, labels, weights in part.chunks(chunk_bytes):
                    scores, no_slices = score(features), np.empty((len(labels), 0), np.uint32)
                    refuse_overflow(scores)
                    columns = [spell_labels(labels), *model.describe(scores).values()]
                    table = pa.Table.from_arrays(columns, schema=schema)
                    writing = background.submit(writer.write_table, table)
                    labels = labels.astype(np.int64) if classes else labels
                    accumulator.add(labels, model.for_metrics(scores), weights, no_slices)
                    writing.result()
            results.append(accumulator.result)
    figures = summarize({"eval": (spec, results)}, 0, parallelism.on_threads, folder)["eval"][0]
    names = _TRAINER_METRICS + _WITH_A_DECISION * bool(model.target.decision)
    return {
        side: {name: figures[side][name] for name in names if name in figures.get(side, ())}
        for side in ("metrics", "constant")
    } | {"thresholds": figures.get("thresholds", [])}


def _scored_by_workers(
    model: TreeModel, counted: RowCopy, job: TreeJob, parallelism: Parallelism
) -> tuple[RowCopy, RowCopy]:
    """For rows that were only counted: all their scores, and a sample of their features."""
    width, folder = model.score_width, job.work_dir / "scores"
    check_disk(job.work_dir, counted.all_rows * row_bytes(width), "the eval rows' scores")
    share = sample_share(counted.all_rows, watched_rows(counted.width, 1, stops_early=False))
    most = CHUNK_BYTES // row_bytes(width)
    units = [replace(f.examples, kept_shares=(share, 0.0), most_rows=most) for f in counted.files]
    on_one_thread = replace(model, trees=Trees(model.trees.document))
    score = partial(_score_unit, model=on_one_thread, options=job.options, folder=folder)
    label, needs = "Scoring eval rows", units[0].needs
    receipts = run_units(score, units, parallelism, folder, label=label, needs=needs)
    reconcile(units, receipts)
    scores, samples = zip(*(receipt.value for receipt in receipts), strict=True)
    return RowCopy(scores, width, counted.target), replace(counted, files=samples)


def _score_unit(
    unit: TrainingUnit, model: TreeModel, options: TreeOptions, folder: Path
) -> Receipt:
    reader, receipt, features = LabelReader(options.label), Receipt(unit.key), model.feature_set
    with (
        copying(unit, TRAIN, reader, model.score_width, folder) as scores,
        copying(unit, TRAIN, reader, features.width, folder / "sample") as sample,
    ):
        for rows in labelled_rows(unit, features.columns, options, reader, receipt):
            matrix = rows.features(features.columns, features.matrix)
            scores.count(rows)
            scores.write(rows, model.score(matrix).reshape(len(matrix), -1))
            sample.count(rows)
            is_sampled = rows.is_sampled(unit.kept_shares[0], options.seed)
            sample.write(rows.where(is_sampled), matrix[is_sampled])
            del rows, matrix
    receipt.rows_out, receipt.value = scores.described.rows, (scores.described, sample.described)
    return receipt


class OtherRows(Exception):
    """The stored scores are not those of the rows at hand, which then have to be scored."""


class ScoreReader:
    """Hands out stored scores in order. `groups` gives each row group's labels and scores."""

    def __init__(self, groups: Iterator[tuple[np.ndarray, np.ndarray]]) -> None:
        self._groups, self._labels, self._scores = groups, np.empty(0), np.empty(0)

    def take(self, labels: np.ndarray) -> np.ndarray:
        """The scores of the next rows, which must have these labels. There is at least one."""
        parts = []
        while len(labels):
            if not len(self._labels):
                self._labels, self._scores = next(self._groups, (self._labels, self._scores))
            count = min(len(labels), len(self._labels))
            if not count or not np.array_equal(labels[:count], self._labels[:count]):
                raise OtherRows
            parts.append(self._scores[:count])
            labels = labels[count:]
            self._labels, self._scores = self._labels[count:], self._scores[count:]
        return np.concatenate(parts)

    def require_end(self) -> None:
        if len(self._labels) or next(self._groups, None):
            raise OtherRows


@dataclass(frozen=True)
class StoredScores:
    """The Trainer's scores, with the row groups of each unit by its key.

    `path` is text, so that a worker elsewhere fetches only its own row groups.
    """

    path: str
    target: Target
    row_groups: Mapping[str, range]

    @classmethod
    def open(
        cls, model_run: Path, model: TreeModel, units: Sequence[ChainUnit]
    ) -> "StoredScores | None":
        """None if there are none with this model's outputs and a file for each of these units."""
        try:
            footer = pq.read_metadata(path := str(model_run / EVAL_PREDICTIONS))
            rows = json.loads((footer.metadata or {})[_ROWS_BY_FILE])
        except (OSError, KeyError, ValueError):
            return None
        if len(rows) != len(units) or footer.schema.names[1:] != model.output_schema.names:
            return None
        ends = np.cumsum([footer.row_group(at).num_rows for at in range(footer.num_row_groups)])
        bounds = pairwise(ends.searchsorted(np.cumsum([0, *rows]), "right").tolist())
        groups = {unit.key: range(*pair) for unit, pair in zip(units, bounds, strict=True)}
        return cls(path, model.target, groups)

    def starts_with(self, labels: np.ndarray, scores: np.ndarray) -> bool:
        """Whether the first stored rows have these labels and scores."""
        try:
            with self.reading(*self.row_groups) as reader:
                return not len(labels) or np.array_equal(reader.take(labels), scores)
        except OtherRows:
            return False

    @contextmanager
    def reading(self, *unit_keys: str) -> Iterator[ScoreReader]:
        with random_access(self.path) as source:
            read = partial(pq.ParquetFile(source).read_row_group, use_threads=False)
            groups = (read(group) for key in unit_keys for group in self.row_groups[key])
            yield ScoreReader(map(self._decoded, groups))

    def _decoded(self, table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """The labels and scores, as the metrics take them."""
        labels, *outputs = table.columns
        if not self.target.classes:
            scores = np.column_stack([column.to_numpy() for column in outputs]).astype(np.float64)
            return labels.to_numpy(), scores if self.target.interval else scores[:, 0]
        classes = self.target.spell(np.arange(len(self.target.classes)))
        scores = np.column_stack([column.to_numpy() for column in outputs[1:]])
        return pc.index_in(labels, classes).to_numpy(), scores
