"""The first rows of a few input files, read as a run would read them, however large the input."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from fullcount.engine import Counts, Ledger, Parallelism, work_area
from fullcount.errors import InputError
from fullcount.formats import Dataset, ReadOptions
from fullcount.formats.columns import conform, single_batch, unify
from fullcount.formats.files import Paths, list_files
from fullcount.formats.planning import check_expected_rows, plan_files
from fullcount.formats.sniff import sniff_format, with_encoding
from fullcount.formats.streams import Source, open_source

SAMPLE_BYTES = 32 * 2**20
SAMPLE_FILES = 16
# A TFRecord's length, and the checksums of that and of its content.
_FRAME_BYTES = 16


@dataclass(frozen=True)
class Sample:
    """`files` are all of the input's. `is_whole` says that `rows` are all of its rows, too."""

    rows: pa.RecordBatch
    format: str
    files: Sequence[str]
    is_whole: bool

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


def take_sample(paths: Paths, options: ReadOptions) -> Sample:
    files = list_files(paths)
    steps = min(len(files), SAMPLE_FILES)
    chosen = [files[step * (len(files) - 1) // max(1, steps - 1)] for step in range(steps)]
    share = SAMPLE_BYTES // steps
    with work_area(None, "fullcount") as work_dir:
        heads = {}
        for number, file in enumerate(chosen):
            if head := _head(open_source(file), options, share):
                heads[file] = work_dir / f"{number}.head"
                heads[file].write_bytes(head)
        with _named_as_originals(heads):
            stand_ins = [str(heads[file]) if file in heads else file for file in chosen]
            dataset = plan_files(stand_ins, options, Parallelism(), work_dir)
            batches, was_cut = _first_batches(dataset, share)
    schema = dataset.schema or unify(batch.schema for batch in batches)
    rows = single_batch(pa.Table.from_batches([conform(b, schema) for b in batches], schema))
    is_whole = len(chosen) == len(files) and not heads and not was_cut
    if is_whole:
        read = Ledger({"": Counts(rows.num_rows, rows.num_rows)})
        check_expected_rows(options, read + dataset.set_aside, paths)
    if not rows.num_rows:
        raise InputError(f"{chosen[0]} holds no rows. Check the path.")
    return Sample(rows, dataset.format, files, is_whole)


def _head(source: Source, options: ReadOptions, size: int) -> bytes:
    """Whole records from the start of a file that planning would read to its end. Else nothing."""
    format = options.format or sniff_format(source)
    if format in ("csv", "jsonl"):
        source = with_encoding(source, options.encoding)
    elif format != "tfrecord":
        return b""
    head = b""
    for chunk in source.chunks(size=size + 1):
        if len(head := head + chunk) > size:
            break
    else:
        return b""
    if format == "tfrecord":
        return head[: _last_record_end(head)]
    head = head[: _last_line_end(head, (options.quote or '"').encode())]
    return head.decode().encode(source.encoding) if source.encoding and head else head


def _last_record_end(head: bytes) -> int:
    start = end = 0
    while end <= len(head):
        start, end = end, end + _FRAME_BYTES + int.from_bytes(head[end : end + 8], "little")
    return start


def _last_line_end(head: bytes, quote: bytes) -> int:
    """The end of the last line that is outside quotes or, if a stray quote hides it, any line."""
    unescaped = head.replace(b"\\\\", b"  ").replace(b"\\" + quote, b"  ")
    ends = [found.end() for found in re.compile(rb"\r\n?|\n").finditer(head, len(head) // 2)]
    quotes, later = unescaped.count(quote), len(head)
    for end in reversed(ends):
        quotes, later = quotes - unescaped.count(quote, end, later), end
        if quotes % 2 == 0:
            return end
    return ends[-1] if ends else 0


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


@contextmanager
def _named_as_originals(heads: Mapping[str, Path]) -> Iterator[None]:
    """Makes errors and notices about a file's head name the file."""

    def renamed(text: str) -> str:
        for file, head in heads.items():
            text = text.replace(str(head), file)
        return text

    def rename(record: logging.LogRecord) -> bool:
        record.msg, record.args = renamed(record.getMessage()), ()
        return True

    handlers = list(logging.getLogger("fullcount").handlers)
    for handler in handlers:
        handler.addFilter(rename)
    try:
        yield
    except InputError as error:
        raise InputError(renamed(str(error))) from None
    finally:
        for handler in handlers:
            handler.removeFilter(rename)
