import math
import pickle
import statistics
from collections import Counter
from decimal import Decimal
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorflow_metadata.proto.v0.statistics_pb2 import RankHistogram

from fullcount import InputError, Parallelism, generate_statistics_from_csv
from fullcount.pipeline.generate_statistics import statistics_of
from fullcount.read_options import ReadOptions
from fullcount.statistics import distribution, frequencies, merge, scan
from fullcount.statistics.distribution import Distribution
from fullcount.statistics.feature_protos import (
    quantile_histogram,
    rank_histogram,
    standard_histogram,
)
from fullcount.statistics.frequencies import Frequencies
from fullcount.statistics.summary import summarize

INTEGERS = st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(2**62, 2**62 + 5), min_size=1)
FLOATS = st.lists(st.floats(-1e300, 1e300, allow_subnormal=False), min_size=1)


@given(INTEGERS | FLOATS, st.integers(1, 5))
def test_merged_figures_are_those_of_exact_arithmetic(values, shards):
    parts = np.array_split(np.array(values), shards)
    merged = Distribution.merge([Distribution.of(part) for part in parts])
    spread = float(statistics.pstdev(map(Decimal, values)))  # In Python 3.10, floats overflow.
    assert merged.bounds == (min(values), max(values))
    assert merged.zeros == values.count(0)
    assert math.isclose(merged.mean, statistics.mean(values), rel_tol=1e-15, abs_tol=1e-15 * spread)
    assert math.isclose(merged.deviation, spread, rel_tol=1e-14)
    assert merged.quantiles(2)[0][1] == float(statistics.median_high(values))
    for histogram in (quantile_histogram(merged, 10), standard_histogram(merged, 10)):
        assert sum(bucket.sample_count for bucket in histogram.buckets) == pytest.approx(
            len(values)
        )


@given(st.lists(st.binary(max_size=2)), st.sampled_from([b"", b"7 bytes"]), st.integers(1, 5))
def test_merged_frequencies_are_pythons(endings, prefix, shards):
    values = [prefix + ending for ending in endings]
    parts = [Frequencies.of([pa.array(values[i::shards], pa.binary())]) for i in range(shards)]
    merged, counts = Frequencies.merge(parts), Counter(values)
    assert merged.distinct == len(counts)
    values, weights = merged.top(5)
    best = sorted(counts.items(), key=lambda pair: pair[::-1], reverse=True)[:5]
    assert list(zip(values.to_pylist(), weights, strict=True)) == best


def test_beyond_the_budget_figures_are_marked_and_within_their_bounds(
    tmp_path, small_units, monkeypatch
):
    random = np.random.default_rng(0)
    numbers, words = random.normal(size=6000), [f"w{n}" for n in random.zipf(1.2, 6000)]
    lines = "".join(f"{number},{word},k\n" for number, word in zip(numbers, words, strict=True))
    (tmp_path / "a.csv").write_text("x,word,few\n" + lines)
    monkeypatch.setattr(merge, "table_limit", lambda memory: 8000)
    monkeypatch.setattr(frequencies, "SKETCH_SIZE", 1024)
    computed = statistics_of(tmp_path, ReadOptions(), Parallelism())
    x, word, few = computed.columns.values()

    assert (x["min"], x["max"]) == (numbers.min(), numbers.max())
    assert (x["mean"], x["std"]) == pytest.approx((numbers.mean(), numbers.std()), rel=1e-12)
    bound = x["approximate"]["quantiles_max_rank_error"]
    assert abs((numbers <= x["median"]).mean() - 0.5) <= bound < 0.1
    counts = Counter(words)
    for value, count in word["top"]:
        assert 0 <= counts[value] - count <= word["approximate"]["top_values_max_undercount"]
    assert word["unique"] == pytest.approx(len(counts), rel=4 / math.sqrt(1024))
    assert "approximate" not in few
    marks = [len(feature.custom_stats) for feature in computed.proto.datasets[0].features]
    assert marks == [1, 2, 0]


def test_summaries_beyond_the_limit_are_thinned_before_they_are_merged(tmp_path, monkeypatch):
    numbers, sizes = 1e6 + np.random.default_rng(0).normal(size=(400, 50)), []
    pq.write_table(pa.table({"vector": list(numbers)}), tmp_path / "a.parquet", row_group_size=20)
    monkeypatch.setattr(merge, "table_limit", lambda memory: 8000)
    monkeypatch.setattr(distribution, "_SUMMED_AT_ONCE", 64)

    def merging(name, parts, merge_summaries=merge.merge_summaries):
        sizes.append(sum(part.numbers.nbytes for part in parts))
        return merge_summaries(name, parts)

    monkeypatch.setattr(merge, "merge_summaries", merging)
    found = statistics_of(tmp_path, ReadOptions(), Parallelism(1)).columns["vector"]
    assert max(sizes) <= 2 * 8000
    assert (found["mean"], found["std"]) == pytest.approx((numbers.mean(), numbers.std()), rel=1e-9)
    rank = (numbers <= found["median"]).mean()
    assert abs(rank - 0.5) <= found["approximate"]["quantiles_max_rank_error"] < 0.1


