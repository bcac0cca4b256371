import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.public import tfxio

from fullcount import InputError, read_examples
from fullcount.data.examples import ExamplesWriter
from fullcount.sharding import make_dataset

IDS = 'feature { name: "id" type: INT shape {} presence { min_fraction: 1 } }'
MIXED = """
    feature { name: "pair" type: FLOAT shape { dim { size: 2 } } presence { min_fraction: 1 } }
    feature { name: "name" type: BYTES shape { dim { size: 1 } } presence { min_fraction: 1 } }
    feature { name: "tags" type: BYTES }
    feature { name: "maybe" type: INT }
"""


def schema(text):
    return text_format.Parse(text, schema_pb2.Schema())


def plain(tensor):
    if isinstance(tensor, tf.SparseTensor):
        return [plain(part) for part in (tensor.indices, tensor.values, tensor.dense_shape)]
    return tensor.to_list() if isinstance(tensor, tf.RaggedTensor) else tensor.numpy().tolist()


@pytest.mark.parametrize("lists", ["", "represent_variable_length_as_ragged: true"])
def test_tensors_equal_those_of_the_stock_reader(tmp_path, lists, monkeypatch):
    monkeypatch.setattr("fullcount.tensorflow.tf_data._CHUNK_ROWS", 16)
    rows = range(45)
    batch = pa.RecordBatch.from_pydict(
        {
            "id": list(rows),
            "pair": [[i / 2, -i] for i in rows],
            "name": [f"é{i}" for i in rows],
            "tags": [["t"] * (i % 11 // 3) for i in rows],
            "maybe": [i if i % 13 == 0 else None for i in rows],
        }
    )
    paths = {"tfrecord": tmp_path / "rows.gz", "parquet": tmp_path / "rows.parquet"}
    for format, path in paths.items():
        writer = ExamplesWriter(path, format)
        writer.write(batch)
        writer.close()
    features = schema(IDS + MIXED + lists)
    options = tfxio.TensorFlowDatasetOptions(4, num_epochs=2, shuffle=False, label_key="id")
    reader = tfxio.TFExampleRecord(
        str(paths["tfrecord"]), schema=features, telemetry_descriptors=[]
    )
    stock = reader.TensorFlowDataset(options)
    for path in paths.values():
        ours = make_dataset(path, schema=features, label_key="id", batch_size=4, epochs=2)
        assert ours.element_spec == stock.element_spec
        assert len(ours) == 23
        for actual, expected in zip(ours, stock, strict=True):
            assert tf.nest.map_structure(plain, actual) == tf.nest.map_structure(plain, expected)


@pytest.mark.parametrize("format", ["parquet", "tfrecord", "csv"])
@pytest.mark.parametrize("policy", ["file", "data", "auto", "off", "hint", "balanced"])
def test_batches_are_those_of_read_examples(write_files, format, policy):
    folder = write_files([9, 1, 4], format)
    dataset = make_dataset(folder, 3, 2, policy, schema=schema(IDS), global_batch_size=4)
    expected = read_examples(folder, 3, 2, policy, global_batch_size=4)
    assert [plain(batch["id"]) for batch in dataset] == [
        np.ravel(batch["id"].to_pylist()).tolist() if len(batch) else [] for batch in expected
    ]


def test_each_pass_is_reshuffled_and_the_seed_repeats_them(write_files):
    folder = write_files([30, 10])

    def passes():
        dataset = make_dataset(folder, 2, 0, batch_size=20, shuffle=True, seed=3)
        return [tuple(plain(batch["id"].values)) for batch in dataset.repeat(3)]

    orders = passes()
    assert orders == passes() and len(set(orders)) == 3
    assert all(sorted(order) == list(range(20)) for order in orders)


def test_endless_batches_span_epochs_with_a_known_shape(write_files):
    settings = {"batch_size": 4, "drop_remainder": True, "epochs": None, "schema": schema(IDS)}
    dataset = make_dataset(write_files([3]), **settings)
    assert dataset.element_spec["id"].shape == [4]
    assert [plain(batch["id"]) for batch in dataset.take(2)] == [[0, 1, 2, 0], [1, 2, 0, 1]]
    assert list(make_dataset(write_files([0]), **settings)) == []


def test_bad_arguments(write_files):
    with pytest.raises(InputError, match="Give a `schema`"):
        make_dataset(write_files([3], "tfrecord"), batch_size=2)
    with pytest.raises(InputError, match="Did you mean 'id'"):
        make_dataset(write_files([3]), batch_size=2, label_key="idd")
    with pytest.raises(InputError, match="needs batch_size"):
        make_dataset(write_files([3]))
