"""A pandas period is the same value in Parquet, in Arrow, in CSV and in a data frame."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import fullcount
from fullcount.data.periods import period_frequencies, periods_as_text

DAYS = ("MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN")
FREQUENCIES = ["Y", "Q", "Q-MAR", "M", "2M", "D", "B", "h", "15min", "s", "ms", "us", "ns"]


def months(count=900):
    random = np.random.default_rng(0)
    numbers = np.sort(random.integers(0, 36, count))
    month = pd.period_range("2021-01", periods=36, freq="M")[numbers]
    return pd.DataFrame({"month": month, "x": (x := random.normal(size=count)), "y": x + numbers})


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "frequency", [*FREQUENCIES, pd.offsets.YearEnd(month=6), *(f"W-{day}" for day in DAYS)]
)
def test_the_spelling_is_that_of_pandas(frequency):
    times = pd.to_datetime(np.random.default_rng(0).integers(-(10**18), 3 * 10**18, 200))
    periods = pd.Series(times).dt.to_period(frequency).mask(np.arange(200) % 9 == 0)
    table = pa.Table.from_pandas(periods.to_frame("at"))[1:]
    spelled = periods_as_text(table, period_frequencies(table.schema))
    assert spelled["at"].to_pylist() == [None if pd.isna(p) else str(p) for p in periods[1:]]


def test_parquet_gives_the_model_of_the_frame_and_every_form_scores_alike(tmp_path):
    (rows := months()).to_parquet(tmp_path / "rows.parquet")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    model = fullcount.fit(tmp_path / "rows.parquet", label="y", trees=5)
    assert model.metrics == fullcount.fit(rows, label="y", trees=5).metrics
    assert "month" in model.importances
    model.save(tmp_path / "model")
    expected = model(rows)["prediction"].tolist()
    assert model(pa.Table.from_pandas(rows))["prediction"].to_pylist() == expected
    for name in ("rows.parquet", "rows.csv"):
        # A new process has not registered pandas' types with Arrow.
        command = ["predict", tmp_path / "model", tmp_path / name, "--to", tmp_path / "out.parquet"]
        subprocess.run([sys.executable, "-m", "fullcount", *command], check=True)
        assert pd.read_parquet(tmp_path / "out.parquet")["prediction"].tolist() == expected


def test_a_model_that_learned_the_numbers_still_gets_them(tmp_path):
    (rows := months()).to_parquet(tmp_path / "rows.parquet")
    numbers = rows.assign(month=rows["month"].array.asi8)
    fullcount.fit(numbers, label="y", trees=5, split_by_time=None).save(
        folder := tmp_path / "model"
    )
    (path,) = folder.rglob("signature.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 3}))
    for listing in folder.rglob("_fullcount.json"):
        listing.unlink()
    model = fullcount.Predictor(folder)
    expected = model(numbers)["prediction"].tolist()
    assert model(pa.Table.from_pandas(rows))["prediction"].to_pylist() == expected
    fullcount.predict(folder, tmp_path / "rows.parquet", tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet")["prediction"].tolist() == expected
