"""TFRecord files of tf.Example, planned as whole files or, if uncompressed, byte ranges."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import declared_formats
from fullcount.data.conversion import converted
from fullcount.data.readers.bad_rows import BadRow, UnitScan, merge_scans, row_error
from fullcount.data.readers.dataset import Columns, Dataset, InputUnit, Planning, unit_key
from fullcount.data.readers.schemas import one_type, with_types
from fullcount.data.readers.streams import Source
from fullcount.data.readers.tf_example_decoder import InvalidExample, decode_examples
from fullcount.data.readers.tfrecord import Records, read_records
from fullcount.engine import Receipt, map_in_order
from fullcount.engine.kernels.columns import conform, value_type
from fullcount.errors import listing, naming, notify
from fullcount.read_options import ReadOptions

_NOT_AN_EXAMPLE = "the record is not a valid tf.Example"


@dataclass(frozen=True)
class RecordReader:
    """`numbers` gives the record number at which each byte range starts."""

    source: Source
    options: ReadOptions
    numbers: Mapping[int, int] = field(default_factory=dict)

    def read(self, unit: InputUnit, columns: Columns) -> Iterator[pa.RecordBatch]:
        decode = partial(self.decode, columns=columns)
        for batches, _ in map_in_order(decode, self.records(unit)):
            yield from batches

    def records(self, unit: InputUnit) -> Iterator[Records]:
        return read_records(self.source, unit.start, unit.end, self.numbers.get(unit.start, 0))

    def decode(
        self, records: Records, columns: Columns = None
    ) -> tuple[list[pa.RecordBatch], list[int]]:
        """Verifies and decodes a chunk. Also returns the indices of records set aside."""
        records.verify()
        names = None if columns is None else set(columns)
        bad: list[int] = []
        with naming(records.path):
            batches = self._decode_range(records, 0, len(records), names, bad)
            return [self._with_settings(batch) for batch in batches], bad

    def _decode_range(
        self, records: Records, first: int, last: int, names: set[str] | None, bad: list[int]
    ) -> list[pa.RecordBatch]:
        """Halves the range until each fault is one record."""
        try:
            starts, ends = records.starts[first:last], records.ends[first:last]
            return decode_examples(records.data, starts, ends, names)
        except InvalidExample:
            pass
        if last - first == 1:
            if self.options.on_bad_row == "fail":
                number = records.number + first + 1
                raise row_error(records.path, "record", number, BadRow(0, _NOT_AN_EXAMPLE))
            bad.append(first)
            return []
        middle = (first + last) // 2
        batches = self._decode_range(records, first, middle, names, bad)
        batches += self._decode_range(records, middle, last, names, bad)
        kinds: dict[str, pa.DataType] = {}
        for batch in batches:
            merge_feature_types(kinds, self._with_settings(batch).schema)
        return batches

    def _with_settings(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if not (self.options.types or self.options.exclude):
            return batch
        batch = converted(batch, declared_formats(self.options))
        typed = with_types(batch.schema, self.options.types, self.options.exclude)
        # A feature with no value in this batch may have any type in the next.
        fields = [
            batch.field(f.name) if batch.field(f.name).type == pa.null() else f for f in typed
        ]
        return conform(batch, pa.schema(fields))


def merge_feature_types(kinds: dict[str, pa.DataType], schema: pa.Schema) -> None:
    """Adds the schema's value types to `kinds`."""
    for name, kind in zip(schema.names, map(value_type, schema.types), strict=True):
        if kinds.setdefault(name, kind) != kind:
            kinds[name] = one_type(name, (k for k in (kinds[name], kind) if k != pa.null()))


def plan(sources: Sequence[Source], planning: Planning) -> Dataset:
    units = []
    for number, source in enumerate(sources):
        reader, size = RecordReader(source, planning.options), source.estimated_size
        key = unit_key(number, 0)
        units.append(InputUnit(key, source.path, size, end=source.size, reader=reader))
    _report_unseen_names(units[:1], planning.options)
    large = [
        unit
        for unit, source in zip(units, sources, strict=True)
        if source.splittable and source.size > 2 * planning.smallest_unit_bytes
    ]
    found = {receipt.unit: receipt for receipt in planning.prescan(_find_ranges, large)}
    units = [
        cut
        for unit in units
        for cut in (_cut(unit, found[unit.key]) if unit.key in found else [unit])
    ]
    if planning.options.on_bad_row == "fail":
        return Dataset("tfrecord", units, None)

    receipts = planning.prescan(_scan, units)
    scans = [(unit.source, r.value) for unit, r in zip(units, receipts, strict=True)]
    units = [replace(unit, rows=r.rows_out) for unit, r in zip(units, receipts, strict=True)]
    return Dataset("tfrecord", units, None, *merge_scans(scans, "record"))


def _report_unseen_names(units: Sequence[InputUnit], options: ReadOptions) -> None:
    """There is no schema to check `types` and `exclude` against, so the first records stand in."""
    if not (named := {*options.types, *options.exclude}):
        return
    for unit in units:
        plain = replace(reader_of(unit), options=replace(options, exclude=()))
        for records in islice(plain.records(unit), 1):
            seen = {name for batch in plain.decode(records)[0] for name in batch.schema.names}
            if unseen := sorted(named - seen):
                notify(f"The first records have no {listing(unseen)}. Check the spelling.")


def reader_of(unit: InputUnit) -> RecordReader:
    assert isinstance(unit.reader, RecordReader)
    return unit.reader


def _find_ranges(unit: InputUnit, planning: Planning) -> Receipt:
    """Walks the frames of one large file for where to cut it, and the rows before each cut."""
    numbers, rows, start = {0: 0}, 0, 0
    for records in reader_of(unit).records(unit):
        if records.position - start >= planning.unit_bytes(unit.end):
            start = records.position
            numbers[start] = rows
        rows += len(records)
    return Receipt(unit.key, rows, rows, value=numbers)


def _cut(unit: InputUnit, found: Receipt) -> list[InputUnit]:
    numbers, rows = found.value, found.rows_in
    reader = replace(reader_of(unit), numbers=numbers)
    bounds, counts = [*numbers, unit.end], np.diff([*numbers.values(), rows]).tolist()
    return [
        InputUnit(f"{unit.key}-{n}", unit.source, end - start, counts[n], start, end, reader=reader)
        for n, (start, end) in enumerate(pairwise(bounds))
    ]


def _scan(unit: InputUnit, planning: Planning) -> Receipt:
    reader, scan = reader_of(unit), UnitScan()
    for records in reader.records(unit):
        _, bad = reader.decode(records, columns=())
        raw = [records.data[records.starts[i] : records.ends[i]].tobytes() for i in bad]
        rows = [BadRow(i, _NOT_AN_EXAMPLE, data) for i, data in zip(bad, raw, strict=True)]
        scan.reject(rows, planning.quarantine_path(unit))
        scan.places += len(records)
        scan.rows += len(records) - len(bad)
    return scan.receipt(unit)
