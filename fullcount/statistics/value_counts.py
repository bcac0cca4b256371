"""A split's value counts, saved with its statistics so that Transform need not read it again."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.data.examples import Examples
from fullcount.engine.kernels.columns import is_present, wrapped
from fullcount.statistics.distribution import Distribution, Sums
from fullcount.statistics.frequencies import Frequencies
from fullcount.statistics.summary import Summary
from fullcount.storage.digests import digest_of
from fullcount.storage.files import atomic_path

COUNTS_FOLDER, _VERSION = "_counts", 4
# Most distinct tokens are in one row only, and no default vocabulary keeps those.
LEAST_COUNT = 2
SAMPLE_ROWS = 8192
# Holds 65,536 distinct numbers. Of more it keeps 32,768 evenly spaced ranks.
_NUMBERS_BYTES = 2**20
_OTHER_WEIGHTS = ("nans", "minus_infinities", "plus_infinities", "rank_error")


def counts_origin(examples: Examples) -> dict[str, Any]:
    """What a manifest says of the counts of these examples."""
    return {"version": _VERSION, "of": [examples.digest("train"), examples.digest("eval")]}


@dataclass(frozen=True)
class SavedCounts:
    """A folder with an Arrow stream for each column.

    Beside a value's count is how often it is `sampled`, in a systematic sample of the rows.
    """

    folder: Path
    is_of_eval: bool = False

    @property
    def of_eval(self) -> "SavedCounts":
        """Eval's are only samples of text, which tell how much of it a vocabulary lacks."""
        return SavedCounts(self.folder / "eval", is_of_eval=True)

    def save(self, name: str, summary: Summary, rows: int) -> None:
        """Of approximate text only the sample is saved, since a vocabulary needs exact counts."""
        target, frequencies = self.path(name), summary.frequencies
        is_exact = frequencies is not None and frequencies.dropped is None
        if self.is_of_eval and not is_exact:  # The dropped tokens are those most often unseen.
            return
        if frequencies and summary.sizes:
            target = target if is_exact else self._sample_path(name)
            least = math.inf if self.is_of_eval else LEAST_COUNT
            batch = _token_table(frequencies, summary.sizes.weight, rows, least)
        elif summary.numbers:
            numbers = summary.numbers.compact(_NUMBERS_BYTES)
            batch = _number_table(numbers, summary.valency.weight, rows)
        else:
            return
        with atomic_path(target) as path, pa.ipc.new_stream(str(path), batch.schema) as file:
            file.write_batch(batch)

    def path(self, name: str) -> Path:
        return self.folder / f"{digest_of(name)}.arrow"

    def _sample_path(self, name: str) -> Path:
        return self.path(name).with_suffix(".sample")

    def tokens(self, name: str) -> pa.RecordBatch:
        return _read(self.path(name))

    def _tables(self, name: str) -> Iterator[pa.RecordBatch]:
        return map(_read, filter(Path.exists, (self.path(name), self._sample_path(name))))

    def has_sample(self, name: str) -> bool:
        """There is none if some of the column's values are infinite."""
        return any("sampled" in table.schema.names for table in self._tables(name))

    def sample(self, name: str) -> pa.Array:
        """For a column of single values."""
        table = next(self._tables(name))
        _, values, sampled = table.columns
        positions = np.repeat(np.arange(len(values)), sampled.to_numpy())
        size = min(int(table.schema.metadata[b"rows"]), SAMPLE_ROWS)
        gaps = pa.nulls(size - len(positions), values.type)
        return pa.concat_arrays([values.take(wrapped(positions)), gaps])

    def rows_with_a_value(self, name: str) -> float:
        """For a column of single values. NaN and empty text are none."""
        return float(self.tokens(name).schema.metadata[b"present"])

    def numbers(self, name: str) -> Distribution:
        """Rows without a value are among its `nans`."""
        batch = self.tokens(name)
        extra_weights, (total, squares, zeros) = json.loads(batch.schema.metadata[b"numbers"])
        weights, values = (batch[column].to_numpy() for column in ("count", "value"))
        sums = Sums(Fraction(total), Fraction(squares), float(Fraction(zeros)))
        return Distribution(values.astype(float), weights, **extra_weights, thinned=sums)


def _token_table(
    frequencies: Frequencies, total: float, rows: int, least_count: float
) -> pa.RecordBatch:
    counts, tokens = frequencies.weights, frequencies.values
    if frequencies.dropped is None:
        sampled = _times_sampled(counts, rows)
        (kept,) = ((counts >= least_count) | (sampled > 0)).nonzero()
    else:  # The rarer half stands in for the tokens that were dropped.
        is_rare, dropped = counts <= np.median(counts), total - counts.sum()
        sampled = _times_sampled(counts + is_rare * (dropped / is_rare.sum()), rows)
        (kept,) = sampled.nonzero()
    columns = [wrapped(counts[kept]), tokens.take(wrapped(kept)), sampled[kept]]
    metadata = {"present": str(counts[is_present(tokens)].sum()), "rows": str(rows)}
    return pa.record_batch(columns, ["count", "token", "sampled"], metadata=metadata)


def _number_table(numbers: Distribution, rows_with_a_value: float, rows: int) -> pa.RecordBatch:
    extra_weights = {key: float(getattr(numbers, key)) for key in _OTHER_WEIGHTS}
    extra_weights["nans"] += rows - rows_with_a_value
    sums = [str(Fraction(part)) for part in numbers.sums]
    metadata = {"numbers": json.dumps([extra_weights, sums]), "present": str(numbers.weight)}
    columns = {"count": numbers.weights, "value": numbers.values}
    if numbers.weight == numbers.finite_weight:
        columns["sampled"] = _times_sampled(numbers.weights, rows)
    return pa.record_batch([*columns.values()], [*columns], metadata=metadata | {"rows": str(rows)})


def _times_sampled(counts: np.ndarray, rows: int) -> np.ndarray:
    """Lays the values' rows end to end, and takes evenly spaced ones."""
    size = min(rows, SAMPLE_ROWS)
    taken = np.ceil(counts.cumsum(dtype=float) * size / rows - 0.5).clip(None, size)
    return np.diff(taken, prepend=0).astype(np.uint16)


def _read(path: Path) -> pa.RecordBatch:
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_stream(file).read_next_batch()
