"""Schema inference and validation against TFDV's, on seeded random tables and mutated schemas."""

import copy
import math
import random

import numpy as np
import pyarrow as pa
import pytest
import tensorflow_data_validation as tfdv
from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2
from tensorflow_metadata.proto.v0.anomalies_pb2 import AnomalyInfo

from fullcount.statistics.anomalies import validate
from fullcount.statistics.constraints import uncheckable
from fullcount.statistics.drift import shifts_between
from fullcount.statistics.schema_inference import infer_schema
from fullcount.tensorflow.stats_options import TfdvOptions
from tests.statistics.support import schema_of, statistics_for

NAMES = [*"abcdefghij", "a2", "dot.ted", "it's", "(x)", "é"]
# For each type, sets of values that a column may be drawn from. None is all NaN, of which TFDV
# skips the comparison where we report the largest distance.
POOLS = {
    pa.int64(): [[0, 1], [1], [0], [-1, 0, 1], range(5), range(-40, 900), [7, 2**53]],
    pa.float64(): [
        [0.0, 1.0],
        [0.0, 0.5, 0.5, 0.5, 1.0],
        [0.0, 1.0, math.nan],
        [2.5],
        [0.1, 0.7],
        [2.5, 2.5, math.nan],
        [7.0, 7.0, math.nan],
        [math.inf],
        np.linspace(-3, 1e4, 77).tolist(),
        [-math.inf, 1.0, 2.0, math.inf],
        [0.25, 3.0, math.inf, math.nan],
    ],
    pa.binary(): [
        [b"true", b"false"],
        [b"TRUE", b"true"],
        [b"0", b"1"],
        [b""],
        [b"clear"],
        [b"-3", b" 12", b"+007"],
        [b"1", b"9223372036854775808"],
        [b"1.5", b"-2e3", b".5"],
        [b"2", b"inf"],
        [b"x", b"nan", b"1_0"],
        [b"a", b"b", b"c"],
        [b"a"] * 150 + [b"b", b'it\'s "q"\n\\\x01', "é".encode()],
        [b"a", b"\xff"],
        [b"v%d" % number for number in range(105)],
        [b"%d" % number for number in range(300)],
    ],
}
COMPARATORS = [
    "infinity_norm { threshold: 0.1 }",
    "jensen_shannon_divergence { threshold: 0.05 }",
    "jensen_shannon_divergence { threshold: 0.05 source { type: QUANTILES } }",
    "normalized_abs_difference { threshold: 0.1 }",
    "infinity_norm { threshold: 0 } jensen_shannon_divergence { threshold: 0.9 }",
]
MUTATIONS = [
    *(f"type: {name}" for name in ("INT", "FLOAT", "BYTES")),
    *(f"lifecycle_stage: {name}" for name in schema_pb2.LifecycleStage.keys()),  # noqa: SIM118
    *(
        f"{kind}_comparator {{ {limit} }}"
        for kind in ("skew", "drift")
        for limit in COMPARATORS * 3
    ),
    "deprecated: true",
    "presence { min_fraction: 0.9 min_count: 150 }",
    "presence { min_fraction: 0 min_count: 0 }",
    "presence { min_fraction: 1 }",
    "value_count { min: 1 max: 1 }",
    "value_count { min: 2 max: 5 }",
    "value_counts { value_count { min: 2 max: 2 } }",
    "value_counts { value_count { min: 1 } value_count { min: 1 } }",
    "shape {}",
    "shape { dim { size: 2 } }",
    "int_domain { min: 0 max: 3 }",
    "int_domain { min: 2 }",
    "float_domain { min: 0.1 max: 0.7 }",
    "float_domain { disallow_nan: true disallow_inf: true }",
    "bool_domain {}",
    'bool_domain { true_value: "true" false_value: "0" }',
    'string_domain { value: ["a", "c", "1"] }',
    'string_domain { value: "a" } distribution_constraints { min_domain_mass: 0.9 }',
    'domain: "shared"',
    "distribution_constraints { min_domain_mass: 0.3 }",
    "unique_constraints { min: 2 max: 3 }",
    'in_environment: "SERVING"',
    'not_in_environment: "TRAINING"',
    "url_domain {}",
    'time_domain { string_format: "%Y" }',
    'annotation { tag: "checked" }',
]
SCHEMA_MUTATIONS = [
    "",
    'default_environment: "TRAINING"',
    'default_environment: ["TRAINING", "SERVING"]',
    "dataset_constraints { min_examples_count: 100 max_examples_count: 300 }",
    "dataset_constraints { num_examples_drift_comparator "
    "{ min_fraction_threshold: 0.8 max_fraction_threshold: 1.5 } }",
]


