import pickle
import subprocess
import sys

import pytest
import tensorflow as tf

from fullcount import InputError
from fullcount.sharding import shard_dataset

Dataset = tf.data.Dataset
FILES_3_AND_8 = [*range(30, 40), *range(80, 90)]
MARK = tf.data.experimental.SHARD_HINT


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Ten files of ten records. Record r of file f is the number 10 f + r."""
    paths = [str(tmp_path_factory.getbasetemp() / f"numbers-{f}.tfrecord") for f in range(10)]
    for number, path in enumerate(paths):
        with tf.io.TFRecordWriter(path) as writer:
            for record in range(10):
                writer.write(str(10 * number + record))
    return paths


def numbers(dataset):
    return [int(value) for element in dataset for value in tf.reshape(element, [-1]).numpy()]


def flat(files, **listing):
    return Dataset.list_files(files, **(listing or {"shuffle": False})).flat_map(
        tf.data.TFRecordDataset
    )


def with_thread_pool(dataset):
    options = tf.data.Options()
    options.threading.private_threadpool_size = 1
    return dataset.with_options(options)


STEPS = {
    "flat_map": lambda d: d,
    "map": lambda d: d.map(tf.strings.to_number),
    "zip": lambda d: Dataset.zip((d, d)).map(lambda first, _: first),
    "batch": lambda d: d.batch(5),
    "prefetch": lambda d: d.prefetch(2),
    "cardinality": lambda d: d.apply(tf.data.experimental.assert_cardinality(100)),
    "thread pool": with_thread_pool,
}


@pytest.mark.parametrize("policy", ["file", "auto"])
@pytest.mark.parametrize("step", STEPS)
def test_file_sharding_holds_through(files, step, policy):
    assert numbers(shard_dataset(STEPS[step](flat(files)), 5, 3, policy)) == FILES_3_AND_8


@pytest.mark.parametrize("step", STEPS)
def test_data_sharding_holds_through(files, step):
    actual = numbers(shard_dataset(STEPS[step](flat(files)), 5, 0, "data"))
    run = 5 if step == "batch" else 1
    assert actual == [i for i in range(100) if i // run % 5 == 0]


def test_interleave_alternates_and_epochs_repeat(files):
    dataset = Dataset.list_files(files, shuffle=False).interleave(tf.data.TFRecordDataset, 10)
    epoch = [file + record for record in range(10) for file in (30, 80)]
    assert numbers(shard_dataset(dataset.repeat(3), 5, 3, "file")) == epoch * 3


def test_text_lines(tmp_path):
    for number in range(4):
        (tmp_path / f"{number}.txt").write_text(f"{number}0\n{number}1\n")
    dataset = tf.data.TextLineDataset(sorted(map(str, tmp_path.iterdir())))
    assert numbers(shard_dataset(dataset, 2, 1)) == [10, 11, 30, 31]


def test_fewer_files_than_workers(files, caplog):
    assert numbers(shard_dataset(flat(files), 500, 499, "file")) == []
    assert "shard 499 is empty" in caplog.text
    assert numbers(shard_dataset(flat(files), 500, 9, "file")) == list(range(90, 100))
    assert numbers(shard_dataset(flat(files), 20, 7, "data")) == [7, 27, 47, 67, 87]
    for dataset in (flat(files), tf.data.TFRecordDataset(files), flat(files, seed=1).repeat()):
        with pytest.raises(InputError, match="10 files cannot be shared by 11 workers"):
            shard_dataset(dataset, 11, 0, "auto")
    with pytest.raises(InputError, match="cannot be shared"):
        shard_dataset(flat(files).batch(11), 11, 0, "file", global_batch_size=11)


def test_without_files_auto_is_data_and_file_is_an_error(files):
    assert numbers(shard_dataset(Dataset.range(10), 5, 1, "auto")) == [1, 6]
    untraceable = flat(files).apply(tf.data.experimental.unique())
    assert numbers(shard_dataset(untraceable, 5, 0, "auto")) == list(range(0, 100, 5))
    with pytest.raises(InputError, match="found no files"):
        shard_dataset(Dataset.range(10), 5, 1, "file")


@pytest.mark.parametrize(("rows", "expected"), [(0, [[], [], []]), (2, [[0], [1], []])])
def test_surplus_shards_are_empty(rows, expected):
    assert [numbers(shard_dataset(Dataset.range(rows), 3, i, "data")) for i in range(3)] == expected


def test_off_and_hint(files):
    everything = list(range(100))
    assert numbers(shard_dataset(flat(files), 5, 3, "off")) == everything
    assert numbers(shard_dataset(flat(files), 5, 3, "hint")) == everything
    marked = Dataset.from_tensor_slices(files).shard(MARK, MARK).flat_map(tf.data.TFRecordDataset)
    hint = tf.data.experimental.AutoShardPolicy.HINT
    assert numbers(shard_dataset(marked, 5, 3, hint)) == FILES_3_AND_8


@pytest.mark.parametrize("policy", ["file", "data", "auto", "off", "hint"])
@pytest.mark.parametrize("index", [-1, 5])
def test_index_outside_the_shards(policy, index):
    with pytest.raises(InputError, match="index must be"):
        shard_dataset(Dataset.range(10), 5, index, policy)


@pytest.mark.parametrize(("policy", "seed"), [("file", None), ("auto", None), ("data", 7)])
def test_shuffled_files_stay_disjoint_and_complete(files, policy, seed):
    shards = [shard_dataset(flat(files, shuffle=True, seed=seed), 5, i, policy) for i in range(5)]
    assert sorted(i for shard in shards for i in numbers(shard)) == list(range(100))


@pytest.mark.parametrize(
    ("build", "policy"),
    [
        (lambda files: flat(files, shuffle=True), "data"),
        (lambda files: flat(files).shuffle(10), "data"),
        (lambda _: Dataset.range(9).shuffle(9), "auto"),
        (lambda _: Dataset.sample_from_datasets([Dataset.range(9), Dataset.range(9, 19)]), "auto"),
        (lambda _: Dataset.range(9).batch(4).map(tf.random.shuffle).unbatch(), "data"),
        (lambda _: Dataset.range(9).flat_map(lambda n: Dataset.range(n).shuffle(9)), "data"),
        (lambda _: Dataset.range(9).shuffle(9).shard(MARK, MARK), "hint"),
        (lambda _: Dataset.range(9).map(abs, num_parallel_calls=2, deterministic=False), "data"),
    ],
)
def test_an_order_that_differs_by_worker_is_refused(files, build, policy):
    tf.random.set_seed(None)
    with pytest.raises(InputError, match="repeat some rows and miss others"):
        shard_dataset(build(files), 5, 0, policy)


def test_rows_that_take_and_skip_hold_out_stay_held_out(files):
    for part in flat(files).take(70), flat(files).skip(70):
        shares = [numbers(shard_dataset(part, 3, index)) for index in range(3)]
        assert sorted(row for share in shares for row in share) == sorted(numbers(part))
        with pytest.raises(InputError, match="take or skip"):
            shard_dataset(part, 3, 0, "file")
    steps = flat(files).repeat().take(2 * len(FILES_3_AND_8))
    assert numbers(shard_dataset(steps, 5, 3)) == 2 * FILES_3_AND_8


def test_a_global_batch_is_divided_unevenly(files):
    def divided(dataset, policy):
        shards = (
            shard_dataset(dataset.batch(4), 3, i, policy, global_batch_size=4) for i in range(3)
        )
        return [[batch.tolist() for batch in shard.as_numpy_iterator()] for shard in shards]

    assert divided(Dataset.range(8), "data") == [[[0, 1], [4, 5]], [[2, 3], [6, 7]], [[], []]]
    sizes = [[len(batch) for batch in shard[:3]] for shard in divided(flat(files[:3]), "file")]
    assert sizes == [[2, 1, 1], [1, 2, 1], [1, 1, 2]]


def test_a_shard_survives_serialisation_to_another_process(files):
    graph = shard_dataset(flat(files), 5, 3)._as_serialized_graph().numpy()
    script = (
        "import pickle, sys, tensorflow as tf\n"
        "variant = tf.raw_ops.DatasetFromGraph(graph_def=pickle.load(sys.stdin.buffer))\n"
        "dataset = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))\n"
        "print(*(int(record) for record in dataset))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(graph), capture_output=True
    )
    assert list(map(int, done.stdout.split())) == FILES_3_AND_8, done.stderr
