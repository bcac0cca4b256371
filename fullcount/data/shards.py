"""`read_examples`: one worker's share of the rows as Arrow batches, with no TensorFlow.

Which rows a worker gets never depends on the seed or the epoch; only their order does. So shards
stay disjoint and complete even when workers disagree on either.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.data import shard_policy
from fullcount.data.column_formats import written_times
from fullcount.data.examples import open_dataset
from fullcount.data.readers.dataset import Dataset
from fullcount.data.readers.schemas import concatenate
from fullcount.engine import Ledger, Parallelism, Receipt, Unit, reconcile, run_units
from fullcount.engine.kernels.columns import take
from fullcount.errors import InputError, LedgerError, naming, notify, require_known
from fullcount.read_options import ReadOptions
from fullcount.storage.files import Scratch, work_area
from fullcount.storage.paths import Paths

Batches = Iterator[pa.RecordBatch]

_INTERLEAVED_ROWS = 4096


class Cutter:
    """Hands out a stream's rows in batches of any size."""

    def __init__(self, batches: Batches, schema: pa.Schema | None = None) -> None:
        self._batches = batches
        self._held = pa.RecordBatch.from_pylist([], schema=schema or pa.schema([]))

    def take(self, size: int) -> pa.RecordBatch:
        """The next `size` rows, or as many as are left."""
        parts, rows = [self._held], self._held.num_rows
        while rows < size and (batch := next(self._batches, None)) is not None:
            parts.append(batch)
            rows += batch.num_rows
        parts = [part for part in parts if part.num_rows] or [self._held]
        # Only the rows that are needed are copied; the rest of the last part stays a view.
        used = parts[-1].num_rows - max(0, rows - size)
        self._held = parts[-1].slice(used)
        return concatenate([*parts[:-1], parts[-1].slice(0, used)])


def evenly(batches: Batches, size: int) -> Batches:
    return itertools.takewhile(len, map(Cutter(batches).take, itertools.repeat(size)))


def _in_slot(batches: Batches, position: int, period: int, slot: range) -> Batches:
    """The rows whose number, counted from `position`, falls in `slot` of each `period`."""
    for batch in batches:
        places = np.arange(position, position + batch.num_rows) % period
        position += batch.num_rows
        if (rows := np.flatnonzero((places >= slot.start) & (places < slot.stop))).size:
            yield take(batch, rows)


def interleave(streams: Iterable[Batches], width: int) -> Batches:
    """A row from each of `width` streams in turn. When all have ended, the next `width` start."""
    streams = iter(streams)
    while group := [evenly(s, _INTERLEAVED_ROWS) for s in itertools.islice(streams, width)]:
        for turn in itertools.zip_longest(*group):
            parts = [part for part in turn if part is not None]
            places = np.concatenate([np.arange(part.num_rows) for part in parts])
            yield take(concatenate(parts), np.argsort(places, kind="stable"))


def shuffled(batches: Batches, buffer_rows: int, rng: np.random.Generator) -> Batches:
    for batch in evenly(batches, buffer_rows):
        yield take(batch, rng.permutation(batch.num_rows))


@dataclass(frozen=True)
class RowFilter:
    """Keeps the rows that `mask` marks, given a batch with `column`. The rest count as `reason`."""

    column: str
    mask: Callable[[pa.RecordBatch], np.ndarray]
    reason: str


