"""Transform at three levels, in TF2 and TF1 modes, ours beside stock.

    python -m benchmarks.transform [--rows 100000] [--datasets flights criteo] [--levels 1 2 3]

1. The whole analyse-and-transform pipeline, with two workers.
2. The apply step by hand, from a decoded batch to a transformed Arrow batch.
3. The conversion to tensors and the call on the saved transform.

Levels 2 and 3 make their saved transform if it is not there. `--regenerate` makes it anew and
measures nothing. The Criteo-shaped rows are synthetic.
"""

import argparse
from itertools import product
from typing import Any

from benchmarks.measure import save_results
from benchmarks.transform_data import Workload, check_agreement
from benchmarks.transform_levels import Case
from fullcount.data.manifest import read_manifest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="the row limit")
    parser.add_argument("--batch-size", type=int, default=1000)
    for flag, choices in (("--datasets", ["flights", "criteo"]), ("--modes", ["tf2", "tf1"])):
        parser.add_argument(flag, nargs="+", choices=choices, default=choices)
    parser.add_argument("--levels", nargs="+", type=int, choices=[1, 2, 3], default=[1, 2, 3])
    parser.add_argument("--regenerate", action="store_true")
    args = parser.parse_args()
    results = []
    for dataset, mode in product(args.datasets, args.modes):
        case = Case(Workload(dataset, args.rows), mode)
        if args.regenerate:
            case.save_transform()
            print(case.graph_dir)
        else:
            results += _measure(case, args.levels, args.batch_size)
    if results:
        print(save_results("transform", {"cases": results}))


def _measure(case: Case, levels: list[int], batch_size: int) -> list[dict[str, Any]]:
    manifest = read_manifest(case.workload.examples("tfrecord"))
    assert manifest is not None
    if not case.graph_dir.exists() and levels != [1]:
        case.save_transform()
    seconds = {}
    if 1 in levels:
        seconds = {(1, side): case.pipeline_seconds(side) for side in ("ours", "stock")}
        check_agreement(case.output("ours"), case.output("stock"))
    if levels != [1]:
        seconds |= {(level, side): taken for level, side, taken in case.batch_seconds(batch_size)}
    results = []
    for level in levels:
        ours, stock = seconds[level, "ours"], seconds[level, "stock"]
        results.append(
            {
                "dataset": case.workload.name,
                "mode": case.mode,
                "level": level,
                "rows": manifest.ledger.total.rows_out,
                "batch_size": batch_size if level > 1 else None,
                "ours_seconds": round(ours, 3),
                "stock_seconds": round(stock, 3),
                "ratio": round(stock / ours, 2),
            }
        )
        print(*(f"{key}={value}" for key, value in results[-1].items()), flush=True)
    return results


if __name__ == "__main__":
    main()
