"""The first rows of a few input files, read as a run would, and what they say of the columns."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.data.column_formats import ColumnFormats
from fullcount.data.conversion import single_values
from fullcount.data.feature_types import BYTES, feature_type
from fullcount.data.ingest.prescan import InputSql
from fullcount.data.ingest.settings import IngestSettings
from fullcount.data.names import is_named_as_id
from fullcount.data.observed_formats import Observed, complete_formats, observe
from fullcount.data.readers.dataset import Dataset
from fullcount.data.readers.planning import check_expected_rows, plan_files
from fullcount.data.readers.schemas import concatenate
from fullcount.data.readers.streams import open_source
from fullcount.data.readers.tables import Listing, find_input
from fullcount.engine import Counts, Ledger, Parallelism
from fullcount.engine.kernels.columns import (
    as_floats,
    empty_batch,
    is_present,
    list_parts,
    make_batch,
    named_columns,
)
from fullcount.errors import InputError, listing, notify, quote, suggestion
from fullcount.features.automatic import Sample
from fullcount.features.columns import Column, values_of
from fullcount.features.raw_schema import columns_of
from fullcount.features.target_encodings import MOST_NUMBERED_CLASSES
from fullcount.model.options import TreeOptions
from fullcount.model.target import LabelReader, Target, infer_target
from fullcount.read_options import ReadOptions
from fullcount.storage.files import work_area
from fullcount.storage.paths import Paths

SAMPLE_BYTES = 32 * 2**20
SAMPLE_FILES = 16
# Counts have this many values, whose rows thin out with this correlation to no more than these.
_FEWEST_COUNTS, _THINNING, _RARE_ROWS, _RARE_SHARE = 7, 0.8, 9, 0.005
# Classes may be numbered from the commonest.
_CLASS_NAME = re.compile(r"(?i)class|categor|label|type|kind|code|group")


@dataclass(frozen=True)
class InputSample:
    """`files` are all of the input's. `is_whole` says that `rows` are all of its rows, too."""

    rows: pa.RecordBatch
    format: str
    files: Sequence[str]
    is_whole: bool
    known: ColumnFormats
    typed_text: Collection[str] = ()

    def formats(self, options: ReadOptions) -> ColumnFormats:
        """Those that ExampleGen would record, as far as these rows tell."""
        observed: dict[str, Observed] = {}
        observe(observed, self.rows, self.typed_text)
        return complete_formats(self.rows.schema, self.known, [observed], options)

    def columns(self, formats: ColumnFormats) -> dict[str, Column]:
        return columns_of(sample_schema(self), self.rows.schema, formats)

    def compiled(self, settings: IngestSettings, options: ReadOptions) -> InputSql:
        """The input's SQL, ready for these rows."""
        return InputSql.of(settings, self.names).with_input(self.rows.schema, self.formats(options))

    @property
    def for_training(self) -> Sample:
        return Sample(self.rows, len(self.rows) if self.is_whole else None)

    @property
    def names(self) -> list[str]:
        return self.rows.schema.names

    @property
    def description(self) -> str:
        files = f"{len(self.files):,} {self.format} file" + "s" * (len(self.files) > 1)
        return f"{files} with {len(self.names):,} columns; read {self.rows_read}"

    @property
    def rows_read(self) -> str:
        rows = f"{self.rows.num_rows:,} rows"
        return f"all {rows}" if self.is_whole else f"a sample of {rows}"


