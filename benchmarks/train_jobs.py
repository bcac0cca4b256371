"""The trainers in the training benchmark. Each goes from files to a saved, evaluated model.

    python -m benchmarks.train_jobs NAME EXAMPLES OUTPUT SETTINGS_JSON

prints one line of JSON. Libraries are imported before the clock starts. YDF runs this file from
its own environment, so nothing else of the project may be imported at the top.
"""

import json
import os
import resource
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from benchmarks.train_data import CATEGORIES

Job = Callable[[], dict[str, Any]]

# The columns that get categorical splits, in every trainer.
_SMALL = {name: size for name, size in CATEGORIES.items() if size <= 255}


def ours(
    examples: Path,
    output: Path,
    workers: int,
    memory: str,
    beam_args: Sequence[str] = (),
    is_uncached: bool = False,
    has_tensorflow: bool = False,
    **options: Any,
) -> Job:
    """The Trainer's work. A run with `features` has not loaded TensorFlow."""
    from fullcount import Parallelism
    from fullcount.data.examples import open_examples
    from fullcount.evaluation.eval_predictions import score_eval
    from fullcount.model.options import TreeOptions
    from fullcount.model.training.job import TreeJob
    from fullcount.model.training.trainer import train_trees
    from fullcount.statistics.files import read_schema
    from fullcount.storage.digests import file_digest

    if has_tensorflow:
        import fullcount.components.trainer  # noqa: F401
    if beam_args:
        import apache_beam.runners.dask.dask_runner  # noqa: F401
    if is_uncached:
        _evict_before_each_pass(output / "work")

    def job() -> dict[str, Any]:
        train, held_out = ([open_examples(examples).dataset(split)] for split in ("train", "eval"))
        settings, schema = TreeOptions("label", **options), read_schema(examples.parent / "schema")
        described = TreeJob(train, held_out, settings, output, output, output / "work", schema)
        parallelism = Parallelism(workers, memory, beam_args=beam_args)
        report = train_trees(described, parallelism, score_eval)[1]
        files = (file for file in (output / "work").rglob("*") if file.is_file())
        return {
            **{key: report[key] for key in ("method", "trees")},
            "auc": report["metrics"]["auc"],
            "rows": report["train_rows_used"],
            "model": file_digest(str(output / "model.json")),
            "disk_mb": round(sum(file.stat().st_size for file in files) / 1e6),
            "read_mb": round(resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512 / 1e6),
        }

    return job


def _evict_before_each_pass(folder: Path) -> None:
    """As if the pages were far larger than the memory that could cache them."""
    from fullcount.model.histogram_trees.passes import PageWorker

    def evicting(*arguments: Any, run: Any = PageWorker.run) -> Any:
        for path in (file for file in folder.glob("binned/*/*") if file.is_file()):
            with path.open("rb") as file:
                os.fdatasync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return run(*arguments)

    PageWorker.run = evicting  # type: ignore[method-assign, assignment]


def plain_xgboost(examples: Path, output: Path, workers: int, trees: int) -> Job:
    """Everything in one float32 array and a QuantileDMatrix, XGBoost's fastest way in memory."""
    import xgboost
    from sklearn.metrics import roc_auc_score

    def job() -> dict[str, Any]:
        names, features, labels = _load(examples / "Split-train", workers)
        types = ["c" if name in _SMALL else "q" for name in names]
        matrix = xgboost.QuantileDMatrix(
            features, labels, feature_types=types, enable_categorical=True, nthread=workers
        )
        booster = xgboost.train({"objective": "binary:logistic", "nthread": workers}, matrix, trees)
        booster.save_model(output / "model.json")
        _, features, labels = _load(examples / "Split-eval", workers)
        auc = roc_auc_score(labels, booster.inplace_predict(features))
        return {"auc": auc, "rows": matrix.num_row(), "trees": booster.num_boosted_rounds()}

    return job


def ydf_trees(examples: Path, output: Path, workers: int, trees: int) -> Job:
    """Trees of the same depth and rate, on binned numbers, which is YDF's fast setting."""
    import ydf
    from sklearn.metrics import roc_auc_score

    def load(split: str) -> dict[str, np.ndarray]:
        table = pq.read_table(examples / f"Split-{split}")
        exact = {"label", *_SMALL}
        return {
            name: table[name].to_numpy().astype(np.int32 if name in exact else np.float32)
            for name in table.column_names
        }

    def job() -> dict[str, Any]:
        ydf.verbose(0)
        rows = load("train")
        model = ydf.GradientBoostedTreesLearner(
            label="label",
            features=[(name, ydf.Semantic.CATEGORICAL) for name in _SMALL],
            include_all_columns=True,
            discretize_numerical_columns=True,
            num_trees=trees,
            max_depth=7,  # YDF counts the root.
            shrinkage=0.3,
            validation_ratio=0.0,
            early_stopping="NONE",
            num_threads=workers,
        ).train(rows)
        model.save(str(output / "model"))
        held_out = load("eval")
        auc = roc_auc_score(held_out["label"], model.predict(held_out))
        shown = {"rows": len(rows["label"]), "trees": model.num_trees(), "version": ydf.__version__}
        return {"auc": auc, **shown}

    return job


def _load(folder: Path, workers: int) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Decodes row groups in parallel, straight into the final array."""
    files = sorted(folder.glob("*.parquet"))
    names = sorted(set(pq.read_schema(files[0]).names) - {"label"})
    groups, rows = [], 0
    for file in files:
        metadata = pq.read_metadata(file)
        for group in range(metadata.num_row_groups):
            groups.append((file, group, rows))
            rows += metadata.row_group(group).num_rows
    features, labels = np.empty((rows, len(names)), np.float32), np.empty(rows, np.float32)

    def decode(file: Path, group: int, start: int) -> None:
        table = pq.ParquetFile(file).read_row_group(group, use_threads=False)
        block = np.empty((len(names), len(table)), np.float32)
        for values, name in zip(block, names, strict=True):
            values[:] = table[name].to_numpy()
            if name in _SMALL:  # As a category of its own, missing keeps the matrix dense.
                values[values < 0] = _SMALL[name]
        features[start : start + len(table)] = block.T
        labels[start : start + len(table)] = table["label"].to_numpy()

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(decode, *zip(*groups, strict=True)))
    return names, features, labels


def main() -> None:
    name, examples, output, settings = sys.argv[1:]
    trainers: dict[str, Callable[..., Job]] = {
        "fullcount": ours,
        "xgboost": plain_xgboost,
        "ydf": ydf_trees,
    }
    Path(output).mkdir(parents=True, exist_ok=True)
    job = trainers[name](Path(examples), Path(output), **json.loads(settings))
    started = time.perf_counter()
    result = job()
    print(json.dumps({"job_seconds": time.perf_counter() - started, **result}))


if __name__ == "__main__":
    main()
