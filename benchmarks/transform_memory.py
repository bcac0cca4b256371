"""Transform's peak memory, over the whole process tree, under a 3 GB budget.

    python -m benchmarks.transform_memory [--rows 10000000] [--tokens 30000000] [--top-k 1000000]

One case is the Criteo function on synthetic rows. The other is one column of distinct tokens.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.criteo_workflow import MODULE_FILE, one_vocabulary, schema_of
from benchmarks.measure import measure, save_results
from benchmarks.transform_data import FOLDER, Workload
from benchmarks.transform_executor import run_executor
from fullcount.data.manifest import read_manifest

BUDGET = 3 * 10**9
_FILE_ROWS = 1_000_000
_FIRST_TOKEN = 10**11
# These tokens occur twice, so that the expected vocabulary is ranked by count and then by token.
_REPEAT_EVERY = 100


def top_tokens(inputs: dict[str, Any], custom_config: dict[str, Any]) -> dict[str, Any]:
    return one_vocabulary(inputs, custom_config["top_k"])


def _write_tokens(uri: Path, tokens: int) -> None:
    shutil.rmtree(uri, ignore_errors=True)
    (uri / "Split-train").mkdir(parents=True)
    numbers = np.concatenate([np.arange(tokens), np.arange(0, tokens, _REPEAT_EVERY)])
    np.random.default_rng(0).shuffle(numbers)
    for first in range(0, len(numbers), _FILE_ROWS):
        column = pa.array(numbers[first : first + _FILE_ROWS] + _FIRST_TOKEN).cast(pa.string())
        pq.write_table(pa.table({"x": column}), uri / "Split-train" / f"{first:010d}.parquet")


def _check_vocabulary(path: Path, tokens: int, top_k: int) -> None:
    numbers = np.arange(tokens)[::-1]
    repeated = numbers % _REPEAT_EVERY == 0
    expected = np.concatenate([numbers[repeated], numbers[~repeated]])[:top_k] + _FIRST_TOKEN
    if not np.array_equal(np.array(path.read_bytes().split(), np.int64), expected):
        raise AssertionError(f"{path} is not the expected vocabulary.")


def _run_case(args: argparse.Namespace) -> None:
    properties = {"parallelism": json.dumps({"memory": BUDGET})}
    if args.case == "criteo":
        workload = Workload("criteo", args.rows)
        examples, schema = workload.examples("parquet"), workload.schema
        properties["module_file"] = str(MODULE_FILE)
    else:
        examples, schema = FOLDER / "tokens", schema_of({"x": "string"})
        properties["preprocessing_fn"] = f"{__spec__.name}.top_tokens"
        properties["custom_config"] = json.dumps({"top_k": args.top_k})
    run_executor(examples, schema, FOLDER / "memory", properties)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--tokens", type=int, default=30_000_000)
    parser.add_argument("--top-k", type=int, default=1_000_000)
    parser.add_argument("--case", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        _run_case(args)
        return
    Workload("criteo", args.rows).examples("parquet")
    _write_tokens(FOLDER / "tokens", args.tokens)
    results = {}
    for case in ("criteo", "tokens"):
        run = measure([sys.executable, "-m", __spec__.name, *sys.argv[1:], "--case", case])
        manifest = read_manifest(FOLDER / "memory" / "transformed_examples")
        assert manifest is not None
        rows = manifest.ledger.total.rows_out
        results[case] = {"rows": rows, **run.figures(), "within_budget": run.peak_bytes <= BUDGET}
        print(case, results[case], flush=True)
    vocabulary = FOLDER / "memory" / "transform_graph" / "transform_fn" / "assets" / "x"
    _check_vocabulary(vocabulary, args.tokens, args.top_k)
    for scratch in ("memory", "tokens"):
        shutil.rmtree(FOLDER / scratch)
    print(save_results("transform_memory", results))
    sys.exit(not all(result["within_budget"] for result in results.values()))


if __name__ == "__main__":
    main()