def take_sample(paths: Paths, options: ReadOptions, listing: Listing | None = None) -> InputSample:
    """`listing` is that of `paths`, if they are an input's splits."""
    listing = listing or find_input(paths)
    files = listing.files
    steps = min(len(files), SAMPLE_FILES)
    chosen = [files[step * (len(files) - 1) // max(1, steps - 1)] for step in range(steps)]
    share = SAMPLE_BYTES // steps
    heads = {file: share for file in chosen if len(open_source(file).head(share + 1)) > share}
    with work_area() as work_dir:
        sampled = heads if heads or len(chosen) < len(files) else None
        dataset = plan_files(
            replace(listing, files=chosen), options, Parallelism(), work_dir, sampled=sampled
        )
        batches, was_cut = _first_batches(dataset, share)
    rows = concatenate(batches or [empty_batch(dataset.schema or pa.schema([]))])
    was_cut |= bool(heads) and dataset.format not in ("parquet", "avro")
    is_whole = len(chosen) == len(files) and not was_cut
    if is_whole:
        read = Ledger({"": Counts(rows.num_rows, rows.num_rows)})
        check_expected_rows(options, read + dataset.set_aside, paths)
    if not rows.num_rows:
        raise InputError(f"{chosen[0]} holds no rows. Check the path.")
    if dataset.schema is None:  # tf.Example holds even a single value in a list.
        columns = named_columns(rows).items()
        flat = {n: single_values(c, n) for n, c in columns if list_parts(c)[0].max() <= 1}
        rows = make_batch(named_columns(rows) | flat, rows.num_rows)
    return InputSample(rows, dataset.format, files, is_whole, dataset.formats, dataset.typed_text)


def _first_batches(dataset: Dataset, share: int) -> tuple[list[pa.RecordBatch], bool]:
    """Batches from the start of each file, and whether any were left unread."""
    batches, was_cut = [], False
    room = dict.fromkeys((unit.source for unit in dataset.units), 2 * share)
    for unit in dataset.units:
        was_cut |= room[unit.source] < 0
        for batch in dataset.read(unit) if room[unit.source] >= 0 else ():
            if room[unit.source] < 0:
                was_cut = True
                break
            batches.append(batch)
            room[unit.source] -= batch.nbytes
    return batches, was_cut


def require_column(setting: str, name: str, known: Sequence[str]) -> None:
    if name not in known:
        same = [column for column in known if column.strip().casefold() == name.casefold()]
        hint = suggestion(same[0] if same else name, known)
        raise InputError(f"{setting}: the data has no column {quote(name)}. {hint}")


def sample_target(sample: InputSample, options: TreeOptions) -> Target | None:
    """What the trees would predict. None if the sample, as of a sorted file, cannot tell."""
    name, reader = quote(options.label), LabelReader(options.label)
    if list_parts(sample.rows.column(options.label))[0].max() > 1:
        raise InputError(f"label {name} holds several values a row. Name a column with one.")
    labels = values_of(sample.rows, options.label)
    if pa.types.is_boolean(labels.type):  # As Transform writes them.
        labels = labels.cast(pa.int64())
    reader.read(labels.filter(pa.array(is_present(labels))))
    if len(reader.seen) < 2 and not sample.is_whole:
        notify(f"Label {name} does not vary in {sample.rows_read}, so it was not checked.")
        return None
    if not reader.seen:
        raise InputError(f"label {name} is missing in every row. Name another column.")
    return infer_target([reader], [], options)


def holds_few_counts(sample: InputSample, label: str) -> bool:
    """Whether the label's whole numbers thin out from 0 or 1, to values too rare to be classes."""
    labels = values_of(sample.rows, label)
    is_number = pa.types.is_integer(labels.type) or pa.types.is_floating(labels.type)
    if not is_number or is_named_as_id(label) or _CLASS_NAME.search(label):
        return False
    numbers = as_floats(labels)
    values, rows = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    if not _FEWEST_COUNTS <= len(values) <= MOST_NUMBERED_CLASSES or (values % 1).any():
        return False
    if values[0] not in (0, 1) or rows[-2:].max() > max(_RARE_ROWS, _RARE_SHARE * rows.sum()):
        return False
    return bool(np.ptp(rows) and np.corrcoef(range(len(rows)), np.log(rows))[0, 1] < -_THINNING)


def describe_target(target: Target) -> str:
    if not target.classes:
        return "regression"
    return f"classification into {listing(map(str, target.classes))}"


def sample_schema(sample: InputSample) -> schema_pb2.Schema:
    """The types and shapes that SchemaGen would infer from these rows."""
    schema = schema_pb2.Schema()
    for name, column in named_columns(sample.rows).items():
        lengths = list_parts(column)[0]
        feature = schema.feature.add(name=name, type=(feature_type(column.type) or BYTES).code)
        if 0 < lengths.min() == lengths.max():
            feature.presence.min_fraction = 1
            feature.shape.dim.add(size=int(lengths[0]))
    return schema


def schema_problems(pinned: schema_pb2.Schema, sample: InputSample) -> list[str]:
    """Where the sample's types or columns cannot be those of the schema."""
    sampled = {feature.name: feature for feature in sample_schema(sample).feature}
    name_of, problems = schema_pb2.FeatureType.Name, []
    for feature in pinned.feature:
        name, actual = quote(feature.name), sampled.get(feature.name)
        if feature.deprecated or feature.not_in_environment or feature.in_environment:
            continue
        if actual is None:
            if feature.HasField("shape"):
                problems.append(f"it requires {name}, which the data lacks. Remove the feature.")
        elif actual.type != feature.type and len(list_parts(sample.rows.column(actual.name))[1]):
            # Later rows may turn whole numbers into floats, or numbers into text.
            may_widen = actual.type != schema_pb2.BYTES and feature.type != schema_pb2.INT
            if sample.is_whole or not may_widen:
                problems.append(
                    f"{name} is {name_of(feature.type)} there and {name_of(actual.type)} in the "
                    "data. Correct the schema, or set `input.types`."
                )
    return problems
