"""Inputs of so many files that they are read in groups."""

import pandas as pd
import pyarrow as pa
import pytest

from fullcount import InputError, Parallelism
from fullcount.data.examples import ExamplesWriter
from fullcount.data.ingest.run import ingest
from fullcount.data.ingest.settings import IngestSettings
from fullcount.data.readers import dataset
from fullcount.pipeline.generate_statistics import statistics_of
from fullcount.read_options import ReadOptions

TABLE = pd.DataFrame({"id": range(55), "word": [f"w{i % 7}" for i in range(55)]})
# File i has i rows.
PARTS = [TABLE[i * (i - 1) // 2 : i * (i + 1) // 2] for i in range(11)]


@pytest.fixture(autouse=True)
def four_to_a_group(monkeypatch):
    monkeypatch.setattr(dataset, "FEW_UNITS", 2)
    monkeypatch.setattr(dataset, "_GROUP_BYTES", 4 * dataset._FILE_BYTES)


def write(folder, format, parts=PARTS):
    folder.mkdir()
    for number, part in enumerate(parts):
        path = folder / f"{number:02d}.{format}"
        if format == "csv":
            part.to_csv(path, index=False)
            continue
        with ExamplesWriter(path, format) as writer:
            writer.write(pa.RecordBatch.from_pandas(part, preserve_index=False))
            writer.close()
    return folder


@pytest.mark.parametrize("format", ["csv", "tfrecord"])
def test_statistics_are_those_of_one_file_and_every_file_is_counted(tmp_path, format):
    many, one = (
        statistics_of(write(tmp_path / name, format, parts), ReadOptions(), Parallelism())
        for name, parts in (("many", PARTS), ("one", [TABLE]))
    )
    assert many.proto == one.proto
    assert [counts.rows_out for counts in many.ledger.files.values()] == list(range(11))


@pytest.mark.parametrize(("format", "output"), [("csv", "parquet"), ("tfrecord", "tfrecord")])
def test_file_splits_splits_stay_apart_and_in_order(tmp_path, read, format, output):
    data, uri = write(tmp_path / "data", format), tmp_path / "examples"
    inputs = {"train": str(data / "0[0-5].*"), "eval": [str(data / "0[6-9].*"), str(data / "10.*")]}
    settings = IngestSettings(shuffle=False, format=output)
    ledger = ingest(inputs, ReadOptions(), settings, uri, Parallelism(), tmp_path / "work")
    assert [counts.rows_out for counts in ledger.files.values()] == list(range(11))
    for split, ids in (("train", range(15)), ("eval", range(15, 55))):
        values = read(uri / f"Split-{split}")["id"].to_pylist()
        assert values == [i if output == "parquet" else [i] for i in ids]


def test_a_change_of_type_is_blamed_on_its_file(tmp_path):
    parts = [part.astype({"id": float}) if i == 6 else part for i, part in enumerate(PARTS)]
    with pytest.raises(InputError, match=r"^\S+06.tfrecord: feature 'id' is INT in some"):
        statistics_of(write(tmp_path / "data", "tfrecord", parts), ReadOptions(), Parallelism())


def test_a_file_with_the_same_header_and_other_habits_is_judged_by_itself(tmp_path, read):
    (tmp_path / "data").mkdir()
    for name, rows in (("a", "1,x\n2,y\n"), ("b", "3,z,\n4,w,\n"), ("c", "5,v\n6,u\n")):
        (tmp_path / "data" / f"{name}.csv").write_text("n,word\n" + rows)
    assert read(tmp_path / "data").to_pydict() == {"n": [1, 2, 3, 4, 5, 6], "word": list("xyzwvu")}