class CountedInput:
    """The files to be sharded, as units that can be counted and read by row range."""

    _scratch: Scratch

    def __init__(
        self, datasets: Sequence[Dataset], parallelism: Parallelism, keep: RowFilter | None = None
    ) -> None:
        self._units = [(dataset, unit) for dataset in datasets for unit in dataset.units]
        self._parallelism = parallelism
        self._keep = keep
        self.schema = datasets[0].schema
        files: dict[tuple[int, str], list[int]] = {}
        for number, (dataset, unit) in enumerate(self._units):
            files.setdefault((id(dataset), unit.source), []).append(number)
        #: The numbers of each file's units, in input order.
        self.files = list(files.values())

    @classmethod
    def open(cls, path: Paths, options: ReadOptions | None = None, **others: Any) -> "CountedInput":
        scratch, parallelism = Scratch(), others.pop("parallelism", Parallelism())
        dataset = open_dataset(path, options or ReadOptions(), parallelism, scratch.path)
        counted = cls([dataset.read_as(written_times(dataset.formats))], parallelism, **others)
        counted._scratch = scratch
        return counted

    @property
    def ledger(self) -> Ledger:
        return self._row_counts[0]

    @property
    def counts(self) -> list[int]:
        """The rows in each unit. A unit is read to count them if no manifest or footer tells."""
        return self._row_counts[1]

    def read(
        self, number: int, columns: Sequence[str] | None, rows: range | None = None
    ) -> Batches:
        """Reads the unit `number`, or only the range `rows` of it."""
        dataset, unit = self._units[number]
        whole = self.counts[number] if self._keep else unit.rows
        if self._keep and whole != unit.rows:
            batches = self._read_kept(number, columns, self._keep)
            if rows is not None:
                batches = _in_slot(batches, 0, self.counts[number], rows)
        elif rows is None:
            batches = dataset.read(unit, columns)
        else:
            batches = dataset.read_rows(unit, rows.start, len(rows), columns)
        expected, rows_read = whole if rows is None else len(rows), 0
        for batch in batches:
            rows_read += batch.num_rows
            yield batch
        if expected not in (None, rows_read):
            raise LedgerError(
                f"{unit.source} gave {rows_read:,} rows where {expected:,} were counted before. "
                "Check that the file did not change during training."
            )

    def _read_kept(self, number: int, columns: Sequence[str] | None, keep: RowFilter) -> Batches:
        dataset, unit = self._units[number]
        needed = None if columns is None else list(dict.fromkeys([*columns, keep.column]))
        for batch in dataset.read(unit, needed):
            yield take(batch, np.flatnonzero(keep.mask(batch)))

    @cached_property
    def _row_counts(self) -> tuple[Ledger, list[int]]:
        units = [Unit(str(i), u.source, u.size, u.rows) for i, (_, u) in enumerate(self._units)]
        if self._keep is None and all(unit.rows is not None for unit in units):
            receipts = [Receipt(unit.key, unit.rows or 0, unit.rows or 0) for unit in units]
        else:
            count = functools.partial(_count, units=self._units, keep=self._keep)
            # On this machine, whatever the runner: the trainer must be able to read them anyway.
            local = Parallelism(self._parallelism.worker_count, self._parallelism.memory_bytes)
            with work_area() as scratch:
                receipts = run_units(count, units, local, scratch, label="Counting rows")
        return reconcile(units, receipts), [receipt.rows_out for receipt in receipts]


def _count(unit: Unit, units: Sequence[tuple], keep: RowFilter | None) -> Receipt:
    dataset, inner = units[int(unit.key)]
    receipt = Receipt(unit.key)
    for batch in dataset.read(inner, [keep.column] if keep else []):
        receipt.rows_in += batch.num_rows
        with naming(unit.source):
            receipt.rows_out += int(keep.mask(batch).sum()) if keep else batch.num_rows
    if keep and receipt.rows_out < receipt.rows_in:
        receipt.dropped[keep.reason] = receipt.rows_in - receipt.rows_out
    return receipt


