"""TFDV's compiled core as we call it, against TFDV's own functions."""

import pandas as pd
import pytest
import tensorflow_data_validation as tfdv

from fullcount import generate_statistics
from fullcount.validation.tfdv_core import infer_schema, validate
from tests.support import shop_rows


@pytest.fixture(scope="module")
def statistics(tmp_path_factory):
    folder, first = tmp_path_factory.mktemp("core"), shop_rows(300).assign(kind="a")
    other = pd.concat([shop_rows(300, 1).assign(kind="b", extra=1.5), first.head(1)])
    for name, rows in (("first", first), ("other", other.drop(columns="visits"))):
        rows.to_csv(folder / name, index=False)
    return [generate_statistics(folder / name) for name in ("first", "other")]


def test_the_schema_is_inferred_and_relaxed_as_by_tfdv(statistics):
    first, other = statistics
    assert infer_schema([first]) == tfdv.infer_schema(first)
    assert infer_schema(statistics) == tfdv.update_schema(tfdv.infer_schema(first), other)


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
