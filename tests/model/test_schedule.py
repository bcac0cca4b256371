import itertools

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from fullcount.model.inputs import Feature, FeatureSet
from fullcount.model.options import TreeOptions
from fullcount.model.target import Target
from fullcount.model.training import spool
from fullcount.model.training.evaluation import ClassMetrics, ValueMetrics
from fullcount.model.training.memory import Schedule, Shape, choose_schedule

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
OPTIONS = TreeOptions("label")


def plan_for(rows, budget=2e9, options=OPTIONS, **shape):
    shape = {"outputs": 1, "has_missing": False, **shape}
    return choose_schedule(
        Shape(rows, 52, widest_bins=256, histogram_bytes=0, **shape), budget, options
    )


def test_the_budget_chooses_the_method():
    sizes = [4_000_000, 16_000_000, 40_000_000]
    assert [plan_for(rows).method for rows in sizes] == ["memory", "external", "streaming"]
    assert plan_for(40_000_000, budget=16e9).method == "memory"
    assert plan_for(4_000_000, has_missing=True).method == "external"
    assert plan_for(16_000_000, outputs=10).method == "streaming"


def test_windows_stay_the_same_size_as_the_rows_grow():
    options = TreeOptions("label", params={"max_leaves": 9})  # Which streaming lacks.
    sizes = [rows / plan_for(rows, options=options).windows for rows in (10**9, 10**10, 10**11)]
    assert max(sizes) / min(sizes) < 1.01


@quick
@given(windows=st.integers(1, 50), rounds=st.integers(1, 3000))
def test_every_window_gets_a_round_before_any_gets_a_second_visit(windows, rounds):
    visits = Schedule("windows", windows).visits(rounds)
    lengths = np.diff([0, *(end for _, end in visits)])
    assert [window for window, _ in visits[:windows]] == list(range(windows))
    assert lengths.min() >= 1 and lengths.sum() == max(rounds, windows)


class Batches:
    def read(self, batches, columns):
        return batches


@quick
@given(
    units=st.lists(st.lists(st.integers(0, 30), max_size=4), min_size=1, max_size=4),
    windows=st.integers(1, 12),
    chunk_bytes=st.integers(1, 400),
)
def test_windows_hold_each_row_once(tmp_path_factory, units, windows, chunk_bytes):
    folder, ids, files = tmp_path_factory.mktemp("spool"), itertools.count(), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spool, "_BLOCK_BYTES", 200)
        for number, sizes in enumerate(units):
            columns = (np.fromiter(ids, float, size) for size in sizes)
            batches = [pa.record_batch([column, -column], ["id", "label"]) for column in columns]
            unit = spool.SpoolUnit(str(number), "file", 0, None, Batches(), batches, shuffled=True)
            files += spool.spool_unit(unit, FeatureSet([Feature("id")]), OPTIONS, folder).value
    rows = spool.Spool(files, 1, Target("label"))
    parts = [list(rows.chunks(chunk_bytes, window, windows)) for window in range(windows)]
    assert all((c.features[:, 0] == -c.labels).all() for part in parts for c in part)
    found = [[int(i) for chunk in part for i in chunk.features[:, 0]] for part in parts]
    assert sorted(itertools.chain(*found)) == list(range(next(ids)))
    assert max(map(len, found)) - min(map(len, found)) <= 1


@quick
@given(seed=st.integers(0, 99), chunks=st.integers(1, 5), levels=st.sampled_from([1, 7, 1000]))
def test_streamed_metrics_equal_scikit_learn(seed, chunks, levels):
    rng = np.random.default_rng(seed)
    scores = rng.integers(0, levels + 1, 200) / levels
    labels, weights = rng.integers(0, 2, 200), rng.random(200)
    amounts = 1e9 + labels
    classes, values = ClassMetrics(2), ValueMetrics()
    for part in np.array_split(np.arange(200), chunks):
        classes.add(labels[part], np.column_stack([1 - scores, scores])[part], weights[part])
        values.add(amounts[part], 1e9 + scores[part], weights[part])
    weighted = {"sample_weight": weights}
    assert classes.result()["auc"] == pytest.approx(
        metrics.roc_auc_score(labels, scores, **weighted)
    )
    assert values.result()["r2"] == pytest.approx(
        metrics.r2_score(labels, scores, **weighted), 1e-5
    )
