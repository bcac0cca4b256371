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
from fullcount.model.training.memory import Shape, choose_method, tuning_stride

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
OPTIONS = TreeOptions("label")


def method_for(rows, budget=2e9, options=OPTIONS, **shape):
    shape = {"outputs": 1, "has_missing": False, **shape}
    return choose_method(
        Shape(rows, 52, widest_bins=256, histogram_bytes=0, **shape), budget, options
    )


def test_the_budget_chooses_the_method():
    sizes = [4_000_000, 16_000_000, 40_000_000]
    assert [method_for(rows).name for rows in sizes] == ["memory", "external", "streaming"]
    assert method_for(40_000_000, budget=16e9).name == "memory"
    assert method_for(4_000_000, has_missing=True).name == "external"
    assert method_for(16_000_000, outputs=10).name == "streaming"


def test_the_tuning_sample_stays_the_same_size_as_the_rows_grow():
    shapes = [Shape(rows, 52, 1, False, 256, 0) for rows in (10**9, 10**10, 10**11)]
    sizes = [shape.rows / tuning_stride(shape, 2 * 10**9) for shape in shapes]
    assert max(sizes) / min(sizes) < 1.01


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
        patch.setattr(row_copy, "_BLOCK_BYTES", 200)
        for number, sizes in enumerate(units):
            columns = (np.fromiter(ids, float, size) for size in sizes)
            batches = [pa.record_batch([column, -column], ["id", "label"]) for column in columns]
            unit = row_copy.CopyUnit(
                str(number), "file", 0, None, Batches(), batches, shuffled=True
            )
            files += row_copy.copy_unit(unit, FeatureSet([Feature("id")]), OPTIONS, folder).value
    rows = row_copy.RowCopy(files, 1, Target("label"))
    chunks, count = list(rows.chunks(chunk_bytes, stride)), next(ids)
    assert all((chunk.features[:, 0] == -chunk.labels).all() for chunk in chunks)
    taken = [int(row) for chunk in chunks for row in chunk.features[:, 0]]
    assert len(set(taken)) == len(taken) == len(range(0, count, stride))
    assert set(taken) <= set(range(count))
