"""A split's value counts, saved with its statistics so that Transform need not count again."""

import json
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
import pyarrow as pa

from fullcount.engine.kernels.columns import is_present, wrapped
from fullcount.statistics.distribution import Distribution, Sums
from fullcount.statistics.summary import Summary
from fullcount.storage.digests import digest_of
from fullcount.storage.files import atomic_path

COUNTS_FOLDER, COUNTS_VERSION = "_counts", 2
# Most distinct tokens are in one row only, and no default vocabulary keeps those.
LEAST_COUNT = 2
# Holds 65,536 distinct numbers. Of more it keeps 32,768 evenly spaced ranks.
_NUMBERS_BYTES = 2**20
_OTHER_WEIGHTS = ("nans", "minus_infinities", "plus_infinities", "rank_error")


@dataclass(frozen=True)
class SavedCounts:
    """A folder with an Arrow stream for each column."""

    folder: Path

    def save(self, name: str, summary: Summary, rows: int) -> None:
        """Text is saved only if its counts are exact, as a vocabulary needs them."""
        if (frequencies := summary.frequencies) and frequencies.dropped is None:
            counts, tokens = frequencies.weights, frequencies.values
            present, kept = counts[is_present(tokens)].sum(), np.flatnonzero(counts >= LEAST_COUNT)
            columns = [wrapped(counts[kept]), tokens.take(wrapped(kept))]
            batch = pa.record_batch(columns, ["count", "token"], metadata={"present": str(present)})
        elif summary.numbers:
            numbers = summary.numbers.compact(_NUMBERS_BYTES)
            extra_weights = {key: float(getattr(numbers, key)) for key in _OTHER_WEIGHTS}
            extra_weights["nans"] += rows - summary.valency.weight
            sums = [str(Fraction(part)) for part in numbers.sums]
            metadata = {
                "numbers": json.dumps([extra_weights, sums]),
                "present": str(numbers.weight),
            }
            batch = pa.record_batch(
                [numbers.weights, numbers.values], ["count", "value"], metadata=metadata
            )
        else:
            return
        with (
            atomic_path(self.path(name)) as path,
            pa.ipc.new_stream(str(path), batch.schema) as file,
        ):
            file.write_batch(batch)

    def path(self, name: str) -> Path:
        return self.folder / f"{digest_of(name)}.arrow"

    def tokens(self, name: str) -> pa.RecordBatch:
        with pa.memory_map(str(self.path(name))) as file:
            return pa.ipc.open_stream(file).read_next_batch()

    def rows_with_a_value(self, name: str) -> float:
        """For a column of single values. NaN and empty text are none."""
        return float(self.tokens(name).schema.metadata[b"present"])

    def numbers(self, name: str) -> Distribution:
        """Rows without a value are among its `nans`."""
        batch = self.tokens(name)
        extra_weights, (total, squares, zeros) = json.loads(batch.schema.metadata[b"numbers"])
        weights, values = (column.to_numpy() for column in batch.columns)
        sums = Sums(Fraction(total), Fraction(squares), float(Fraction(zeros)))
        return Distribution(values.astype(float), weights, **extra_weights, thinned=sums)
