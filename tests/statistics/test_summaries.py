import math
import statistics
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fullcount import Parallelism
from fullcount.read_options import ReadOptions
from fullcount.statistics import frequencies, merge
from fullcount.statistics.api import statistics_of
from fullcount.statistics.distribution import Distribution
from fullcount.statistics.frequencies import Frequencies
from fullcount.statistics.histograms import quantile_histogram, standard_histogram

INTEGERS = st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(2**62, 2**62 + 5), min_size=1)
FLOATS = st.lists(st.floats(-1e300, 1e300, allow_subnormal=False), min_size=1)


@given(INTEGERS | FLOATS, st.integers(1, 5))
def test_merged_figures_are_those_of_exact_arithmetic(values, shards):
    parts = np.array_split(np.array(values), shards)
    merged = Distribution.merge([Distribution.of(part) for part in parts])
    spread = statistics.pstdev(values)
    assert merged.bounds == (min(values), max(values))
    assert merged.zeros == values.count(0)
    assert math.isclose(merged.mean, statistics.mean(values), rel_tol=1e-15, abs_tol=1e-15 * spread)
    assert math.isclose(merged.deviation, spread, rel_tol=1e-14)
    assert merged.quantiles(2)[0][1] == float(statistics.median_high(values))
    for histogram in (quantile_histogram(merged, 10), standard_histogram(merged, 10)):
        assert sum(bucket.sample_count for bucket in histogram.buckets) == pytest.approx(
            len(values)
        )


@given(st.lists(st.binary(max_size=2)), st.integers(1, 5))
def test_merged_frequencies_are_pythons(values, shards):
    parts = [Frequencies.of([pa.array(values[i::shards], pa.binary())]) for i in range(shards)]
    merged, counts = Frequencies.merge(parts), Counter(values)
    assert merged.distinct == len(counts)
    assert merged.top(5) == sorted(counts.items(), key=lambda pair: pair[::-1], reverse=True)[:5]


def test_beyond_the_budget_figures_are_marked_and_within_their_bounds(
    tmp_path, small_units, monkeypatch
):
    random = np.random.default_rng(0)
    numbers, words = random.normal(size=6000), [f"w{n}" for n in random.zipf(1.2, 6000)]
    lines = "".join(f"{number},{word},k\n" for number, word in zip(numbers, words, strict=True))
    (tmp_path / "a.csv").write_text("x,word,few\n" + lines)
    monkeypatch.setattr(merge, "table_limit", lambda memory: 8000)
    monkeypatch.setattr(frequencies, "SKETCH_SIZE", 1024)
    found = statistics_of(tmp_path, ReadOptions(), Parallelism())
    x, word, few = found.columns.values()

    assert (x["min"], x["max"]) == (numbers.min(), numbers.max())
    assert (x["mean"], x["std"]) == pytest.approx((numbers.mean(), numbers.std()), rel=1e-12)
    bound = x["approximate"]["quantiles_max_rank_error"]
    assert abs((numbers <= x["median"]).mean() - 0.5) <= bound < 0.1
    counts = Counter(words)
    for value, count in word["top"]:
        assert 0 <= counts[value] - count <= word["approximate"]["top_values_max_undercount"]
    assert word["unique"] == pytest.approx(len(counts), rel=4 / math.sqrt(1024))
    assert "approximate" not in few
    marks = [len(feature.custom_stats) for feature in found.proto.datasets[0].features]
    assert marks == [1, 2, 0]


def test_a_table_with_no_rows_keeps_its_columns(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n")
    assert list(statistics_of(tmp_path, ReadOptions(), Parallelism()).columns) == ["a", "b"]


def test_values_that_only_look_alike_are_pointed_out(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("pay,n\nCash,1\ncash ,2\n")
    assert statistics_of(tmp_path, ReadOptions(), Parallelism()).columns["pay"]["unique"] == 2
    assert "counts 'cash ' and 'Cash' apart" in caplog.text
