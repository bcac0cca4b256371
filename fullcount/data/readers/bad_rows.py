"""What happens to a malformed row: the run fails and names it, or it is saved aside and counted."""

import base64
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fullcount.engine import Counts, Ledger, Receipt, Unit
from fullcount.errors import InputError, notify
from fullcount.storage.files import temporary_name
from fullcount.storage.locations import written_to
from fullcount.storage.paths import StrPath

_MALFORMED = "malformed"
# The other reasons for which a reader drops a row.
BLANK, REPEATED_HEADER, UNITS, TOTALS, NOTES = NO_DATA = (
    *("blank", "repeated_header"),
    *("units", "totals", "notes"),
)
_QUARANTINE_VERSION = 1


@dataclass(frozen=True)
class BadRow:
    """`place` counts lines or records from 0 within the unit. `fatal` rules out quarantine."""

    place: int
    cause: str
    raw: bytes = b""
    fatal: bool = False


@dataclass
class UnitScan:
    """What a unit's prescan found. A fault is raised later, since its line needs earlier units."""

    rows: int = 0
    places: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    fault: BadRow | None = None
    spill: Path | None = None

    def reject(self, bad_rows: Iterable[BadRow], spill: Path | None) -> None:
        """Saves the current chunk's bad rows to `spill`, or notes the first as the fault."""
        lines = []
        for row in bad_rows:
            place = self.places + row.place
            if spill is None or row.fatal:
                self.fault = BadRow(place, row.cause, fatal=row.fatal)
                return
            lines.append(json.dumps([place, row.cause, base64.b64encode(row.raw).decode()]) + "\n")
        if spill and lines:
            self.spill = self.spill or temporary_name(spill)
            with self.spill.open("a") as file:
                file.writelines(lines)
            self.dropped[_MALFORMED] += len(lines)

    def receipt(self, unit: Unit) -> Receipt:
        dropped = +self.dropped
        return Receipt(unit.key, self.rows + dropped.total(), self.rows, dict(dropped), value=self)


def merge_scans(scans: Iterable[tuple[str, UnitScan]], noun: str) -> tuple[Ledger, list[Path]]:
    """Raises the first fault, or returns the dropped rows' counts and the quarantine files.

    Args:
        scans: Each unit's source and scan, in input order.
        noun: What a place is: "line" or "record".
    """
    files: dict[str, Counts] = {}
    quarantine: list[Path] = []
    places: Counter[str] = Counter()
    for source, scan in scans:
        first = places[source] + 1
        if scan.fault:
            raise row_error(source, noun, first + scan.fault.place, scan.fault)
        if scan.spill:
            quarantine.append(scan.spill.with_name(f"{scan.spill.name}-{len(quarantine)}.jsonl"))
            with quarantine[-1].open("w") as file:
                file.writelines(_numbered(scan.spill, source, noun, first))
        places[source] += scan.places
        if dropped := +scan.dropped:
            files[source] = files.get(source, Counts()) + Counts(dropped.total(), 0, dropped)
    ledger = Ledger(files)
    for reason, rows in ledger.total.rows_dropped.items():
        where = next(source for source, counts in files.items() if reason in counts.rows_dropped)
        remedy = "" if reason == _MALFORMED else " Set `keep_all_rows` to keep them."
        notify(f"Set aside {rows:,} rows as {reason}, the first in {where}.{remedy}")
    return ledger, quarantine


def row_error(source: str, noun: str, number: int, row: BadRow) -> InputError:
    remedy = "" if row.fatal else " Fix it, or set `on_bad_row` to quarantine."
    return InputError(f"{source}, {noun} {number}: {row.cause}.{remedy}")


def save_quarantine(parts: Sequence[Path], path: StrPath) -> None:
    with written_to(path) as temporary, temporary.open("w") as whole:
        for part in parts:
            with part.open() as file:
                whole.writelines(file)


def _numbered(spill: Path, source: str, noun: str, first: int) -> Iterator[str]:
    with spill.open() as file:
        for line in file:
            place, cause, encoded = json.loads(line)
            entry = {"version": _QUARANTINE_VERSION, "file": source, noun: first + place}
            try:
                content = {"text": base64.b64decode(encoded).decode()}
            except UnicodeDecodeError:
                content = {"base64": encoded}
            yield json.dumps({**entry, "cause": cause, **content}) + "\n"
