"""The tables that `init` drafts, beyond a plain lookup or plain events."""

import numpy as np
import pandas as pd
import pytest
import yaml

from fullcount.cli import main
from tests.related.support import write

RANDOM = np.random.default_rng(0)
TIMES = pd.Series(pd.date_range("2024-01-01", periods=600, freq="5h"))
ORDERS = pd.DataFrame(
    {
        "id": range(600),
        "card_id": RANDOM.integers(30, size=600),
        "shop_id": RANDOM.integers(9, size=600),
        "placed": TIMES,
        "amount": RANDOM.integers(99, size=600),
        "y": RANDOM.integers(2, size=600),
    }
)


@pytest.fixture
def drafted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def drafted(rows, table=None, label="y"):
        write(tmp_path, {"orders": rows, "other": rows if table is None else table}, ".csv")
        path = "orders.csv" if table is None else "other.csv"
        assert main(["init", "orders.csv", "--label", label, f"--table=other={path}"]) == 0
        assert main(["check", "pipeline.yaml"]) == 0
        return yaml.safe_load((tmp_path / "pipeline.yaml").read_text())["tables"]

    return drafted


def test_the_inputs_own_history_has_a_pair_of_keys_and_no_labels(drafted):
    table = drafted(ORDERS)["other"]
    assert table["by"] == ["card_id", "shop_id", ["card_id", "shop_id"]]
    assert table["columns"] == ["card_id", "shop_id", "amount"]


@pytest.mark.parametrize(("label", "columns"), [("sales", None), ("sales_next_week", ["store_id"])])
def test_only_a_days_own_amount_is_known_the_day_after(drafted, label, columns):
    days = {"date": pd.date_range("2024", periods=60).repeat(5), "store_id": [*range(5)] * 60}
    rows = pd.DataFrame(days | {label: RANDOM.random(300)})
    assert drafted(rows, label=label)["other"].get("columns") == columns


@pytest.mark.parametrize(
    ("later", "time"), [("valid_to", "first"), ("expires_at", "first"), ("end_time", "end_time")]
)
def test_a_deadline_is_not_when_a_row_became_known(drafted, later, time):
    table = pd.DataFrame({"shop_id": ORDERS.shop_id, "fee": 1, "first": TIMES})
    assert (
        drafted(ORDERS, table.assign(**{later: TIMES + pd.Timedelta("2D")}))["other"]["time"]
        == time
    )


def test_a_lookup_serves_each_column_that_holds_its_keys(drafted):
    airports = pd.DataFrame({"faa": [f"A{n}" for n in range(30)], "altitude": range(30)})
    rows = ORDERS.assign(
        origin="A" + ORDERS.shop_id.astype(str), dest="A" + ORDERS.card_id.astype(str)
    )
    assert {name: table["by"] for name, table in drafted(rows, airports).items()} == {
        "other": {"dest": "faa"},
        "other_origin": {"origin": "faa"},
    }


def test_a_table_may_refer_to_the_inputs_id(drafted):
    notes = pd.DataFrame({"order_id": ORDERS.id, "is_gift": ORDERS.amount % 2})
    assert drafted(ORDERS, notes)["other"]["by"] == {"id": "order_id"}
