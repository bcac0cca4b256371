"""Our components with stock signatures, beside stock ones in one pipeline."""

import inspect
from pathlib import Path

import pytest
import tensorflow as tf
from tfx import v1 as tfx
from tfx.proto import example_gen_pb2, range_config_pb2

from benchmarks.agreement import differences, load_statistics
from fullcount import InputError, Parallelism, components
from fullcount.components.local import run_local
from fullcount.pipeline.steps import examples

CSV = "id,zip,fare,city,blank\n" + "".join(
    f"{i},0{i % 7},{'' if i % 5 == 0 else i / 4},{['Oslo', 'NA', ''][i % 3]},\n" for i in range(90)
)


def run(root, nodes, **arguments):
    metadata = tfx.orchestration.metadata.sqlite_metadata_connection_config(str(root / "mlmd"))
    beam_args = Parallelism(1, beam_args=["--sdk_container_image=unused"]).to_beam_args()
    pipeline = tfx.dsl.Pipeline(
        "test", str(root), metadata, nodes, beam_pipeline_args=beam_args, **arguments
    )
    return run_local(pipeline)["components"]


def records(node):
    files = [str(path) for path in Path(node["artifacts"]["examples"]).glob("Split-*/*")]
    found = tf.data.TFRecordDataset(files, "GZIP").as_numpy_iterator()
    return sorted(
        tf.train.Example.FromString(r).SerializeToString(deterministic=True) for r in found
    )


@pytest.fixture(scope="module")
def side_by_side(tmp_path_factory):
    root = tmp_path_factory.mktemp("drop-in")
    (root / "data").mkdir()
    (root / "data" / "a.csv").write_text(CSV)
    ours = components.CsvExampleGen(input_base=str(root / "data")).with_id("ours")
    stock = tfx.components.CsvExampleGen(input_base=str(root / "data")).with_id("stock")
    nodes = [
        ours,
        stock,
        components.StatisticsGen(stock.outputs["examples"], exclude_splits=["eval"]).with_id(
            "on_stock"
        ),
    ]
    for name, module in [("ours", components), ("stock", tfx.components)]:
        statistics = module.StatisticsGen(ours.outputs["examples"]).with_id(f"{name}_statistics")
        schema = tfx.components.SchemaGen(statistics.outputs["statistics"]).with_id(
            f"{name}_schema"
        )
        nodes += [statistics, schema]
    return run(root, nodes)


def test_csv_example_gen_writes_stocks_records(side_by_side):
    assert records(side_by_side["ours"]) == records(side_by_side["stock"])
    assert len(records(side_by_side["ours"])) == side_by_side["ours"]["rows_out"] == 90


def test_stock_reads_our_examples_and_infers_the_same_schema(side_by_side):
    def output(node, key, name):
        return [
            Path(side_by_side[f"{side}_{node}"]["artifacts"][key], name)
            for side in ("ours", "stock")
        ]

    statistics = output("statistics", "statistics", "Split-train/FeatureStats.pb")
    assert differences(*map(load_statistics, statistics)) == []
    ours, stock = (path.read_text() for path in output("schema", "schema", "schema.pbtxt"))
    assert ours == stock


def test_we_read_stocks_examples(side_by_side):
    folder = Path(side_by_side["on_stock"]["artifacts"]["statistics"])
    assert [path.name for path in folder.glob("Split-*")] == ["Split-train"]
    assert 40 < side_by_side["on_stock"]["rows_in"] < 80


def test_import_example_gen_keeps_the_records_and_warns_about_membership(
    side_by_side, tmp_path, caplog
):
    source = side_by_side["stock"]["artifacts"]["examples"]
    node = run(tmp_path, [components.ImportExampleGen(input_base=source)])["ImportExampleGen"]
    assert records(node) == records(side_by_side["stock"])
    assert "other splits than stock" in caplog.text


def test_spans_ranges_and_tfxs_cache(tmp_path):
    for span in (1, 2):
        (tmp_path / f"day-{span}").mkdir()
        (tmp_path / f"day-{span}" / "a.csv").write_text("n,k\n" + "1,a\n" * span)
    config = example_gen_pb2.Input(splits=[{"name": "all", "pattern": "day-{SPAN}/*"}])

    def ingest(**arguments):
        node = components.ExampleGen(str(tmp_path), config, **arguments)
        found = run(tmp_path / "root", [node], enable_cache=True)["ExampleGen"]
        return found["rows_in"], found["cached"]

    assert [ingest(), ingest()] == [(2, False), (2, True)]
    (tmp_path / "day-2" / "a.csv").write_text("n,k\n" + "2,a\n" * 2)
    assert ingest() == (2, False)
    first = range_config_pb2.RangeConfig(
        static_range={"start_span_number": 1, "end_span_number": 1}
    )
    assert ingest(range_config=first) == (1, False)


def test_the_pipelines_parallelism_reaches_a_component_which_can_override_it(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text(CSV)
    seen, ingest = [], examples.ingest
    monkeypatch.setattr(examples, "ingest", lambda *args: seen.append(args[4]) or ingest(*args))
    nodes = [
        components.ExampleGen(tmp_path / "a.csv").with_id("a"),
        components.ExampleGen(tmp_path / "a.csv", parallelism=Parallelism(3, "2GB")).with_id("b"),
    ]
    run(tmp_path / "root", nodes)
    assert [parallelism.worker_count for parallelism in seen] == [1, 3]
    assert seen[1].memory_bytes == 2 * 10**9


def test_a_mistyped_argument_is_refused():
    with pytest.raises(InputError, match="Did you mean 'delimiter'"):
        components.ExampleGen("data", delimeter=";")


@pytest.mark.parametrize(
    "name", ["CsvExampleGen", "ImportExampleGen", "StatisticsGen", "Transform", "Trainer"]
)
def test_signatures_start_with_stocks(name):
    ours, stock = (
        list(inspect.signature(getattr(m, name).__init__).parameters)
        for m in (components, tfx.components)
    )
    if name == "Trainer" and stock[1] == "statistics":  # First on TFX 1.21, a keyword here.
        assert stock.pop(1) in ours
    assert ours[: len(stock)] == stock
    assert "parallelism" in ours
