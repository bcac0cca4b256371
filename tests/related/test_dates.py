"""A day's events count once that day is over, however its date is held."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fullcount

WEST = "America/Los_Angeles"
# They span the start of summer time.
DAYS = pd.Series(pd.date_range("2024-02-20", periods=40))
EVENINGS = (DAYS + pd.Timedelta("18h")).dt.tz_localize(WEST)


def joined(model):
    folder = Path(model.summary["components"]["Join"]["artifacts"]["examples"])
    return pd.concat(map(pd.read_parquet, folder.glob("Split-*/*.parquet")))


def fit(folder, moments, dates):
    rows = pd.DataFrame({"key": 1, "at": moments, "y": np.arange(40.0) + 0.5})
    events = pd.DataFrame({"key": 1, "day": dates, "total": range(40)})
    table = {"path": events, "by": "key", "time": "day", "windows": ["all"]}
    features = {"days_by_key_total_last": "number", "*": "ignore"}
    settings = {"tables": {"days": table}, "features": features, "output": str(folder)}
    return fullcount.fit(rows, "y", time="at", trees=9, **settings)


@pytest.mark.parametrize(
    ("moments", "dates"),
    [
        (EVENINGS, DAYS),
        (EVENINGS, DAYS.dt.tz_localize(WEST)),
        (EVENINGS.dt.tz_convert("UTC"), DAYS.dt.tz_localize(WEST)),
        (EVENINGS.dt.tz_convert("Asia/Tokyo").astype(str), DAYS.dt.tz_localize(WEST)),
        (
            EVENINGS.dt.tz_localize(None),
            DAYS.astype(str).mask(DAYS.index % 4 == 0, DAYS.dt.strftime("%F 23:00")),
        ),
    ],
)
def test_a_row_sees_the_day_before_its_own(tmp_path, moments, dates):
    model = fit(tmp_path, moments, dates)
    assert joined(model).sort_values("y")["days_by_key_total_last"].tolist()[1:] == [*range(39)]
    scores = model(pd.DataFrame({"key": 1, "at": moments}))["prediction"].tolist()
    assert [model([{"key": 1, "at": str(at)}])[0]["prediction"] for at in moments] == scores


def test_midnights_that_were_converted_to_utc_do_not_pass_silently(tmp_path, caplog):
    doubt = "If it is a midnight that stands for the whole day, add `delay: 1d`"
    for zone in WEST, "Europe/Berlin":
        dates = (DAYS + pd.Timedelta("9D")).dt.tz_localize(zone).dt.tz_convert("UTC")
        with pytest.raises(fullcount.InputError, match=doubt):
            fit(tmp_path, EVENINGS, dates)
    fit(tmp_path, EVENINGS, DAYS.dt.tz_localize("Asia/Tokyo").dt.tz_convert("UTC"))
    assert doubt in caplog.text


def test_an_outcome_is_the_same_in_every_zone(tmp_path):
    random, found = np.random.default_rng(0), []
    days = DAYS.sample(600, replace=True, random_state=0, ignore_index=True)
    events = pd.DataFrame({"key": random.integers(0, 40, 600), "day": days})
    outcome = {"table": "e", "each": "key", "every": "7d", "within": "7d", "value": "count(*)"}
    for number, zone in enumerate([None, "Europe/Berlin", WEST]):
        model = fullcount.fit(
            events.assign(day=days.dt.tz_localize(zone)),
            "y",
            tables={"e": {"time": "day", "windows": ["7d"]}},
            outcome=outcome,
            output=str(tmp_path / str(number)),
            trees=2,
        )
        columns = ["key", "moment", "y", "e_by_key_count_7d"]
        found.append(sorted(joined(model)[columns].itertuples(index=False)))
    assert found[0] == found[1] == found[2]
