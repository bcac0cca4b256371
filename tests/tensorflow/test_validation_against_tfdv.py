"""TFDV's compiled core as we call it, against TFDV's own functions."""

import numpy as np
import pandas as pd
import pytest
import tensorflow_data_validation as tfdv

from fullcount import generate_statistics
from fullcount.statistics.anomalies import validate
from fullcount.statistics.drift import shifts_between
from fullcount.statistics.files import is_in_use
from fullcount.statistics.schema_inference import infer_schema
from tests.support import shop_rows


@pytest.fixture(scope="module")
def statistics(tmp_path_factory):
    folder, first = tmp_path_factory.mktemp("core"), shop_rows(300).assign(kind="a")
    other = pd.concat([shop_rows(300, 1).assign(kind="b", extra=1.5), first.head(1)])
    for name, rows in (("first", first), ("other", other.drop(columns="visits"))):
        rows.to_csv(folder / name, index=False)
    return [generate_statistics(folder / name) for name in ("first", "other")]


def assert_relaxed_as_by_tfdv(first, other, absent):
    """But for the column that `other` lacks, which TFDV retires."""
    found = infer_schema([first, other])
    expected = tfdv.update_schema(tfdv.infer_schema(first), other)
    assert absent in validate(other, found).anomaly_info
    assert absent not in validate(first, found).anomaly_info
    ours, theirs = (tfdv.get_feature(schema, absent) for schema in (found, expected))
    assert is_in_use(ours) and not is_in_use(theirs)
    theirs.CopyFrom(ours)
    assert found == expected


def test_the_schema_is_inferred_and_relaxed_as_by_tfdv(statistics):
    first, other = statistics
    assert infer_schema([first]) == tfdv.infer_schema(first)
    assert_relaxed_as_by_tfdv(first, other, absent="visits")


@pytest.mark.parametrize("role", ["previous", "serving"])
def test_anomalies_drift_and_skew_are_tfdvs(statistics, role):
    first, other = statistics
    schema = tfdv.infer_schema(first)
    kind = tfdv.get_feature(schema, "kind")
    kind.drift_comparator.infinity_norm.threshold = 0.1
    kind.skew_comparator.infinity_norm.threshold = 0.2
    expected = tfdv.validate_statistics(other, schema, **{f"{role}_statistics": first})
    assert set(expected.anomaly_info) >= {"visits", "extra", "kind"} and expected.drift_skew_info
    assert validate(other, schema, **{role: first}) == expected


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Text with few values and with many. In the second table both kinds have changed."""
    folder, random = tmp_path_factory.mktemp("wide"), np.random.default_rng(0)
    for shift in 0, 1:
        columns = {
            f"c{n}": np.char.add(
                "v", random.zipf(1.2 + shift / 4, 900).clip(0, n + shift * 60).astype(str)
            )
            for n in range(shift, 230 + shift)
        }
        pd.DataFrame(columns).to_csv(folder / str(shift), index=False)
    return [generate_statistics(folder / name) for name in "01"]


def test_a_wide_table_is_validated_in_parts_as_tfdv_does_whole(wide):
    first, other = wide
    schema = tfdv.infer_schema(first)
    assert infer_schema([first]) == schema
    assert_relaxed_as_by_tfdv(first, other, absent="c0")
    expected = tfdv.validate_statistics(other, schema)
    assert {"c0", "c1", "c230"} <= set(expected.anomaly_info)
    assert validate(other, schema) == expected


def test_the_gap_in_shares_is_tfdvs_distance(wide):
    first, other = wide
    schema = tfdv.infer_schema(first)
    ours = {f.feature: f.value for f in shifts_between(first, other, schema, "skew", "eval", 0)}
    for feature in schema.feature:
        feature.skew_comparator.infinity_norm.threshold = 0
    found = tfdv.validate_statistics(first, schema, serving_statistics=other).drift_skew_info
    assert ours == pytest.approx({f.path.step[0]: f.skew_measurements[0].value for f in found})
