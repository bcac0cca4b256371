"""One worker's share of some datasets, as Arrow batches.

Which rows a worker gets never depends on the seed or the epoch; only their order does. So shards
stay disjoint and complete even when workers disagree on either.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from fullcount.errors import InputError, notify, require_known
from fullcount.sharding import arithmetic, streams
from fullcount.sharding.counted import CountedInput
from fullcount.sharding.streams import Batches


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
        arithmetic.check_shard(self.num_shards, self.index)
        object.__setattr__(self, "policy", arithmetic.parse_policy(self.policy))
        arithmetic.check_count("seed", self.seed, 0)
        for name in ("batch_size", "global_batch_size", "interleave", "shuffle_rows", "epochs"):
            if getattr(self, name) is not None:
                arithmetic.check_count(name, getattr(self, name))
        if self.batch_size and self.global_batch_size:
            raise InputError("Give batch_size or global_batch_size, not both.")
        if self.drop_remainder and not (self.batch_size or self.global_batch_size):
            raise InputError("drop_remainder needs batch_size or global_batch_size.")
        if self.hint is not None and self.policy != "hint":
            raise InputError(f"hint is for policy 'hint', not {self.policy!r}. Remove one.")


class Shard:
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
            return map(streams.Cutter(rows, self._schema).take, self.sizes())
        return streams.evenly(rows, options.batch_size) if options.batch_size else rows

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
            return min(arithmetic.full_steps(rows * options.epochs, s) for rows, s in shares)
        return max(arithmetic.steps_to_read(rows * options.epochs, s) for rows, s in shares)

    def rows(self, index: int) -> int:
        """How many rows worker `index` reads in an epoch."""
        total = sum(self.counted.counts)
        if self.policy == "balanced":
            return len(arithmetic.balanced_range(total, self.options.num_shards, index))
        if self.policy == "data":
            return arithmetic.rows_in_slot(total, *self._slot(index))
        return sum(self.counted.counts[number] for file in self._files(index) for number in file)

    def _resolve_policy(self) -> str:
        options, files = self.options, len(self.counted.files)
        policy = options.policy
        if policy == "hint" and options.hint is not None:
            policy = arithmetic.parse_policy(options.hint, ("file", "data"))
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
                notify("%s: shard %d is empty.", shortage, options.index)
        return policy

    def _files(self, index: int) -> Sequence[Sequence[int]]:
        files = self.counted.files
        return files[index :: self.options.num_shards] if self.policy == "file" else files

    def _slot(self, index: int) -> tuple[int, range]:
        period = self.options.global_batch_size or self.options.num_shards
        return period, arithmetic.batch_slot(period, self.options.num_shards, index)

    def _sizes(self, index: int) -> list[int]:
        options = self.options
        if options.batch_size:
            return [options.batch_size]
        assert options.global_batch_size
        if self.policy == "data":
            return [len(self._slot(index)[1])]
        return arithmetic.rotating_sizes(options.global_batch_size, options.num_shards, index)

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
            return streams.in_slot(every_row, 0, *self._slot(options.index))
        rng = np.random.default_rng([options.seed, epoch, options.index])
        files = self._files(options.index)
        if options.shuffle:
            files = [rng.permutation(files[i]).tolist() for i in rng.permutation(len(files))]
        if self.policy == "balanced":
            files = [own for file in files if (own := [p for p in file if p in self._ranges])]
        readers = (itertools.chain.from_iterable(map(self._read, file)) for file in files)
        rows: Batches = itertools.chain.from_iterable(readers)
        if options.interleave > 1:
            rows = streams.interleave(readers, options.interleave)
        return streams.shuffled(rows, options.shuffle_rows, rng) if options.shuffle else rows

    def _read(self, number: int) -> Iterator[pa.RecordBatch]:
        if self.policy == "balanced":
            return self.counted.read(number, self.options.columns, self._ranges[number])
        batches = self.counted.read(number, self.options.columns)
        if self.policy == "data":
            return streams.in_slot(batches, self._starts[number], *self._slot(self.options.index))
        return batches

    @cached_property
    def _ranges(self) -> dict[int, range]:
        counts, options = self.counted.counts, self.options
        wanted = arithmetic.balanced_range(sum(counts), options.num_shards, options.index)
        return dict(arithmetic.overlaps(counts, wanted))

    @cached_property
    def _starts(self) -> list[int]:
        return list(itertools.accumulate(self.counted.counts, initial=0))
