"""Runs our Transform and stock's on the same rows, and reads back what they wrote."""

from pathlib import Path

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf
import tensorflow_transform as tft
import tensorflow_transform.beam as tft_beam
from apache_beam.options.pipeline_options import PipelineOptions
from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx import types
from tfx.types import artifact_utils, standard_artifacts
from tfx_bsl.public import tfxio

from fullcount.components.transform import Transform, TransformExecutor
from fullcount.data.manifest import read_manifest


def schema_of(text):
    return text_format.Parse(text, schema_pb2.Schema())


def feature(name, kind, shape=None):
    dims = " ".join(f"dim {{size: {size}}}" for size in shape or ())
    fixed = "" if shape is None else f"shape {{{dims}}} presence {{min_fraction: 1}}"
    return f'feature {{name: "{name}" type: {kind} {fixed}}}\n'


def write_examples(uri, splits, format="parquet"):
    """`splits` holds, for each split, the rows of each file. A row is a dict, None is missing."""
    for split, files in splits.items():
        folder = Path(uri, f"Split-{split}")
        folder.mkdir(parents=True)
        for number, rows in enumerate(files):
            if format == "parquet":
                table = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows)
                pq.write_table(table, folder / f"{number}.parquet")
            else:
                with tf.io.TFRecordWriter(str(folder / f"{number}.gz"), "GZIP") as writer:
                    for row in rows:
                        writer.write(_example(row).SerializeToString())
    return Path(uri)


def _example(row):
    example = tf.train.Example()
    for name, value in row.items():
        for item in [] if value is None else value if isinstance(value, list) else [value]:
            kind = {int: "int64_list", float: "float_list", bytes: "bytes_list"}[type(item)]
            getattr(example.features.feature[name], kind).value.append(item)
    return example


def run_transform(folder, examples, schema, cache=None, executor=None, payload=None, **arguments):
    """Runs the component's executor with its outputs under `folder`, each named by its key."""
    arguments.setdefault("disable_statistics", True)
    channels = [types.Channel(type=standard_artifacts.Examples)]
    component = Transform(*channels, types.Channel(type=standard_artifacts.Schema), **arguments)
    folder = Path(folder)
    (folder / "schema").mkdir(parents=True)
    (folder / "schema/schema.pbtxt").write_text(text_format.MessageToString(schema))
    inputs = {"schema": [_artifact(standard_artifacts.Schema, folder / "schema")], "examples": []}
    for uri in examples if isinstance(examples, list) else [examples]:
        artifact = _artifact(standard_artifacts.Examples, uri)
        splits = sorted(path.name.removeprefix("Split-") for path in Path(uri).glob("Split-*"))
        artifact.split_names = artifact_utils.encode_split_names(splits)
        if payload:
            artifact.set_string_custom_property("payload_format", payload)
        inputs["examples"].append(artifact)
    if cache:
        inputs["analyzer_cache"] = [_artifact(standard_artifacts.TransformCache, cache)]
    outputs = {key: [_artifact(c.type, folder / key)] for key, c in component.outputs.items()}
    (executor or TransformExecutor()).Do(inputs, outputs, dict(component.exec_properties))
    return folder


def _artifact(kind, uri):
    artifact = kind()
    artifact.uri = str(uri)
    return artifact


def run_stock(folder, examples, schema, function, tf1=False):
    """Stock tf.Transform on TFRecord examples, with its results laid out like `run_transform`."""
    options = PipelineOptions(["--runner=FnApiRunner"])
    context = tft_beam.Context(str(folder / "tmp"), force_tf_compat_v1=tf1)
    with beam.Pipeline(options=options) as pipeline, context:
        raw = {}
        for split in ("train", "eval"):
            source = tfxio.TFExampleRecord(f"{examples}/Split-{split}/*", schema=schema)
            raw[split] = pipeline | split >> source.BeamSource(1000), source.TensorAdapterConfig()
        transform_fn = raw["train"] | tft_beam.AnalyzeDataset(function)
        transform_fn | tft_beam.WriteTransformFn(str(folder / "transform_graph"))
        transformed = (raw["eval"], transform_fn) | tft_beam.TransformDataset(None, True)
        target = f"{folder}/transformed_examples/Split-eval/part"
        (
            transformed
            | tft_beam.EncodeTransformedDataset()
            | beam.io.WriteToTFRecord(target, file_name_suffix=".gz")
        )
    return folder


def read_split(folder, split="eval", artifact="transformed_examples"):
    """Each column as a list of values for each row, read without fullcount."""
    rows = []
    for path in sorted(Path(folder, artifact, f"Split-{split}").iterdir()):
        if path.suffix == ".parquet":
            for row in pq.read_table(path).to_pylist():
                present = {name: value for name, value in row.items() if value is not None}
                rows.append({k: v if isinstance(v, list) else [v] for k, v in present.items()})
            continue
        for record in tf.data.TFRecordDataset(str(path), "GZIP").as_numpy_iterator():
            features = tf.train.Example.FromString(record).features.feature
            kinds = {name: features[name].WhichOneof("kind") for name in features}
            rows.append({n: list(getattr(features[n], k).value) for n, k in kinds.items() if k})
    return {name: [row.get(name) for row in rows] for name in sorted(set().union(*rows))}


def assert_same_column(ours, stock, name, tolerance=1e-4):
    assert [len(row) for row in ours] == [len(row) for row in stock], name
    ours, stock = ([value for row in rows for value in row] for rows in (ours, stock))
    if ours and isinstance(stock[0], float):
        np.testing.assert_allclose(ours, stock, rtol=tolerance, atol=tolerance, err_msg=name)
    else:
        assert ours == stock, name


def assets(folder):
    return {p.name: p.read_bytes() for p in Path(folder).glob("transform_graph/*/assets/*")}


def transformed_schema(folder):
    return tft.TFTransformOutput(str(folder / "transform_graph")).transformed_metadata.schema


def details(folder):
    return read_manifest(folder / "transform_graph").details


def module_file(folder, body, name="user_module.py"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    path = Path(folder, name)
    path.write_text("import tensorflow as tf\nimport tensorflow_transform as tft\n" + body)
    return path
