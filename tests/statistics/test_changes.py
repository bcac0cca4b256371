"""Findings about columns that were lost or changed between two runs."""

import numpy as np
import pandas as pd

from fullcount.statistics.findings import Finding, Topic, ranked
from tests.features.support import run


def customers(seed, rows=3000):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.integers(1, 500, (rows, 5)), columns=[*"abcde"])
    table["state"] = [f"State{number}" for number in random.integers(0, 40, rows)]
    table["rare"] = [f"v{number}" for number in random.zipf(1.2, rows)]
    return table.assign(y=random.integers(0, 2, rows))


def test_each_change_is_one_finding_and_the_worst_comes_first(tmp_path):
    run(tmp_path, customers(0))
    assert not run(tmp_path, customers(1))["findings"]
    table = customers(2).drop(columns="e")
    table["a"] *= 100
    table["b"] = table["b"].where(table.index % 3 == 0)
    table["c"] = "$" + table["c"].astype(str)
    table["state"] = table["state"].str.replace("State", "US-")
    findings = run(tmp_path, table)["findings"]
    assert [finding["feature"] for finding in findings] == ["e", "c", "b", "state", "a"]
    words = ["is gone", "numbers in '$'", "missing in 6", "renamed", "differs"]
    assert all(word in f["description"] for word, f in zip(words, findings, strict=True))


def test_a_new_unit_shows_in_a_column_that_is_mostly_zero_but_an_outlier_does_not(tmp_path):
    def with_refunds(seed, unit):
        random = np.random.default_rng(seed)
        refunds = random.lognormal(2, 1, (2, 3000)) * (random.random((2, 3000)) < 0.05)
        return customers(seed).assign(refund=refunds[0] * unit, fee=refunds[1])

    run(tmp_path, with_refunds(0, 1))
    table = with_refunds(1, 100)
    table.loc[:5, "fee"] = 1e9
    (finding,) = run(tmp_path, table)["findings"]
    assert (finding["kind"], finding["feature"]) == ("drift", "refund")


def test_one_fault_in_many_partitions_is_listed_once():
    found = [
        Finding("anomaly", None, "a", "is odd.", None, None, f"d{n}", Topic.TYPE) for n in range(9)
    ]
    (finding,) = ranked(found)
    assert (finding.partition, finding.description) == (
        "d0",
        "is odd. So it is in 8 more, up to 'd8'.",
    )
