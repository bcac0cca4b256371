"""Reading any input as Arrow batches, and writing and checking the Examples artifact."""

import pyarrow_hotfix  # noqa: F401  Old pyarrow would unpickle code stored in a Parquet file.

from fullcount.formats.adapter import to_tfx_batch
from fullcount.formats.dataset import Dataset, InputUnit
from fullcount.formats.examples import Examples, open_examples, part_path, publish_examples
from fullcount.formats.planning import open_dataset
from fullcount.formats.writer import ExamplesWriter
from fullcount.read_options import ReadOptions

__all__ = [
    "Dataset",
    "Examples",
    "ExamplesWriter",
    "InputUnit",
    "ReadOptions",
    "open_dataset",
    "open_examples",
    "part_path",
    "publish_examples",
    "to_tfx_batch",
]
