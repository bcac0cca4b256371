"""`examples.split_by_time`, against pandas."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fullcount.data.ingest import time_split
from fullcount.data.ingest.time_split import _by_shares
from fullcount.pipeline.config_file import load_config
from tests.features.support import configure, frame, refusal, run

RANDOM = np.random.default_rng(0)
DAYS = pd.date_range("2023-10-01", "2024-03-31")
TABLE = pd.DataFrame({"day": DAYS.repeat(4), "y": RANDOM.integers(0, 2, 4 * len(DAYS))})
TABLE = TABLE.assign(x=RANDOM.random(len(TABLE))).sample(frac=1, random_state=0)
TABLE.loc[TABLE.x < 0.01, "day"] = None
BY_DAY = {"split_by_time": "day"}


def spans(summary, column="day"):
    spans = {}
    for folder in summary["examples"].glob("Split-*"):
        cells = pd.read_parquet(folder)[column]
        times = pd.to_datetime(cells, dayfirst=not cells.astype(str).str.match(r"\d{4}-").any())
        spans[folder.name.removeprefix("Split-")] = f"{times.min():%F} {times.max():%F}"
    return spans


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        (
            {"train": "rest", "eval": "7d", "test": "1w"},
            ["2023-10-01 2024-03-17", "2024-03-18 2024-03-24", "2024-03-25 2024-03-31"],
        ),
        ({"train": "90d", "eval": "48h"}, ["2023-12-31 2024-03-29", "2024-03-30 2024-03-31"]),
        ({"train": "2mo", "eval": "1 month"}, ["2024-01-01 2024-02-29", "2024-03-01 2024-03-31"]),
        (
            {"train": "rest", "eval": "2024-02-01", "test": "2024-03-01T12:00:00Z"},
            ["2023-10-01 2024-01-31", "2024-02-01 2024-03-01", "2024-03-02 2024-03-31"],
        ),
        (
            {"train": "2024-01-01", "eval": "rest"},
            ["2023-10-01 2023-12-31", "2024-01-01 2024-03-31"],
        ),
        ({"train": "10d", "eval": "rest"}, ["2023-10-01 2023-10-10", "2023-10-11 2024-03-31"]),
        ({"train": "5d", "eval": "2024-03-01"}, ["2024-02-25 2024-02-29", "2024-03-01 2024-03-31"]),
    ],
)
@pytest.mark.slow
def test_durations_and_dates_draw_the_boundaries(tmp_path, small_units, splits, expected):
    summary = run(tmp_path, TABLE, "--until=ExampleGen", splits=splits, examples=BY_DAY)
    assert spans(summary) == dict(zip(splits, expected, strict=True))
    step = summary["components"]["ExampleGen"]
    dropped = {
        "missing_time": TABLE.day.isna().sum(),
        "too_old": (TABLE.day < expected[0][:10]).sum(),
    }
    assert step["rows_dropped"] == {reason: rows for reason, rows in dropped.items() if rows}
    told = step["time_split"]["splits"]
    assert [f"{entry['from'][:10]} {entry['to'][:10]}" for entry in told] == expected
    assert [entry["rows"] for entry in told] == [len(frame(summary, split=name)) for name in splits]


@pytest.mark.parametrize("form", ["25/12/2023", "typed", "folders", "derived", "yaml date"])
def test_any_form_of_a_time_gives_the_same_splits(tmp_path, form):
    data, sections = TABLE.dropna(), {"splits": {"train": "rest", "eval": "2024-03-01"}}
    if form == "25/12/2023":
        data = data.assign(day=data.day.dt.strftime("%d/%m/%Y"))
    elif form == "typed":
        data = pa.Table.from_pandas(data.assign(day=data.day.dt.date), preserve_index=False)
    elif form == "folders":
        data.assign(day=data.day.astype(str)).to_parquet(
            tmp_path / "data", partition_cols="day", index=False
        )
        data = None
    elif form == "derived":
        data = data.assign(seconds=data.day.astype("M8[ns]").astype(int) // 10**9).drop(
            columns="day"
        )
        sections["input"] = {"derive": {"day": "to_timestamp(seconds)"}}
    else:
        config = configure(tmp_path, data, examples=BY_DAY, **sections)
        config.write_text(config.read_text().replace('"2024-03-01"', "2024-03-01"))
        assert load_config(config).splits == sections["splits"]
    summary = run(tmp_path, data, "--until=ExampleGen", examples=BY_DAY, **sections)
    assert spans(summary) == {"train": "2023-10-01 2024-02-29", "eval": "2024-03-01 2024-03-31"}


@given(
    st.lists(st.lists(st.integers(-(2**62), 2**62) | st.integers(0, 3), min_size=1), min_size=1),
    st.lists(st.integers(1, 5), min_size=2, max_size=3),
)
def test_shares_cut_as_near_as_equal_times_allow(tmp_path_factory, runs, shares):
    path, stored, offset = tmp_path_factory.mktemp("times") / "keys", [], 0
    np.concatenate([np.sort(sorted_run) for sorted_run in runs]).tofile(path)
    for sorted_run in runs:
        stored.append(
            time_split._Run(path, offset, len(sorted_run), min(sorted_run), max(sorted_run))
        )
        offset += 8 * len(sorted_run)
    times, keys = time_split.Timeline({"all": stored}), np.sort(np.concatenate(runs))
    assert [times.key_at(rank) for rank in (0, len(keys) // 2)] == [keys[0], keys[len(keys) // 2]]
    possible = np.flatnonzero(np.diff(keys)) + 1
    for share, start in zip(np.cumsum(shares), _by_shares(shares, times), strict=False):
        target = len(keys) * share / sum(shares)
        if len(possible):
            assert abs((keys < start).sum() - target) == pytest.approx(abs(possible - target).min())


@pytest.mark.parametrize("column", ["day", "x"])
def test_shares_go_by_the_rows_that_the_filter_keeps(tmp_path, small_units, column):
    sections = {"input": {"where": "x < 0.5"}, "splits": {"train": 3, "eval": 1}}
    data = TABLE.assign(x=TABLE.x - 0.2)
    summary = run(
        tmp_path, data, "--until=ExampleGen", examples={"split_by_time": column}, **sections
    )
    train, held_out = (frame(summary, split=name)[column] for name in ("train", "eval"))
    assert train.max() < held_out.min()
    assert abs(len(train) - 0.75 * (len(train) + len(held_out))) <= 2


def test_the_time_column_is_no_finding_and_the_report_has_the_boundaries(tmp_path):
    data = TABLE.dropna().assign(
        month=lambda rows: rows.day.dt.month, n=lambda rows: rows.day.astype("M8[ns]").astype(int)
    )
    sections = {
        "input": {"derive": {"at": "make_timestamp_ns(n)"}},
        "examples": {"split_by_time": "at"},
    }
    summary = run(tmp_path, data[["n", "month", "y"]], **sections)
    assert {finding["feature"] for finding in summary["findings"]} - {"y"} == {"month"}
    with open(summary["report"]) as page:
        assert summary["components"]["ExampleGen"]["time_split"]["splits"][1]["from"] in page.read()
    manifest = json.loads((summary["examples"] / "_fullcount.json").read_text())
    assert manifest["details"]["time_split"]["column"] == "at"


@pytest.mark.parametrize(
    ("splits", "column", "message"),
    [
        ({"train": "rest", "eval": "7m"}, "day", "splits.eval cannot be '7m'"),
        ({"train": "rest", "eval": 1}, "day", "splits.eval cannot be '1'"),
        ({"train": "rest", "eval": "rest"}, "day", "the rest to one split only"),
        ({"eval": "7d", "train": "rest"}, "day", "put train first"),
        ({"train": "rest", "eval": "7d"}, None, "only with examples.split_by_time"),
        ({"train": "rest", "eval": "7d"}, "x", "'x' holds numbers"),
        ({"train": "rest", "eval": "7d"}, "dya", "no column 'dya'. Did you mean 'day'?"),
        ({"train": "rest", "eval": "7d"}, "word", "'soon' is not a time"),
        ({"train": "rest", "eval": "99999y"}, "day", "'train' would have no rows"),
        (
            {"train": "rest", "eval": "2025-01-01"},
            "day",
            "runs from 2023-10-01T00:00:00 to 2024-03-31",
        ),
        ({"train": "rest", "eval": "2024-02-01", "test": "2024-01-01"}, "day", "oldest first"),
    ],
)
def test_splits_that_cannot_be_are_refused(tmp_path, capfd, splits, column, message):
    sections = {"splits": splits, "examples": {"split_by_time": column}}
    assert message in refusal(
        capfd, "run", configure(tmp_path, TABLE.assign(word="soon"), **sections)
    )
