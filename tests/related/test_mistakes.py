"""The ledger of a join, and what is refused."""

import numpy as np
import pandas as pd
import pytest

from fullcount import InputError
from fullcount.cli import main
from fullcount.pipeline.config_file import load_config
from tests.related.support import config_file, examples_of, run, shop, shop_config, write


def test_each_table_accounts_for_its_rows_and_a_changed_one_runs_the_step_again(tmp_path):
    write(tmp_path, frames := shop(0))
    config = shop_config(by=["customer", ["customer", {"shop": "store"}]], where="store < 2")
    step = run(tmp_path, config, "Join")["components"]["Join"]
    orders, visits = frames["orders"].query("store < 2"), frames["visits"]
    timed, tables = orders.dropna(subset="at"), step["tables"]
    assert (step["rows_in"], step["rows_out"], tables["orders"]["rows_in"]) == (150, 150, 400)
    assert tables["orders"]["rows_dropped"] == {
        "filtered": 400 - len(orders),
        "missing_time": len(orders) - len(timed),
        "missing_key": timed["customer"].isna().sum(),
    }
    first_orders = visits["customer"].map(timed.groupby("customer")["at"].min())
    assert tables["orders"]["by"][0]["matched"] == (first_orders < visits["asked"]).mean()
    assert (
        tables["people"]["by"][0]["matched"] == visits.customer.isin(frames["people"].name).mean()
    )
    assert tables["products"]["by"][0]["matched"] == orders["sku"].isin(list("abcde")).mean()
    assert run(tmp_path, config, "Join")["components"]["Join"]["cached"]
    write(tmp_path, {"products": frames["products"].assign(weight=1)})
    steps = run(tmp_path, config, "Join")["components"]
    assert steps["ExampleGen"]["cached"] and "products.parquet" in steps["Join"]["reason"]


@pytest.mark.parametrize(
    ("table", "change", "message"),
    [
        ("people", lambda t: pd.concat([t, t[2:3]]), r"line 1: tables.people: .* 2 rows with 'c3'"),
        ("products", lambda t: pd.concat([t, t[:1]]), r"orders.tables.products: .* 'a' in 'sku'"),
        (
            "people",
            lambda t: t.assign(name=t.index),
            r"text in the input, such as 'c\d+', but 'name",
        ),
        ("people", lambda t: t.assign(name=t.name.str.upper()), r"none of the 150 rows .* 'C1'"),
        ("orders", lambda t: t.assign(at=t["at"] + pd.Timedelta("999D")), "before its moment"),
        ("orders", lambda t: t.assign(at=t["at"].dt.tz_localize("UTC")), "have a time zone"),
        ("orders", lambda t: t.assign(at=t.index), "windows need dates or times"),
        ("orders", lambda t: t.drop(columns="amount"), "orders.columns: .* no column 'amount'"),
        ("visits", lambda t: t.assign(people_age=1), "one of that name already"),
    ],
)
def test_a_table_that_cannot_be_joined_is_refused(tmp_path, table, change, message):
    frames = shop(0)
    write(tmp_path, frames | {table: change(frames[table])})
    with pytest.raises(InputError, match=message):
        run(tmp_path, shop_config(by="customer", windows="1d"), "Join")


def test_times_as_keys_match_to_the_nanosecond_and_are_quoted_as_times(tmp_path):
    ticks = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta([0, 100, 200, 1000], "ns"))
    rows = pd.DataFrame({"at": ticks.repeat(10), "y": [0, 1] * 20})
    config = {"input": {"path": "rows.parquet"}, "trainer": {"label": "y"}}
    config["tables"] = {"quotes": {"path": "quotes.parquet", "by": "at"}}

    def matched(times):
        for name, frame in {
            "rows": rows,
            "quotes": pd.DataFrame({"at": times, "bid": 1.5}),
        }.items():
            frame.to_parquet(tmp_path / f"{name}.parquet", index=False, version="2.6")
        return {*examples_of(run(tmp_path, config, "Join")).dropna()["at"]}

    assert matched(ticks[1:3]) == {*ticks[1:3]}
    assert matched(ticks[[0, 3]].astype(str)) == {*ticks[[0, 3]]}
    with pytest.raises(InputError, match="2 rows with '2024-01-01' in 'at'"):
        matched(ticks[[0, 0]])


def test_the_input_serves_as_a_table_unless_a_row_would_see_its_own_label(tmp_path):
    visits = shop(0)["visits"]
    write(tmp_path, {"visits": visits.assign(booked=visits["asked"] - pd.Timedelta("1h"))})
    source = {"path": "visits.parquet", "time": "asked", "derive": {"good": "y = 1"}}
    config = {"input": source, "trainer": {"label": "good"}}
    table = {"by": "customer", "time": "booked", "columns": "good", "windows": "all"}
    with pytest.raises(InputError, match="would see their own 'good'"):
        run(tmp_path, config | {"tables": {"past": table}}, "Join")
    joined = examples_of(
        run(tmp_path, config | {"tables": {"past": table | {"delay": "1h"}}}, "Join")
    )
    last = joined.dropna(subset="customer").sort_values("asked").iloc[-1]
    earlier = visits[(visits["customer"] == last["customer"]) & (visits["asked"] < last["asked"])]
    assert last["past_by_customer_good_sum_all"] == earlier["y"].sum()


