"""Work units, their receipts, and the ledger that adds up rows in, out and dropped by file."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from fullcount.errors import LedgerError, quote
from fullcount.storage.byte_ranges import ByteRange
from fullcount.storage.mirror import url_of

# The reason for the rows that a user's function removes.
FILTERED = "filtered_by_preprocessing_fn"


@dataclass(frozen=True)
class Unit:
    """One element of a plan. A plan depends on the input alone, never on the worker count.

    Attributes:
        key: Unique within the plan, and safe in a file name.
        source: The input file whose rows these are.
        size: Bytes to read. The largest units start first.
        rows: The rows it must hold, where an earlier pass or a manifest says so.
    """

    key: str
    source: str
    size: int
    rows: int | None = None

    @property
    def members(self) -> Sequence["Unit"]:
        """The units that run as this one."""
        return [self]

    def reads(self) -> Iterable[ByteRange]:
        """The parts of earlier jobs' files that it takes, which may have to come from a store."""
        return ()


@dataclass(frozen=True)
class OutputFile:
    """A file as its writer left it."""

    path: str
    rows: int
    size: int
    digest: str


@dataclass
class Receipt:
    """What a worker did with one unit. `value` is a small result; bulk data goes to files."""

    unit: str
    rows_in: int = 0
    rows_out: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    outputs: list[OutputFile] = field(default_factory=list)
    value: Any = None


@dataclass(frozen=True)
class Counts:
    rows_in: int = 0
    rows_out: int = 0
    rows_dropped: Mapping[str, int] = field(default_factory=dict)

    def __add__(self, other: "Counts") -> "Counts":
        dropped = Counter(self.rows_dropped) + Counter(other.rows_dropped)
        return Counts(
            self.rows_in + other.rows_in,
            self.rows_out + other.rows_out,
            {reason: int(rows) for reason, rows in sorted(dropped.items())},
        )


@dataclass(frozen=True)
class OddCells:
    """A column's cells that are not of its type, and so are missing. `place` is the first one's."""

    count: int
    file: str
    place: str

    def describe(self, column: str) -> str:
        cells = (
            "1 cell does not fit and is"
            if self.count == 1
            else f"{self.count:,} cells do not fit and are"
        )
        return f"In column {quote(column)}, {cells} missing, from {self.file}, {self.place}."


@dataclass(frozen=True)
class Ledger:
    """One stage's counts by input file, and its odd cells by column."""

    files: Mapping[str, Counts] = field(default_factory=dict)
    odd_cells: Mapping[str, OddCells] = field(default_factory=dict)

    @property
    def total(self) -> Counts:
        return sum(self.files.values(), Counts())

    def __add__(self, other: "Ledger") -> "Ledger":
        files = dict(self.files)
        for source, counts in other.files.items():
            files[source] = files.get(source, Counts()) + counts
        odd_cells = dict(other.odd_cells)
        for name, odd in self.odd_cells.items():
            more = odd_cells[name].count if name in odd_cells else 0
            odd_cells[name] = replace(odd, count=odd.count + more)
        return Ledger(files, odd_cells)

    def to_dict(self) -> dict[str, Any]:
        files = {
            str(url_of(source) or source): asdict(counts) for source, counts in self.files.items()
        }
        odd_cells = {
            name: asdict(replace(odd, file=str(url_of(odd.file) or odd.file)))
            for name, odd in sorted(self.odd_cells.items())
        }
        return {**asdict(self.total), "files": files, "odd_cells": odd_cells}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Ledger":
        files = {source: Counts(**counts) for source, counts in stored["files"].items()}
        return cls(files, {n: OddCells(**odd) for n, odd in stored.get("odd_cells", {}).items()})


def ranges_by_size(sizes: Sequence[int], target: int) -> Iterator[tuple[int, int]]:
    """Groups consecutive items into ranges of about `target` bytes. There is always one range."""
    start = total = 0
    for index, size in enumerate(sizes):
        if total >= target:
            yield start, index
            start, total = index, 0
        total += size
    yield start, len(sizes)


def reconcile(units: Sequence[Unit], receipts: Sequence[Receipt]) -> Ledger:
    """Checks that the receipts cover the plan exactly once and that every unit balances."""
    by_unit = defaultdict(list)
    for receipt in receipts:
        by_unit[receipt.unit].append(receipt)
    files: dict[str, Counts] = defaultdict(Counts)
    for unit in units:
        unit_receipts = by_unit.pop(unit.key, [])
        if fault := _fault(unit, unit_receipts):
            raise LedgerError(
                f"{unit.source}: work unit {unit.key} {fault}. Nothing was published. "
                "Check that the file did not change during the run, then run again."
            )
        receipt = unit_receipts[0]
        files[unit.source] += Counts(int(receipt.rows_in), int(receipt.rows_out), receipt.dropped)
    if by_unit:
        raise LedgerError(f"Work unit {next(iter(by_unit))} ran but was not in the plan.")
    return Ledger(dict(files))


def _fault(unit: Unit, receipts: Sequence[Receipt]) -> str | None:
    if not receipts:
        return "is missing"
    if len(receipts) > 1:
        return f"was repeated: it has {len(receipts)} receipts"
    receipt = receipts[0]
    dropped = sum(receipt.dropped.values())
    if unit.rows is not None and receipt.rows_in != unit.rows:
        return f"read {receipt.rows_in:,} rows where {unit.rows:,} were counted before"
    if receipt.rows_in != receipt.rows_out + dropped:
        return (
            f"read {receipt.rows_in:,} rows but accounts for {receipt.rows_out:,} kept "
            f"and {dropped:,} dropped"
        )
    written = sum(output.rows for output in receipt.outputs)
    if receipt.outputs and written != receipt.rows_out:
        return f"kept {receipt.rows_out:,} rows but wrote {written:,}"
    return None
