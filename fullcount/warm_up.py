"""Compiles the kernels ahead of the first run: `python -m fullcount.warm_up`.

With the argument `trees` it compiles only the Trainer's, which a run needs last.
"""

import logging
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fullcount.data.examples import open_dataset
from fullcount.data.ingest.run import ingest
from fullcount.data.ingest.settings import IngestSettings
from fullcount.data.related.index import EventIndex
from fullcount.data.related.keys import KEY, TIME
from fullcount.data.related.plan import COUNT, DISTINCT, Feature, Grouping, TablePlan
from fullcount.data.related.settings import Table
from fullcount.engine import Parallelism
from fullcount.engine.kernels.hash_table import count_integers, count_values
from fullcount.engine.kernels.packing import Packer
from fullcount.engine.kernels.selection import reordered
from fullcount.evaluation.eval_predictions import score_eval
from fullcount.evaluation.metrics import MetricSpec
from fullcount.evaluation.options import EvaluationOptions
from fullcount.evaluation.ranking import sorted_records
from fullcount.evaluation.slices import build_slicer
from fullcount.model.options import TreeOptions
from fullcount.model.target import Target
from fullcount.model.training.job import TreeJob
from fullcount.model.training.trainer import train_trees
from fullcount.pipeline.generate_statistics import statistics_of
from fullcount.read_options import ReadOptions
from fullcount.server.warm_up import warm_up_scoring
from fullcount.storage.files import work_area


def warm_up() -> None:
    """Takes a tiny table through every reader and writer. Numba caches what that compiles."""
    one, shares = Parallelism(workers=1), {"all": 1}
    with work_area() as folder:
        (folder / "a.csv").write_text('n,"te""xt"\n1,é\n2.5,3\n3,x\n4,\n,y\n', encoding="utf-8")
        (folder / "a.jsonl").write_text('{"n": [1, 2]}\n')
        steps = [
            ("a.csv", ReadOptions(types={"n": "float"}, inference="stock")),
            ("a.jsonl", ReadOptions()),
            ("0/Split-all", ReadOptions()),
        ]
        for number, (path, options) in enumerate(steps):
            settings, uri = IngestSettings(shares, format="tfrecord"), folder / str(number)
            ingest({"all": folder / path}, options, settings, uri, one, folder / f"work-{number}")
            statistics_of(uri, ReadOptions(), one)
        (folder / "b.csv").write_text("n,x\n" + "".join(f"{n / 2},{n}\n" for n in range(9)))
        uri, work = folder / "b", folder / "work"
        ingest({"all": folder / "b.csv"}, ReadOptions(), IngestSettings(shares), uri, one, work)
    warm_up_trees()
    # Some kernels run only on thousands of rows, and weights have one of their own.
    numbers = pa.array(range(5000))
    words = numbers.cast(pa.string())
    reordered(pa.record_batch([numbers, words], ["n", "text"]), numbers.to_numpy())
    count_values([words], [np.ones(len(words))])
    wide = pa.record_batch([numbers, words] * 2, list("abcd"))
    list(Packer(wide.schema).unpack(Packer(wide.schema).pack(wide), wide.nbytes))
    count_integers(numbers.to_numpy())
    warm_up_scoring()
    _evaluate()
    _join()


def _join() -> None:
    events = pa.record_batch([pa.array([b"k"], pa.large_binary()), [0], [1.0]], [KEY, TIME, "n"])
    grouping = Grouping((), [Feature(kind, kind, "n", "1d") for kind in (COUNT, DISTINCT, "mean")])
    EventIndex(events, TablePlan("", Table(), {}), grouping)(events[KEY], np.ones(1, np.int64))


def _evaluate() -> None:
    """The kernels that the tiny classifier has not run: for a regression, sorting and slices."""
    regression, values = MetricSpec(1, Target("n")), np.ones(2)
    weights, slices = np.ones(2, np.float32), np.zeros((2, 1), np.uint32)
    regression.add(regression.zeros(), values, values, weights, slices)
    sorted_records(np.arange(2, dtype=np.float32), values > 0, weights, slices)
    rows = pa.record_batch([np.arange(2)], ["n"])
    build_slicer(EvaluationOptions(["n"]), rows, {}).cells(rows)


def warm_up_trees() -> None:
    options, one = TreeOptions("n", "classification", 2, method="streaming"), Parallelism(workers=1)
    with work_area() as folder:
        pq.write_table(pa.table({"n": np.arange(9) / 2, "x": np.arange(9)}), folder / "a.parquet")
        rows = [open_dataset(folder / "a.parquet", ReadOptions(), one, folder / "work")]
        train_trees(TreeJob(rows, rows, options, folder, folder, folder), one, score_eval)


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # The notes would be about the made-up tables.
    warm_up_trees() if sys.argv[1:] == ["trees"] else warm_up()
