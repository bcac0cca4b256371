"""A small pipeline with many work units, and ways to run it and to read what it made."""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fullcount.cli import main
from fullcount.imports import has_extra

needs_ml_metadata = pytest.mark.skipif(not has_extra("metadata"), reason="has no build here")
COMPONENTS = ["ExampleGen", "StatisticsGen", "Transform", "Trainer"]
WITH_MODULE = {"transform": {"module_file": "modules/shop.py", "statistics": False}}
MODULE = """
import sys
from pathlib import Path

import tensorflow as tf
import tensorflow_transform as tft

sys.path.insert(0, str(Path(__file__).parents[1] / "library"))
from shop_rules import BUCKETS


def preprocessing_fn(inputs):
    return {
        "bought": inputs["bought"],
        "price": tft.bucketize(tf.cast(inputs["price"], tf.float32), BUCKETS),
        "visits": inputs["visits"],
        "town": tft.compute_and_apply_vocabulary(inputs["town"], vocab_filename="towns"),
    }
"""


def shop_rows(rows, seed=0):
    random = np.random.default_rng(seed)
    price, town = random.gamma(2, 20, rows).round(2), random.zipf(1.5, rows) % 300
    bought = (price / 40 + town % 3 + random.normal(size=rows) < 2).astype(int)
    towns = np.char.add("town", town.astype(str))
    visits = random.integers(10, 99, rows)
    return pd.DataFrame({"visits": visits, "price": price, "town": towns, "bought": bought})


def write_project(folder, rows, **sections):
    """Data, a module that imports a helper from another folder, and a config.

    The config uses the module only with the sections of WITH_MODULE.
    """
    for name in ("data", "modules", "library"):
        (folder / name).mkdir()
    shop_rows(rows).to_csv(folder / "data" / "shop.csv", index=False)
    (folder / "modules" / "shop.py").write_text(MODULE)
    (folder / "library" / "shop_rules.py").write_text("BUCKETS = 8\n")
    return write_config(folder, **sections)


def write_config(folder, **sections):
    config = {
        "name": "shop",
        "input": {"path": "data"},
        "trainer": {"label": "bought", "trees": 5},
        "output": "out",
    }
    (folder / "shop.yaml").write_text(json.dumps(config | sections))
    return folder / "shop.yaml"


def results_of(summary):
    """Every row, statistic, vocabulary, tree and metric of a run."""
    results = {"metrics": summary["metrics"]}
    has_plan = Path(
        summary["components"]["Transform"]["artifacts"]["transform_graph"], "plan"
    ).exists()
    vocabularies = "plan/*/*" if has_plan else "transform_fn/assets/*"
    for component, key, pattern in [
        ("ExampleGen", "examples", "Split-*/*"),
        ("StatisticsGen", "statistics", "Split-*/*"),
        ("Transform", "transform_graph", vocabularies),
        ("Transform", "transformed_examples", "Split-*/*"),
        ("Trainer", "model_run", "*.parquet"),
    ]:
        step = summary["components"][component]
        if has_plan and key == "transformed_examples":
            continue
        folder = Path(step["artifacts"][key])
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob(pattern)}
        assert files, (component, key)
        results[key] = (step["rows_in"], step["rows_out"], step["rows_dropped"], files)
    return results


class Command:
    """`fullcount` in a process of its own, forked from one that has the libraries loaded."""

    _context = multiprocessing.get_context("forkserver")
    _context.set_forkserver_preload(
        [
            "fullcount.pipeline.run",
            "fullcount.model.training.trainer",
            "fullcount.tensorflow.transform.fitting",  # Passed over without the extra.
        ]
    )

    def __init__(self, logs, *arguments):
        logs.mkdir(parents=True, exist_ok=True)
        self._logs = logs
        self.process = self._context.Process(target=_main, args=(logs, list(map(str, arguments))))
        self.process.start()

    def wait(self):
        self.process.join(600)
        return self.process.exitcode

    def summary(self):
        assert self.wait() == 0, self.notes
        return json.loads((self._logs / "stdout").read_text())

    @property
    def notes(self):
        return (self._logs / "stderr").read_text()


def _main(logs, arguments):
    from fullcount.data.readers import planning
    from fullcount.engine import runner
    from fullcount.model.training import boosting

    # Gives a small table the many units and checkpoints of a large one.
    planning.MIN_UNIT_BYTES, runner._INLINE_BYTES, boosting._CHECKPOINT_SECONDS = 2**17, 0, 0.05
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(logs / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    sys.exit(main(arguments))
