"""Writes transformed examples: one file for each work unit."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from fullcount.data.examples import ExamplesWriter
from fullcount.data.readers.dataset import Chain, ChainUnit, Dataset
from fullcount.engine import Needs, Parallelism, Receipt, always, map_in_order, run_units
from fullcount.engine.ledger import FILTERED
from fullcount.errors import InputError, naming


class RowTransform(Protocol):
    """Gives a batch's transformed rows, and how many of their labels are missing.

    If the transform was fitted to these rows, `first` is the first row's number in its unit.
    """

    @property
    def input_columns(self) -> Sequence[str]: ...

    @property
    def batch_rows(self) -> int: ...

    @property
    def schema(self) -> pa.Schema: ...

    def __call__(self, batch: pa.RecordBatch, first: int | None) -> tuple[pa.RecordBatch, int]: ...


@dataclass(frozen=True)
class Materializer:
    """Applies a transform to all units. `key` identifies it, so that a job can be resumed."""

    transform: RowTransform
    key: str
    needs: Needs
    fitted_to: Sequence[Dataset] = ()

    def __call__(
        self,
        chain: Chain,
        paths: Sequence[Path],
        format: str,
        parallelism: Parallelism,
        work_dir: Path,
    ) -> list[Receipt]:
        """Transforms each unit into the file at its position in `paths`.

        The receipts are yet to be reconciled. The value of each is its count of missing labels.
        """
        by_unit = {unit.key: path for unit, path in zip(chain.units, paths, strict=True)}
        fitted = {
            index
            for index, dataset in enumerate(chain.datasets)
            if id(dataset) in map(id, self.fitted_to)
        }
        work = partial(
            _transform_unit,
            transform=self.transform,
            chain=chain,
            paths=by_unit,
            format=format,
            fitted=fitted,
        )
        return run_units(
            work,
            chain.units,
            parallelism,
            work_dir,
            label="Transforming",
            needs=self.needs,
            resume=self.key,
            stays=always,
        )


def _transform_unit(
    unit: ChainUnit,
    transform: RowTransform,
    chain: Chain,
    paths: Mapping[str, Path],
    format: str,
    fitted: Collection[int],
) -> Receipt:
    def numbered() -> Iterator[tuple[pa.RecordBatch, int]]:
        first = 0
        for batch in chain.read(unit, transform.input_columns, transform.batch_rows):
            yield batch, first
            first += batch.num_rows

    def apply(item: tuple[pa.RecordBatch, int]) -> tuple[int, pa.RecordBatch, int]:
        batch, first = item
        with naming(unit.source):
            transformed, unlabeled = transform(batch, first if unit.dataset in fitted else None)
            if transformed.num_rows > batch.num_rows:
                raise InputError(
                    f"the preprocessing_fn turned {batch.num_rows:,} rows into "
                    f"{transformed.num_rows:,}, which the ledger cannot account for. Give "
                    "each input row one output row, with lists for repeated values."
                )
        return batch.num_rows, transformed, unlabeled

    receipt = Receipt(unit.key, value=0)
    with ExamplesWriter(paths[unit.key], format, transform.schema) as writer:
        for rows_in, transformed, unlabeled in map_in_order(apply, numbered()):
            writer.write(transformed)
            receipt.rows_in += rows_in
            receipt.rows_out += transformed.num_rows
            receipt.value += unlabeled
        receipt.outputs.append(writer.close())
    if filtered := receipt.rows_in - receipt.rows_out:
        receipt.dropped[FILTERED] = filtered
    return receipt
