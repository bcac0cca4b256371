"""Statistics and schemas from literals."""

import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount import Parallelism, ReadOptions
from fullcount.data.examples import open_dataset
from fullcount.statistics.compute import compute_statistics


def statistics_for(columns, options=None):
    with tempfile.TemporaryDirectory() as folder:
        path, parallelism = Path(folder, "rows.parquet"), Parallelism(1)
        pq.write_table(table := pa.table(columns), path)
        texts = {field.name: "string" for field in table.schema if field.type == pa.string()}
        dataset = open_dataset(path, ReadOptions(types=texts), parallelism, Path(folder, "work"))
        return compute_statistics(dataset, parallelism, Path(folder, "work"), options).proto


def schema_of(text):
    return text_format.Parse(text, schema_pb2.Schema())
