"""History features as a DuckDB script with window functions would make them.

python -m benchmarks.peers.windows FOLDER, which holds rows.parquet and events.parquet.
"""

import sys
from pathlib import Path

import duckdb

GROUPINGS = [["origin"], ["carrier"], ["dest"], ["tailnum"], ["origin", "carrier"]]
WINDOWS = {"1h": "1 HOUR", "3h": "3 HOUR", "1d": "1 DAY", "7d": "7 DAY"}
_AGGREGATES = {
    "count": "count(is_event) OVER w",
    "dep_delay_mean": "avg(dep_delay) OVER w",
    "dep_delay_sum": "coalesce(sum(dep_delay) OVER w, 0)",
    "dep_delay_min": "min(dep_delay) OVER w",
    "dep_delay_max": "max(dep_delay) OVER w",
}


def query(folder: Path) -> str:
    """Rows and events go into one table, in which each row's frame ends just before it."""
    columns, frames = [], []
    for keys in GROUPINGS:
        for window, interval in WINDOWS.items():
            frame = "_".join([*keys, window])
            frames.append(
                f"{frame} AS (PARTITION BY {', '.join(keys)} ORDER BY happened RANGE BETWEEN "
                f"INTERVAL {interval} PRECEDING AND INTERVAL 1 MICROSECOND PRECEDING)"
            )
            columns += [
                f"{sql.replace('OVER w', f'OVER {frame}')} AS e_by_{'_'.join(keys)}_{name}_{window}"
                for name, sql in _AGGREGATES.items()
            ]
    return f"""
        WITH united AS (
            FROM '{folder}/rows.parquet'
            UNION ALL BY NAME SELECT *, true AS is_event FROM '{folder}/events.parquet'
        )
        SELECT * FROM (SELECT id, {", ".join(columns)} FROM united WINDOW {", ".join(frames)})
        WHERE id IS NOT NULL
    """


if __name__ == "__main__":
    data = Path(sys.argv[1])
    duckdb.sql(f"COPY ({query(data)}) TO '{data}/peer.parquet'")
