"""Validation of each partition against those before it."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ks_2samp

from fullcount.data.partition_profiles import POINTS
from fullcount.statistics.partitions import _cumulative_gaps
from tests.evaluation.support import outcome
from tests.features.support import configure

STOPPING = {"per": "partition", "stop_on": ["anomalies", "drift"]}
FLIGHTS = Path(__file__).parents[2] / "data/flights/flights.csv"


def sales(day, rows=400):
    """With quiet weekends, a trend, a running number, a rare gap and a month."""
    random, date = np.random.default_rng(day), pd.Timestamp("2024-01-15") + pd.Timedelta(days=day)
    rows = random.poisson(rows * (0.75 if date.weekday() > 4 else 1)) + 1
    return pd.DataFrame(
        {
            "number": day * 10_000 + np.arange(rows),
            "at": (date + pd.to_timedelta(random.integers(0, 86_400, rows), "s")).astype(str),
            "month": date.month,
            "currency": "EUR",
            "price": random.lognormal(3 + day / 200, 1, rows).round(2),
            "items": random.poisson(3, rows),
            "tip": np.where(random.random(rows) < 0.03, np.nan, random.random(rows).round(2)),
            "refund": random.lognormal(2, 1, rows).round(2) * (random.random(rows) < 0.07),
            "town": [f"Town{number}" for number in random.zipf(1.3, rows) % 500],
            "y": random.integers(0, 2, rows),
        }
    )


def write(folder, day, data, format="csv"):
    (place := folder / "data" / f"day={day}").mkdir(parents=True, exist_ok=True)
    for part in (0, 1):
        getattr(data[part::2], f"to_{format}")(place / f"{part}.{format}", index=False)


def findings(capfd, config, *flags):
    status, summary, notes = outcome(capfd, "run", config, "--json", *flags)
    by_partition = [finding for finding in summary["findings"] if "partition" in finding]
    assert (status == 2) == (summary["status"] == "stopped")
    return (
        summary["status"],
        [(finding["partition"], finding["feature"], finding["kind"]) for finding in by_partition],
        notes,
    )


def only_validated(capfd, folder, **sections):
    """As if all the partitions had come after a first run, which read one that is now gone."""
    (first := folder / "first").mkdir()
    sales(0, 5).to_csv(first / "0.csv", index=False)
    sections = {"validation": {"per": "partition"}} | sections
    for given in {"input": {"path": "first"}}, {}:
        config = configure(folder, None, **sections | given)
        found = findings(capfd, config, "--until=ExampleValidator")[1]
    return sorted(found, key=lambda finding: [*map(int, re.findall(r"\d+", finding[0]))])


FAULTS = {
    "units": (lambda d: d.assign(price=d["price"] * 60), "price", "drift"),
    "sparse units": (lambda d: d.assign(refund=d["refund"] * 100), "refund", "drift"),
    "stale": (lambda d: sales(7).assign(at=d["at"][0]), None, "anomaly"),
    "emptied": (lambda d: d.assign(tip=None), "tip", "anomaly"),
    "absent": (lambda d: d.drop(columns="town"), "town", "anomaly"),
    "cut": (lambda d: d.head(len(d) // 3), None, "anomaly"),
    "doubled": (lambda d: pd.concat([d, d]), None, "anomaly"),
    "recoded": (lambda d: d.assign(town=d["town"].str.lower()), "town", "drift"),
    "stuck": (lambda d: d.assign(items=3), "items", "drift"),
    "fractions": (lambda d: d.assign(items=d["items"] + 0.01), "items", "anomaly"),
    "word": (lambda d: d.assign(items=["many", *map(str, d["items"][1:])]), "items", "anomaly"),
    "bad time": (lambda d: d.assign(at=["soon", *d["at"][1:]]), "at", "anomaly"),
    "currency": (lambda d: d.assign(currency="USD"), "currency", "drift"),
}


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_each_fault_is_named_and_ordinary_days_pass(tmp_path, capfd, format):
    faulty = dict(zip(range(8, 999, 5), FAULTS.values(), strict=False))
    for day in range(72):
        write(tmp_path, day, faulty[day][0](sales(day)) if day in faulty else sales(day), format)
    expected = [(f"day={day}", *fault[1:]) for day, fault in faulty.items()]
    assert only_validated(capfd, tmp_path) == expected


def test_snapshots_that_often_stand_still_pass(tmp_path, capfd):
    for day in range(20):
        write(tmp_path, day, sales(day // 2 * 7).head(300).drop(columns=["number", "month"]))
    assert only_validated(capfd, tmp_path) == []


def test_a_rare_label_that_is_gone_is_drift(tmp_path, capfd):
    for day in range(12):
        data = sales(day, 800)
        write(tmp_path, day, data.assign(y=(data["items"] > 5) * (day != 9)).astype({"y": int}))
    assert only_validated(capfd, tmp_path) == [("day=9", "y", "drift")]


@pytest.mark.parametrize("rows", [3, 20, 100, 20_000])
@pytest.mark.slow
def test_chance_alone_finds_nothing_in_partitions_of_any_size(tmp_path, capfd, rows):
    (tmp_path / "data").mkdir()
    for day in range(100 if rows < 1000 else 12):
        sales(day, rows).to_csv(tmp_path / "data" / f"{day}.csv", index=False)
    assert only_validated(capfd, tmp_path) == []


@pytest.mark.slow
def test_a_bad_day_stops_every_run_until_it_is_mended_or_accepted(tmp_path, capfd):
    for day in range(10):
        write(tmp_path, day, sales(day))
    config = configure(tmp_path, None, validation=STOPPING)
    assert findings(capfd, config)[:2] == ("complete", [])
    in_cents, named = FAULTS["units"][0], [("day=10", "price", "drift")]
    write(tmp_path, 10, in_cents(sales(10)))
    status, reported, notes = findings(capfd, config)
    assert (status, reported) == ("stopped", named)
    assert "Drift in partition 'day=10', column 'price': differs from the 10 before it" in notes
    write(tmp_path, 11, in_cents(sales(11)))
    named.append(("day=11", "price", "drift"))
    assert findings(capfd, config)[:2] == ("stopped", named)
    configure(tmp_path, None, validation={"per": "partition"})
    for _ in range(2):
        assert findings(capfd, config)[:2] == ("complete", named)
    configure(tmp_path, None, validation=STOPPING)
    write(tmp_path, 12, in_cents(sales(12)))
    assert findings(capfd, config)[:2] == ("complete", [])
    write(tmp_path, 3, sales(3).assign(tip=None))
    assert findings(capfd, config)[:2] == ("stopped", [("day=3", "tip", "anomaly")])


def test_a_first_run_takes_history_as_it_is(tmp_path, capfd):
    for day in range(10):
        write(tmp_path, day, sales(day).assign(**{"tip": None} if day == 5 else {}))
    write(tmp_path, 10, FAULTS["units"][0](sales(10)))
    config, stopped = configure(tmp_path, None, validation=STOPPING), [("day=10", "price", "drift")]
    assert findings(capfd, config)[:2] == ("stopped", stopped)
    write(tmp_path, 11, sales(11))
    assert findings(capfd, config)[:2] == ("stopped", stopped)
    write(tmp_path, 10, sales(10))
    assert findings(capfd, config)[:2] == ("complete", [])


@pytest.mark.parametrize("has_trained", [False, True])
def test_a_partition_that_stopped_a_run_never_becomes_history(tmp_path, capfd, has_trained):
    for day in range(10):
        write(tmp_path, day, sales(day))
    if has_trained:
        assert outcome(capfd, "run", configure(tmp_path, None))[0] == 0
    config = configure(tmp_path, None, validation=STOPPING)
    for day in 10, 11, 12:
        write(tmp_path, day, FAULTS["units"][0](sales(day)) if day == 10 else sales(day))
        assert findings(capfd, config)[:2] == ("stopped", [("day=10", "price", "drift")])
        assert outcome(capfd, "clean", config)[0] == 0


def test_a_table_that_changes_alone_is_checked_for_drift(tmp_path, capfd):
    write(tmp_path, 0, sales(0).assign(shop=lambda rows: rows.index % 40))
    tables = {"shops": {"path": "shops.csv", "by": "shop"}}
    config = configure(tmp_path, None, tables=tables, validation={"stop_on": ["drift"]})
    for unit, status in (1, 0), (100, 2):
        shops = pd.DataFrame({"shop": range(40), "area": unit * np.linspace(1, 9, 40)})
        shops.to_csv(tmp_path / "shops.csv", index=False)
        assert outcome(capfd, "run", config)[0] == status


def test_rows_that_a_filter_would_hide_are_validated_too(tmp_path, capfd):
    for day in range(8):
        rows = sales(day).drop(columns="number")
        write(tmp_path, day, rows.assign(tip=None) if day == 7 else rows)
    sections = {"input": {"where": "tip >= 0"}, "validation": {"per": "file"}}
    expected = [(f"day=7/{part}.csv", "tip", "anomaly") for part in (0, 1)]
    assert only_validated(capfd, tmp_path, **sections) == expected


@pytest.mark.slow
def test_at_most_2_in_100_real_days_draw_a_finding(tmp_path, capfd):
    spoiling = {
        (4, 9): (lambda d: d.assign(distance=d["distance"] * 60), "distance", "drift"),
        (7, 6): (lambda d: d.assign(air_time=None), "air_time", "anomaly"),
        (10, 2): (lambda d: d.sample(frac=0.4, random_state=0), None, "anomaly"),
    }
    for (month, day), rows in pd.read_csv(FLIGHTS).groupby(["month", "day"]):
        rows = spoiling[month, day][0](rows) if (month, day) in spoiling else rows
        (folder := tmp_path / "data" / f"month={month}" / f"day={day}").mkdir(parents=True)
        rows.to_csv(folder / "flights.csv", index=False)
    reported = only_validated(capfd, tmp_path)
    spoiled = [(f"month={m}/day={d}", *fault[1:]) for (m, d), fault in spoiling.items()]
    assert set(spoiled) <= set(reported)
    assert len({finding[0] for finding in reported}) - len(spoiled) <= 0.02 * 362


def test_the_distance_is_kolmogorov_and_smirnovs():
    random = np.random.default_rng(0)
    points = np.sort(random.integers(0, random.integers(1, 50, (30, 1)), (30, POINTS)))
    for sample in points[:5]:
        expected = [ks_2samp(sample, other, method="asymp").statistic for other in points]
        assert _cumulative_gaps(sample, points) == pytest.approx(expected)
