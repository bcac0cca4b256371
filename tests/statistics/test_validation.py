"""Schema inference and validation, with literal expectations."""

import math

import numpy as np
import pyarrow as pa
import pytest
from tensorflow_metadata.proto.v0 import schema_pb2
from tensorflow_metadata.proto.v0.anomalies_pb2 import AnomalyInfo

from fullcount.statistics import constraints
from fullcount.statistics.anomalies import validate
from fullcount.statistics.constraints import partly_checked, uncheckable
from fullcount.statistics.drift import shifts_between
from fullcount.statistics.schema_inference import infer_schema
from tests.statistics.support import schema_of, statistics_for

ALWAYS = "presence { min_fraction: 1 min_count: 1 } shape { dim { size: 1 } }"
OPTIONAL = "presence { min_count: 1 } value_count { min: 1 max: 1 }"
SPARSE = 'sparse_feature { name: "s" index_feature { name: "i" } value_feature { name: "a" } }'


def one_feature(text, rest=""):
    return schema_of(f'feature {{ name: "a" {text} }} {rest}')


def reason_types(anomaly):
    return [AnomalyInfo.Type.Name(reason.type) for reason in anomaly.reason]


@pytest.mark.parametrize(
    ("splits", "expected", "rest"),
    [
        ([[0.5, 2.0]], f"type: FLOAT {ALWAYS}", ""),
        ([[0, 1, None]], f"type: INT {OPTIONAL} bool_domain {{}}", ""),
        ([[0, 1], [-2, 5]], f"type: INT {ALWAYS} int_domain {{ min: -2 max: 5 }}", ""),
        ([["true"]], f'type: BYTES {ALWAYS} bool_domain {{ true_value: "true" }}', ""),
        ([["7", "-2"]], f"type: BYTES {ALWAYS} int_domain {{}}", ""),
        ([["7", "-2"], ["x"]], f"type: BYTES {ALWAYS}", ""),
        ([[f"v{number}" for number in range(101)]], f"type: BYTES {ALWAYS}", ""),
        (
            [["y", "x"], ["b", None]],
            'type: BYTES presence { min_fraction: 0.5 min_count: 1 } domain: "a"',
            'string_domain { name: "a" value: ["x", "y", "b"] }',
        ),
        # A split without rows changes nothing, and an empty column stays in use.
        ([[2.5], pa.array([], pa.float64())], f"type: FLOAT {ALWAYS}", ""),
        ([[2.5], pa.nulls(2, pa.float64())], f"type: FLOAT {OPTIONAL}", ""),
    ],
)
def test_a_schema_is_inferred_and_relaxed(splits, expected, rest):
    statistics = [statistics_for({"a": values}) for values in splits]
    assert infer_schema(statistics) == one_feature(expected, rest)


