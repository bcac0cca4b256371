"""Module files that ship in the tfx package run unchanged, and give stock Transform's results."""

import importlib
from pathlib import Path

import pytest
import tensorflow_data_validation as tfdv
import tfx

from tests.tensorflow.support import (
    assert_same_column,
    assets,
    read_split,
    run_stock,
    run_transform,
    transformed_schema,
)

TFX = Path(tfx.__path__[0])
DATA = TFX / "components/testdata"


def few_files(folder, source):
    for split in ("train", "eval"):
        (folder / f"Split-{split}").mkdir(parents=True)
        for path in sorted(source.glob(f"Split-{split}/*"))[:2]:
            (folder / f"Split-{split}" / path.name).symlink_to(path)
    return folder


@pytest.mark.parametrize(
    ("module", "examples", "schema"),
    [
        ("chicago_taxi_pipeline/taxi_utils", "csv_example_gen", "schema_gen"),
        ("penguin/penguin_utils_keras", "penguin/data", "penguin/schema"),
    ],
)
@pytest.mark.slow
def test_example_module(tmp_path, module, examples, schema):
    examples = few_files(tmp_path / "examples", DATA / examples)
    schema = tfdv.load_schema_text(str(DATA / schema / "schema.pbtxt"))
    ours = run_transform(
        tmp_path / "ours", examples, schema, module_file=TFX / f"examples/{module}.py"
    )
    function = importlib.import_module(f"tfx.examples.{module.replace('/', '.')}").preprocessing_fn
    stock = run_stock(tmp_path / "stock", examples, schema, function)

    assert assets(ours) == assets(stock)
    assert transformed_schema(ours).feature == transformed_schema(stock).feature
    our_columns, stock_columns = read_split(ours), read_split(stock)
    assert our_columns.keys() == stock_columns.keys()
    # Stock writes the rows of several files in any order.
    for name in stock_columns:
        assert_same_column(sorted(our_columns[name]), sorted(stock_columns[name]), name)


def test_sequence_examples_go_to_stock_transform_with_a_notice(tmp_path, caplog):
    folder = run_transform(
        tmp_path,
        DATA / "tfrecord_sequence",
        tfdv.load_schema_text(str(DATA / "schema_gen_sequence/schema.pbtxt")),
        payload="FORMAT_TF_SEQUENCE_EXAMPLE",
        module_file=DATA / "module_file/transform_sequence_module.py",
        materialize=False,
        disable_analyzer_cache=True,
    )
    assert "stock Transform runs" in caplog.text
    assert transformed_schema(folder).feature
