import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullcount import InputError, read_examples
from fullcount.sharding import worker_shard

FORMATS = ["parquet", "tfrecord", "csv"]


def steps(batches):
    return [np.ravel(batch["id"].to_pylist()).tolist() if len(batch) else [] for batch in batches]


def ids(*args, **settings):
    return [i for step in steps(read_examples(*args, **settings)) for i in step]


@pytest.fixture(scope="module", params=FORMATS)
def ten_by_ten(write_files, request):
    return write_files([10] * 10, request.param)


@pytest.mark.parametrize("policy", ["file", "auto", "FILE"])
def test_file_takes_whole_files(ten_by_ten, policy):
    assert ids(ten_by_ten, 5, 3, policy) == [*range(30, 40), *range(80, 90)]


def test_interleaved_reading_alternates_between_files(ten_by_ten):
    expected = [file + record for record in range(10) for file in (30, 80)]
    assert ids(ten_by_ten, 5, 3, "file", interleave=10) == expected


def test_file_with_too_few_files_warns_or_refuses_to_train_in_step(ten_by_ten, caplog):
    assert ids(ten_by_ten, 500, 499, "file") == []
    assert "shard 499 is empty" in caplog.text
    with pytest.raises(InputError, match="10 files cannot be shared by 500 workers"):
        read_examples(ten_by_ten, 500, 0, "file", global_batch_size=500)


def test_data_takes_every_nth_row(ten_by_ten):
    assert ids(ten_by_ten, 5, 0, "data") == list(range(0, 100, 5))
    assert ids(ten_by_ten, 20, 7, "data") == ids(ten_by_ten, 20, 7, "auto") == [7, 27, 47, 67, 87]


def test_off_and_unmarked_hint_split_nothing(ten_by_ten):
    assert ids(ten_by_ten, 5, 3, "off") == ids(ten_by_ten, 5, 3, "hint") == list(range(100))


@pytest.mark.parametrize("mark", ["file", "data"])
def test_hint_splits_at_the_mark(ten_by_ten, mark):
    assert ids(ten_by_ten, 5, 3, "hint", hint=mark) == ids(ten_by_ten, 5, 3, mark)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("policy", ["data", "balanced"])
def test_surplus_shards_are_empty(write_files, format, policy):
    few, none = write_files([2], format), write_files([0], format)
    assert [ids(few, 4, index, policy) for index in range(4)] == [[0], [1], [], []]
    assert ids(none, 4, 1, policy) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_shards": 5, "index": 5}, "from 0 to 4, not 5"),
        ({"num_shards": 5, "index": -1}, "at least 0"),
        ({"num_shards": 0}, "at least 1"),
        ({"policy": "balance"}, "Did you mean 'balanced'"),
        ({"columns": ["idd"]}, "Did you mean 'id'"),
        ({"batch_size": 2, "global_batch_size": 4}, "not both"),
        ({"hint": "file"}, "hint is for policy 'hint'"),
    ],
)
def test_bad_arguments_fail_at_the_call(write_files, arguments, message):
    with pytest.raises(InputError, match=message):
        read_examples(write_files([3]), **arguments)


def test_a_global_batch_is_divided_unevenly(write_files):
    folder = write_files([8])

    def divided(policy):
        return [steps(read_examples(folder, 3, i, policy, global_batch_size=4)) for i in range(3)]

    assert divided("data") == [[[0, 1], [4, 5]], [[2, 3], [6, 7]], [[], []]]
    assert divided("balanced") == [[[0, 1], [2]], [[3], [4, 5]], [[6], [7]]]


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(
    sizes=st.lists(st.integers(0, 40), min_size=1, max_size=6),
    workers=st.integers(1, 7),
    policy=st.sampled_from(["file", "data", "auto", "balanced"]),
    format=st.sampled_from(FORMATS),
    global_batch=st.none() | st.integers(1, 20),
    shuffle=st.booleans(),
    interleave=st.integers(1, 3),
)
def test_shards_are_disjoint_and_complete(
    write_files, sizes, workers, policy, format, global_batch, shuffle, interleave
):
    folder = write_files(sizes, format)
    if policy == "file" and np.count_nonzero(sizes) < workers:
        global_batch = None
    options = {"global_batch_size": global_batch, "shuffle": shuffle, "interleave": interleave}
    # Workers that disagree on the seed and the epoch must still not overlap.
    shards = [
        steps(read_examples(folder, workers, i, policy, seed=i, epoch=i, **options))
        for i in range(workers)
    ]
    rows = [[i for step in shard for i in step] for shard in shards]
    assert sorted(i for shard in rows for i in shard) == list(range(sum(sizes)))
    if policy == "balanced":
        assert max(map(len, rows)) - min(map(len, rows)) <= 1
    if global_batch:
        totals = [sum(map(len, step)) for step in zip(*shards, strict=True)]
        assert all(0 < total <= global_batch for total in totals)
        if policy in ("balanced", "data"):
            assert set(totals[:-1]) <= {global_batch}


