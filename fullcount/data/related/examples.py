"""Adds the tables' features to an Examples artifact, whose splits and order of rows stay."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa

from fullcount.data.column_formats import ColumnFormats, stored_form
from fullcount.data.conversion import converted
from fullcount.data.examples import Examples, ExamplesWriter, open_examples, publish_examples
from fullcount.data.ingest.run import formats_for_records
from fullcount.data.manifest import SHARED_PARTS
from fullcount.data.observed_formats import Observed, complete_formats, observe
from fullcount.data.readers.dataset import Chain
from fullcount.data.related.join import Chunk, Joined, Rows, join_as_now, with_features
from fullcount.data.related.matching import compare_with_training
from fullcount.data.related.plan import JoinPlan
from fullcount.engine import Parallelism, Receipt, Unit, always, reconcile, run_units
from fullcount.engine.kernels.columns import make_batch
from fullcount.read_options import ReadOptions
from fullcount.storage.byte_ranges import ByteRange
from fullcount.storage.layout import data_path


class ExampleRows:
    """Some splits of an artifact, end to end."""

    def __init__(self, examples: Examples, splits: Sequence[str]) -> None:
        self.examples, self.splits = examples, splits
        self.chain = Chain([examples.dataset(split) for split in splits])

    def for_join(self, plan: JoinPlan) -> Rows:
        read = partial(self.chain.read, columns=plan.row_columns, rows=2**20)
        return Rows(self.chain.units, read, plan.formats, plan.time)

    def write(
        self,
        joined: Joined,
        plan: JoinPlan,
        details: Mapping[str, Any],
        uri: Path,
        parallelism: Parallelism,
        work_dir: Path,
    ) -> None:
        """Publishes the rows with their features. `details` are added to the manifest's."""
        format, staging = self.examples.format, work_dir / "staging"
        formats = {name: plan.feature_formats[name] for name in joined.schema.names}
        conversions = formats_for_records(joined.schema, formats) if format == "tfrecord" else {}
        parts = list(self._parts(joined, staging))
        work = partial(_write_part, self.chain, joined.schema, format, conversions)
        receipts = run_units(
            work, parts, parallelism, work_dir, label="Writing", resume="", stays=always
        )
        ledger = reconcile(parts, receipts)
        observed = [receipt.value for receipt in receipts]
        formats = complete_formats(joined.schema, formats, observed, ReadOptions()) | conversions
        # Every new row of a table may change a part, so later runs will share none.
        kept = {key: value for key, value in self.examples.details.items() if key != SHARED_PARTS}
        kept["readings"] = stored_form({**(self.examples.formats or {}), **formats})
        publish_examples(uri, staging, self.splits, format, ledger, receipts, kept | dict(details))

    def _parts(self, joined: Joined, staging: Path) -> Iterator["_Part"]:
        """A file for each chunk or, if the user chose the files, for each of those."""
        keeps_files = not self.examples.details.get(SHARED_PARTS)
        for number, split in enumerate(self.splits):
            units = (unit for unit in self.chain.units if unit.dataset == number)
            chunks = (chunk for unit in units for chunk in joined.chunks[unit.key])
            runs = groupby(chunks, lambda chunk: chunk.source if keeps_files else chunk.key)
            for place, members in enumerate(list(run) for _, run in runs):
                path = data_path(staging, split, place, self.examples.format)
                size = sum(chunk.size for chunk in members) + members[0].unit.size
                rows, first = sum(chunk.rows or 0 for chunk in members), members[0]
                yield _Part(first.key, first.source, size, rows, chunks=members, path=path)


@dataclass(frozen=True, kw_only=True)
class _Part(Unit):
    chunks: Sequence[Chunk]
    path: Path

    def reads(self) -> Iterator[ByteRange]:
        return (byte_range for chunk in self.chunks for byte_range in chunk.reads())


def _write_part(
    chain: Chain, added: pa.Schema, format: str, conversions: ColumnFormats, part: _Part
) -> Receipt:
    dataset, observed, rows = chain.datasets[part.chunks[0].unit.dataset], dict[str, Observed](), 0
    schema = None if dataset.schema is None else pa.schema([*dataset.schema, *added])
    amounts = {f.name for f in added if f.type in (pa.float64(), pa.int64())}
    others = [name for name in added.names if name not in amounts]
    with ExamplesWriter(part.path, format, schema, amounts) as writer:
        for _, run in groupby(part.chunks, lambda chunk: chunk.unit.key):
            chunks = list(run)
            unit, count = chain.inner_unit(chunks[0].unit), sum(c.rows or 0 for c in chunks)
            for batch in with_features(
                dataset.read_rows(unit, chunks[0].first, count), chunks, added
            ):
                observe(observed, make_batch({n: batch[n] for n in others}, len(batch)), others)
                writer.write(converted(batch, conversions))
                rows += len(batch)
        return Receipt(part.key, rows, rows, outputs=[writer.close()], value=observed)


def joined_now(
    examples: Examples,
    splits: Sequence[str],
    plan: JoinPlan,
    parallelism: Parallelism,
    work_dir: Path,
) -> Examples:
    """A copy of these splits in `work_dir`, with all of the plan's features."""
    rows, uri = ExampleRows(examples, splits), work_dir / "examples"
    matches = join_as_now(plan, rows.for_join(plan), parallelism, work_dir)
    compare_with_training(matches, plan, allowed=plan.row_columns)
    rows.write(matches[0].joined, plan, {}, uri, parallelism, work_dir)
    return open_examples(uri)
