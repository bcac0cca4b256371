"""Counts 12M records in uneven gzip TFRecord files with 1, 2 and 8 threads and processes."""

import argparse
import json
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.measure import RESULTS, measure, save_results
from fullcount.data.examples import ExamplesWriter

# Each file's share of the records: one holds half, and one holds none.
SHARES = (0.5, 0.25, 0.12, 0.07, 0.04, 0.0, 0.015, 0.004, 0.0009, 0.0001)
_BATCH_ROWS = 200_000


def write_records(folder: Path, rows: int) -> Path:
    """Records numbered from 0, so that a lost or repeated one also shows in the mean."""
    bounds = np.rint(np.cumsum([0, *SHARES]) * rows).astype(int)
    for number, (first, last) in enumerate(pairwise(bounds)):
        if (path := folder / f"part-{number}.gz").exists():
            continue
        with ExamplesWriter(path, "tfrecord") as writer:
            for start in range(first, last, _BATCH_ROWS):
                ids = np.arange(start, min(last, start + _BATCH_ROWS))
                writer.write(
                    pa.record_batch([ids, pa.array(ids % 97).cast(pa.string())], ["id", "tag"])
                )
            writer.close()
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=12_000_000)
    rows = parser.parse_args().rows
    data = write_records(RESULTS / f"uneven-{rows}", rows)
    output, counts, protos = RESULTS / "counts.pb", {}, set()
    for mode in ("threads", "processes"):
        for workers in (1, 2, 8):
            flags = ["--json", "--output", output, "--workers", workers, "--mode", mode]
            done = measure([sys.executable, "-m", "fullcount", "stats", data, *flags])
            result = json.loads(done.stdout)
            counts[f"{workers} {mode}"] = result["rows"]
            protos.add(output.read_bytes())
            print(f"{workers} {mode}: {result['rows']:,} records", flush=True)
            if result["rows"] != rows or result["columns"]["id"]["mean"] != (rows - 1) / 2:
                raise SystemExit("Records were lost or repeated.")
    if len(protos) > 1:
        raise SystemExit("The statistics depend on the workers.")
    print(f"All statistics are byte-identical. Saved {save_results('counts', {'counts': counts})}")


if __name__ == "__main__":
    main()
