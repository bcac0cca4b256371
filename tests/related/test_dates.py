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


@pytest.mark.parametrize(("column", "form"), [("month", "%Y-%m-%d"), ("stamp", "%Y-%m")])
def test_a_months_totals_count_once_it_is_over(tmp_path, column, form):
    months = pd.date_range("2023-01-01", periods=24, freq="MS")
    pd.DataFrame({"key": 1, column: months.strftime(form), "n": range(24)}).to_csv(
        tmp_path / "totals.csv", index=False
    )
    moments = pd.Series(pd.date_range("2023-02-01", periods=130, freq="5D"))
    rows = pd.DataFrame({"key": 1, "at": moments, "y": np.arange(130) + 0.5})
    table = {"path": str(tmp_path / "totals.csv"), "by": "key", "time": column, "windows": ["all"]}
    settings = {"features": {"t_by_key_n_last": "number", "*": "ignore"}, "trees": 3}
    model = fullcount.fit(
        rows, "y", time="at", tables={"t": table}, output=str(tmp_path / "out"), **settings
    )
    found = joined(model).sort_values("at")["t_by_key_n_last"]
    assert found.tolist() == (12 * (moments.dt.year - 2023) + moments.dt.month - 2).tolist()
    assert model(rows)["prediction"].groupby(found.to_numpy()).nunique().max() == 1


@pytest.mark.parametrize(
    ("column", "table", "is_kept"),
    [
        ("cancelled_at", {}, False),
        ("last_login", {}, False),
        ("cancelled_at", {"columns": ["plan", "cancelled_at"]}, True),
        ("expires", {}, True),
        ("scheduled_for", {}, True),
    ],
)
def test_a_lookup_does_not_show_what_happened_later(tmp_path, column, table, is_kept):
    rows = pd.DataFrame({"key": range(40), "at": DAYS, "y": np.arange(40) + 0.5})
    later = {column: DAYS + pd.Timedelta("9D"), "created": DAYS - pd.Timedelta("9D")}
    accounts = {"path": pd.DataFrame({"key": range(40), "plan": range(40)} | later), "by": "key"}
    tables = {"a": accounts | table}
    model = fullcount.fit(rows, "y", time="at", tables=tables, trees=3, output=str(tmp_path))
    assert (f"a_{column}" in joined(model)) == is_kept
    assert ("a_created" in joined(model)) == ("columns" not in table)


def test_a_table_that_ends_long_before_the_rows_is_noted(tmp_path, caplog):
    model, rows = fit(tmp_path, DAYS, DAYS), pd.DataFrame({"key": 1, "at": DAYS})
    model(rows.assign(at=DAYS + pd.Timedelta("2D")))
    assert "idle" not in caplog.text
    model(late := rows.assign(at=DAYS + pd.Timedelta("30D")))
    late.to_csv(tmp_path / "late.csv", index=False)
    events = pd.DataFrame({"key": 1, "day": DAYS, "total": range(40)})
    events.to_parquet(tmp_path / "days.parquet")
    model.save(tmp_path / "saved")
    tables = {"days": tmp_path / "days.parquet"}
    fullcount.predict(tmp_path / "saved", tmp_path / "late.csv", tmp_path / "p.csv", tables=tables)
    assert caplog.text.count("ends at 2024-03-30 00:00:00, long before 28 of the 40 rows") == 2


def test_a_category_keeps_its_last_value_where_keys_have_one_row(tmp_path):
    people = pd.DataFrame({"key": range(400), "town": [f"t{n % 50}" for n in range(400)]})
    people = pd.concat([people, people[:1]]).assign(since=pd.Timestamp("2020"))
    rows = pd.DataFrame({"key": range(400), "at": DAYS.repeat(10).to_numpy(), "y": [0, 1] * 200})
    tables = {"p": {"path": people, "by": "key", "time": "since", "windows": ["all"]}}
    model = fullcount.fit(rows, "y", time="at", tables=tables, trees=3, output=str(tmp_path))
    assert joined(model)["p_by_key_town_last"].nunique() == 50
