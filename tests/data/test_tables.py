"""Tables as lakes and warehouses lay them out."""

import datetime as dt
import json
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from fullcount import InputError
from fullcount.data.readers.tables import find_input, find_splits
from fullcount.storage.listing import list_files, would_list
from fullcount.storage.listing_cache import caching_listings

LAKE = pl.DataFrame(
    {
        "n": [1, 2, 3],
        "shop": ["a/b=c %é+", None, "007"],
        "day": [dt.date(2024, 3, 1), dt.date(2024, 3, 2), None],
        "open": [True, False, None],
        "hour": [7, None, -1],
    }
)
KEYS = LAKE.columns[1:]


def put(folder, *names, text="n\n1\n"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def rows_of(table):
    return table.sort_by("n").to_pylist()


@pytest.mark.parametrize("writer", ["duckdb parquet", "duckdb csv", "polars", "delta"])
def test_each_writers_partitions_give_the_table_back(read, tmp_path, writer):
    folder = tmp_path / "owner=me" / "lake"
    folder.parent.mkdir()
    if writer == "polars":
        LAKE.write_parquet(folder, partition_by=KEYS)
    elif writer == "delta":
        write_deltalake(folder, LAKE, partition_by=KEYS)
    else:
        LAKE.write_parquet(tmp_path / "flat.parquet")
        options = f"format {writer.split()[1]}, partition_by ({', '.join(KEYS)})"
        duckdb.sql(f"copy (from '{tmp_path}/flat.parquet') to '{folder}' ({options})")
    assert rows_of(read(folder)) == LAKE.to_dicts()


def test_folder_values_are_typed_together_and_types_overrides(read, tmp_path):
    put(tmp_path / "t", "month=03/zip=02134/_src=1.5/a.csv", "month=12/zip=10001/_src=2/a.csv")
    expected = {"n": [1, 1], "month": [3, 12], "zip": ["02134", "10001"], "_src": [1.5, 2.0]}
    assert read(tmp_path / "t").to_pydict() == expected
    table = read(tmp_path / "t", types={"month": "string"}, exclude=["zip", "_src"])
    assert table.to_pydict() == {"n": [1, 1], "month": ["03", "12"]}


def test_folders_that_would_be_one_number_stay_text(read, tmp_path):
    put(tmp_path / "t", "version=3.1/a.csv", "version=3.10/a.csv")
    assert sorted(read(tmp_path / "t")["version"].to_pylist()) == ["3.1", "3.10"]


def test_a_folder_is_a_column_unless_every_path_spells_it_out(read, tmp_path):
    put(tmp_path / "t", *(f"year={year}/a.csv" for year in (2022, 2023, 2024)))
    years = sorted((tmp_path / "t").iterdir())
    assert read(years[0]).column_names == ["n"]
    assert read(years[:2])["year"].to_pylist() == [2022, 2023]
    assert read(tmp_path / "t" / "year=202[34]" / "*.csv")["year"].to_pylist() == [2023, 2024]
    patterns = {"train": tmp_path / "t" / "year=202[23]", "eval": years[2]}
    assert find_splits(patterns)[0].keys == ["year"]


def test_a_delta_table_gives_its_live_rows_however_it_is_named(read, tmp_path):
    lake = tmp_path / "lake"
    frame = pl.DataFrame({"n": range(6), "part": [0, 1] * 3})
    write_deltalake(lake, frame, partition_by=["part"])
    DeltaTable(lake).delete("n = 2")
    DeltaTable(lake).create_checkpoint()
    DeltaTable(lake).update({"n": "50"}, predicate="n = 5")
    write_deltalake(lake, frame[:1].with_columns(new=0.5), mode="append", schema_mode="merge")
    assert len(list(lake.glob("part=*/*.parquet"))) == 5
    for path in (lake, lake / "**" / "*.parquet", tmp_path / "la*"):
        assert sorted(read(path)["n"].to_pylist()) == [0, 0, 1, 3, 4, 50]
    assert sorted(read(lake / "part=1")["n"].to_pylist()) == [1, 3, 50]
    Path(find_input(lake).files[0]).unlink()
    with pytest.raises(InputError, match=r"parquet: No such file"):
        read(lake)


def commit(table, version, columns=None, files=(), partitions=()):
    """Writes a log entry as the Delta protocol lays it out. `files` has each URL's partitions."""
    fields = [{"name": n, "type": t, "nullable": True, "metadata": {}} for n, t in columns.items()]
    schema = json.dumps({"type": "struct", "fields": fields})
    described = {"id": "1", "format": {"provider": "parquet", "options": {}}, "configuration": {}}
    added = {"size": 1, "modificationTime": 1, "dataChange": True}
    actions = [
        {"protocol": {"minReaderVersion": 1, "minWriterVersion": 2}},
        {"metaData": {**described, "schemaString": schema, "partitionColumns": partitions}},
        *({"add": {"path": url, "partitionValues": files[url], **added}} for url in files),
    ]
    put(table, f"_delta_log/{version:020}.json", text="\n".join(map(json.dumps, actions)))


def struct_of(**members):
    fields = [{"name": n, "type": t, "nullable": True, "metadata": {}} for n, t in members.items()]
    return {"type": "struct", "fields": fields}


def test_files_are_projected_onto_the_tables_schema(read, tmp_path):
    (lake := tmp_path / "lake").mkdir()
    noon = dt.datetime(2024, 3, 1, 12)
    stored = {"_row-id-col-1": [7], "at": [noon], "N": pa.array([1], pa.int8()), "s": [{"a": 2}]}
    pq.write_table(pa.table(stored), lake / "a.parquet", use_deprecated_int96_timestamps=True)
    commit(lake, 0, {"n": "byte", "at": "timestamp", "s": struct_of(a="long")}, {"a.parquet": {}})
    before = find_input(lake).log_digest
    later = {"n": "double", "at": "timestamp", "s": struct_of(a="long", b="date"), "new": "long"}
    commit(lake, 1, later)
    expected = {
        "n": pa.array([1.0]),
        "at": pa.array([noon], pa.timestamp("us", "UTC")),
        "s.a": pa.array([2]),
        "s.b": pa.nulls(1, pa.date32()),
        "new": pa.nulls(1, pa.int64()),
    }
    assert read(lake).equals(pa.table(expected))
    assert find_input(lake).log_digest != before


@pytest.mark.parametrize("prefix", ["file:{}", "file://{}", "file://localhost{}", "{}", "../../.."])
def test_a_shallow_clone_is_read_from_its_sources_files(read, tmp_path, prefix):
    files = {}
    for n in (1, 2):
        (folder := tmp_path / "the source" / f"k={n}").mkdir(parents=True)
        pq.write_table(pa.table({"n": [n]}), folder / "a.parquet")
        files[f"{prefix.format(tmp_path)}/the%20source/k={n}/a.parquet"] = {"k": str(n)}
    clone = tmp_path / "all" / "our" / "clone"
    commit(clone, 0, {"k": "long", "n": "long"}, files, ["k"])
    for path in (clone, clone.parent, clone / "**" / "*.parquet", tmp_path / "all" / "*" / "c*"):
        assert read(path).to_pydict() == {"k": [1, 2], "n": [1, 2]}
    assert read(clone / "k=2").to_pydict() == {"k": [2], "n": [2]}


def test_what_an_aborted_write_left_is_no_part_of_the_table(read, tmp_path):
    write_deltalake(lake := tmp_path / "all" / "lake", pl.DataFrame({"n": [1, 2]}))
    put(lake, "part-1.parquet", "staged/part-2.parquet", text="")
    put(lake, "part-3.parquet", text="PAR1 and no more")
    for path in (lake, lake.parent, lake / "*.parquet", lake.parent / "*" / "*.parquet"):
        assert read(path).to_pydict() == {"n": [1, 2]}
    with pytest.raises(InputError, match="no live files"):
        read(lake / "part-3.parquet")
    next(lake.glob("_delta_log/*.json")).unlink()  # As if the first write had been aborted.
    with pytest.raises(InputError, match="the Delta log cannot be read"):
        read(lake)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"readerFeatures": ["future"], "writerFeatures": ["future"]}, "future"),
        ({"delta.columnMapping.mode": "name"}, "(?i)column.?mapping"),
        ({"cardinality": 1}, "deletionVectors|deletion.?vector"),
    ],
)
def test_a_delta_feature_that_we_lack_is_refused_by_name(read, tmp_path, change, message):
    write_deltalake(tmp_path / "t", pl.DataFrame({"n": range(8)}))
    (log,) = (tmp_path / "t" / "_delta_log").glob("*.json")
    actions = {k: v for line in log.read_text().splitlines() for k, v in json.loads(line).items()}
    features = ["deletionVectors", "columnMapping"]
    actions["protocol"] = {"minReaderVersion": 3, "minWriterVersion": 7}
    actions["protocol"] |= {"readerFeatures": features, "writerFeatures": features}
    if "readerFeatures" in change:
        actions["protocol"] |= change
    elif "cardinality" in change:
        stored = {"storageType": "u", "pathOrInlineDv": "a" * 20, "offset": 1, "sizeInBytes": 34}
        actions["add"]["deletionVector"] = stored | change
    else:
        schema = json.loads(actions["metaData"]["schemaString"])
        mapping = {"delta.columnMapping.id": 1, "delta.columnMapping.physicalName": "col-1"}
        schema["fields"][0]["metadata"] = mapping
        actions["metaData"] |= {"configuration": change, "schemaString": json.dumps(schema)}
    log.write_text("".join(json.dumps({key: value}) + "\n" for key, value in actions.items()))
    with pytest.raises(InputError, match=message) as caught:
        read(tmp_path / "t")
    assert "not supported" in str(caught.value)


