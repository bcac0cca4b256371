"""A split's value counts, saved with its statistics so that Transform need not count again."""

import json
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import pyarrow as pa

from fullcount.statistics.distribution import Distribution, Sums
from fullcount.statistics.summary import Summary
from fullcount.storage.digests import digest_of
from fullcount.storage.files import atomic_path

COUNTS_FOLDER, COUNTS_VERSION = "_counts", 1
# Holds 65,536 distinct numbers. Of more it keeps 32,768 evenly spaced ranks.
_NUMBERS_BYTES = 2**20
_OTHER_WEIGHTS = ("nans", "minus_infinities", "plus_infinities", "rank_error")


@dataclass(frozen=True)
class SavedCounts:
    """A folder with an Arrow stream for each column."""

    folder: Path

    def save(self, name: str, summary: Summary, rows: int) -> None:
        """Text is saved only if its counts are exact, since a vocabulary needs them all."""
        if (frequencies := summary.frequencies) and frequencies.dropped is None:
            batch = pa.record_batch([frequencies.weights, frequencies.values], ["count", "token"])
        elif summary.numbers:
            numbers = summary.numbers.compact(_NUMBERS_BYTES)
            extra_weights = {key: float(getattr(numbers, key)) for key in _OTHER_WEIGHTS}
            extra_weights["nans"] += rows - summary.valency.weight
            sums = [str(Fraction(part)) for part in numbers.sums]
            metadata = {"numbers": json.dumps([extra_weights, sums])}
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
        with pa.OSFile(str(self.path(name))) as file:
            return pa.ipc.open_stream(file).read_next_batch()

    def numbers(self, name: str) -> Distribution:
        """Rows without a value are among its `nans`."""
        batch = self.tokens(name)
        extra_weights, (total, squares, zeros) = json.loads(batch.schema.metadata[b"numbers"])
        weights, values = (column.to_numpy() for column in batch.columns)
        sums = Sums(Fraction(total), Fraction(squares), float(Fraction(zeros)))
        return Distribution(values.astype(float), weights, **extra_weights, thinned=sums)
