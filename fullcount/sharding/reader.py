"""`read_examples`: one worker's rows as Arrow batches, with no TensorFlow."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from fullcount.read_options import ReadOptions
from fullcount.sharding import arithmetic
from fullcount.sharding.counted import CountedInput
from fullcount.sharding.shard import Shard, ShardOptions
from fullcount.storage.paths import Paths


def read_examples(
    path: Paths,
    num_shards: int = 1,
    index: int = 0,
    policy: str = "balanced",
    *,
    hint: str | None = None,
    columns: Sequence[str] | None = None,
    batch_size: int | None = None,
    global_batch_size: int | None = None,
    drop_remainder: bool = False,
    interleave: int = 1,
    shuffle: bool = False,
    seed: int = 0,
    epoch: int = 0,
    options: ReadOptions | None = None,
) -> Iterator[pa.RecordBatch]:
    """Shard `index` of `num_shards` of a file, folder, glob or `Split-*` folder.

    Args:
        policy: "balanced" (runs of rows, equal to within one), "file" (every nth file), "data"
            (every nth row), "auto" ("file" if there are enough files, else "data"), "hint" or
            "off" (everything).
        hint: Where policy "hint" splits: "file" or "data". Without it nothing is split.
        batch_size: Rows in each of this worker's batches. By default, as the files give them.
        global_batch_size: Rows in each step, over all workers. Every worker then gets the same
            number of batches, some of which may be empty.
        drop_remainder: Stop at the first step that cannot be filled.
        interleave: Take rows in turn from this many files.
        shuffle: Reorder this worker's rows, differently for each `seed` and `epoch`.
        options: How to read text, where the guesses need overriding.
    """
    arithmetic.check_count("epoch", epoch, 0)
    sharding = num_shards, index, policy, hint, columns
    batching = batch_size, global_batch_size, drop_remainder
    settings = ShardOptions(*sharding, *batching, interleave, shuffle, seed=seed)
    return Shard(CountedInput.open(path, options), settings).batches(epoch)
