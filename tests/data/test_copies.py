"""Copies of a row are assigned to the splits like any other rows."""

import itertools
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullcount import Parallelism, read_examples
from fullcount.data.ingest import hash_split
from fullcount.data.ingest.run import ingest
from fullcount.data.ingest.settings import IngestSettings
from fullcount.engine.kernels.hashing import hash_rows
from fullcount.read_options import ReadOptions

SHARES = {"train": 6, "eval": 3, "test": 1}


def in_parts(frame, count):
    return [frame.iloc[rows] for rows in np.array_split(range(len(frame)), count)]


@pytest.fixture
def splits(tmp_path, small_units, monkeypatch):
    """Ingests frames, each a file, and gives each split's rows."""
    monkeypatch.setattr(hash_split, "SEGMENT_ROWS", 100)
    monkeypatch.setattr(hash_split, "RANGE_HASHES", 500)
    numbers = itertools.count()

    def splits(frames, options=None, parallelism=None, **others):
        folder = tmp_path / str(next(numbers))
        (folder / "data").mkdir(parents=True)
        for number, frame in enumerate(frames):
            frame.to_csv(folder / "data" / f"{number}.csv", index=False)
        settings, parallelism = IngestSettings(SHARES, **others), parallelism or Parallelism()
        uri, options = folder / "examples", options or ReadOptions()
        where = uri, parallelism, folder / "work"
        ingest({"all": folder / "data"}, options, settings, *where, allows_repeated_files=True)
        return {
            name: [
                tuple(np.ravel(row[key]).item() for key in frames[0])
                for batch in read_examples(uri / f"Split-{name}")
                for row in batch.to_pylist()
            ]
            for name in SHARES
        }

    return splits


def tallies(splits):
    return {name: Counter(rows) for name, rows in splits.items()}


def mix(value):
    value = (value + 0x9E3779B97F4A7C15) % 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


@settings(max_examples=15)
@given(st.integers(0, 99), st.sampled_from([1, 3, 40, 2000]), st.integers(1, 4), st.booleans())
def test_each_copy_goes_where_the_documented_formula_says(splits, seed, distinct, files, shuffle):
    frame = pd.DataFrame(np.random.default_rng(seed).integers(distinct, size=(1200, 2)) // [1, 9])
    frame.columns = ["a", "b"]
    seen, expected = Counter(), {name: [] for name in SHARES}
    hashes = hash_rows(pa.RecordBatch.from_pandas(frame)).tolist()
    for row, row_hash in zip(frame.itertuples(index=False), hashes, strict=True):
        drawn = mix((row_hash + seen[row] * 0x9E3779B97F4A7C15) % 2**64) if seen[row] else row_hash
        expected[
            "train" if drawn < 0.6 * 2**64 else "eval" if drawn < 0.9 * 2**64 else "test"
        ].append(tuple(row))
        seen[row] += 1
    by_split = splits(in_parts(frame, files), shuffle=shuffle)
    assert tallies(by_split) == tallies(expected)
    assert shuffle or by_split == expected


def test_order_files_workers_and_output_format_change_no_count(splits, never_inline):
    frame = pd.DataFrame({"a": np.arange(3000) % 7, "b": np.arange(3000) % 2})
    expected = tallies(splits([frame], parallelism=Parallelism(1)))
    assert [round(counter.total() / 300) for counter in expected.values()] == [6, 3, 1]
    one_of_each_in_a_file = in_parts(frame, 70)
    stock = ReadOptions("csv", header=True, inference="stock")
    for by_split in (
        splits([frame.sort_values(["b", "a"])]),
        splits(one_of_each_in_a_file, parallelism=Parallelism(2, mode="processes")),
        splits([frame], stock, format="tfrecord"),
    ):
        assert tallies(by_split) == expected


def test_labels_that_are_noise_cannot_be_told_from_the_train_split(splits):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"x": random.integers(600, size=12_000), "y": random.integers(2, size=12_000)}
    )
    rates = [pd.DataFrame(rows).groupby(0)[1].mean() for rows in splits([frame]).values()]
    assert abs(rates[0].corr(rates[1])) < 0.12


@pytest.mark.parametrize("key", ["N/A", "null", "nan", "NaN", "?", "\\N", " NA "])
def test_a_key_that_looks_missing_stays_together(splits, key):
    frame = pd.DataFrame({"key": [key, "other"] * 100, "n": np.arange(200) // 4})
    by_split = splits([frame], split_by="key")
    assert sorted(sum(k == key for k, _ in rows) for rows in by_split.values()) == [0, 0, 100]


def test_copies_without_a_key_are_assigned_and_those_with_one_are_not(splits):
    frame = pd.DataFrame({"key": ["k", None] * 500, "n": 1})
    counts = tallies(splits([frame], split_by="key")).values()
    assert sorted(counter["k", 1] for counter in counts) == [0, 0, 500]
    assert min(counter[None, 1] for counter in counts) > 30
