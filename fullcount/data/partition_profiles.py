"""A profile of each column in each partition of the input, which validation compares.

ExampleGen takes them as it reads, before any row is filtered, and stores them with the examples.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.data import spellings
from fullcount.data.cell_tally import meaning_of
from fullcount.data.column_formats import ColumnFormat
from fullcount.data.conversion import ConversionError, read_as
from fullcount.data.readers.dataset import UnitGroup
from fullcount.engine import Receipt
from fullcount.engine.kernels.columns import (
    as_floats,
    cast,
    has_any_value,
    is_bytes,
    is_list,
    is_present,
    is_text,
    list_parts,
    named_columns,
)
from fullcount.engine.kernels.hashing import hash_bytes
from fullcount.engine.kernels.numbers import DEFAULT_NULLS
from fullcount.errors import InputError
from fullcount.storage.digests import digest_of, file_digests
from fullcount.storage.layout import PARTITIONS_FILE

_PARTITIONS_VERSION = 1
_PROFILES_FILE = "_partitions.arrow"
POINTS, BUCKETS = 100, 256
WHOLE, NUMBERS, TIMES, TEXT = "whole numbers", "numbers", "times", "text"
_SCHEMA = pa.schema(
    {
        "column": pa.string(),
        "present": pa.int64(),
        "kind": pa.string(),
        "sampled": pa.int64(),
        "points": pa.list_(pa.float64()),
        "shares": pa.list_(pa.float32()),
        "example": pa.string(),
    }
)

# How many of a batch's values are sampled. More would not show in POINTS quantiles.
_SAMPLE = 4096
_EXAMPLE_CHARACTERS = 80
_MIDDLES = (np.arange(POINTS) + 0.5) / POINTS
_NO_POINTS, _NO_SHARES = np.zeros(0), np.zeros(0, np.float32)


class Profile(NamedTuple):
    """Describes a column in some rows, of which `present` have a value.

    Attributes:
        sampled: How many values `points` and `shares` were taken from.
        points: For numbers, POINTS evenly spaced quantiles. Otherwise empty.
        shares: For text, the share of the values in each of BUCKETS hash buckets. Otherwise empty.
        example: For text, a value that is not a number if there is one.
    """

    present: int
    kind: str
    sampled: int
    points: np.ndarray
    shares: np.ndarray
    example: str


# Only the columns that have a value.
Profiles = dict[str, Profile]


@dataclass(frozen=True)
class Partition:
    """A folder or file of the input. `digest` is that of its files' content."""

    name: str
    digest: str
    rows: int


def write_profiles(path: Path, parts: Iterable[Profiles]) -> None:
    with pa.ipc.new_file(str(path), _SCHEMA) as writer:
        for profiles in parts:
            fields = [
                [profile[at] for profile in profiles.values()] for at in range(len(Profile._fields))
            ]
            writer.write_batch(pa.record_batch([list(profiles), *fields], schema=_SCHEMA))


class StoredProfiles:
    def __init__(self, file: Any) -> None:
        self._reader = pa.ipc.open_file(file)

    def __getitem__(self, place: int) -> Profiles:
        names, *fields = (c.to_numpy(False) for c in self._reader.get_batch(place).columns)
        return dict(zip(names, map(Profile._make, zip(*fields, strict=True)), strict=True))


@contextmanager
def open_profiles(path: Path) -> Iterator[StoredProfiles]:
    with pa.OSFile(str(path)) as file:
        yield StoredProfiles(file)


def profiles_path(uri: Path) -> Path:
    """The file with each partition's profiles, in the order of the index."""
    return uri / _PROFILES_FILE


def write_index(uri: Path, partitions: Sequence[Partition]) -> None:
    stored = {"version": _PARTITIONS_VERSION, "partitions": list(map(asdict, partitions))}
    (uri / PARTITIONS_FILE).write_text(json.dumps(stored, indent=1) + "\n")


def read_index(path: Path) -> list[Partition]:
    stored = json.loads(path.read_text())
    if stored["version"] > _PARTITIONS_VERSION:
        raise InputError(f"A later release wrote {path}. Upgrade fullcount.")
    return [Partition(**partition) for partition in stored["partitions"]]


class Profiler:
    """Called with each batch of one unit. In `untyped` formats, text may hold numbers."""

    def __init__(self, untyped: bool) -> None:
        self._untyped, self._parts = untyped, list[Profiles]()

    def __call__(self, batch: pa.RecordBatch) -> None:
        profiles = {name: self._profile(batch, name) for name in named_columns(batch)}
        self._parts.append({name: profile for name, profile in profiles.items() if profile})
        if len(self._parts) == POINTS:  # Each merge rounds, so they are few.
            self._parts = [self.profiles()]

    def profiles(self) -> Profiles:
        return _merged(self._parts)

    def _profile(self, batch: pa.RecordBatch, name: str) -> Profile | None:
        column = batch.column(name)
        values = list_parts(column)[1]
        if not (is_there := is_present(values)).all():
            values = values.filter(pa.array(is_there))
        if not len(values):
            return None
        present = int(has_any_value(batch, name).sum()) if is_list(column.type) else len(values)
        sample = _sampled(values)
        profile = Profile(present, TEXT, len(sample), _NO_POINTS, _NO_SHARES, "")
        typed = ColumnFormat().typed_as(values.type).type
        if typed in ("date", "time"):
            return profile._replace(kind=TIMES)
        if typed in ("int", "float", "duration"):
            return _with_numbers(profile, values)
        text = sample if is_bytes(sample.type) else cast(sample, pa.string())
        counts = np.bincount((hash_bytes(text) % np.uint64(BUCKETS)).astype(int), None, BUCKETS)
        profile = profile._replace(shares=(counts / len(text)).astype(np.float32))
        if not (is_text(values.type) or is_bytes(values.type)):
            return profile._replace(example=text[0].as_py())
        words = values.filter(pc.invert(pc.is_in(values, pa.array(DEFAULT_NULLS, values.type))))
        first = _as_example(words[0]) if len(words) else "0"
        with suppress(ConversionError):  # Most text is ruled out by its first value.
            if self._untyped and meaning_of(first) == "number":
                return _with_numbers(profile, read_as(values, ColumnFormat("float"), name))
        if spellings.meaning_of(first) == "time" and _are_times(words):
            return profile._replace(kind=TIMES)
        odd = words.filter(pc.invert(pc.match_substring_regex(words, r"^[-+\d.,:/ TZ]*$")))
        return profile._replace(example=_as_example(odd[0]) if len(odd) else first)