@pytest.mark.parametrize(
    ("change", "table", "is_refused"),
    [
        (None, {"by": "id"}, True),
        (lambda t: t[["id", "y"]].rename(columns={"id": "n"}), {"by": {"id": "n"}}, True),
        (None, {"by": "id", "columns": ["shop"]}, False),
        (None, {"by": {"boss": "id"}}, False),
        (lambda t: t.assign(y=t["y"].to_numpy()[::-1]), {"by": "id"}, False),
    ],
)
def test_a_lookup_does_not_show_a_row_its_own_label(tmp_path, change, table, is_refused):
    visits = shop(0, visits=600)["visits"]
    visits = visits.assign(boss=visits["id"] // 9)
    write(tmp_path, {"visits": visits} | ({"copy": change(visits)} if change else {}))
    tables = {"other": {"path": "copy.parquet" if change else "visits.parquet", **table}}
    source = {"path": "visits.parquet", "derive": {"good": "y = 1"}}
    config = {"input": source, "tables": tables, "trainer": {"label": "good"}}
    if is_refused:
        with pytest.raises(InputError, match=r"each row would see its own .*'y'"):
            run(tmp_path, config, "Join")
    else:
        assert len(examples_of(run(tmp_path, config, "Join"))) == len(visits)


def with_a_copy(folder, change, suffix=".parquet", **table):
    visits = shop(0, visits=600)["visits"]
    visits = visits.assign(booked=visits["asked"] - pd.Timedelta("1h"))
    write(folder, {"visits": visits})
    write(folder, {"copy": change(visits)}, suffix)
    source = {"path": "visits.parquet", "time": "asked", "derive": {"good": "y = 1"}}
    past = {"path": f"copy{suffix}", "by": "customer", "time": "booked", "columns": "y"}
    tables = {"past": past | {"windows": "all"} | table}
    return run(folder, {"input": source, "tables": tables, "trainer": {"label": "good"}}, "Join")


@pytest.mark.parametrize(
    ("change", "suffix", "table", "seen"),
    [
        (lambda t: t, ".csv", {}, "y"),
        (lambda t: t[::-3], ".parquet", {}, "y"),
        (lambda t: t[["customer", "booked", "y"]], ".jsonl", {}, "y"),
        (lambda t: t, ".parquet", {"derive": {"won": "y + 1"}, "columns": "won"}, "won"),
        (lambda t: t, ".parquet", {"where": "y = 1", "columns": []}, "y"),
        (lambda t: t, ".csv", {"derive": {"t": "asked - INTERVAL 1 DAY"}, "time": "t"}, "y"),
    ],
)
def test_a_copy_of_the_input_does_not_show_a_row_its_own_label(
    tmp_path, change, suffix, table, seen
):
    with pytest.raises(InputError, match=f"would see their own '{seen}'"):
        with_a_copy(tmp_path, change, suffix, **table)


@pytest.mark.parametrize(
    ("change", "table"),
    [
        (lambda t: t, {"delay": "1h"}),
        (lambda t: t, {"columns": "shop"}),
        (lambda t: t.assign(y=t["y"].sample(frac=1, random_state=0).to_numpy()), {}),
        (lambda t: t.rename(columns={"booked": "forecast_at"}), {"time": "forecast_at"}),
    ],
)
def test_a_table_that_only_resembles_the_input_is_joined(tmp_path, change, table):
    assert with_a_copy(tmp_path, change, **table)["components"]["Join"]["rows_out"] == 600


def test_a_configs_mistakes_come_together_with_their_lines(tmp_path):
    (path := tmp_path / "job.yaml").write_text(
        "name: t\n"
        "input: {path: a.csv}\n"
        "tables:\n"
        "  a: {path: a.csv, by: k, time: at, windows: [1mo]}\n"
        "  b: {path: b.csv, delay: 1h, widows: 1}\n"
        "  c: {path: c.csv, by: k, where: 'sum(n) > 1', tables: {d: {by: k}}}\n"
        "trainer: {label: y}\n"
    )
    with pytest.raises(InputError) as refusal:
        load_config(path)
    lines = [line.partition(", line ")[2] for line in str(refusal.value).splitlines()]
    starts = ["4: tables.a.time needs input.time", "4: tables.a.windows cannot hold '1mo'"]
    starts += ["5: tables.b.by is required", "5: tables.b.delay needs", "5: unknown key"]
    starts += ["6: tables.c.tables.d.path is required", "6: tables.c.where: sum() is an aggregate"]
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts


def test_init_proposes_keys_and_times_that_pass_check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, frames := shop(0), ".csv")
    write(tmp_path, {"orders": frames["orders"].dropna(subset="at")}, ".csv")
    tables = [f"--table={name}={name}.csv" for name in ("orders", "people")]
    assert main(["init", "visits.csv", "--label", "y", *tables]) == 0
    config = load_config("pipeline.yaml")
    assert config.input.time == config.examples.split_by_time == "asked"
    assert {name: (table.by, table.time) for name, table in config.tables.items()} == {
        "orders": ([[["customer", "customer"]]], "at"),
        "people": ([[["customer", "name"]]], None),
    }
    assert main(["check", "pipeline.yaml"]) == 0
    write(tmp_path, {"people": pd.concat([frames["people"]] * 2)}, ".csv")
    assert main(["check", str(config_file(tmp_path, shop_config(".csv")))]) != 0
    assert "people.csv has 2 rows with" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("column", "days", "time"),
    [("sent", (-30, -1), None), ("sent", (-30, 30), "sent"), ("expires", (9, 30), None)],
)
def test_init_joins_no_later_rows_as_a_lookup(tmp_path, monkeypatch, capsys, column, days, time):
    monkeypatch.chdir(tmp_path)
    visits = shop(0)["visits"].rename(columns={"id": "visit_id"})
    offsets = pd.to_timedelta(np.random.default_rng(0).integers(*days, len(visits)), "D")
    letters = pd.DataFrame({"visit_id": visits.visit_id, column: visits.asked + offsets})
    write(tmp_path, {"visits": visits, "letters": letters}, ".csv")
    words = ["init", "visits.csv", "--label", "y", "--table=letters=letters.csv", "--force"]
    assert main(words) == 0 and load_config("pipeline.yaml").tables["letters"].time == time
    later = pd.DataFrame({"visit_id": visits.visit_id, "sent": visits.asked + pd.Timedelta("9D")})
    numbered = visits.assign(asked=None, day=visits.asked.dt.strftime("%Y%m%d"))
    for rows, table in (visits, later.assign(asked=visits.asked)), (numbered, later):
        write(tmp_path, {"visits": rows, "letters": table}, ".csv")
        assert main(words) == 2 and "'sent' is never before" in capsys.readouterr().err