@pytest.mark.parametrize(
    ("constraint", "good", "bad", "reason"),
    [
        ("type: INT", [1], [1.5], "UNEXPECTED_DATA_TYPE"),
        ("type: INT presence { min_count: 2 }", [1, 2], [1], "FEATURE_TYPE_LOW_NUMBER_PRESENT"),
        (
            "type: INT presence { min_fraction: 0.5 }",
            [1, None],
            [1, None, None],
            "FEATURE_TYPE_LOW_FRACTION_PRESENT",
        ),
        ("type: INT value_count { max: 1 }", [[1]], [[1, 2]], "FEATURE_TYPE_HIGH_NUMBER_VALUES"),
        ("type: INT value_count { min: 2 }", [[1, 2]], [[1]], "FEATURE_TYPE_LOW_NUMBER_VALUES"),
        ("type: INT shape { dim { size: 2 } }", [[1, 2]], [[1]], "INVALID_FEATURE_SHAPE"),
        ("type: INT int_domain { min: 0 }", [0], [-1], "INT_TYPE_SMALL_INT"),
        ("type: INT int_domain { max: 5 }", [5], [2**63 - 1], "INT_TYPE_BIG_INT"),
        ('type: INT domain: "digits"', [9], [10], "INT_TYPE_BIG_INT"),
        ('type: FLOAT domain: "shares"', [0.1], [0.11], "FLOAT_TYPE_BIG_FLOAT"),
        (
            "type: FLOAT float_domain { disallow_nan: true }",
            [1.0],
            [math.nan],
            "FLOAT_TYPE_HAS_NAN",
        ),
        (
            "type: FLOAT float_domain { disallow_inf: true }",
            [1.0],
            [math.inf],
            "FLOAT_TYPE_HAS_INF",
        ),
        ("type: BYTES float_domain {}", ["1e3"], ["1_0"], "FLOAT_TYPE_STRING_NOT_FLOAT"),
        ("type: INT bool_domain {}", [0, 1], [2], "BOOL_TYPE_BIG_INT"),
        (
            "type: FLOAT bool_domain {}",
            [0.0, 1.0],
            [0, 1] * 99 + [0.5],
            "BOOL_TYPE_UNEXPECTED_FLOAT",
        ),
        ('type: BYTES string_domain { value: "x" }', [b"x"], [b"\xff"], "ENUM_TYPE_INVALID_UTF8"),
        (
            'type: BYTES domain: "letters" distribution_constraints { min_domain_mass: 0.7 }',
            list("xxxy"),
            list("xxy"),
            "ENUM_TYPE_UNEXPECTED_STRING_VALUES",
        ),
        ("type: BYTES unique_constraints { min: 2 }", ["x", "y"], ["x"], "FEATURE_TYPE_LOW_UNIQUE"),
    ],
)
def test_each_constraint_passes_good_values_and_names_bad_ones(constraint, good, bad, reason):
    domains = """
        string_domain { name: "letters" value: "x" }
        int_domain { name: "digits" max: 9 }
        float_domain { name: "shares" max: 0.1 }
    """
    schema = one_feature(constraint, domains)
    assert not any(uncheckable(schema))
    assert not validate(statistics_for({"a": good}), schema).anomaly_info
    assert reason_types(validate(statistics_for({"a": bad}), schema).anomaly_info["a"]) == [reason]


def test_new_and_missing_columns_are_described():
    anomalies = validate(statistics_for({"b.c": [1]}), one_feature(f"type: INT {ALWAYS}"))
    assert {key: info.description for key, info in anomalies.anomaly_info.items()} == {
        "a": "Column is completely missing",
        "'b.c'": "New column (column in data but not in schema)",
    }


@pytest.mark.parametrize(
    ("limit", "rows", "reason"),
    [("min", 0, "DATASET_LOW_NUM_EXAMPLES"), ("max", 3, "DATASET_HIGH_NUM_EXAMPLES")],
)
def test_the_number_of_rows_is_checked_even_in_an_empty_split(limit, rows, reason):
    schema = one_feature("type: INT", f"dataset_constraints {{ {limit}_examples_count: 2 }}")
    statistics = statistics_for({"a": pa.array(range(rows), pa.int64())})
    assert reason_types(validate(statistics, schema).dataset_anomaly_info) == [reason]


@pytest.mark.parametrize(
    ("distance", "value"),
    [
        ("infinity_norm", 0.5),
        ("normalized_abs_difference", 1 / 3),
        ("jensen_shannon_divergence", 1.5 - 0.75 * math.log2(3)),
    ],
)
def test_a_comparator_applies_even_to_a_column_that_is_otherwise_ignored(distance, value):
    schema = one_feature(f"type: BYTES skew_comparator {{ {distance} {{ threshold: 0.3 }} }}")
    train, other = statistics_for({"a": list("xxyy")}), statistics_for({"a": list("xx")})
    (shift,) = shifts_between(train, other, schema, "skew", "eval", 1, ignored=["a"])
    assert (shift.value, shift.threshold) == (pytest.approx(value), 0.3)
    (absent,) = shifts_between(train, statistics_for({"b": [1]}), schema, "skew", "eval", 1)
    assert absent.description == "has a skew_comparator, but this split lacks the column."


