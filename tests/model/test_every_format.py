"""One table, written in every format, gives the same statistics, splits and predictions."""

import datetime as dt
import gzip
import json
from decimal import Decimal
from pathlib import Path

import duckdb
import fastavro
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

from fullcount import Predictor, predict
from fullcount.data.examples import ExamplesWriter
from tests.compatibility.surface import printed

ROWS = 400
FORMATS = [
    "csv",
    "german",
    "jsonl",
    "parquet",
    "polars",
    "duckdb",
    "hive",
    "delta",
    "avro",
    "tfrecord",
]
TYPED = {"at": "time", "day": "date", "member": "bool"}
AVRO_TYPES = {
    **{
        "n": "long",
        "fare": "double",
        "town": "string",
        "zone": "long",
        "y": "string",
        "id": "long",
    },
    "at": {"type": "long", "logicalType": "timestamp-millis"},
    "day": {"type": "int", "logicalType": "date"},
    "member": "boolean",
}


def draw_table(seed):
    """Every column but the label has gaps and matters to it, and many rows are copies."""
    random, start = np.random.default_rng(seed), dt.datetime(2024, 3, 12, tzinfo=dt.timezone.utc)
    choices = {
        "n": [int(n) for n in random.integers(-(10**12), 10**12, 3)],
        "fare": [int(n) / 4 for n in random.integers(1, 10**4, 3)] + [0.25],
        "town": ["Zürich", 'the "old"\nport', "a;b,c"],
        "zone": [7, 8],
        "at": [start + dt.timedelta(minutes=int(n)) for n in random.integers(10**5, size=3)],
        "day": [dt.date(2024, 2, 1), dt.date(2024, 1, 2), dt.date(2024, 1, 13)],
        "member": [True, False],
    }
    picks = {
        name: random.integers(len(options) + 1, size=ROWS // 2) for name, options in choices.items()
    }
    columns = {name: [[*choices[name], None][i] for i in picked] for name, picked in picks.items()}
    columns["y"] = np.where(
        sum(picked % 2 for picked in picks.values()) > 3, "high", "low"
    ).tolist()
    return pa.table(columns).take(random.integers(ROWS // 2, size=ROWS))


def write_all(table, folder):
    """By format, a path that holds the table."""
    rows, frame = table.to_pylist(), pl.from_arrow(table)
    paths = {name: folder / name for name in FORMATS}
    frame.write_csv(paths["csv"], datetime_format="%Y-%m-%d %H:%M:%S%:z")
    local = frame.with_columns(pl.col("at").dt.convert_time_zone("Europe/Berlin"))
    german = local.write_csv(separator=";", decimal_comma=True, date_format="%d.%m.%Y")
    paths["german"].write_bytes(gzip.compress(german.encode("utf-16")))
    paths["jsonl"].write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    pq.write_table(table, paths["parquet"], version="2.6")
    local.with_columns(pl.col("at").dt.cast_time_unit("ns")).write_parquet(paths["polars"])
    decimals = "fare::decimal(9, 2) as fare, n::decimal(38) as n"
    source = f"select * replace ({decimals}) from read_parquet('{paths['parquet']}')"
    duckdb.sql(f"copy ({source}) to '{paths['duckdb']}' (format parquet, parquet_version v2)")
    duckdb.sql(f"copy ({source}) to '{paths['hive']}' (format parquet, partition_by (zone, day))")
    write_deltalake(paths["delta"], frame, partition_by=["member", "town"])
    fields = [
        {"name": name, "type": ["null", kind]}
        for name, kind in AVRO_TYPES.items()
        if name in rows[0]
    ]
    with paths["avro"].open("wb") as file:
        fastavro.writer(file, {"type": "record", "name": "r", "fields": fields}, rows, "zstandard")
    with ExamplesWriter(paths["tfrecord"], "tfrecord") as writer:
        writer.write(table.combine_chunks().to_batches()[0])
        writer.close()
    return paths


def run(path, *flags, **settings):
    config = {"name": "t", "input": {"path": str(path), **settings}, "output": f"_{path.name}"}
    config |= {"trainer": {"label": "y", "trees": 15}, "transform": {"statistics": False}}
    path.with_suffix(".yaml").write_text(json.dumps(config))
    components = json.loads(printed("run", path.with_suffix(".yaml"), "--json", *flags))[
        "components"
    ]
    return {
        key: uri for component in components.values() for key, uri in component["artifacts"].items()
    }


def in_order(rows):
    return sorted(json.dumps(row, sort_keys=True, default=str) for row in rows)


def plain(row):
    """TFRecord has bytes for text, and each format has its own type of number."""
    row = {k: v.decode() if isinstance(v, bytes) else v for k, v in row.items()}
    return {k: float(v) if isinstance(v, Decimal | int) else v for k, v in row.items()}


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("has_times", [False, True])
def test_statistics_and_splits(tmp_path, seed, has_times):
    """Text is counted and hashed as it is written, so times and booleans are declared."""
    settings = {"types": TYPED} if has_times else {"exclude": list(TYPED)}
    flags = ["--exclude", ",".join(TYPED)]
    if has_times:
        flags = ["--types", ",".join(f"{name}={kind}" for name, kind in TYPED.items())]
    results = {}
    for name, path in write_all(draw_table(seed), tmp_path).items():
        columns = json.loads(printed("stats", path, "--json", *flags))["columns"]
        examples = run(path, "--until", "ExampleGen", **settings)["examples"]
        held_out = pq.read_table(f"{examples}/Split-eval").to_pylist()
        results[name] = columns, in_order(map(plain, held_out))
    assert ROWS / 4 < len(results["csv"][1]) < ROWS / 2
    for name in FORMATS:
        assert results[name] == results["csv"], name


@pytest.mark.parametrize(("seed", "trained_on"), enumerate(["csv", "german", "polars", "hive"]))
def test_predictions(tmp_path, seed, trained_on):
    table = draw_table(seed)
    paths = write_all(table.append_column("id", pa.array(range(ROWS))), tmp_path)
    artifacts = run(paths[trained_on], exclude=["id"])
    importances = json.loads(Path(artifacts["model"], "Format-Serving/metrics.json").read_text())
    assert {name for name, gain in importances["column_importances"].items() if gain} == set(
        table.column_names
    ) - {"y"}
    expected = Predictor(artifacts["model"])(table.combine_chunks().to_batches()[0]).to_pandas()
    evaluated = pd.read_parquet(f"{artifacts['model_run']}/eval_predictions.parquet")
    assert set(evaluated.probability_low) <= set(expected.probability_low)
    for name, path in paths.items():
        predict(artifacts["model"], path, tmp_path / "out.parquet", keep=["id"])
        predicted = pd.read_parquet(tmp_path / "out.parquet").sort_values("id", ignore_index=True)
        assert predicted.drop(columns="id").equals(expected), name
