"""The datasets of the Transform benchmarks, and the check that two runs agree."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from tensorflow_metadata.proto.v0 import schema_pb2

from benchmarks.criteo_data import write_criteo
from benchmarks.criteo_workflow import CRITEO_TYPES, read_options, schema_of
from benchmarks.measure import RESULTS, ROOT
from fullcount import Parallelism
from fullcount.data.examples import open_examples
from fullcount.data.feature_types import to_tfx_batch
from fullcount.data.ingest.run import ingest
from fullcount.data.ingest.settings import IngestSettings
from fullcount.data.manifest import read_manifest
from fullcount.read_options import ReadOptions
from fullcount.storage.files import work_area

FOLDER = RESULTS / "transform"
_FLIGHT_TYPES = {
    **dict.fromkeys(["month", "day", "sched_dep_time", "sched_arr_time", "distance"], "int"),
    **dict.fromkeys(["carrier", "origin", "dest"], "string"),
    "arr_delay": "int",
}
_BUCKETS, _EPSILON = 10, 0.01


@dataclass(frozen=True)
class Workload:
    """`name` is "criteo" or "flights", and also names the module in configs/."""

    name: str
    rows: int

    @property
    def schema(self) -> schema_pb2.Schema:
        return schema_of(CRITEO_TYPES if self.name == "criteo" else _FLIGHT_TYPES)

    def examples(self, format: str) -> Path:
        """An Examples artifact, split 2:1, made on first use."""
        uri = FOLDER / f"{self.name}-{self.rows}-{format}"
        if read_manifest(uri) is None:
            shutil.rmtree(uri, ignore_errors=True)
            # Stock cannot split a gzip file, so each of its workers needs some.
            files = 4 if format == "tfrecord" else None
            settings = IngestSettings({"train": 2, "eval": 1}, format=format, num_files=files)
            with work_area(FOLDER) as work_dir:
                path, options = self._text(work_dir / "text")
                ingest({"all": path}, options, settings, uri, Parallelism(), work_dir)
        return uri

    def _text(self, folder: Path) -> tuple[Path, ReadOptions]:
        if self.name == "criteo":
            return write_criteo(folder, self.rows), read_options(CRITEO_TYPES)
        flights = ROOT / "data" / "flights" / "flights.csv"
        if not flights.exists():
            subprocess.run([sys.executable, ROOT / "data" / "unpack_flights.py"], check=True)
        folder.mkdir()
        with flights.open() as source, (folder / "flights.csv").open("w") as target:
            target.writelines(islice(source, self.rows + 1))
        return folder, ReadOptions(types=_FLIGHT_TYPES)


def check_agreement(ours: Path, stock: Path) -> None:
    """The same vocabulary bytes and the same rows. Buckets come from sketches, so each side's are
    held to tf.Transform's stated error instead."""
    vocabularies = [
        {path.name: path.read_bytes() for path in run.glob("transform_graph/*/assets/*")}
        for run in (ours, stock)
    ]
    if not vocabularies[0] or vocabularies[0] != vocabularies[1]:
        raise AssertionError(f"The vocabularies in {ours} and {stock} differ.")
    for split in ("train", "eval"):
        digests = []
        for run in (ours, stock):
            columns = _columns(run / "transformed_examples", split)
            for name in [name for name in columns if name.endswith("_bucketized")]:
                buckets = columns.pop(name)
                if split == "train":
                    _check_buckets(name, buckets, columns[name.removesuffix("_bucketized")])
            digests.append((list(columns), np.sort(_row_hashes(columns)).tobytes()))
        if digests[0] != digests[1]:
            raise AssertionError(f"The {split} rows in {ours} and {stock} differ.")


def batches_of(uri: Path, split: str, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    dataset = open_examples(uri).dataset(split)
    for unit in dataset.units:
        yield from dataset.read(unit, columns)


def _columns(uri: Path, split: str) -> dict[str, np.ndarray]:
    table = pa.Table.from_batches(map(to_tfx_batch, batches_of(uri, split)))
    return {
        name: np.concatenate([chunk.flatten().to_numpy() for chunk in table[name].chunks])
        for name in sorted(table.column_names)
    }


def _row_hashes(columns: dict[str, np.ndarray]) -> np.ndarray:
    hashes = np.zeros(1, np.uint64)
    for values in columns.values():
        bits = values.view(f"u{values.itemsize}").astype(np.uint64)
        hashes = (hashes ^ bits) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes


def _check_buckets(name: str, buckets: np.ndarray, values: np.ndarray) -> None:
    for bucket in range(1, _BUCKETS):
        edge = values[buckets >= bucket].min()
        below, up_to = np.mean(values < edge), np.mean(values <= edge)
        if not below - _EPSILON <= bucket / _BUCKETS <= up_to + _EPSILON:
            raise AssertionError(f"{name}: edge {bucket} lies at ranks {below} to {up_to}.")
