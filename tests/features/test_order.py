"""No order is lost on the way to the trees, and a row number is told from an amount."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fullcount.data.column_formats import ColumnFormat
from fullcount.features.automatic import Sample, automatic, why_useless
from fullcount.features.columns import Column
from fullcount.features.encodings import Number, Summary, Time
from fullcount.features.number_fitting import fitted_to_numbers
from fullcount.features.ranks import ranking_for
from fullcount.features.resolve import Unfitted
from fullcount.features.spec import EncodingSpec
from fullcount.features.target_encodings import LabelCoding
from fullcount.statistics.distribution import Distribution

RANDOM = np.random.default_rng(0)
STEPS = np.arange(40)
CROWDED = {
    "codes": 4e9 + STEPS,
    "milliseconds and a zero": np.append(0, 1.7e12 + STEPS),
    "clusters": np.concatenate([base + STEPS for base in (-8e14, 1e9, 5e12)]),
    "fractions": np.append(1e6 + STEPS / 1e5, 1e30),
    "beyond float32": 1e40 * (1 + STEPS),
}


def encoded(encoding, numbers, column=None, **options):
    unfitted = Unfitted(encoding, EncodingSpec("number", options))
    fitted = fitted_to_numbers(unfitted, Distribution.of(numbers))
    batch = pa.record_batch([pa.array(numbers) if column is None else column], ["x"])
    return [output.to_numpy() for output in fitted.apply(batch, None)]


@pytest.mark.parametrize("kind", CROWDED)
def test_crowded_numbers_keep_their_order_in_every_encoding(kind):
    numbers, x = CROWDED[kind], Column("x", "float", ColumnFormat("float"))
    lists = Column("x", "float", ColumnFormat("float"), is_list=True)
    outputs = [
        *encoded(Number(x, "x"), numbers),
        *encoded(Number(x, "x", log=True), numbers),
        *encoded(Number(x, "x"), numbers, scale="standard"),
        *encoded(Number(x, "x", boundaries=[]), numbers, buckets=len(numbers)),
        *encoded(Summary(lists, "x"), numbers, pa.array([[n, n] for n in numbers]))[1:],
    ]
    assert [(np.diff(output) > 0).all() for output in outputs] == [True] * 7


def test_seconds_stay_apart_decades_after_the_first_time():
    ticks = np.append(0, 17 * 10**14 + STEPS * 10**6)
    time = Time(Column("x", "string", ColumnFormat("time", "us")), "x", ["elapsed"])
    (elapsed,) = encoded(time, ticks.astype(float), pa.array(ticks, pa.timestamp("us")))
    assert (np.diff(elapsed) > 0).all()


@given(st.lists(st.tuples(st.integers(-(2**52), 2**52), st.integers(1, 50)), min_size=1))
def test_any_clusters_of_whole_numbers_stay_apart(clusters):
    numbers = np.unique(np.concatenate([base + np.arange(size) for base, size in clusters])) * 1.0
    ranking = ranking_for(numbers, np.ones(len(numbers))) or np.asarray
    outputs = ranking(np.r_[-np.inf, numbers, np.inf, np.nan]).astype(np.float32)
    assert (np.diff(outputs[:-1]) > 0).all() and np.isnan(outputs[-1])


@pytest.mark.parametrize(
    "numbers",
    [RANDOM.normal(100, 5, 60_000), np.array([0.3, 0.1 + 0.2, 0.5]), 10.0 ** np.arange(15)],
)
def test_ordinary_numbers_stay_as_they_are(numbers):
    assert ranking_for(np.unique(numbers), np.ones(len(numbers))) is None


def judged(name, values, labels):
    """The reason to leave the column out, or else the kinds of its encodings."""
    batch = pa.record_batch([pa.array(values), pa.array(labels)], [name, "y"])
    column, label = (
        Column(field.name, (found := ColumnFormat().typed_as(field.type)).type, found)
        for field in batch.schema
    )
    sample = Sample(batch, len(batch))
    reason = why_useless(column, sample, LabelCoding.of(label, None, batch))
    return reason or [spec.kind for spec in automatic(column, sample)]


ROW = RANDOM.permutation(600)
TREND = 1000 / np.sqrt(ROW + 20) + RANDOM.normal(0, 3, 600)


@pytest.mark.parametrize(
    ("name", "values", "labels", "is_kept"),
    [
        ("rank", ROW, TREND, True),
        ("rank", ROW[ROW < 100], TREND[ROW < 100], True),
        ("padded", [f"{n:05}" for n in ROW], TREND, True),
        ("seconds", ROW + 17 * 10**8, ROW // 300, True),
        ("order_id", ROW, TREND, False),
        ("n", ROW, RANDOM.random(600), False),
        ("n", ROW, ROW // 300, False),
        ("n", ROW, np.sort(TREND)[::-1][ROW], False),
        ("n", ROW, np.array(["b", "c", "a"])[ROW // 200], False),
        ("n", ROW, ROW // 100 % 2, False),
        ("id", ROW * 1.0, ROW // 300, False),
        ("padded", [f"{n:05}" for n in ROW], ROW // 300, False),
    ],
)
def test_a_unique_number_is_used_unless_it_numbers_the_rows(name, values, labels, is_kept):
    verdict = judged(name, values, labels)
    assert isinstance(verdict, list) is is_kept
    assert "number" in verdict if is_kept else "row" in verdict


@pytest.mark.parametrize(
    ("values", "kinds"),
    [
        ([f"{n % 9:03}" for n in ROW], ["category", "number"]),
        ([f"A{n % 9}" for n in ROW], ["category"]),
        (2**60 + ROW % 5, ["number", "category"]),
        ([chr(0x4E00 + n) + "很好" for n in ROW], ["text", "word_score"]),
        ([chr(0x1F600 + n % 30) + chr(0x1F600 + n // 30) for n in ROW], ["text", "word_score"]),
        ([f"{n}a-{n}b-7c" for n in ROW], ["category", "label_mean"]),
    ],
)
def test_auto_finds_the_order_and_the_words_in_a_column(values, kinds):
    assert judged("x", values, RANDOM.random(600)) == kinds


@pytest.mark.parametrize("flaw", [None, 7])
def test_a_few_blank_or_repeated_row_numbers_still_give_a_sorted_file_away(flaw):
    numbers = [flaw if row % 250 == 0 else row for row in range(600)]
    assert "sorted by its label" in judged("row", numbers, np.arange(600) // 300)
