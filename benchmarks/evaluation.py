"""The Evaluator with 200 slices, beside scoring alone and beside TensorFlow Model Analysis.

The rows are flights, drawn with replacement. Each tool runs in a process of its own, and
imports its libraries before the clock starts.
"""

import argparse
import json
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import yaml

from benchmarks.measure import RESULTS, ROOT, measure, save_results

FOLDER = RESULTS / "evaluation"
SLICES = ["carrier", "dest", ["origin", "month"], "day", "hour"]
_TRAIN_ROWS = 200_000
Job = Callable[[], dict[str, Any]]


def prepare(rows: int) -> dict[str, str]:
    """Trains the flights model, with this many eval rows. Returns the artifacts' folders."""
    folder, random = FOLDER / str(rows), np.random.default_rng(0)
    if not (folder / "eval.parquet").exists():
        folder.mkdir(parents=True, exist_ok=True)
        flights = pd.read_csv(ROOT / "data/flights/flights.csv").dropna(subset="arr_delay")
        flights = flights.sample(frac=1, random_state=0)
        flights[:_TRAIN_ROWS].to_parquet(folder / "train.parquet", index=False)
        drawn = flights.iloc[random.integers(_TRAIN_ROWS, len(flights), rows)]
        drawn.to_parquet(folder / "eval.parquet", index=False, row_group_size=100_000)
    config = yaml.safe_load((ROOT / "benchmarks/flights.yaml").read_text())
    config = {key: config[key] for key in ("name", "features", "trainer")} | {
        "input": {"path": ".", "derive": config["input"]["derive"]},
        "splits": {"train": "train.parquet", "eval": "eval.parquet"},
        "output": "_runs",
    }
    (folder / "flights.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    ran = measure([sys.executable, "-m", "fullcount", "run", folder / "flights.yaml", "--json"])
    components = json.loads(ran.stdout)["components"].values()
    return {key: uri for component in components for key, uri in component["artifacts"].items()}


def evaluator(artifacts: dict[str, str], output: Path) -> Job:
    from fullcount.engine import Parallelism
    from fullcount.evaluation.options import EvaluationOptions
    from fullcount.pipeline.artifact import Artifact, read_evaluation
    from fullcount.pipeline.execute import RunOptions, execute
    from fullcount.pipeline.settings import EvaluatorSettings

    (settings := EvaluatorSettings(EvaluationOptions(SLICES))).function()
    _load_kernels(artifacts)
    inputs = {key: [Artifact(key.title(), artifacts[key])] for key in ("examples", "model")}
    inputs["examples"][0].custom["content_digest"] = "as in a run"
    outputs = {k: [Artifact(kind, str(output / k))] for k, kind in settings.outputs().items()}

    def job() -> dict[str, Any]:
        execute("Evaluator", settings, inputs, outputs, RunOptions(Parallelism(), cache=False))
        evaluation = read_evaluation(output / "evaluation")
        return {
            "rows": evaluation["rows"],
            "slices": [{"slice": {}, **evaluation}, *evaluation["slices"]],
        }

    return job


def _load_kernels(artifacts: dict[str, str]) -> None:
    """As the steps before the Evaluator have, in a run."""
    from fullcount import Predictor
    from fullcount.engine.versions import library_versions

    file = next(Path(artifacts["examples"]).glob("Split-eval/*"))
    Predictor(artifacts["model"])(next(pq.ParquetFile(file).iter_batches(100)))
    library_versions()


def scoring(artifacts: dict[str, str], output: Path) -> Job:
    """Reads and scores the same units on the same workers, and keeps nothing."""
    from fullcount import Predictor
    from fullcount.data.examples import open_examples
    from fullcount.data.readers.dataset import Chain
    from fullcount.engine import Parallelism, Receipt, map_in_order, run_units
    from fullcount.evaluation.models import TreeScorer

    _load_kernels(artifacts)

    def job() -> dict[str, Any]:
        model = TreeScorer(Predictor(artifacts["model"], threads=1))
        chain = Chain([open_examples(artifacts["examples"]).dataset("eval")], model.columns)

        def score(unit: Any) -> Receipt:
            return Receipt(unit.key, sum(map(len, map_in_order(model, chain.read(unit)))))

        receipts = run_units(score, chain.units, Parallelism(mode="threads"), output, label="")
        return {"rows": sum(receipt.rows_in for receipt in receipts)}

    return job


def tfma(artifacts: dict[str, str], output: Path) -> Job:
    """It is given the Trainer's eval predictions in memory, and so scores nothing."""
    import tensorflow_model_analysis as analysis

    crosses = [entry if isinstance(entry, list) else [entry] for entry in SLICES]
    columns = list(dict.fromkeys(name for cross in crosses for name in cross))
    rows = pq.read_table(Path(artifacts["examples"], "Split-eval"), columns=columns).to_pandas()
    scored = pd.read_parquet(Path(artifacts["model_run"], "eval_predictions.parquet"))
    rows["label"], rows["prediction"] = scored["label"].astype(float), scored.iloc[:, -1]
    names = ("ExampleCount", "AUC", "AUCPrecisionRecall", "BinaryCrossentropy", "BinaryAccuracy")
    names += ("Precision", "Recall", "Calibration")  # type: ignore[assignment]
    config = analysis.EvalConfig(
        model_specs=[{"label_key": "label", "prediction_key": "prediction"}],
        metrics_specs=[{"metrics": [{"class_name": name} for name in names]}],
        slicing_specs=[{}, *({"feature_keys": cross} for cross in crosses)],
    )

    def job() -> dict[str, Any]:
        keys = {"auc": "auc", "logloss": "binary_crossentropy", "accuracy": "binary_accuracy"}
        slices = [
            {
                "slice": dict(columns),
                "rows": int(values[""][""]["example_count"]["doubleValue"]),
                "metrics": {
                    ours: values[""][""][key].get("doubleValue") for ours, key in keys.items()
                },
            }
            for columns, values in analysis.analyze_raw_data(
                rows, config, str(output)
            ).slicing_metrics
        ]
        return {"rows": len(rows), "slices": slices}

    return job


TOOLS = {"evaluator": evaluator, "scoring": scoring, "tfma": tfma}


def timed(name: str, artifacts: dict[str, str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.evaluation", "--job", name, json.dumps(artifacts)]
    measured = measure(
        command, {"ARROW_DEFAULT_MEMORY_POOL": "mimalloc", "TF_USE_LEGACY_KERAS": "1"}
    )
    return measured.figures() | json.loads(measured.stdout.splitlines()[-1])


def largest_gaps(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, float]:
    """Over the slices that have every metric. The slices and their rows must be the same."""
    spell = partial(json.dumps, sort_keys=True)
    first, second = ({spell(s["slice"]): s for s in result["slices"]} for result in (ours, theirs))
    if {k: s["rows"] for k, s in first.items()} != {k: s["rows"] for k, s in second.items()}:
        raise SystemExit("TFMA found other slices, or other rows in them.")
    pairs = [(figures["metrics"], second[key]["metrics"]) for key, figures in first.items()]
    return {
        name: max(abs(metrics[name] - other[name]) for metrics, other in pairs if "auc" in metrics)
        for name in pairs[0][1]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--tfma-rows", type=int, default=100_000, help="0 leaves TFMA out")
    parser.add_argument("--repeats", type=int, default=5, help="the median is kept")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        shutil.rmtree(output := FOLDER / "output", ignore_errors=True)
        job, start = TOOLS[args.job[0]](json.loads(args.job[1]), output), time.perf_counter()
        return print(json.dumps(job() | {"job_seconds": time.perf_counter() - start}))
    artifacts, results = prepare(args.rows), dict[str, Any]()
    names = "evaluator", "scoring"
    turns = [[timed(name, artifacts) for name in names] for _ in range(args.repeats)]
    for name, runs in zip(names, zip(*turns, strict=True), strict=True):
        if {run["rows"] for run in runs} != {args.rows}:
            raise SystemExit(f"{name} did not score every row.")
        keys = "job_seconds", "peak_mb"
        results[name] = {key: statistics.median(run[key] for run in runs) for key in keys}
    results["slices"] = len(turns[0][0]["slices"]) - 1
    results["ratio"] = results["evaluator"]["job_seconds"] / results["scoring"]["job_seconds"]
    if args.tfma_rows:
        ours, theirs = (timed(name, prepare(args.tfma_rows)) for name in ("evaluator", "tfma"))
        seconds = {"evaluator": ours["job_seconds"], "tfma": theirs["job_seconds"]}
        results["tfma"] = {"rows": args.tfma_rows, **seconds, "gaps": largest_gaps(ours, theirs)}
    print(json.dumps(results, indent=1))
    save_results("evaluation", {"rows": args.rows, **results})
    sys.exit(results["ratio"] > 1.5)


if __name__ == "__main__":
    main()