@dataclass(frozen=True)
class ShardOptions:
    """See `read_examples`. With `epochs` None the rows repeat for ever."""

    num_shards: int = 1
    index: int = 0
    policy: str = "balanced"
    hint: str | None = None
    columns: Sequence[str] | None = None
    batch_size: int | None = None
    global_batch_size: int | None = None
    drop_remainder: bool = False
    interleave: int = 1
    shuffle: bool = False
    shuffle_rows: int = 65_536
    seed: int = 0
    epochs: int | None = 1

    def __post_init__(self) -> None:
        shard_policy.check_shard(self.num_shards, self.index)
        object.__setattr__(self, "policy", shard_policy.parse_policy(self.policy))
        shard_policy.check_count("seed", self.seed, 0)
        for name in ("batch_size", "global_batch_size", "interleave", "shuffle_rows", "epochs"):
            if getattr(self, name) is not None:
                shard_policy.check_count(name, getattr(self, name))
        if self.batch_size and self.global_batch_size:
            raise InputError("Give batch_size or global_batch_size, not both.")
        if self.drop_remainder and not (self.batch_size or self.global_batch_size):
            raise InputError("drop_remainder needs batch_size or global_batch_size.")
        if self.hint is not None and self.policy != "hint":
            raise InputError(f"hint is for policy 'hint', not {self.policy!r}. Remove one.")


class Shard:
    """One worker's share of the input."""

    def __init__(self, counted: CountedInput, options: ShardOptions) -> None:
        self.counted = counted
        self.options = options
        self.policy = self._resolve_policy()
        for name in options.columns or ():
            if counted.schema is not None:
                require_known(name, counted.schema.names, "There is no column {}")

    def batches(self, first_epoch: int = 0) -> Batches:
        options = self.options
        rows = self.stream(first_epoch)
        if options.global_batch_size or options.drop_remainder:
            return map(Cutter(rows, self._schema).take, self.sizes())
        return evenly(rows, options.batch_size) if options.batch_size else rows

    def stream(self, first_epoch: int) -> Batches:
        """This worker's rows, in batches as they come."""
        for epoch in itertools.islice(itertools.count(first_epoch), self.options.epochs):
            is_empty = True
            for batch in filter(len, self._epoch(epoch)):
                is_empty = False
                yield batch
            if is_empty:
                return

    def sizes(self) -> Iterator[int]:
        """The most rows that each step takes."""
        return itertools.islice(itertools.cycle(self._sizes(self.options.index)), self.steps)

    @cached_property
    def steps(self) -> int | None:
        """How many batches there are, or None for no end. Needs one of the batch sizes."""
        options = self.options
        workers = range(options.num_shards) if options.global_batch_size else [options.index]
        shares = [(self.rows(i), sizes) for i in workers if any(sizes := self._sizes(i))]
        if options.epochs is None:
            return None if any(rows for rows, _ in shares) else 0
        if options.drop_remainder:
            return min(shard_policy.full_steps(rows * options.epochs, s) for rows, s in shares)
        return max(shard_policy.steps_to_read(rows * options.epochs, s) for rows, s in shares)

    def rows(self, index: int) -> int:
        """How many rows worker `index` reads in an epoch."""
        total = sum(self.counted.counts)
        if self.policy == "balanced":
            return len(shard_policy.balanced_range(total, self.options.num_shards, index))
        if self.policy == "data":
            return shard_policy.rows_in_slot(total, *self._slot(index))
        return sum(self.counted.counts[number] for file in self._files(index) for number in file)

    def _resolve_policy(self) -> str:
        options, files = self.options, len(self.counted.files)
        policy = options.policy
        if policy == "hint" and options.hint is not None:
            policy = shard_policy.parse_policy(options.hint, ("file", "data"))
        if options.num_shards == 1 or policy == "off":
            return "off"
        if policy == "hint":
            notify("Policy 'hint' was given no hint, so every worker reads every row.")
            return "off"
        if policy == "auto":
            return "file" if files >= options.num_shards else "data"
        if policy == "file" and files < options.num_shards:
            shortage = f"{files} files cannot be shared by {options.num_shards} workers"
            if options.global_batch_size:
                raise InputError(f"{shortage} that train in step. Use policy 'balanced'.")
            if options.index >= files:
                notify(f"{shortage}: shard {options.index} is empty.")
        return policy

    def _files(self, index: int) -> Sequence[Sequence[int]]:
        files = self.counted.files
        return files[index :: self.options.num_shards] if self.policy == "file" else files

    def _slot(self, index: int) -> tuple[int, range]:
        period = self.options.global_batch_size or self.options.num_shards
        return period, shard_policy.batch_slot(period, self.options.num_shards, index)

    def _sizes(self, index: int) -> list[int]:
        options = self.options
        if options.batch_size:
            return [options.batch_size]
        assert options.global_batch_size
        if self.policy == "data":
            return [len(self._slot(index)[1])]
        return shard_policy.rotating_sizes(options.global_batch_size, options.num_shards, index)

    @property
    def _schema(self) -> pa.Schema | None:
        schema, columns = self.counted.schema, self.options.columns
        if schema is None or columns is None:
            return schema
        return pa.schema([schema.field(name) for name in columns])

    def _epoch(self, epoch: int) -> Batches:
        options = self.options
        if self.policy == "data" and not options.shuffle and options.interleave == 1:
            # Reading in order numbers the rows, which saves counting them first.
            numbers = itertools.chain.from_iterable(self.counted.files)
            every_row = (
                b for number in numbers for b in self.counted.read(number, options.columns)
            )
            return _in_slot(every_row, 0, *self._slot(options.index))
        rng = np.random.default_rng([options.seed, epoch, options.index])
        files = self._files(options.index)
        if options.shuffle:
            files = [rng.permutation(files[i]).tolist() for i in rng.permutation(len(files))]
        if self.policy == "balanced":
            files = [units for file in files if (units := [p for p in file if p in self._ranges])]
        readers = (itertools.chain.from_iterable(map(self._read, file)) for file in files)
        rows: Batches = itertools.chain.from_iterable(readers)
        if options.interleave > 1:
            rows = interleave(readers, options.interleave)
        return shuffled(rows, options.shuffle_rows, rng) if options.shuffle else rows

    def _read(self, number: int) -> Iterator[pa.RecordBatch]:
        if self.policy == "balanced":
            return self.counted.read(number, self.options.columns, self._ranges[number])
        batches = self.counted.read(number, self.options.columns)
        if self.policy == "data":
            return _in_slot(batches, self._starts[number], *self._slot(self.options.index))
        return batches

    @cached_property
    def _ranges(self) -> dict[int, range]:
        counts, options = self.counted.counts, self.options
        rows = shard_policy.balanced_range(sum(counts), options.num_shards, options.index)
        return dict(shard_policy.overlaps(counts, rows))

    @cached_property
    def _starts(self) -> list[int]:
        return list(itertools.accumulate(self.counted.counts, initial=0))