def random_column(chance, rows, kind, pool):
    lengths = chance.choice([None, None, None, None, [1], [2], [1, 3], [0, 2]])
    missing = chance.choice([0, 0, 0, 0, 0.02, 0.02, 0.5, 1])
    cells = [
        None
        if chance.random() < missing
        else (chance.choices(pool, k=chance.choice(lengths)) if lengths else chance.choice(pool))
        for _ in range(rows)
    ]
    return pa.array(cells, pa.list_(kind) if lengths else kind)


def random_splits(seed):
    """Three tables' statistics. A column mostly keeps its type, and often its values."""
    chance, splits = random.Random(seed), []
    kinds = {name: chance.choice(list(POOLS)) for name in NAMES}
    pools = {name: chance.choice(POOLS[kind]) for name, kind in kinds.items()}
    for _ in range(3):
        rows, columns = chance.choice([7, 200, 400]), {}
        for name in (name for name in NAMES if chance.random() < 0.93):
            kind = kinds[name] if chance.random() < 0.95 else chance.choice(list(POOLS))
            is_same = kind == kinds[name] and chance.random() < 0.5
            pool = pools[name] if is_same else chance.choice(POOLS[kind])
            columns[name] = random_column(chance, rows, kind, pool)
        splits.append(statistics_for(columns))
    return splits


@pytest.fixture(scope="module", params=range(30))
def splits(request):
    return random_splits(request.param)


def kept_in_use(schema):
    """Our departure from TFDV: a column that it deprecates becomes optional."""
    for feature in schema.feature:
        if feature.lifecycle_stage == schema_pb2.DEPRECATED:
            feature.ClearField("lifecycle_stage")
            if feature.type != schema_pb2.FLOAT:  # TFDV itself would call this malformed.
                feature.ClearField("float_domain")
            feature.presence.ClearField("min_fraction")
            if feature.HasField("shape"):
                feature.value_count.min = feature.value_count.max = feature.shape.dim[0].size
    return schema


def test_the_schema_is_inferred_and_relaxed_as_by_tfdv(splits):
    expected = tfdv.infer_schema(splits[0])
    assert infer_schema(splits[:1]) == expected
    for count in (2, 3):
        expected = tfdv.update_schema(expected, splits[count - 1])
        assert str(infer_schema(splits[:count])) == str(kept_in_use(copy.deepcopy(expected)))


def mutated(schema, chance):
    """Takes only the mutations that a pinned schema may have."""
    schema = text_format.Merge(chance.choice(SCHEMA_MUTATIONS), copy.deepcopy(schema))
    schema.string_domain.add(name="shared", value=["a", "b", "true"])
    for feature in schema.feature:
        for mutation in chance.sample(MUTATIONS, chance.randrange(5)):
            candidate = copy.deepcopy(feature)
            candidate.MergeFrom(text_format.Parse(mutation, schema_pb2.Feature()))
            alone = schema_pb2.Schema(feature=[candidate], string_domain=schema.string_domain)
            if not any(uncheckable(alone)):
                feature.CopyFrom(candidate)
    return schema


def assert_same_anomalies(ours, theirs):
    """Distances may differ in their last digits, since they are summed in another order."""
    for anomalies in (ours, theirs):
        for info in anomalies.drift_skew_info:
            for measurement in (*info.drift_measurements, *info.skew_measurements):
                measurement.value = round(measurement.value, 9) + 0
    assert str(ours) == str(theirs)


