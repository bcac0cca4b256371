"""Odd cells, amounts and zoned times, from the file to the prediction."""

import datetime as dt
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fullcount import InputError, Predictor, predict
from tests.features.support import MATERIALIZED, features, frame, run

RANDOM = np.random.default_rng(0)
PRICES = RANDOM.uniform(0, 5000, 300).round(2)
TIMES = [
    dt.datetime(2024, 1, 1) + dt.timedelta(minutes=int(m))
    for m in RANDOM.permutation(500_000)[:300]
]


@pytest.fixture(scope="module")
def priced(tmp_path_factory):
    folder, cells = tmp_path_factory.mktemp("priced"), [f"${price:,.2f}" for price in PRICES]
    cells[40], cells[70] = "#DIV/0!", "ask Ann"
    data = pd.DataFrame({"price": cells, "y": np.where(PRICES > 2500, "dear", "cheap")})
    return folder, run(folder, data)


def scored(summary, path):
    predict(summary["model"], path, path.with_name("scores.parquet"))
    return pq.read_table(path.with_name("scores.parquet"))["prediction"].to_pylist()


def test_the_ledger_counts_odd_cells_and_the_same_file_can_be_scored(priced, caplog):
    folder, summary = priced
    odd = {"count": 2, "file": str(folder / "data"), "place": "line 42"}
    assert summary["components"]["ExampleGen"]["odd_cells"] == {"price": odd}
    wrong = np.flatnonzero(
        (np.array(scored(summary, folder / "data")) == "dear") != (PRICES > 2500)
    )
    assert all(abs(PRICES[row] - 2500) < 100 for row in set(wrong) - {40, 70})
    assert "2 cells do not fit" in caplog.text and "line 42" in caplog.text


def test_every_row_gets_a_prediction_and_another_currency_is_refused(priced, tmp_path):
    new, summary = tmp_path / "new.csv", priced[1]
    new.write_text('PRICE,note\n100,a\n,\n"$4,000",Total\n')
    assert scored(summary, new)[::2] == ["cheap", "dear"]
    new.write_text("price\n" + "$5\n€5\n" * 10)
    with pytest.raises(InputError, match=r"line 3: column 'price' was read as \$.*'€5'"):
        scored(summary, new)
    with pytest.raises(InputError, match="'€5' is not a number in"):
        Predictor(summary["model"])([{"price": "€5"}])


@pytest.mark.parametrize(
    ("cells", "marker"),
    [(PRICES.astype(str), "T"), ([f"{time:%Y-%m-%d}" for time in TIMES], "0")],
)
def test_a_marker_that_looks_like_another_type_is_missing_in_scoring_too(tmp_path, cells, marker):
    is_marked = np.arange(len(cells)) % 10 == 3
    data = pd.DataFrame({"x": np.where(is_marked, marker, cells), "y": PRICES * ~is_marked})
    predictor = Predictor(run(tmp_path, data)["model"])
    assert predictor([{"x": marker}]) == predictor([{"x": None}])
    assert len(predictor(data)) == len(data)


def test_calendar_parts_are_local(tmp_path):
    zones = [ZoneInfo(name) for name in ("America/Los_Angeles", "Asia/Kathmandu")]
    written = [time.replace(tzinfo=zones[n % 2]).isoformat() for n, time in enumerate(TIMES)]
    named = pa.array([t.replace(tzinfo=zones[0]) for t in TIMES], pa.timestamp("ms", zones[0].key))
    hours = [time.hour for time in TIMES]
    summary = run(
        tmp_path, pa.table({"written": written, "named": named, "y": hours}), **MATERIALIZED
    )
    encoded = frame(summary, "transformed_examples")
    assert list(encoded["written_hour"]) == list(encoded["named_hour"]) == list(encoded["y"])


def test_distinct_numbers_in_no_order_are_no_row_numbers(tmp_path):
    rank = RANDOM.permutation(300)
    data = pd.DataFrame({"rank": rank, "price": PRICES, "y": rank > 150})
    assert "rank" in features(run(tmp_path / "shuffled", data))
    assert "rank" not in features(run(tmp_path / "sorted", data.sort_values("rank")))
