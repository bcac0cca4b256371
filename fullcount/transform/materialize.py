"""Writes transformed examples: one file for each work unit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from fullcount.engine import Parallelism, Receipt, map_in_order, run_units
from fullcount.errors import InputError, naming
from fullcount.formats import ExamplesWriter
from fullcount.transform.apply import BatchTransform
from fullcount.transform.fitting import Fitted
from fullcount.transform.program import worker_memory
from fullcount.transform.sources import Part, Sources


def materialize(
    fitted: Fitted,
    sources: Sources,
    paths: Sequence[Path],
    format: str,
    parallelism: Parallelism,
    work_dir: Path,
) -> list[Receipt]:
    """Transforms each unit into the file at its position in `paths`.

    The receipts are yet to be reconciled. The value of each is its count of missing labels.
    """
    by_unit = {part.key: path for part, path in zip(sources.units, paths, strict=True)}
    work = _TransformUnit(fitted.transform, sources, by_unit, format)
    memory = worker_memory(parallelism)
    with fitted.tracer.locating_errors():
        return run_units(
            work,
            sources.units,
            parallelism,
            work_dir,
            label="Transforming",
            worker_memory=memory,
            resume="",
        )


@dataclass(frozen=True)
class _TransformUnit:
    transform: BatchTransform
    sources: Sources
    paths: Mapping[str, Path]
    format: str

    def __call__(self, part: Part) -> Receipt:
        def apply(batch: pa.RecordBatch) -> tuple[int, pa.RecordBatch, int]:
            with naming(part.source):
                transformed, unlabeled = self.transform(batch)
                if transformed.num_rows > batch.num_rows:
                    raise InputError(
                        f"the preprocessing_fn turned {batch.num_rows:,} rows into "
                        f"{transformed.num_rows:,}, which the ledger cannot account for. Give "
                        "each input row one output row, with lists for repeated values."
                    )
            return batch.num_rows, transformed, unlabeled

        fields = self.transform.output_columns.fields.values()
        schema = pa.schema([field for output in fields for field in output])
        batches = self.sources.read(part, self.transform.input_columns, self.transform.batch_rows)
        receipt = Receipt(part.key, value=0)
        with ExamplesWriter(self.paths[part.key], self.format, schema) as writer:
            for rows_in, transformed, unlabeled in map_in_order(apply, batches):
                writer.write(transformed)
                receipt.rows_in += rows_in
                receipt.rows_out += transformed.num_rows
                receipt.value += unlabeled
            receipt.outputs.append(writer.close())
        if filtered := receipt.rows_in - receipt.rows_out:
            receipt.dropped["filtered_by_preprocessing_fn"] = filtered
        return receipt