def _sampled(values: pa.Array) -> pa.Array:
    if len(values) <= _SAMPLE:
        return values
    return values.take(np.random.default_rng(0).integers(len(values), size=_SAMPLE))


def _with_numbers(profile: Profile, values: pa.Array) -> Profile | None:
    numbers = as_floats(values)
    if not len(sample := np.sort(_sampled(pa.array(numbers[~np.isnan(numbers)])).to_numpy())):
        return None  # They are all null values.
    kind = WHOLE if (sample == np.floor(sample)).all() else NUMBERS
    present = profile.present - int(np.isnan(numbers).sum())
    points = sample[(_MIDDLES * len(sample)).astype(int)]
    return profile._replace(present=max(1, present), kind=kind, points=points)


def _as_example(value: pa.Scalar) -> str:
    text = value.as_py()[:_EXAMPLE_CHARACTERS]
    return text.decode(errors="replace") if isinstance(text, bytes) else text


def _are_times(words: pa.Array) -> bool:
    with suppress(pa.ArrowInvalid):  # Bytes that are not text.
        text = cast(words, pa.string()).unique()
        return any(
            not spellings.parse_times(text, order).clock.null_count for order in ("dmy", "mdy")
        )
    return False


def _merged(parts: Sequence[Profiles]) -> Profiles:
    if len(parts) == 1:
        return parts[0]
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: _merge([part[name] for part in parts if name in part]) for name in names}


def _merge(parts: Sequence[Profile]) -> Profile:
    kinds, weights = (
        {part.kind for part in parts},
        np.array([part.present for part in parts], float),
    )
    mixed = NUMBERS if kinds == {NUMBERS, WHOLE} else TEXT
    kind = parts[0].kind if len(kinds) == 1 else mixed
    points, shares = _NO_POINTS, _NO_SHARES
    if all(len(part.points) for part in parts):
        order = np.argsort(joined := np.concatenate([part.points for part in parts]), kind="stable")
        below = np.cumsum(np.repeat(weights, POINTS)[order])
        points = joined[order][below.searchsorted(_MIDDLES * below[-1])]
    if all(len(part.shares) for part in parts):
        shares = np.average([part.shares for part in parts], 0, weights).astype(np.float32)
    sampled = sum(part.sampled for part in parts)
    example = next((part.example for part in parts if part.example), "")
    return Profile(int(weights.sum()), kind, sampled, points, shares, example)


def publish_profiles(
    uri: Path,
    per: str,
    groups: Sequence[UnitGroup],
    receipts: Sequence[Receipt],
    file_splits: Mapping[str, int],
    paths: Sequence[Path],
) -> None:
    """Joins the units' profiles, which each group has left at its path, by partition."""
    places = [
        (unit.source, path, at)
        for group, path in zip(groups, paths, strict=True)
        for at, unit in enumerate(group.units)
    ]
    files = list(dict.fromkeys(source for source, _, _ in places))
    names, digests = _partition_names(files, per, file_splits), file_digests(files)
    members = defaultdict(list)
    for place, receipt in zip(places, receipts, strict=True):
        members[names[place[0]]].append((*place, receipt.rows_in))
    ordered = [(name, members[name]) for name in sorted(members, key=_natural_order)]

    def parts(units: Sequence[tuple[str, Path, int, int]]) -> Profiles:
        pending: list[Profiles] = []
        for _, path, at, _ in units:
            with open_profiles(path) as profiles:
                pending = [
                    *(pending if len(pending) < POINTS else [_merged(pending)]),
                    profiles[at],
                ]
        return _merged(pending)

    write_profiles(profiles_path(uri), (parts(units) for _, units in ordered))
    index = [
        Partition(name, digest_of([digests[u[0]] for u in units]), sum(u[3] for u in units))
        for name, units in ordered
    ]
    write_index(uri, index)


def _partition_names(
    files: Sequence[str], per: str, file_splits: Mapping[str, int]
) -> dict[str, str]:
    """A file's folder or, where all of a split's files are in one, the file itself."""
    folders = defaultdict(set)
    for file in files:
        folders[file_splits.get(file)].add(os.path.dirname(file))

    def partition_of(file: str) -> str:
        folder = os.path.dirname(file)
        is_keyed = "=" in os.path.basename(folder)
        is_folder = per == "partition" and (is_keyed or len(folders[file_splits.get(file)]) > 1)
        return folder if is_folder else file

    names = {file: partition_of(file) for file in files}
    levels = zip(*(name.split("/")[:-1] for name in names.values()), strict=False)
    # A `key=value` folder stays in the names even while it is the only one, so that they last.
    shared = len(
        list(takewhile(lambda level: len(set(level)) == 1 and "=" not in level[0], levels))
    )
    return {file: "/".join(name.split("/")[shared:]) for file, name in names.items()}


def _natural_order(name: str) -> list[int | str]:
    """So that `month=10` follows `month=9`."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", name))]