def read_examples(
    path: Paths,
    num_shards: int = 1,
    index: int = 0,
    policy: str = "balanced",
    *,
    hint: str | None = None,
    columns: Sequence[str] | None = None,
    batch_size: int | None = None,
    global_batch_size: int | None = None,
    drop_remainder: bool = False,
    interleave: int = 1,
    shuffle: bool = False,
    seed: int = 0,
    epoch: int = 0,
    options: ReadOptions | None = None,
) -> Iterator[pa.RecordBatch]:
    """Shard `index` of `num_shards` of a file, folder, glob or `Split-*` folder.

    Args:
        policy: "balanced" (runs of rows, equal to within one), "file" (every nth file), "data"
            (every nth row), "auto" ("file" if there are enough files, else "data"), "hint" or
            "off" (everything).
        hint: Where policy "hint" splits: "file" or "data". Without it nothing is split.
        batch_size: Rows in each of this worker's batches. By default, as the files give them.
        global_batch_size: Rows in each step, over all workers. Every worker then gets the same
            number of batches, some of which may be empty.
        drop_remainder: Stop at the first step that cannot be filled.
        interleave: Take rows in turn from this many files.
        shuffle: Reorder this worker's rows, differently for each `seed` and `epoch`.
        options: How to read text, where the guesses need overriding.
    """
    shard_policy.check_count("epoch", epoch, 0)
    sharding = num_shards, index, policy, hint, columns
    batching = batch_size, global_batch_size, drop_remainder
    settings = ShardOptions(*sharding, *batching, interleave, shuffle, seed=seed)
    return Shard(CountedInput.open(path, options), settings).batches(epoch)