def test_anomalies_drift_and_skew_are_tfdvs(splits):
    chance = random.Random(splits[0].ByteSize())
    inferred = infer_schema(splits[:1])
    for _ in range(12):
        schema, (current, *others) = mutated(inferred, chance), chance.sample(splits, 3)
        previous, serving = (chance.choice([other, other, None]) for other in others)
        environment = chance.choice([None, *schema.default_environment])
        assert_same_anomalies(
            validate(current, schema, previous, serving, environment),
            tfdv.validate_statistics(current, schema, environment, previous, serving),
        )


def test_the_default_distance_for_text_is_tfdvs(splits):
    first, second, _ = splits
    schema = infer_schema([first])
    shifts = shifts_between(first, second, schema, "skew", "eval", -1)
    for feature in (feature for feature in schema.feature if feature.type == schema_pb2.BYTES):
        feature.skew_comparator.infinity_norm.threshold = 0
    infos = tfdv.validate_statistics(first, schema, serving_statistics=second).drift_skew_info
    expected = {info.path.step[0]: info.skew_measurements[0].value for info in infos}
    assert {s.feature: s.value for s in shifts if s.feature in expected} == pytest.approx(expected)


def test_a_split_without_rows_is_marked_as_by_tfdv():
    schema = infer_schema([statistics_for({"a": [1, 2]})])
    empty = statistics_for({"a": pa.array([], pa.int64())})
    assert validate(empty, schema) == tfdv.validate_statistics(empty, schema)


@pytest.mark.parametrize(
    "constraint",
    [
        "",
        "type: INT presence { min_fraction: 1.5 }",
        "type: INT value_count { min: 3 max: 2 }",
        "type: INT shape { dim { size: -1 } }",
        "type: INT float_domain { max: 1 }",
        'type: BYTES domain: "absent"',
        "type: INT int_domain {} distribution_constraints { min_domain_mass: 0.5 }",
    ],
)
def test_what_we_refuse_as_malformed_tfdv_reports_as_an_anomaly(constraint):
    schema = schema_of(f'feature {{ name: "a" {constraint} }}')
    assert any(uncheckable(schema))
    anomalies = tfdv.validate_statistics(statistics_for({"a": [1]}), schema)
    assert anomalies.anomaly_info["a"].reason[0].type in (
        AnomalyInfo.FEATURE_MISSING_TYPE,
        AnomalyInfo.INVALID_SCHEMA_SPECIFICATION,
        AnomalyInfo.INVALID_DOMAIN_SPECIFICATION,
        AnomalyInfo.DOMAIN_INVALID_FOR_TYPE,
    )


@pytest.mark.parametrize(
    "paired",
    [
        'sparse_feature { name: "p" index_feature { name: "k" } value_feature { name: "v" } }',
        'weighted_feature { name: "p" feature { step: "v" } weight_feature { step: "k" } }',
    ],
)
@pytest.mark.parametrize(
    ("keys", "values"),
    [([[1], [2, 3]], [[1], [2, 3]]), ([[1], [2]], [[1], [2, 3]]), ([[1], None], [[1], [2]])],
)
def test_paired_columns_draw_tfdvs_kinds_of_anomaly(paired, keys, values):
    schema = schema_of('feature { name: "k" type: INT } feature { name: "v" type: INT }' + paired)
    for columns in ({"k": keys, "v": values}, {"k": values, "v": keys}):
        statistics = statistics_for(columns, TfdvOptions(tfdv.StatsOptions(schema=schema)))
        ours = validate(statistics_for(columns), schema).anomaly_info["p"]
        theirs = tfdv.validate_statistics(statistics, schema).anomaly_info["p"]
        assert {(r.type, r.short_description) for r in ours.reason} == {
            (r.type, r.short_description) for r in theirs.reason
        }


def test_after_a_transform_tfdv_checks_what_we_cannot():
    schema = schema_of('feature { name: "a" type: BYTES image_domain { max_image_byte_size: 2 } }')
    options = TfdvOptions(tfdv.StatsOptions(schema=schema))
    anomalies = options.validate(statistics_for({"a": [b"large"]}, options), schema)
    assert anomalies.anomaly_info["a"].reason[0].type == AnomalyInfo.MAX_IMAGE_BYTE_SIZE_EXCEEDED
