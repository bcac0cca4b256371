"""The first rows of a few input files, read as a run would read them, however large the input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from fullcount.engine import Counts, Ledger, Parallelism
from fullcount.errors import InputError
from fullcount.kernels.columns import empty_batch, list_parts, make_batch, named_columns
from fullcount.read_options import ReadOptions
from fullcount.readers.conversion import single_values
from fullcount.readers.dataset import Dataset
from fullcount.readers.observing import Observed, complete_readings, observe
from fullcount.readers.planning import check_expected_rows, plan_files
from fullcount.readers.readings import Readings
from fullcount.readers.schemas import concatenate
from fullcount.readers.streams import open_source
from fullcount.readers.tables import Listing, find_input
from fullcount.storage.files import work_area
from fullcount.storage.paths import Paths

SAMPLE_BYTES = 32 * 2**20
SAMPLE_FILES = 16


@dataclass(frozen=True)
class Sample:
    """`files` are all of the input's. `is_whole` says that `rows` are all of its rows, too."""

    rows: pa.RecordBatch
    format: str
    files: Sequence[str]
    is_whole: bool
    known: Readings

    def readings(self, options: ReadOptions) -> Readings:
        """Those that ExampleGen would record, as far as these rows tell."""
        observed: dict[str, Observed] = {}
        observe(observed, self.rows)
        if not self.is_whole:  # Later rows may well show the order of their dates.
            for own in observed.values():
                if own.senses and ("time", "dmy") in own.senses and not options.date_order:
                    own.senses = {k: v for k, v in own.senses.items() if k != ("time", "mdy")}
        return complete_readings(self.rows.schema, self.known, [observed], options)

    @property
    def names(self) -> list[str]:
        return self.rows.schema.names

    @property
    def description(self) -> str:
        files = f"{len(self.files):,} {self.format} file" + "s" * (len(self.files) > 1)
        return f"{files} with {len(self.names):,} columns; read {self.extent}"

    @property
    def extent(self) -> str:
        rows = f"{self.rows.num_rows:,} rows"
        return f"all {rows}" if self.is_whole else f"a sample of {rows}"


def take_sample(paths: Paths, options: ReadOptions, listing: Listing | None = None) -> Sample:
    """`listing` is that of `paths`, if they are an input's splits."""
    listing = listing or find_input(paths)
    files = listing.files
    steps = min(len(files), SAMPLE_FILES)
    chosen = [files[step * (len(files) - 1) // max(1, steps - 1)] for step in range(steps)]
    share = SAMPLE_BYTES // steps
    heads = {file: share for file in chosen if len(open_source(file).head(share + 1)) > share}
    with work_area() as work_dir:
        dataset = plan_files(
            replace(listing, files=chosen), options, Parallelism(), work_dir, sampled=heads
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
    return Sample(rows, dataset.format, files, is_whole, dataset.readings)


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
