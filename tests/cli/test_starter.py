"""The split, label and name that `init` writes."""

import numpy as np
import pandas as pd
import pytest
import yaml

from tests.evaluation.support import outcome

RANDOM = np.random.default_rng(0)
WHO, NOISE = RANDOM.permutation(np.arange(1500) % 150), RANDOM.integers(0, 2, 1500)
LASTING = RANDOM.integers(0, 2, 150)[WHO]
SIZES = np.sin(WHO) + 0.1 * NOISE


def days(first, count):
    return pd.Timestamp(first) + pd.to_timedelta(RANDOM.integers(0, count, 1500), "D")


DAY, ONE_DAY = days("2023", 700), pd.Timedelta("1D")


SHUFFLED = np.random.default_rng(1).permutation(1500)
DECADES = pd.date_range("1970", periods=500, freq="MS")
YEARLY = {"split_by_time": "year_number"}


def drafted(folder, capfd, label, **columns):
    pd.DataFrame({"x": RANDOM.random(1500), **columns}).to_csv(folder / "t.csv", index=False)
    arguments = "init", folder / "t.csv", "--label", label, "--dir", folder, "--force"
    assert outcome(capfd, *arguments)[0] == 0
    return yaml.safe_load((folder / "pipeline.yaml").read_text())


@pytest.mark.parametrize(
    ("columns", "examples"),
    [
        ({"joined": days("2020", 900), "ordered": days("2024", 90)}, {"split_by_time": "ordered"}),
        ({"timestamp": 1_700_000_000 + 999 * WHO}, {"split_by_time": "timestamp"}),
        ({"year": 2000 + np.arange(1500) // 150}, {"split_by_time": "year"}),
        ({"year": 2000 + WHO % 10, "birth_date": days("1990", 900)}, None),
        ({"since": days("1930", 30_000), "closed": days("2024", 9).where(NOISE > 0)}, None),
        ({"updated": DAY + 99 * ONE_DAY, "placed": DAY}, {"split_by_time": "placed"}),
        ({"shipped": DAY + NOISE * ONE_DAY * 9, "placed": DAY}, {"split_by_time": "placed"}),
        ({"day": DAY, "at": DAY + ONE_DAY * WHO / 200}, {"split_by_time": "at"}),
        ({"seen": DAY.where(WHO > 9)}, {"split_by_time": "seen"}),
        ({"repaid": DAY.where(WHO > 9), "y": WHO > 9}, None),
        ({"week": np.arange(1500) % 100}, {"split_by_time": "week"}),
        ({"year": 1980 + SHUFFLED % 30, "state": SHUFFLED // 30}, {"split_by_time": "year"}),
        ({"year": 1980 + SHUFFLED % 30, "make": WHO % 50}, None),
        ({"time": 1900 + np.arange(1500) / 12}, {"split_by_time": "time"}),
        ({"time": np.arange(1500) / 12}, None),
        ({"month": np.arange(1500) % 12 + 1}, None),
        ({"day": DAY.strftime("%Y%m%d").astype(int)}, {"split_by_time": "day"}),
        ({"Order date": 45_000 + WHO}, {"split_by_time": "Order date"}),
        ({"candidate_id": 45_000 + WHO, "revenue_last_year": 10**9 + WHO}, None),
        ({"experience_years": np.sort(WHO), "hoursPerWeek": np.sort(WHO)}, None),
        ({"seen": DAY.where(np.arange(1500) > 0, pd.Timestamp(0))}, {"split_by_time": "seen"}),
        ({"year": DAY.year, "month": DAY.month, "seen": DAY}, {"split_by_time": "seen"}),
        ({"timestamp": (1_700_000_000 + 999 * WHO) * (WHO > 0)}, {"split_by_time": "timestamp"}),
        ({"date": DAY.strftime("%Y%m%d").astype(int) * (WHO > 0)}, {"split_by_time": "date"}),
        ({"created_at_ms": 1_700_000_000_000 + 999 * WHO}, {"split_by_time": "created_at_ms"}),
        ({"created": 1_700_000_000 + 999 * WHO}, {"split_by_time": "created"}),
        ({"ts": DAY.strftime("%Y%m%d%H%M%S").astype(int)}, {"split_by_time": "ts"}),
        ({"part": DAY.sort_values().strftime("%Y%m%d").astype(int)}, {"split_by_time": "part"}),
        ({"bday": DAY.strftime("%Y%m%d").astype(int), "card": DAY.strftime("%m/%Y")}, None),
        ({"yr_built": DAY.year, "mo_built": DAY.month}, None),
        ({"signup": DAY - NOISE * 60 * ONE_DAY, "placed": DAY}, {"split_by_time": "placed"}),
        ({"store_id": WHO, "y": 3 * LASTING + NOISE}, None),
        (
            {"product": WHO.astype(str), "seen": DAY, "y": 9 * LASTING + NOISE},
            {"split_by_time": "seen"},
        ),
        ({"product_id": WHO, "y": LASTING}, {"split_by": "product_id"}),
        ({"account": 20_230_101 + 67 * WHO, "files_created": WHO}, None),
        ({"userid": WHO, "y": LASTING + NOISE}, {"split_by": "userid"}),
        ({"patient_nbr": WHO, "y": LASTING + NOISE}, {"split_by": "patient_nbr"}),
        ({"user_id": WHO}, None),
        ({"user_id": np.where(WHO, WHO, np.nan), "y": LASTING}, {"split_by": "user_id"}),
        ({"user_id": WHO, "y": LASTING}, {"split_by": "user_id"}),
        ({"user_id": WHO, "y": LASTING, "seen": days("2024", 90)}, {"split_by": "user_id"}),
        (
            {"user_id": WHO, "y": LASTING + NOISE, "seen": days("2024", 90)},
            {"split_by_time": "seen"},
        ),
        ({"tag": WHO * 7, "mass": np.sin(WHO), "y": LASTING + NOISE}, {"split_by": "tag"}),
        ({"tag": WHO, "diet": WHO // 50, "y": LASTING + NOISE}, {"split_by": "tag"}),
        ({"area": WHO * 7, "size": WHO // 50, "y": WHO / 50 + NOISE}, None),
        ({"flight": [f"{n // 12}h {n % 12 * 5}m" for n in WHO], "y": WHO + NOISE}, None),
        ({"meter_id": WHO, "seen": DAY, "y": SIZES}, {"split_by_time": "seen"}),
        ({"patient_id": WHO, "seen": DAY, "y": SIZES}, {"split_by": "patient_id"}),
        ({"line": [f"l{n}" for n in WHO], "y": SIZES}, None),
        ({"supplier_id": WHO, "y": SIZES}, None),
        *(
            ({name: np.arange(1500) // 15}, {"split_by_time": name})
            for name in ("week_num", "wk", "date_block_num", "time_idx", "WeekID")
        ),
        ({"week_no": np.arange(1500) % 52 + 1, "time_spent": np.arange(1500) // 15}, None),
        ({"town": [f"t{n % 30}" for n in WHO], "y": WHO % 30 % 2}, None),
        ({"car": WHO * 7, "make": [f"m{n % 9}" for n in WHO], "y": LASTING + NOISE}, None),
        ({"zipcode": 98_000 + WHO, "latitude": np.sin(WHO), "y": LASTING + NOISE}, None),
        ({"subject#": WHO % 25}, {"split_by": "subject#"}),
        ({"subject": [f"s{n % 25}" for n in WHO], "number_inpatient": WHO % 22}, None),
        ({"last_review": DAY}, None),
        ({"last_updated": DAY}, {"split_by_time": "last_updated"}),
        ({"status_date": DAY - NOISE * ONE_DAY, "arrival": DAY}, {"split_by_time": "arrival"}),
        ({"issue_d": DAY.strftime("%b-%y")}, {"split_by_time": "period"}),
        ({"expiry_date": DAY.strftime("%b-%y")}, None),
        ({"sold": DAY.strftime("%Y%m%dT000000")}, {"split_by_time": "period"}),
        ({"Datum": DAY.strftime("%Y%m%d").astype(int)}, {"split_by_time": "Datum"}),
        ({"Jahr": 1980 + SHUFFLED % 30, "Land": SHUFFLED // 30}, {"split_by_time": "Jahr"}),
        ({"t": SHUFFLED % 30, "state": SHUFFLED // 30}, {"split_by_time": "t"}),
        ({"t": WHO % 30}, None),
        ({"week": SHUFFLED % 30, "patient": SHUFFLED // 30}, {"split_by": "patient"}),
        ({"week": SHUFFLED % 30, "store": SHUFFLED // 30}, {"split_by_time": "week"}),
        ({"day": SHUFFLED % 30 + 1, "period": SHUFFLED // 30}, {"split_by_time": "period"}),
        ({"on": DECADES[SHUFFLED % 500], "series": SHUFFLED // 500}, {"split_by_time": "on"}),
        ({"on": DECADES[np.arange(1500) % 500]}, {"split_by_time": "on"}),
        ({"date": DAY.sort_values().strftime("%y%m%d").astype(int)}, {"split_by_time": "date"}),
        ({"month": DECADES[WHO].strftime("%m/%y")}, {"split_by_time": "period"}),
        ({"hour": SHUFFLED % 24, "state": SHUFFLED // 24}, None),
        ({"d": [f"d_{n}" for n in range(1500)]}, {"split_by_time": "day_number"}),
        ({"when": [f"Week {n % 52 + 1}" for n in range(1500)]}, None),
        ({"product": [f"P{n // 15}" for n in range(1500)]}, None),
        ({"period": [f"{n // 15} day" for n in range(1500)]}, None),
        ({"size": [f"W{20 + n % 30} L{n % 40}" for n in WHO]}, None),
        ({"season": [f"{1950 + n // 30}-{(51 + n // 30) % 100:02}" for n in range(1500)]}, YEARLY),
        ({"sent": DAY.strftime("%Y/%m/%d 1:02:03 PM GMT+5:30")}, {"split_by_time": "period"}),
    ],
)
def test_the_split_is_random_only_where_that_is_fair(tmp_path, capfd, columns, examples):
    config = drafted(tmp_path, capfd, "y", **{"y": RANDOM.integers(0, 2, 1500)} | columns)
    assert config.get("examples") == examples


@pytest.mark.parametrize(
    "columns",
    [
        {"Year": DAY.year, "Month": DAY.month, "Day": DAY.day},
        {"sale year": DAY.year, "sale quarter": DAY.quarter, "period": 1},
        {"week": DAY.strftime("%G-W%V")},
        {'the "quarter"': DAY.to_period("Q")},
        {"week": DAY.to_period("W")},
        {"year": DAY.year * 1.0, "month": DAY.strftime("%m"), "opened": days("2010", 3000)},
        {"year": DAY.year, "month": DAY.strftime("%B")},
        {"YrSold": DAY.year, "MoSold": DAY.month},
        {"year_sold": DAY.year, "month_sold": DAY.month},
        {"year": DAY.year, "quarter": "Q" + DAY.quarter.astype(str)},
        *({"month": DAY.strftime(form)} for form in ("%m/%Y", "%b-%y", "%Y %B", "%m.%Y", "%m%Y")),
        *({"week": DAY.strftime(form)} for form in ("%G-%V", "%G_%V", "%V/%G", "W%V%G")),
        *({"when": DAY.strftime(form)} for form in ("FY%g-W%V", "Week %V, %G", "FY%yP%m")),
        *({"qtr": DAY.to_period("Q").strftime(form)} for form in ("%qQ%y", "%yQ%q", "Q%q %Y")),
        {"when": DAY.strftime("Week of %d/%m/%Y")},
        {"when": DAY.strftime("%m/%d/%Y - ") + (DAY + 6 * ONE_DAY).strftime("%m/%d/%Y")},
        {"seen": DAY.strftime("%d/%b/%Y:%H:%M:%S +0000")},
        {"seen": DAY.strftime("%a %b %d %H:%M:%S +0000 %Y")},
    ],
)
def test_a_time_in_parts_or_as_a_period_splits_the_rows_too(tmp_path, capfd, columns):
    assert (
        "split_by_time"
        in drafted(tmp_path, capfd, "y", y=NOISE, row=range(1500), **columns)["examples"]
    )
    assert outcome(capfd, "run", tmp_path / "pipeline.yaml", "--until", "ExampleGen")[0] == 0
    train, later = (
        DAY[pd.read_parquet(next(tmp_path.rglob(f"Split-{split}")))["row"]]
        for split in ("train", "eval")
    )
    assert train.max() < later.min() and len(train) + len(later) == 1500


@pytest.mark.parametrize(
    ("sql", "name"), [("delay > 15", "delay_over_15"), ("delay > 15 AS late", "late")]
)
def test_a_label_may_be_sql(tmp_path, capfd, sql, name):
    config = drafted(tmp_path, capfd, sql, delay=WHO - 60)
    assert (config["name"], config["features"]["delay"]) == (f"t-{name}", "ignore")
    assert config["input"]["derive"] == {name: "delay > 15"}
    assert outcome(capfd, "check", tmp_path / "pipeline.yaml")[0] == 0


LIVES = np.array([20, 30, 40, 50, 60, 100] * 5)
ENGINE, CYCLE = np.repeat(np.arange(30), LIVES), np.concatenate([*map(np.arange, LIVES)])
LEFT = LIVES[ENGINE] - CYCLE


@pytest.mark.parametrize(
    ("columns", "examples"),
    [
        ({"unit": ENGINE, "cycle": CYCLE, "y": LEFT}, {"split_by": "unit"}),
        ({"n": CYCLE, "pump": [f"p{n}" for n in ENGINE], "y": LEFT < 9}, {"split_by": "pump"}),
        ({"unit": ENGINE, "cycle": CYCLE, "y": NOISE}, None),
        ({"unit": ENGINE, "cycle": CYCLE, "day": DAY, "y": LEFT}, {"split_by_time": "day"}),
        ({"country": np.arange(1500) // 50, "age": np.arange(1500) % 50}, None),
    ],
)
def test_things_that_count_their_own_steps_are_kept_whole(tmp_path, capfd, columns, examples):
    rows = pd.DataFrame({"y": columns.get("age")} | columns).iloc[SHUFFLED]
    assert drafted(tmp_path, capfd, "y", **rows.to_dict("list")).get("examples") == examples


def test_recordings_are_split_by_their_person_or_else_get_a_note(tmp_path, capfd):
    random, steps = np.random.default_rng(0), np.arange(1500)
    signals = dict(zip("abcd", random.normal(size=(4, 1500)).cumsum(axis=1), strict=True))
    rows = signals | {"y": steps // 20 % 3}
    assert drafted(tmp_path, capfd, "y", user=steps // 60, **rows)["examples"] == {
        "split_by": "user"
    }
    pd.DataFrame(rows).to_csv(tmp_path / "t.csv", index=False)
    arguments = "init", tmp_path / "t.csv", "--label", "y", "--dir", tmp_path, "--force"
    assert "A random split flatters" in outcome(capfd, *arguments)[2]
    size = np.sort(random.normal(size=1500))
    by_label = {name: size + random.normal(0, 0.1, 1500) for name in "abcd"} | {"y": size}
    pd.DataFrame(by_label).to_csv(tmp_path / "t.csv", index=False)
    assert "flatters" not in outcome(capfd, *arguments)[2]


def test_each_label_gets_a_name_and_an_output_of_its_own(tmp_path, capfd):
    columns = dict(zip(["价格", "数量", "a b", "a-b"], RANDOM.random((4, 1500)), strict=True))
    configs = [drafted(tmp_path, capfd, label, **columns) for label in columns]
    assert len({config["name"] for config in configs}) == len({c["output"] for c in configs}) == 4


def test_a_count_is_an_amount_and_a_rating_has_classes(tmp_path, capfd):
    random = np.random.default_rng(0)
    labels = random.poisson(1.5, 1500), random.integers(0, 10, 1500), random.geometric(0.4, 1500)
    tasks = [drafted(tmp_path, capfd, "y", y=y)["trainer"]["task"] for y in labels]
    assert tasks == ["regression", "classification", "regression"]
