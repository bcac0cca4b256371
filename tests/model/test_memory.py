import itertools

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullcount.model.inputs import Feature, FeatureSet
from fullcount.model.options import TreeOptions
from fullcount.model.target import Target
from fullcount.model.training import row_copy
from fullcount.model.training.labelled_rows import TrainingUnit
from fullcount.model.training.memory import Shape, fits_xgboost, xgboost_method

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
OPTIONS = TreeOptions("label")


def shape_of(rows, outputs=1, has_missing=False):
    return Shape(rows, 52, outputs, has_missing, widest_bins=256, histogram_bytes=0)


def test_the_budget_chooses_xgboosts_method():
    def method(rows, budget=2e9, **shape):
        return xgboost_method(shape_of(rows, **shape), budget, OPTIONS).name

    assert (method(4_000_000), method(16_000_000)) == ("memory", "external")
    assert method(40_000_000, budget=16e9) == "memory"
    assert method(5_000_000, has_missing=True) == "external"
    assert fits_xgboost(shape_of(16_000_000), 2e9) and not fits_xgboost(shape_of(40_000_000), 2e9)
    assert not fits_xgboost(shape_of(16_000_000, outputs=10), 2e9)


class Batches:
    def read(self, batches, columns):
        return batches


@quick
@given(
    units=st.lists(st.lists(st.integers(0, 30), max_size=4), min_size=1, max_size=4),
    stride=st.integers(1, 12),
    chunk_bytes=st.integers(1, 400),
)
def test_a_stride_takes_its_share_of_distinct_rows(tmp_path_factory, units, stride, chunk_bytes):
    folder, ids, files = tmp_path_factory.mktemp("spool"), itertools.count(), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_copy, "_READ_BYTES", 200)
        for number, sizes in enumerate(units):
            columns = (np.fromiter(ids, float, size) for size in sizes)
            batches = [pa.record_batch([column, -column], ["id", "label"]) for column in columns]
            unit = TrainingUnit(str(number), "file", 0, None, Batches(), batches, is_train=True)
            files += row_copy.copy_unit(unit, FeatureSet([Feature("id")]), OPTIONS, folder).value
    rows = row_copy.RowCopy(files, 1, Target("label"))
    chunks, count = list(rows.chunks(chunk_bytes, stride)), next(ids)
    assert all((chunk.features[:, 0] == -chunk.labels).all() for chunk in chunks)
    taken = [int(row) for chunk in chunks for row in chunk.features[:, 0]]
    assert len(set(taken)) == len(taken) == len(range(0, count, stride))
    assert set(taken) <= set(range(count))