@pytest.mark.parametrize("kind", ["FLOAT", "BYTES"])
def test_few_values_are_skewed_only_beyond_chance(kind):
    random, schema = np.random.default_rng(0), one_feature(f"type: {kind}")

    def skewed(shift, threshold=0.1):
        sides = random.normal(size=60), random.normal(shift, size=30)
        sides = sides if kind == "FLOAT" else [(side > 0).astype(str) for side in sides]
        train, other = (statistics_for({"a": side.tolist() + [None] * 500}) for side in sides)
        return bool(shifts_between(train, other, schema, "skew", "eval", threshold))

    assert sum(skewed(0) for _ in range(40)) <= 1 and sum(skewed(3) for _ in range(40)) >= 35
    assert sum(skewed(0, threshold=0.09) for _ in range(40)) >= 10


def test_a_column_that_turned_into_nan_has_drifted_fully():
    schema = one_feature(
        "type: FLOAT drift_comparator { jensen_shannon_divergence { threshold: 0.9 } }"
    )
    now, before = statistics_for({"a": [math.nan]}), statistics_for({"a": [1.0, 2.0]})
    assert [shift.value for shift in shifts_between(now, before, schema, "drift", "train", 1)] == [
        1
    ]


def test_a_sparse_features_columns_must_have_the_same_lengths():
    schema = one_feature("type: INT", 'feature { name: "i" type: INT }' + SPARSE)
    assert not validate(statistics_for({"a": [[1, 2]], "i": [[0, 5]]}), schema).anomaly_info
    anomalies = validate(statistics_for({"a": [[1], [2]], "i": [[0], None]}), schema)
    expected = ["SPARSE_FEATURE_MISSING_INDEX", "SPARSE_FEATURE_LENGTH_MISMATCH"]
    assert reason_types(anomalies.anomaly_info["s"]) == expected


@pytest.mark.parametrize(
    ("constraint", "rest", "message"),
    [
        ("type: STRUCT struct_domain {}", "", "`struct_domain` cannot be checked. Nested fields"),
        ("type: FLOAT float_domain { embedding_dim: 4 }", "", "Use the feature's `shape`."),
        (
            "type: BYTES natural_language_domain { coverage { min_coverage: 1 } }",
            "",
            "feature 'a': `natural_language_domain.coverage` cannot be checked. Remove it",
        ),
        ("type: INT drift_comparator { normalized_abs_difference {} }", "", "is always 0"),
        ("type: INT float_domain {}", "", "its `float_domain` cannot describe the type INT"),
        ("type: INT presence { min_fraction: 90 }", "", "`presence.min_fraction` is 90."),
        ('type: BYTES domain: "towns"', "", "names 'towns', which the schema lacks"),
        ("type: INT", 'feature { name: "a" type: INT }', "feature 'a' is described 2 times"),
        (
            "type: INT",
            "dataset_constraints { num_examples_version_comparator {} }",
            "Use `num_examples_drift_comparator`.",
        ),
    ],
)
def test_what_cannot_be_checked_is_named(constraint, rest, message):
    (problem,) = uncheckable(one_feature(constraint, rest))
    assert message in problem


def test_a_field_that_we_do_not_know_is_refused_unless_its_feature_is_deprecated(monkeypatch):
    monkeypatch.setattr(constraints, "_KNOWN", constraints._KNOWN - {("IntDomain", "max")})
    schema = one_feature('type: INT int_domain { max: 1 } annotation { tag: "free" }')
    expected = "feature 'a': `int_domain.max` cannot be checked. Remove it from the schema."
    assert list(uncheckable(schema)) == [expected]
    schema.feature[0].lifecycle_stage = schema_pb2.DEPRECATED
    assert not any(uncheckable(schema))


@pytest.mark.parametrize(
    ("constraint", "rest", "message"),
    [
        ('not_in_environment: "SERVING"', "", "their environments are not applied"),
        ('time_domain { string_format: "%Y" }', "", "not checked against the time format"),
        ("int_domain { min: 0 }", "", "only the most frequent values are checked"),
        ("", SPARSE, "compared in total, not row by row"),
    ],
)
def test_what_is_checked_in_part_is_said(constraint, rest, message):
    statistics = statistics_for({"a": list(map(str, range(1001)))})
    assert not any(partly_checked(infer_schema([statistics]), statistics))
    (notice,) = partly_checked(one_feature(f"type: BYTES {constraint}", rest), statistics)
    assert message in notice
