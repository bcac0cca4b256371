import itertools

import numpy as np
import pyarrow as pa
import pytest

from fullcount import Parallelism
from fullcount.data.examples import ExamplesWriter, open_examples
from fullcount.evaluation.eval_predictions import score_eval
from fullcount.model.options import TreeOptions
from fullcount.model.training.trainer import TreeJob, train_trees


@pytest.fixture
def make_table():
    """`score` follows from x, z and the category `shop`, and `label` is its sign with noise."""

    def make(rows, seed=0):
        rng = np.random.default_rng(seed)
        x, z, shop = rng.normal(size=rows), rng.normal(size=rows), rng.integers(0, 12, rows)
        score = x + np.sin(2 * z) + np.sin(shop * 2.3)
        return pa.table(
            {
                "x": pa.array(x, mask=rng.random(rows) < 0.1),
                "z": z,
                "shop": shop,
                "noise": rng.normal(size=rows),
                "score": score,
                "label": (score + rng.logistic(size=rows) / 2 > 0).astype(np.int64),
            }
        )

    return make


@pytest.fixture
def write_examples(tmp_path):
    numbers = itertools.count()

    def write(splits, format="parquet", files=2):
        uri = tmp_path / f"examples{next(numbers)}"
        for split, table in splits.items():
            edges = np.linspace(0, len(table), files + 1).astype(int)
            for part, (start, end) in enumerate(itertools.pairwise(edges)):
                path = (
                    uri / f"Split-{split}" / f"{part}.{'parquet' if format == 'parquet' else 'gz'}"
                )
                with ExamplesWriter(path, format, table.schema) as writer:
                    for batch in table.slice(start, end - start).to_batches():
                        writer.write(batch)
                    writer.close()
        return uri

    return write


@pytest.fixture
def train(tmp_path):
    """Trains on an Examples folder, and returns the job, its ledger's total and its report."""
    numbers = itertools.count()

    def run(uri, schema=None, parallelism=None, base_model=None, work_dir=None, **options):
        examples, out = open_examples(uri), tmp_path / f"run{next(numbers)}"
        job = TreeJob(
            [examples.dataset("train")],
            [examples.dataset("eval")] if "eval" in examples.splits else [],
            TreeOptions(**{"label": "label", "trees": 10, **options}),
            model_dir=out / "model",
            run_dir=out / "run",
            work_dir=work_dir or out / "work",
            schema=schema,
            base_model=base_model,
        )
        ledger, report = train_trees(
            job, parallelism or Parallelism(workers=1, memory="4GB"), score_eval
        )
        return job, ledger.total, report

    return run
