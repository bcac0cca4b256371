"""Scores every eval row, a chunk at a time."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from fullcount.storage.files import atomic_path
from fullcount.training.matrices import CHUNK_BYTES
from fullcount.training.metrics import ClassMetrics, ValueMetrics
from fullcount.training.model import TreeModel
from fullcount.training.spool import Rows, Spool, row_bytes


def evaluate(model: TreeModel, rows: Spool, predictions_path: Path) -> dict[str, float]:
    """Returns the metrics, and writes each row's label and prediction in the split's order."""
    classes = len(model.target.classes)
    metrics = ClassMetrics(classes) if classes else ValueMetrics()

    def scored(chunk: Rows) -> pa.Table:
        scores = model.score(chunk.features)
        metrics.add(chunk.labels, scores, chunk.weights)
        return pa.table({"label": model.target.spell(chunk.labels), **model.describe(scores)})

    schema = scored(Rows.empty(0, rows.width)).schema
    # With many classes and few features, the scores outweigh the rows they come from.
    chunk_bytes = CHUNK_BYTES * row_bytes(rows.width) // row_bytes(rows.width + classes)
    with (
        atomic_path(predictions_path) as path,
        pq.ParquetWriter(path, schema, use_dictionary=["label", "prediction"]) as writer,
    ):
        for chunk in rows.chunks(chunk_bytes):
            writer.write_table(scored(chunk))
    return metrics.result()
