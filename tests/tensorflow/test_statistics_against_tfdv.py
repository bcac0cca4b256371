import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import tensorflow_data_validation as tfdv
from apache_beam.options.pipeline_options import PipelineOptions
from google.protobuf import text_format
from tensorflow_data_validation.utils import slicing_util
from tensorflow_metadata.proto.v0 import schema_pb2

import fullcount
from benchmarks.agreement import differences
from fullcount.data.examples import ExamplesWriter
from fullcount.engine.beam import flags_of

FLIGHTS = str(Path(__file__).parents[2] / "data" / "flights_sample.csv")
ROWS = 400
SCHEMA = text_format.Parse(
    """
    feature { name: "code" type: INT int_domain { is_categorical: true } }
    feature { name: "blob" type: BYTES image_domain {} }
    feature { name: "group" type: BYTES }
    feature { name: "label" type: BYTES }
    """,
    schema_pb2.Schema(),
)


def local():
    return PipelineOptions(["--runner=FnApiRunner", "--no_pipeline_type_check"])


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("records"), np.random.default_rng(0)
    real = random.normal(size=ROWS).round(1)
    columns = {
        "code": pa.array(random.integers(0, 4, ROWS) ** 2),
        "real": pa.array(np.where(real > 1.5, math.nan, real), mask=real < -1),
        "all_nan": pa.array([math.nan] * ROWS),
        "many": pa.array([None if n == 4 else list(range(n)) for n in random.integers(0, 5, ROWS)]),
        "never": pa.nulls(ROWS),
        "group": pa.array(random.choice(["a", "bb", "", "é"], ROWS)),
        "label": pa.array(random.choice(["yes", "no"], ROWS)),
        "blob": pa.array([b"\xff" * n for n in random.integers(0, 3, ROWS)]),
        "day": pa.array([f"2024-03-{n:02d}" for n in random.integers(1, 29, ROWS)]),
        "weight": pa.array(random.integers(1, 9, ROWS) / 2),
    }
    for name, absent in [("a", ""), ("b", "real")]:
        with ExamplesWriter(folder / f"{name}.gz", "tfrecord") as writer:
            kept = {key: column for key, column in columns.items() if key != absent}
            writer.write(pa.record_batch(list(kept.values()), list(kept)))
            writer.close()
    return str(folder / "*.gz")


def by_name(statistics):
    return {feature.path.step[0]: feature for feature in statistics.datasets[0].features}


OPTIONS = {
    "default": {},
    "schema, weights and limits": {
        "schema": SCHEMA,
        "weight_feature": "weight",
        "num_top_values": 3,
        "num_rank_histogram_buckets": 2,
        "frequency_threshold": 25,
    },
    "slices and allowlist": {
        "slice_functions": [slicing_util.get_feature_value_slicer({"label": None})],
        "feature_allowlist": ["label", "many", "code"],
    },
    "semantic domains and lift": {
        "enable_semantic_domain_stats": True,
        "schema": schema_pb2.Schema(feature=SCHEMA.feature[2:]),
        "label_feature": "label",
        "feature_allowlist": ["label", "group", "day"],
    },
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options_give_tfdvs_answers(records, name):
    options = tfdv.StatsOptions(**OPTIONS[name])
    ours = fullcount.generate_statistics_from_tfrecord(records, stats_options=options)
    theirs = tfdv.generate_statistics_from_tfrecord(records, None, options, local())
    assert differences(ours, theirs) == []
    assert sorted(map(str, ours.datasets[0].cross_features)) == sorted(
        map(str, theirs.datasets[0].cross_features)
    )
    if "semantic" in name:
        assert by_name(ours)["day"].custom_stats
        assert ours.datasets[0].cross_features


def test_flights_give_tfdvs_figures_and_schema(tmp_path):
    path = str(tmp_path / "new" / "stats.tfrecord")
    ours = fullcount.generate_statistics_from_csv(FLIGHTS, output_path=path)
    theirs = tfdv.generate_statistics_from_csv(FLIGHTS, pipeline_options=local())
    assert differences(ours, theirs) == []
    assert tfdv.load_statistics(path) == ours

    def schema(statistics):
        inferred = tfdv.infer_schema(statistics)
        return sorted(map(str, [*inferred.feature, *inferred.string_domain]))

    assert schema(ours) == schema(theirs)
    # On a column with few values TFDV's sketch is exact too.
    for column in ("month", "hour"):
        mine, stock = by_name(ours)[column].num_stats, by_name(theirs)[column].num_stats
        assert mine.median == stock.median
        assert mine.histograms[1] == stock.histograms[1]
        assert mine.common_stats == stock.common_stats


@pytest.mark.parametrize("cells", ["1 inf 3", "-inf 0 inf", "nan 2 -inf", "5 5 5"])
def test_infinities_are_handled_as_in_tfdv(tmp_path, cells):
    (tmp_path / "a.csv").write_text(
        "v\n" + ".0\n".join(cells.split()).replace("f.0", "f").replace("n.0", "n") + "\n"
    )
    ours = fullcount.generate_statistics(tmp_path)
    batch = pa.record_batch([[[float(cell)] for cell in cells.split()]], ["v"])
    theirs = tfdv.statistics.stats_impl.generate_statistics_in_memory(batch)
    assert differences(ours, theirs) == []

    def edges(statistics):
        buckets = by_name(statistics)["v"].num_stats.histograms[0].buckets
        return [(bucket.low_value, bucket.high_value) for bucket in buckets]

    assert edges(ours) == edges(theirs)


def test_sampling_is_seeded_and_types_can_come_from_the_schema(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("".join(f"{i},00{i}\n" for i in range(2000)))
    options = tfdv.StatsOptions(
        sample_rate=0.25, schema=SCHEMA, infer_type_from_schema=True, desired_batch_size=5
    )
    first, second = (
        fullcount.generate_statistics_from_csv(str(tmp_path), ["n", "group"], stats_options=options)
        for _ in range(2)
    )
    assert first == second
    assert 430 < first.datasets[0].num_examples < 570
    assert by_name(first)["group"].HasField("string_stats")
    assert "'desired_batch_size'" in caplog.text


def test_stock_inference_warns_where_it_loses_information(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("zip,price\n02134,1234567.89\n")
    features = by_name(fullcount.generate_statistics_from_csv(str(tmp_path / "a.csv")))
    assert (features["zip"].num_stats.max, features["price"].num_stats.max) == (
        2134,
        np.float32(1234567.89),
    )
    assert "'zip' loses its leading zeros" in caplog.text
    assert "'price' is rounded to float32" in caplog.text


@pytest.mark.parametrize(
    ("options", "workers", "mode"),
    [
        (lambda: PipelineOptions(["--direct_num_workers=3"]), 3, "threads"),
        (lambda: PipelineOptions([], direct_num_workers=1), 1, "threads"),
        (
            lambda: PipelineOptions(
                [], direct_num_workers=5, direct_running_mode="multi_processing"
            ),
            5,
            "processes",
        ),
    ],
)
def test_pipeline_options_are_honoured(options, workers, mode):
    parallelism = fullcount.Parallelism(beam_args=flags_of(options()))
    assert (parallelism.worker_count, parallelism.worker_mode) == (workers, mode)
