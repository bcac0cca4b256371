"""Rows and files that were copied, and the gap between splits by time."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from fullcount import InputError, Parallelism, ReadOptions
from fullcount.data.examples import open_examples
from fullcount.data.folds import Folding
from fullcount.data.ingest.row_ids import CopySketch, share_of_copies
from fullcount.data.ingest.run import ingest
from fullcount.data.ingest.settings import IngestSettings
from fullcount.engine.kernels.hashing import hash_rows

SHARES = {"train": 2, "eval": 1}


def split(folder, files, **settings):
    for name, table in files.items():
        (folder / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        table.to_csv(folder / "data" / name, index=False)
    chosen = IngestSettings(**{"shares": SHARES, "shuffle": False} | settings)
    where = folder / "out", Parallelism(1), folder / "work"
    ledger = ingest({"all": folder / "data"}, ReadOptions(), chosen, *where)
    return ledger, [pd.read_parquet(folder / "out" / f"Split-{name}") for name in chosen.shares]


def measurements(rows, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(rows, 3)).round(2), columns=list("abc"))
    return table.assign(town=random.choice(list("xyz"), rows), y=random.integers(0, 2, rows))


COPIED = {
    "all, three times": lambda t: {"a.csv": pd.concat([t] * 3)},
    "overlapping exports": lambda t: {"a.csv": t[:700], "b.csv": t[400:]},
    "drawn with replacement": lambda t: {"a.csv": t.sample(1000, replace=True, random_state=0)},
    "a few, oversampled": lambda t: {"a.csv": pd.concat([t, *[t[:10]] * 40])},
}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", COPIED)
def test_copies_that_chance_cannot_explain_stay_in_one_split(tmp_path, kind, shuffle):
    files = COPIED[kind](measurements(1000))
    _, (train, held_out) = split(tmp_path, files, shuffle=shuffle)
    assert len(train) + len(held_out) == sum(map(len, files.values()))
    assert train.merge(held_out).empty and 0.15 < len(held_out) / len(train) < 1


IDS = {
    "a row number": lambda n: {"row": np.arange(n)},
    "an id with a point": lambda n: {"id": 17.0 * np.arange(n)},
    "a code": lambda n: {"ticket": [f"T-{at * 7919 % 10007:x}" for at in range(n)]},
    "an id and a time": lambda n: {
        "id": np.arange(n) + 10**12,
        "sent": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(n), "min"),
    },
}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("ids", IDS)
@pytest.mark.parametrize("kind", COPIED)
def test_copies_are_split_alike_with_and_without_ids_of_their_own(tmp_path, kind, ids, shuffle):
    table = pd.concat(COPIED[kind](measurements(1000)).values())
    numbered = table.assign(**IDS[ids](len(table)))
    _, plain = split(tmp_path / "plain", {"a.csv": table}, shuffle=shuffle)
    ledger, splits = split(tmp_path / "ids", {"a.csv": numbered}, shuffle=shuffle)
    assert ledger.total.rows_out == len(table) == sum(map(len, splits))
    assert [sorted(rows["a"]) for rows in splits] == [sorted(rows["a"]) for rows in plain]
    folding = Folding.of(open_examples(tmp_path / "ids" / "out").details)
    assert folding.columns == sorted(table.columns)


def test_copies_with_ids_of_their_own_are_found_across_files(tmp_path, monkeypatch):
    monkeypatch.setattr("fullcount.data.ingest.row_ids._SKETCH_ROWS", 300)
    table = measurements(6000)
    files = {"a.csv": table[:4000], "b.csv": table[3000:]}
    files = {n: rows.assign(id=[f"{n}{at}" for at in rows.index]) for n, rows in files.items()}
    _, (train, held_out) = split(tmp_path, files)
    assert train.merge(held_out, on=list(table.columns)).empty


def test_copies_in_a_ready_made_split_stay_in_one_fold(tmp_path):
    table = measurements(900)
    paths = {name: tmp_path / f"{name}.csv" for name in ("train", "eval")}
    pd.concat([table[:600]] * 2).to_csv(paths["train"], index=False)
    table[600:].to_csv(paths["eval"], index=False)
    where = tmp_path / "out", Parallelism(1), tmp_path / "work"
    ingest(paths, ReadOptions(), IngestSettings(shares={}, shuffle=False), *where)
    details = open_examples(tmp_path / "out").details
    assert details["split_rows"] == {"train": 1200, "eval": 300}
    assert Folding.of(details).columns == sorted(table.columns)


def test_rows_that_recur_as_best_sellers_do_are_split_one_by_one(tmp_path):
    sales = measurements(300).sample(
        4000, replace=True, weights=1 / np.arange(1, 301), random_state=0
    )
    _, (train, held_out) = split(tmp_path, {"a.csv": sales})
    assert len(held_out.merge(train.drop_duplicates())) > 0.9 * len(held_out)


def test_an_amount_that_differs_in_every_row_is_no_id(tmp_path):
    shops = measurements(200).sample(4000, replace=True, random_state=0)
    cents = np.random.default_rng(0).permutation(4000) * 1001
    split(tmp_path, {"a.csv": shops.assign(y=cents)})
    assert "copies_together" not in open_examples(tmp_path / "out").details


def test_a_sketch_of_parts_estimates_the_share_of_copies():
    table = measurements(40_000).sample(50_000, replace=True, random_state=0)
    sketches = [CopySketch() for _ in range(5)]
    numbered = pa.Table.from_pandas(table.assign(id=range(50_000)), preserve_index=False)
    for at, batch in enumerate(numbered.to_batches(5000)):
        sketches[at // 2].add(batch, hash_rows(batch), ())
    assert share_of_copies(sketches) == (
        ("id",),
        pytest.approx(table.duplicated().mean(), abs=0.02),
    )


@pytest.mark.parametrize("has_id", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_rows_that_are_alike_by_chance_are_split_one_by_one(tmp_path, seed, has_id):
    random = np.random.default_rng(seed)
    skew, width = [0.5, 0.1][seed % 2], 9 + 2 * seed
    table = pd.DataFrame(random.random((5000, width)) < skew).astype(int).add_prefix("c")
    table["twin"], table["sum"] = table["c0"] * 7, table.sum(axis=1)
    table["y"] = table["c1"] ^ (random.random(5000) < 0.1)
    _, (train, held_out) = split(tmp_path, {"a.csv": table.reset_index(drop=not has_id)})
    rows = pd.concat([train.assign(split=0), held_out.assign(split=1)])
    pairs = rows.groupby(list(table.columns))["split"].agg(["size", "sum"]).query("size == 2")
    assert (pairs["sum"] == 1).mean() == pytest.approx(4 / 9, abs=0.15)


def test_the_same_file_twice_is_refused_unless_its_folders_add_columns(tmp_path):
    table = measurements(50)
    with pytest.raises(InputError, match=r"b\.csv is a copy of .*a\.csv.* Remove one"):
        split(tmp_path / "twice", {"a.csv": table, "b.csv": table})
    ledger, _ = split(tmp_path / "days", {"day=1/a.csv": table, "day=2/a.csv": table})
    assert ledger.total.rows_out == 100


@pytest.mark.parametrize("seed", range(4))
def test_the_rows_in_a_gap_are_dropped_and_counted(tmp_path, seed):
    random = np.random.default_rng(seed)
    days, gap = np.append(random.integers(0, 100, 400), range(100)), int(random.integers(1, 15))
    table = pd.DataFrame(
        {"day": days, "at": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")}
    )
    periods = [["train", "rest"], ["eval", "30d"], ["test", "10d"]]
    settings = {"shares": dict.fromkeys(["train", "eval", "test"], 1), "periods": periods}
    files = {f"{n}.csv": table[table["day"] // 25 == n] for n in range(4)}
    ledger, splits = split(tmp_path, files, split_by_time="at", gap=f"{gap}d", **settings)
    for rows, (start, end) in zip(splits, [(0, 60 - gap), (60, 90 - gap), (90, 100)], strict=True):
        assert sorted(rows["day"]) == sorted(days[(start <= days) & (days < end)])
    assert ledger.total.rows_dropped == {"in_gap": 500 - sum(map(len, splits))}


def test_a_gap_must_suit_its_column(tmp_path):
    with pytest.raises(
        InputError, match=r"examples\.gap: 'a' holds numbers. Give the gap a number"
    ):
        split(tmp_path, {"a.csv": measurements(50)}, split_by_time="a", gap="7d")
