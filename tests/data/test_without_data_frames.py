"""The core needs neither pandas nor Polars."""

import datetime as dt
import subprocess
import sys
from decimal import Decimal

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from fullcount.data.examples import ExamplesWriter
from tests.data.test_structured import record, write
from tests.features.support import configure

SCRIPT = """
import sys

class Blocker:
    def find_spec(self, name, *_):
        if name in ("pandas", "polars"):
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, Blocker())
from fullcount.cli import main

for config in sys.argv[1:]:
    assert main(["run", config, "--workers", "1"]) == 0
"""
FORMATS = ("csv", "jsonl", "avro deflate", "parquet", "tfrecord")
START = dt.datetime(2024, 3, 13, 8)
ROWS = [
    {
        "id": row,
        "seen": f"{START + dt.timedelta(hours=row):%d/%m/%Y %H:%M}",
        "wait": f"{row % 3} days 01:30:00",
        "price": row / 4,
    }
    for row in range(120)
]
DERIVE = {"due": "seen + wait", "y": "price > 10"}


def write_rows(path, format):
    table = pa.Table.from_pylist(ROWS)
    if format == "csv":
        pyarrow.csv.write_csv(table, path)
    elif format == "parquet":
        prices = pa.array([Decimal(row["price"]) for row in ROWS], pa.decimal128(9, 2))
        pq.write_table(table.set_column(3, "price", prices), path)
    elif format == "tfrecord":
        with ExamplesWriter(path, format) as writer:
            writer.write(table.to_batches()[0])
            writer.close()
    else:
        schema = record("row", id="long", seen="string", wait="string", price="double")
        write(path, format, ROWS, schema)


def test_nanoseconds_may_be_a_label_and_a_key(tmp_path):
    times = pa.array([10**18 + 7, 2 * 10**18 + 7] * 50, pa.timestamp("ns"))
    lookup = tmp_path / "lookup.parquet"
    pq.write_table(pa.table({"at": times[:2], "x": [1, 2]}), lookup, version="2.6")
    config = configure(tmp_path, None, tables={"lookup": {"path": str(lookup), "by": "at"}})
    pq.write_table(pa.table({"at": times, "y": times}), tmp_path / "data", version="2.6")
    done = subprocess.run([sys.executable, "-c", SCRIPT, config], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (scored,) = tmp_path.rglob("eval_predictions.parquet")
    predicted = set(pq.read_table(scored)["prediction"].to_pylist())
    assert predicted == {"2001-09-09 01:46:40.000000007", "2033-05-18 03:33:20.000000007"}


@pytest.mark.slow
def test_every_format_runs_with_sql_on_times_and_durations_in_text(tmp_path):
    configs = [
        configure(tmp_path / f, None, input={"derive": DERIVE}, output="out") for f in FORMATS
    ]
    for format in FORMATS:
        write_rows(tmp_path / format / "data", format)
    done = subprocess.run([sys.executable, "-c", SCRIPT, *configs], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    due = [START + dt.timedelta(days=row % 3, hours=row + 1.5) for row in range(len(ROWS))]
    for format in FORMATS:
        files = (tmp_path / format).glob("out/ExampleGen/examples/*/Split-*/*")
        table = pa.concat_tables(map(pq.read_table, files)).sort_by("id")
        assert table["due"].to_pylist() == due, format
        assert table["y"].to_pylist() == [row["price"] > 10 for row in ROWS], format
