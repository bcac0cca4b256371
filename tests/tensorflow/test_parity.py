"""Our Transform against stock tf.Transform, on the same rows."""

import shutil
import subprocess
import sys

import pytest

from fullcount import Parallelism
from tests.tensorflow import families
from tests.tensorflow.awkward_rows import SCHEMA, make_rows
from tests.tensorflow.support import (
    assert_same_column,
    assets,
    details,
    module_file,
    read_split,
    run_stock,
    run_transform,
    transformed_schema,
    write_examples,
)

TRAIN = make_rows(600, seed=1)
EVAL = make_rows(50, seed=2)
SPLITS = {"train": [TRAIN[:250], TRAIN[250:251], TRAIN[251:]], "eval": [EVAL]}
# Stock reads the rows that break the schema's promise, whether or not the function does.
STOCK_SPLITS = {s: [[r | {"unread": 0} for r in f] for f in files] for s, files in SPLITS.items()}


def ours(folder, examples, function, **arguments):
    name = f"tests.tensorflow.families.{function}"
    return run_transform(folder, examples, SCHEMA, preprocessing_fn=name, **arguments)


def assert_same_results(our_folder, stock_folder, keep=lambda name: True):
    our_columns, stock_columns = read_split(our_folder), read_split(stock_folder)
    for name in filter(keep, {*our_columns, *stock_columns}):
        # Stock averages L-moments over batches, so its estimate moves with their bounds.
        tolerance = 0.05 if name.startswith("tukey") else 1e-4
        assert_same_column(our_columns[name], stock_columns[name], name, tolerance)
    stock_assets = assets(stock_folder)
    for name, content in assets(our_folder).items():
        assert content == stock_assets[name], name


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parity")


@pytest.fixture(scope="module")
def parquet(folder):
    return write_examples(folder / "parquet", SPLITS)


@pytest.fixture(scope="module")
def stock(folder):
    examples = write_examples(folder / "for_stock", STOCK_SPLITS, "tfrecord")
    return run_stock(folder / "stock", examples, SCHEMA, families.everything)


@pytest.fixture(scope="module")
def everything(folder, parquet):
    return ours(folder / "everything", parquet, "everything", output_format="tfrecord")


def test_every_family_matches_stock(everything, stock):
    assert_same_results(everything, stock)
    assert assets(everything).keys() == assets(stock).keys()
    assert len(assets(everything)) == 15


def test_metadata_matches_stock(everything, stock):
    assert transformed_schema(everything) == transformed_schema(stock)
    path = "transform_graph/transformed_metadata/asset_map"
    assert (everything / path).read_text() == (stock / path).read_text()


def test_only_unknown_analyzers_use_stock_and_their_rows_are_counted(everything):
    analysis = details(everything)["analysis"]
    assert len(analysis["stock_analyzers"]) == 3  # Coverage, labels, and the PTransform.
    assert (analysis["phases"], analysis["ledger"]["rows_in"]) == (2, len(TRAIN))


def test_graph_loads_without_fullcount(everything, stock):
    script = """
import sys
sys.modules["fullcount"] = sys.modules["tests"] = None
import tensorflow as tf, tensorflow_transform as tft
output = tft.TFTransformOutput(sys.argv[1])
records = next(iter(tf.data.TFRecordDataset(sys.argv[2], "GZIP").batch(50)))
raw = tf.io.parse_example(records, output.raw_feature_spec())
print(output.transform_raw_features(raw)["ids"].numpy().tolist())
"""
    records = stock.parent / "for_stock/Split-eval/0.gz"
    command = [sys.executable, "-c", script, everything / "transform_graph", records]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.strip() == str([row[0] for row in read_split(stock)["ids"]])


def test_tf1_mode_from_tfrecord_to_parquet_matches_stock(folder, stock):
    examples = write_examples(folder / "records", SPLITS, "tfrecord")
    tf1 = ours(folder / "tf1", examples, "common", force_tf_compat_v1=True, output_format="parquet")
    columns = read_split(tf1)
    assert len(columns) == 10
    assert_same_results(tf1, stock, columns.__contains__)


@pytest.mark.slow
def test_an_empty_split_matches_stock(folder):
    splits = {"train": [[]], "eval": STOCK_SPLITS["eval"]}
    examples = write_examples(folder / "empty", splits, "tfrecord")
    stock = run_stock(folder / "empty_stock", examples, SCHEMA, families.common)
    empty = ours(folder / "empty_ours", examples, "common")
    assert_same_results(empty, stock)
    assert read_split(empty, "train") == {}


@pytest.mark.slow
def test_workers_and_mode_change_nothing(folder, parquet, only_in_processes):
    module = module_file(folder / "code", "from families import common as preprocessing_fn")
    shutil.copy(families.__file__, module.parent)

    def results(name, parallelism):
        run = run_transform(
            folder / name, parquet, SCHEMA, module_file=module, parallelism=parallelism
        )
        files = sorted(run.glob("transformed_examples/*/*"))
        assert len(files) == 4
        return assets(run), [path.read_bytes() for path in files]

    alone = results("one", Parallelism(workers=1))
    only_in_processes()
    assert results("processes", Parallelism(workers=2, mode="processes")) == alone