def test_drop_remainder_keeps_only_full_steps(write_files):
    folder = write_files([20, 3])
    shards = [
        steps(read_examples(folder, 3, i, global_batch_size=5, drop_remainder=True))
        for i in range(3)
    ]
    assert [sum(map(len, step)) for step in zip(*shards, strict=True)] == [5] * 4
    assert [len(step) for step in steps(read_examples(folder, batch_size=10))] == [10, 10, 3]


def test_each_epoch_is_reshuffled_by_its_seed(ten_by_ten):
    def order(seed, epoch):
        return tuple(ids(ten_by_ten, 2, 1, shuffle=True, seed=seed, epoch=epoch))

    orders = {order(0, 0), order(0, 0), order(0, 1), order(1, 0)}
    assert len(orders) == 3
    assert all(sorted(order) == list(range(50, 100)) for order in orders)


def test_balanced_reads_only_its_own_row_groups(tmp_path, monkeypatch):
    pq.write_table(pa.table({"id": range(1000)}), tmp_path / "a.parquet", row_group_size=50)
    pq.write_table(pa.table({"id": range(1000, 1010)}), tmp_path / "b.parquet")
    opened, read_row_group = [], pq.ParquetFile.read_row_group

    def spy(file, group, *rest, **named):
        opened.append(group)
        return read_row_group(file, group, *rest, **named)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", spy)
    assert ids(tmp_path, 4, 1) == list(range(253, 506))
    assert opened == [5, 6, 7, 8, 9, 10]


def test_a_file_that_shrinks_after_counting_is_caught(write_files):
    folder = write_files([10], "tfrecord")
    batches = read_examples(folder, 2, 1, global_batch_size=4)
    (folder / "000.gz").write_bytes((write_files([7], "tfrecord") / "000.gz").read_bytes())
    with pytest.raises(InputError, match=r"000\.gz changed while it was read"):
        list(batches)


def test_reading_does_not_import_tensorflow(write_files):
    script = (
        "import sys, fullcount\n"
        "rows = sum(map(len, fullcount.read_examples(sys.argv[1], 2, 0)))\n"
        "print(rows, 'tensorflow' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, write_files([9])], capture_output=True)
    assert done.stdout.split() == [b"5", b"False"], done.stderr


@pytest.mark.parametrize(
    ("jobs", "task", "expected"),
    [
        ({"worker": 3}, ("worker", 2), (3, 2)),
        ({"worker": 2, "chief": 1}, ("chief", 0), (3, 0)),
        ({"worker": 2, "chief": 1}, ("worker", 0), (3, 1)),
        ({"worker": 2, "evaluator": 1}, ("evaluator", 0), (1, 0)),
        ({}, ("worker", 0), (1, 0)),
        ({"worker": 2}, ("worker", 2), None),
    ],
)
def test_worker_shard_follows_tf_config(monkeypatch, jobs, task, expected):
    cluster = {job: ["localhost:1"] * count for job, count in jobs.items()}
    config = {"cluster": cluster, "task": {"type": task[0], "index": task[1]}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    if expected is None:
        with pytest.raises(InputError, match="TF_CONFIG"):
            worker_shard()
    else:
        assert worker_shard() == expected
