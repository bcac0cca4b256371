"""Statistics by other tools, and the floor: only reading and parsing the same files.

    python -m benchmarks.peers.summaries TOOL INPUT WORKERS

prints JSON in the shape of `fullcount stats --json`, with the figures that the tool makes exactly.
Each tool is told the columns' types, which ours works out. whylogs runs this file from its own
environment, so nothing of the project may be imported.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import reduce
from pathlib import Path
from typing import Any

Result = dict[str, Any]

_TOP_VALUES = 20
_BLOCK_BYTES = 4 * 2**20


def polars_scan(files: list[Path]) -> Any:
    import polars as pl

    if files[0].suffix == ".parquet":
        return pl.scan_parquet(files)
    return pl.scan_csv(files, schema=_types(files[0], pl.Int64, pl.String))


def polars_statistics(files: list[Path], workers: int) -> Result:
    """The figures of `fullcount stats`, as exactly, with the table in memory."""
    import polars as pl

    table = polars_scan(files).collect()
    queries = {}
    for name, kind in table.schema.items():
        column, rows = pl.col(name), table.lazy()
        if kind == pl.String:
            counts = rows.select(name).drop_nulls().group_by(name).len()
            top = pl.struct(name, "len").top_k_by("len", _TOP_VALUES).implode()
            queries[name] = counts.select(unique=pl.len(), top=top)
        else:
            queries[name] = rows.select(
                min=column.min(),
                max=column.max(),
                mean=column.mean(),
                std=column.std(ddof=0),
                median=column.median(),
            )
    columns = {}
    for name, found in zip(queries, pl.collect_all(queries.values()), strict=True):
        compared = found.drop("top", "median", strict=False).row(0, named=True)
        columns[name] = {"missing": table[name].null_count(), **compared}
    return {"rows": len(table), "columns": columns}


def duckdb_statistics(files: list[Path], workers: int) -> Result:
    """Its distinct counts and quantiles are sketches, and it lists no top values."""
    found = _duckdb(files, workers, "SUMMARIZE SELECT * FROM {}")
    columns = {
        name: {"min": int(low), "max": int(high), "mean": float(mean)}
        for name, kind, low, high, _, mean, *_ in found
        if kind == "BIGINT"
    }
    return {"rows": found[0][-2], "columns": columns}


def whylogs_statistics(files: list[Path], workers: int) -> Result:
    """A process for each worker, since profiling holds the GIL."""
    from whylogs.core import DatasetProfileView

    with ProcessPoolExecutor(workers) as pool:
        views = map(DatasetProfileView.deserialize, pool.map(_whylogs_profile, files))
        merged = reduce(DatasetProfileView.merge, views)
    columns, rows = {}, 0
    for name, view in merged.get_columns().items():
        found = view.to_summary_dict()
        rows, columns[name] = found["counts/n"], {"missing": found["counts/null"]}
        if found["distribution/n"]:
            columns[name] |= {key: found[f"distribution/{key}"] for key in ("min", "max", "mean")}
    return {"rows": rows, "columns": columns}


def polars_floor(files: list[Path], workers: int) -> Result:
    return {"rows": sum(map(len, polars_scan(files).collect_batches(maintain_order=False)))}


def arrow_floor(files: list[Path], workers: int) -> Result:
    with ThreadPoolExecutor(workers) as pool:
        return {"rows": sum(pool.map(lambda file: sum(map(len, _arrow_batches(file))), files))}


def duckdb_floor(files: list[Path], workers: int) -> Result:
    """For text only: of Parquet, it could count values from the footers."""
    return {"rows": max(_duckdb(files, workers, "SELECT count(COLUMNS(*)) FROM {}")[0])}


def _types(file: Path, integer: Any, text: Any) -> dict[str, Any]:
    with file.open() as lines:
        names = next(lines).strip().split(",")
    return {name: text if name.startswith("C") else integer for name in names}


def _duckdb(files: list[Path], workers: int, query: str) -> list[Any]:
    import duckdb

    connection = duckdb.connect(config={"threads": workers})
    connection.execute("SET enable_progress_bar = false")
    source = "read_parquet(?)"
    if files[0].suffix == ".csv":
        columns = _types(files[0], "BIGINT", "VARCHAR")
        source = f"read_csv(?, header = true, auto_detect = false, columns = {columns})"
    return connection.execute(query.format(source), [list(map(str, files))]).fetchall()


def _arrow_batches(file: Path, block_bytes: int = _BLOCK_BYTES) -> Iterator[Any]:
    import pyarrow as pa
    from pyarrow import csv, parquet

    if file.suffix == ".parquet":
        return parquet.ParquetFile(file).iter_batches(use_threads=False)
    types = _types(file, pa.int64(), pa.string())
    return csv.open_csv(
        file,
        csv.ReadOptions(use_threads=False, block_size=block_bytes),
        convert_options=csv.ConvertOptions(column_types=types, strings_can_be_null=True),
    )


def _whylogs_profile(file: Path) -> bytes:
    from whylogs.core import DatasetProfile

    profile = DatasetProfile()
    for batch in _arrow_batches(file, 8 * _BLOCK_BYTES):
        profile.track(pandas=batch.to_pandas())
    return profile.view().serialize()


TOOLS: dict[str, Callable[[list[Path], int], Result]] = {
    "DuckDB SUMMARIZE": duckdb_statistics,
    "Polars script": polars_statistics,
    "whylogs": whylogs_statistics,
    "floor: Polars": polars_floor,
    "floor: Arrow": arrow_floor,
    "floor: DuckDB": duckdb_floor,
}

if __name__ == "__main__":
    tool, folder, count = sys.argv[1:]
    os.environ["WHYLOGS_NO_ANALYTICS"] = "1"
    print(json.dumps(TOOLS[tool](sorted(Path(folder).iterdir()), int(count))))
