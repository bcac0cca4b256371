"""The Transform component, ours beside stock, on synthetic Criteo-shaped rows.

    python -m benchmarks.transform_component [--rows 1000000] [--small 20000] [--skip-stock]

Both sides have two workers, and neither computes statistics or writes an analyzer cache. The
time is the executor's, without the main process's imports. Stock is spared its wheel and source
package builds. The cost of a further million rows is the slope between the two sizes.
"""

import argparse
import json
import shutil
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.measure import measure, save_results
from benchmarks.transform_data import FOLDER, Workload, check_agreement

STOCK_ARGS = [
    "--runner=FnApiRunner",
    "--direct_running_mode=multi_processing",
    "--direct_num_workers=2",
]


def run_executor(
    side: str, examples: Path, schema: Any, output: Path, properties: Mapping[str, Any]
) -> float:
    """Runs "ours" or "stock" with its outputs under `output`, and returns the seconds it took."""
    from tfx.components.transform import executor as stock
    from tfx.types import artifact_utils, standard_artifacts
    from tfx.utils import io_utils

    from fullcount.components import transform_executor
    from fullcount.formats import open_examples

    def artifact(kind: Any, uri: Path) -> list[Any]:
        result = kind()
        result.uri = str(uri)
        return [result]

    shutil.rmtree(output, ignore_errors=True)
    io_utils.write_pbtxt_file(str(output / "schema" / "schema.pbtxt"), schema)
    inputs = {
        "examples": artifact(standard_artifacts.Examples, examples),
        "schema": artifact(standard_artifacts.Schema, output / "schema"),
    }
    splits = list(open_examples(examples).splits)
    inputs["examples"][0].split_names = artifact_utils.encode_split_names(splits)
    kinds = {
        "transform_graph": standard_artifacts.TransformGraph,
        "transformed_examples": standard_artifacts.Examples,
    }
    outputs = {key: artifact(kind, output / key) for key, kind in kinds.items()}
    executor: Any = stock.Executor() if side == "stock" else transform_executor.Executor()
    executor._beam_pipeline_args = STOCK_ARGS if side == "stock" else ["--direct_num_workers=2"]
    start = time.perf_counter()
    executor.Do(inputs, outputs, {"disable_statistics": 1, "custom_config": "{}", **properties})
    return time.perf_counter() - start


def _output(side: str, format: str, rows: int) -> Path:
    return FOLDER / f"component-{side}-{format}-{rows}"


def _run_case(side: str, format: str, rows: int) -> None:
    workload = Workload("criteo", rows)
    properties = {"preprocessing_fn": "configs.criteo.preprocessing_fn"}
    output = _output(side, format, rows)
    seconds = run_executor(side, workload.examples(format), workload.schema, output, properties)
    (output / "seconds").write_text(str(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--small", type=int, default=20_000)
    parser.add_argument("--skip-stock", action="store_true")
    parser.add_argument("--case", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        _run_case(args.case[0], args.case[1], args.rows)
        return
    cases = [("ours", "parquet"), ("ours", "tfrecord"), ("stock", "tfrecord")]
    results: dict[str, Any] = {}
    for side, format in cases[:2] if args.skip_stock else cases:
        runs = {}
        for rows in (args.small, args.rows):
            Workload("criteo", rows).examples(format)
            command = [sys.executable, "-m", __spec__.name, "--case", side, format, "--rows", rows]
            run = measure(command)
            seconds = round(float((_output(side, format, rows) / "seconds").read_text()), 2)
            runs[rows] = {"rows": rows, "component_seconds": seconds, "process": run.figures()}
            print(side, format, json.dumps(runs[rows]), flush=True)
        extra = runs[args.rows]["component_seconds"] - runs[args.small]["component_seconds"]
        results[f"{side} {format}"] = {
            "seconds": runs[args.rows]["component_seconds"],
            "seconds_per_million": round(extra / (args.rows - args.small) * 1e6, 2),
            "runs": list(runs.values()),
        }
    if stock := results.get("stock tfrecord"):
        for side, format in cases[:2]:
            check_agreement(_output(side, format, args.rows), _output(*cases[2], args.rows))
            ours = results[f"{side} {format}"]
            for figure in ("seconds", "seconds_per_million"):
                ours[f"{figure}_ratio"] = round(stock[figure] / ours[figure], 1)
    for name, result in results.items():
        print(name, {key: value for key, value in result.items() if key != "runs"})
    print(save_results("transform_component", results))


if __name__ == "__main__":
    main()
