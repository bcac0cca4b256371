"""Every feature equals a brute-force answer, and no event at or after a moment changes it."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from fullcount.data.related import index, join, partitioning
from fullcount.data.related.in_memory import LoadedTables
from tests.related.support import (
    START,
    assert_same,
    brute_force,
    examples_of,
    hours,
    plan_of,
    run,
    shop,
    shop_config,
    write,
)


@pytest.fixture
def small_buckets(monkeypatch, small_units):
    """A few hundred events then make several buckets, hot keys and chunks."""
    for module in (partitioning, join):
        monkeypatch.setattr(module, "BUCKET_CELLS", 300)
    monkeypatch.setattr(join, "_FEWEST_ROWS", 40)
    monkeypatch.setattr(join, "_MOST_ROWS", 40)
    monkeypatch.setattr(index, "_FEWEST_TO_THIN", 20)


def in_memory(plan, rows):
    (tables := LoadedTables(plan)).refresh()
    batch = pa.Table.from_pandas(rows[plan.row_columns]).combine_chunks().to_batches()[0]
    found = {name: c for part in tables.find(batch) for name, c in part.as_arrow().items()}
    return pa.table(found).to_pandas()


@pytest.mark.parametrize(
    ("seed", "suffix", "settings"),
    [
        (0, ".parquet", {}),
        (1, ".csv", {"delay": "2h", "windows": ["3h", "all"]}),
        (2, ".jsonl", {"where": "amount > 3", "windows": ["2d"], "by": "customer"}),
    ],
)
def test_features_are_those_of_brute_force(tmp_path, request, seed, suffix, settings):
    if seed != 1:
        request.getfixturevalue("small_buckets")
    write(tmp_path, frames := shop(seed, visits=60), suffix)
    summary = run(tmp_path, shop_config(suffix, **settings), "Join")
    plan, joined = plan_of(summary), examples_of(summary).sort_values("id")
    products = frames["products"].add_prefix("products_").rename(columns={"products_sku": "sku"})
    events = frames["orders"].merge(products, how="left")
    events = events.query(settings["where"]) if "where" in settings else events
    expected = brute_force(frames["visits"], "asked", events, plan.table("orders"))
    assert len({f.aggregate for f in plan.table("orders").features}) == 11
    expected["people_age"] = frames["visits"]["customer"].map(
        frames["people"].set_index("name").age
    )
    assert_same(joined, expected)
    assert_same(in_memory(plan, frames["visits"]), expected)


def test_tables_that_are_cut_off_at_a_moment_give_the_same_features(tmp_path):
    write(tmp_path, frames := shop(3))
    plan = plan_of(summary := run(tmp_path, shop_config(), "Join"))
    joined = examples_of(summary)
    for moment in joined["asked"].sample(6, random_state=0):
        frames["orders"].query("at < @moment").to_parquet(tmp_path / "orders.parquet")
        rows = joined[joined["asked"] == moment]
        assert_same(rows, in_memory(plan, rows))


def test_neither_workers_nor_a_store_change_the_rows(
    tmp_path, small_buckets, never_inline, s3, far_workers
):
    write(tmp_path, shop(4, orders=150, visits=50))
    config = shop_config(by="customer", windows=["1d"])
    alone = examples_of(run(tmp_path, config | {"parallelism": {"workers": 1}}, "Join"))
    s3.client.upload_file(str(tmp_path / "orders.parquet"), "data", "related/orders.parquet")
    config["tables"]["orders"]["path"] = "s3://data/related/orders.parquet"
    far = {"output": "s3://data/related-out", "parallelism": {"beam_args": far_workers}}
    uri = run(tmp_path, config | far, "Join")["components"]["Join"]["artifacts"]["examples"]
    stored = pd.concat([pd.read_parquet(f"{uri}/Split-{split}") for split in ("eval", "train")])
    assert_same(stored, alone.drop(columns="split"))


def test_an_outlier_spoils_no_later_sum(tmp_path):
    amounts = [1e300, np.inf, -3e17, *[0.1] * 40]
    events = pd.DataFrame({"k": 1, "at": hours(np.arange(43)), "amount": amounts})
    rows = pd.DataFrame({"k": 1, "at": hours([2, 30, 43]), "y": [0, 1, 0]})
    write(tmp_path, {"rows": rows, "events": events})
    table = {"path": "events.parquet", "by": "k", "time": "at", "windows": "20h"}
    config = {"input": {"path": "rows.parquet", "time": "at"}, "tables": {"e": table}}
    joined = examples_of(run(tmp_path, config | {"trainer": {"label": "y"}}, "Join"))
    assert joined.sort_values("at")["e_by_k_amount_sum_20h"].tolist() == [np.inf, 2.0, 2.0]


DAYS = pd.date_range(START, periods=12)


@pytest.mark.parametrize("days", [DAYS.date, DAYS, DAYS.tz_localize("Asia/Tokyo")])
def test_an_event_with_only_a_date_counts_once_its_day_is_over(tmp_path, days):
    events = pd.DataFrame({"k": 1, "day": days, "n": range(12)})
    moments = hours([24, 30, 47, 48, 100]).tz_localize("Asia/Tokyo")
    write(tmp_path, {"rows": pd.DataFrame({"k": 1, "at": moments, "y": 1}), "events": events})
    table = {"path": "events.parquet", "by": "k", "time": "day", "windows": "2d"}
    config = {"input": {"path": "rows.parquet", "time": "at"}, "trainer": {"label": "y"}}
    for delay, last in (None, [0, 0, 0, 1, 3]), ("2h", [0, 1, 1, 1, 4]):
        summary = run(tmp_path, config | {"tables": {"e": table | {"delay": delay}}}, "Join")
        assert examples_of(summary).sort_values("at")["e_by_k_n_last"].tolist() == last


def test_keys_match_by_value_whatever_their_width(tmp_path):
    huge = np.array([2**63 + 1, 2**63 + 2, 7], np.uint64)
    rows = pd.DataFrame(
        {"big": np.tile(huge, 4), "n": [1.0, 2.0, None] * 4, "y": 1, "id": range(12)}
    )
    frames = {
        "a": pd.DataFrame({"big": huge[1:], "v": [1, 2]}),
        "b": pd.DataFrame({"n": [2], "v": 3}),
    }
    write(tmp_path, {"rows": rows, **frames})
    tables = {"a": {"path": "a.parquet", "by": "big"}, "b": {"path": "b.parquet", "by": "n"}}
    config = {"input": {"path": "rows.parquet"}, "tables": tables, "trainer": {"label": "y"}}
    joined = examples_of(run(tmp_path, config, "Join")).sort_values("id")
    assert_same(joined, {"a_v": [None, 1, 2] * 4, "b_v": [None, 3, None] * 4})


def test_a_tables_sql_sees_every_digit(tmp_path):
    codes = np.uint64(2**63) + np.arange(4, dtype=np.uint64)
    rows = pd.DataFrame({"k": [0, 1, 2, 3] * 3, "y": 1, "id": range(12)})
    write(tmp_path, {"rows": rows, "a": pd.DataFrame({"k": range(4), "code": codes})})
    table = {"path": "a.parquet", "by": "k", "derive": {"last": "code % 10"}}
    table["where"] = f"code <> {codes[1]}"
    config = {"input": {"path": "rows.parquet"}, "tables": {"a": table}, "trainer": {"label": "y"}}
    joined = examples_of(run(tmp_path, config, "Join")).sort_values("id")
    assert_same(joined, {"a_last": [8, None, 0, 1] * 3})


def test_float32_and_binary_keys_match_their_written_forms(tmp_path):
    codes = [b"\xff\x00", b"text", None]
    rows = pd.DataFrame({"x": [0.1, 0.3, 0.2] * 4, "code": codes * 4, "y": 1, "id": range(12)})
    frames = {
        "a": pd.DataFrame({"x": np.float32([0.1, 0.2]), "v": codes[:2]}),
        "b": pd.DataFrame({"code": codes[:2], "v": [1, 2]}),
        "c": pd.DataFrame({"code": ["ff00"], "v": 3}),
    }
    write(tmp_path, {"rows": rows, **frames})
    tables = {name: {"path": f"{name}.parquet", "by": frames[name].columns[0]} for name in frames}
    config = {"input": {"path": "rows.parquet"}, "tables": tables, "trainer": {"label": "y"}}
    joined = examples_of(run(tmp_path, config, "Join")).sort_values("id")
    assert joined["a_v"].fillna("").tolist() == ["ff00", "", "text"] * 4
    assert_same(joined, {"b_v": [1, 2, None] * 4, "c_v": [3, None, None] * 4})


def test_of_many_columns_the_telling_one_is_chosen_and_the_number_is_bounded(tmp_path):
    random = np.random.default_rng(0)
    events = pd.DataFrame(random.normal(size=(3000, 30))).add_prefix("x")
    events = events.assign(k=random.integers(60, size=3000), at=hours(np.arange(3000)), flat=1.0)
    rows = events[["k"]].assign(at=events["at"] + pd.Timedelta("1s"), y=events["x23"] > 0)[:1000]
    write(tmp_path, {"rows": rows, "events": events})
    config = {"input": {"path": "rows.parquet", "time": "at"}, "trainer": {"label": "y"}}
    config["tables"] = {"e": {"path": "events.parquet", "by": "k", "time": "at"}}
    config["features"] = {"e_by_k_x2_max_5h": "number", "e_by_k_count_all": "number"}
    plan = plan_of(run(tmp_path, config, "Join"))
    assert {"e_by_k_x23_last", *config["features"]} <= set(plan.chosen)
    assert [name for name in plan.feature_formats if name.endswith("_all")] == ["e_by_k_count_all"]
    assert len(plan.chosen) <= 28 < 400 < len(plan.feature_formats)
    assert not [name for name in plan.chosen if "flat_mean" in name]


@pytest.mark.parametrize("seed", range(3))
def test_a_count_of_all_events_is_right_without_the_old_ones(tmp_path, small_buckets, seed):
    write(tmp_path, frames := shop(seed, orders=600, days=40))
    summary = run(tmp_path, shop_config(by="customer", windows=["1d", "all"]), "Join")
    names = ["orders_by_customer_count_all", "orders_by_customer_amount_sum_1d"]
    plan, visits, orders = plan_of(summary).only(names), frames["visits"], frames["orders"]
    expected = brute_force(visits, "asked", orders, plan.table("orders"))

    # The busiest customer's events are divided by time.
    config = shop_config(by="customer", windows=["1d", "all"], columns=[])
    joined = examples_of(run(tmp_path, config | {"output": "counts"}, "Join")).sort_values("id")
    assert_same(joined, expected[names[:1]])

    (folder := tmp_path / "daily").mkdir()
    (tables := LoadedTables(plan.with_paths({"orders": str(folder)}))).keep_only(None)
    is_late = np.random.default_rng(seed).random(len(orders)) < 0.1
    files = np.where(is_late, 3, (orders["at"] - START).dt.days.fillna(0) // 14)
    for number, part in orders.groupby(files):
        write(folder, {str(int(number)): part})
        tables.refresh()
    assert len(tables.tables[0].indexes[0].events) < len(orders) / 5
    rows = pd.DataFrame({"customer": [f"c{n}" for n in range(14)], "asked": hours(24 * 40 - 3)})
    (found,) = tables.find(pa.RecordBatch.from_pandas(rows))
    expected = brute_force(rows, "asked", orders, plan.table("orders"))
    assert_same(pa.table(found.as_arrow()).to_pandas(), expected)
