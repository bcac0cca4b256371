"""How ExampleGen divides and writes its rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class IngestSettings:
    """None of these depends on the machine, so neither does the artifact.

    Attributes:
        shares: Each split's share of the rows. Empty if the input comes already split.
        split_by: The column whose value decides the split, instead of the whole row.
        num_files: Files in each split. By default there is one for about every 32 MB of input.
        opaque_records: The TFRecords are not tf.Examples, and are copied without being decoded.
    """

    shares: Mapping[str, int] = field(default_factory=dict)
    split_by: str | None = None
    shuffle: bool = True
    seed: int = 0
    num_files: int | None = None
    format: str = "parquet"
    opaque_records: bool = False

    def problems(self) -> Iterator[str]:
        if self.seed < 0:
            yield "seed cannot be negative."
        if self.num_files is not None and self.num_files < 1:
            yield "num_files must be at least 1."
