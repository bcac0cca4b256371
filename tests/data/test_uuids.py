"""A UUID is the same value in Parquet, in text and in Python."""

import json
import random
import uuid
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fullcount
from fullcount.data.uuids import uuids_as_bytes, uuids_as_text

_RANDOM = random.Random(0)
STORES = [uuid.UUID(int=_RANDOM.getrandbits(128)) for _ in range(12)]
ROWS = pd.DataFrame(
    {
        "id": [str(uuid.UUID(int=_RANDOM.getrandbits(128))) for _ in range(600)],
        "store": [None if row % 50 == 0 else str(STORES[row % 12]) for row in range(600)],
        "y": np.arange(600) % 12 < 5,
    },
    dtype=object,
).astype({"y": bool})


def write(path, kind, extra=""):
    """`kind` is UUID, or BLOB for the same 16 bytes without that annotation."""
    value = "{0}::UUID {0}" if kind == "UUID" else "unhex(replace({0}, '-', '')) {0}"
    query = f"SELECT {value.format('id')}, {value.format('store')}, y {extra} FROM rows"
    with duckdb.connect() as connection:
        connection.register("rows", ROWS)
        connection.execute(f"COPY ({query}) TO '{path}'")
    return path


def train(path, **settings):
    config = {"name": "t", "input": {"path": str(path)}, "trainer": {"label": "y", "trees": 5}}
    return fullcount.run(config | settings, output=str(path.with_suffix("")))


def artifact(summary, step, key):
    return Path(summary["components"][step]["artifacts"][key])


def test_the_spelling_is_pythons_and_can_be_undone():
    values = [None, *STORES, uuid.UUID(int=0), None]
    packed = pa.array([value and value.bytes for value in values])[1:]
    batch = pa.record_batch([packed, pa.array([[v, v] for v in packed.to_pylist()])], ["a", "b"])
    spelled = uuids_as_text(batch, ["a", "b", "absent"])
    expected = [value and str(value) for value in values[1:]]
    assert spelled.to_pydict() == {"a": expected, "b": [[text, text] for text in expected]}
    assert uuids_as_bytes(spelled, ["a", "b"]).to_pydict() == batch.to_pydict()
    assert not len(uuids_as_text(batch[:0], ["a", "b"]))


@pytest.mark.parametrize("extra", ["", ", 7::variant v"])
def test_parquets_uuids_are_text_whichever_library_reads_them(tmp_path, extra):
    batches = fullcount.read_examples(write(tmp_path / "a.parquet", "UUID", extra))
    assert pa.Table.from_batches(batches)["store"].to_pylist() == ROWS["store"].tolist()


def test_a_model_of_parquet_joins_and_scores_text_and_objects(tmp_path):
    path, stores = write(tmp_path / "a.parquet", "UUID"), tmp_path / "stores.csv"
    pd.DataFrame({"store": STORES, "size": range(12)}).to_csv(stores, index=False)
    summary = train(path, tables={"stores": {"path": str(stores), "by": "store"}})
    model = fullcount.Predictor(artifact(summary, "Trainer", "model"))
    fullcount.predict(model.folder, path, tmp_path / "out.csv", keep=["id"])
    expected = pd.read_csv(tmp_path / "out.csv")
    assert expected["id"].tolist() == ROWS["id"].tolist()
    assert (expected["prediction"] == ROWS["y"]).mean() > 0.97
    objects = ROWS.assign(store=ROWS["store"].map(uuid.UUID, na_action="ignore"))
    forms = [ROWS, objects, objects[:3]]
    forms += [pq.read_table(path)] if hasattr(pa, "uuid") else []
    for rows in forms:
        scores = np.asarray(model(rows)["probability_1"])
        assert scores == pytest.approx(expected["probability_1"][: len(rows)], abs=1e-6)


@pytest.mark.parametrize("examples", [{}, {"split_by": "store"}])
def test_rows_stay_in_the_splits_that_their_bytes_gave(tmp_path, examples):
    def eval_ids(kind):
        summary = train(write(tmp_path / f"{kind}.parquet", kind), examples=examples)
        assert not [found for found in summary["findings"] if found["feature"] == "id"]
        folder = artifact(summary, "ExampleGen", "examples") / "Split-eval"
        return pq.read_table(folder)["id"].to_pylist()

    assert eval_ids("UUID") == [str(uuid.UUID(bytes=value)) for value in eval_ids("BLOB")]


def test_a_column_may_be_other_text_in_another_file(tmp_path):
    (folder := tmp_path / "days.d").mkdir()
    write(folder / "a.parquet", "UUID")
    ROWS.assign(id="none", store="web").rename(columns=str.upper).to_parquet(folder / "b.parquet")
    assert train(folder)["components"]["Trainer"]["rows_out"] == 2 * len(ROWS)


def test_a_model_that_learned_the_bytes_still_gets_them(tmp_path):
    summary = train(write(tmp_path / "bytes.parquet", "BLOB"))
    folder = artifact(summary, "Trainer", "model") / "Format-Serving"
    with pytest.raises(fullcount.InputError, match="'id' holds bytes that are not text"):
        fullcount.predict(folder, tmp_path / "bytes.parquet", tmp_path / "out.csv", keep=["id"])
    signature = json.loads((folder / "signature.json").read_text())
    (folder / "signature.json").write_text(json.dumps(signature | {"version": 3}))
    for listing in folder.parent.rglob("_fullcount.json"):
        listing.unlink()
    fullcount.predict(folder, write(tmp_path / "a.parquet", "UUID"), tmp_path / "out.csv")
    assert (pd.read_csv(tmp_path / "out.csv")["prediction"] == ROWS["y"]).mean() > 0.97