def test_a_table_with_no_rows_keeps_its_columns(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n")
    assert list(statistics_of(tmp_path, ReadOptions(), Parallelism()).columns) == ["a", "b"]


def test_values_that_only_look_alike_are_pointed_out(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("pay,n\nCash,1\ncash ,2\n")
    assert statistics_of(tmp_path, ReadOptions(), Parallelism()).columns["pay"]["unique"] == 2
    assert "counts 'cash ' and 'Cash' apart" in caplog.text


@pytest.mark.parametrize("at_once", [1, 2**20])
def test_a_wide_table_has_the_statistics_of_its_columns(tmp_path, monkeypatch, at_once):
    random = np.random.default_rng(0)
    makers = [
        lambda n: pa.array(random.integers(-5, 900, n), mask=random.random(n) < 0.2),
        lambda n: pa.array(random.choice([1.0, 2.5, np.nan, np.inf, -0.0], n)),
        lambda n: pa.array(random.integers(0, 40, n).astype(np.float32)),
        lambda n: pa.array(random.zipf(1.3, n).astype(str), mask=random.random(n) < 0.1),
        lambda n: pa.array([["a", "é"][: size % 3] for size in range(n)], pa.list_(pa.string())),
    ]
    for file, rows in enumerate([300, 1, 120]):
        columns = {f"c{number}": makers[number % 5](rows) for number in range(file, 80)}
        pq.write_table(pa.table(columns), tmp_path / f"{file}.parquet")
    monkeypatch.setattr(merge, "SUMMARY_BYTES", at_once)
    deferred = statistics_of(tmp_path, ReadOptions(), Parallelism(1))
    monkeypatch.setattr(scan, "_FEWEST_ROWS", 0)
    assert str(deferred.proto) == str(statistics_of(tmp_path, ReadOptions(), Parallelism(1)).proto)


@given(st.lists(st.text(max_size=200), max_size=200))
def test_the_rank_histogram_is_what_protobuf_reads(labels):
    weights, expected = np.arange(len(labels)) / 3, RankHistogram()
    for rank, label in enumerate(labels):
        expected.buckets.add(low_rank=rank, high_rank=rank, label=label, sample_count=rank / 3)
    encoded = rank_histogram(pa.array(labels, pa.string()), weights)
    assert RankHistogram.FromString(encoded) == expected


EDGE_BYTES = b"\x00\n\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xdf\xe0\xe1\xed\xef\xf0\xf3\xf4\xf5"


def test_values_that_are_not_utf8_are_counted_as_python_does():
    values = [bytes(run) for size in range(5) for run in product(EDGE_BYTES, repeat=size)]
    valid = [value for value in values if value.decode(errors="ignore").encode() == value]
    summary = summarize("v", [pa.array([*values, None]), pa.array(["é"])])
    assert summary.invalid_utf8 == len(values) - len(valid)
    assert summarize("v", [pa.array([*valid, b"\xff", b"\xff"])]).invalid_utf8 == 2


def test_stats_options_without_the_extra_say_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr("fullcount.imports.has_extra", lambda extra: False)
    (tmp_path / "a.csv").write_text("a\n1\n")
    assert generate_statistics_from_csv(str(tmp_path)).datasets[0].num_examples == 1
    with pytest.raises(InputError, match="`stats_options` needs fullcount's `tfx` extra"):
        generate_statistics_from_csv(str(tmp_path), stats_options=object())


@pytest.mark.parametrize("weight", [None, 0.5, 0.1, 1e300])
@pytest.mark.parametrize("scale", [1, -1, 2**40, 0.25, 0.1, 1e100])
def test_a_distribution_is_stored_exactly(scale, weight):
    numbers = np.arange(5000) * scale
    kept = Distribution.of(numbers, weight and np.full(5000, weight))
    loaded = pickle.loads(stored := pickle.dumps(kept))
    for before, after in (kept.values, loaded.values), (kept.weights, loaded.weights):
        assert after.dtype == before.dtype and after.tolist() == before.tolist()
    if weight is None and scale in (1, 0.25):
        assert len(stored) < 6 * 5000