@pytest.mark.parametrize(
    ("kind", "mark"),
    [
        ("Iceberg", "metadata/00001-0a1b.metadata.json"),
        ("Iceberg", "metadata/v3.gz.metadata.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
    ],
)
@pytest.mark.parametrize("path", ["", "data", "data/day=1/*.csv", "data/day=1/a.csv"])
def test_other_table_formats_are_never_read_as_loose_files(read, tmp_path, kind, mark, path):
    put(tmp_path / "t", mark, "data/day=1/a.csv")
    with pytest.raises(InputError, match=f"{kind} tables are not supported"):
        read(tmp_path / "t" / path)


@pytest.mark.parametrize("pattern", ["", "**", "**/*.csv", "*/*.csv", "*/*", "*"])
def test_markers_and_a_runs_output_are_passed_over_by_every_pattern(tmp_path, pattern):
    put(tmp_path, "in/a.csv", "_staging/b.csv", ".trash/c.csv", "in/_tmp/d.csv", "~$x/e.csv")
    put(tmp_path, "out/.lock", "out/metadata.sqlite", "out/f.csv", "out/Trainer/model/1/g.csv")
    assert list_files(tmp_path / pattern) == [str(tmp_path / "in" / "a.csv")]
    assert would_list(tmp_path / pattern, tmp_path / "in" / "scores.csv")
    for name in ("out/scores.csv", "_staging/scores.csv", "../scores.csv"):
        assert not would_list(tmp_path / pattern, tmp_path / name)


def test_an_output_folder_that_holds_the_input_gives_only_the_input(tmp_path):
    put(tmp_path, "a.csv", ".lock", "metadata.sqlite", "reports/1.html", ".work/Trainer/.lock")
    put(tmp_path, "Trainer/model_run/1/b.csv", "runs/20240321093000250-shop-a.json")
    assert list_files(tmp_path / "**") == [str(tmp_path / "a.csv")]
    assert len(list_files(tmp_path / "Trainer")) == 1


def test_pandas_row_numbers_are_no_column_unless_named(read, tmp_path, caplog):
    frame = pd.DataFrame(
        {"n": [1, 2, 3]}, index=pd.MultiIndex.from_arrays([[5, 3, 9], list("abc")])
    )
    frame.to_parquet(tmp_path / "a")
    assert read(tmp_path / "a").column_names == ["n"]
    assert "pandas' index" in caplog.text
    named = {"types": {"__index_level_0__": "int"}, "exclude": ["__index_level_1__"]}
    assert read(tmp_path / "a", **named).column_names == ["n", "__index_level_0__"]


@pytest.mark.parametrize(("pin", "counts"), [(None, [2, 2]), ("step", [1, 2]), ("run", [1, 1])])
def test_a_pinned_listing_lasts_as_long_as_its_scope(tmp_path, pin, counts):
    (tmp_path / "a.csv").write_text("x\n1\n")
    with caching_listings():
        with caching_listings():
            find_input(tmp_path, pin=pin)
            (tmp_path / "b.csv").write_text("x\n2\n")
            in_step = find_input(tmp_path)
        assert [len(listing.files) for listing in (in_step, find_input(tmp_path))] == counts
    assert len(find_input(tmp_path).files) == 2