def test_init_takes_the_input_as_its_own_history(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    visits = shop(0)["visits"].rename(columns={"id": "visit_id"})
    visits["volt"] = np.random.default_rng(0).random(len(visits))
    words = ["init", "visits.csv", "--label", "y", "--table=past=./visits.csv", "--force"]
    write(tmp_path, {"visits": visits}, ".csv")
    assert main(words) == 0
    table = load_config("pipeline.yaml").tables["past"]
    assert (table.by, table.time) == ([[["customer", "customer"]]], "asked")
    write(tmp_path, {"visits": visits.drop(columns="customer")}, ".csv")
    assert main(words) == 2 and "it is the input" in capsys.readouterr().err


def test_init_offers_a_plan_for_each_store_and_day_as_a_lookup(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    days = {"date": pd.date_range("2024", periods=40).repeat(5), "Store": [*range(5)] * 40}
    offers = pd.DataFrame(days).assign(discount=np.random.default_rng(0).integers(9, size=200))
    write(tmp_path, {"sales": pd.DataFrame(days).assign(y=offers.discount), "o": offers}, ".csv")
    assert main(["init", "sales.csv", "--label", "y", "--table=o=o.csv"]) == 0
    path = tmp_path / "pipeline.yaml"
    assert load_config(path).tables["o"].time == "date"
    lines = path.read_text().splitlines()
    kept = (line for line in lines if not line.startswith(("    by:", "    time:")))
    path.write_text("\n".join(kept).replace("# by:", "by:"))
    assert load_config(path).tables["o"].by == [[["date", "date"], ["Store", "Store"]]]


def test_init_sees_the_later_times_of_a_table(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    random, count = np.random.default_rng(0), 600
    placed = pd.Series(pd.date_range("2024-01-01", periods=count, freq="5h"))
    hours = pd.to_timedelta(random.integers(1, 20, count), "h")
    orders = pd.DataFrame({"order_id": range(count), "user_id": np.arange(count) % 90})
    orders = orders.assign(placed=placed, x=random.random(count), y=random.integers(0, 2, count))

    def init(table):
        write(tmp_path, {"orders": orders, "other": table}, ".csv")
        return main(["init", "orders.csv", "--label", "y", "--table=other=other.csv", "--force"])

    closed = (placed + 9 * hours).where(random.random(count) < 0.7)
    assert init(orders[["user_id"]].assign(fee=1, opened=placed, closed=closed)) == 0
    assert load_config("pipeline.yaml").tables["other"].time == "closed"
    assert init(orders[["user_id"]].assign(fee=1, opened=placed, reviewed=closed)) == 0
    assert load_config("pipeline.yaml").tables["other"].time == "opened"
    exported = pd.Timestamp("2025-01-01") + hours
    assert init(orders[["order_id"]].assign(fee=1, updated_at=exported)) == 0
    for name in "cancelled_at", "updated_at":
        assert init(orders[["order_id"]].assign(fee=1, **{name: placed + hours})) == 2
        assert f"'{name}' is never before" in capsys.readouterr().err
    users = orders.groupby("user_id")["placed"].agg(joined="min", last_order="max").reset_index()
    assert init(users) == 2 and "'last_order' is often after" in capsys.readouterr().err
    assert init(users.rename(columns={"last_order": "updated_at"})) == 0
