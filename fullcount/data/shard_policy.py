"""The arithmetic of sharding: which worker gets which rows, and how many in each step."""

import itertools
import json
import numbers
import os
from collections.abc import Iterator, Sequence

from fullcount.errors import InputError, quote, require_known

_POLICIES = ("file", "data", "auto", "off", "hint", "balanced")

# In the order of TensorFlow's own worker numbering.
_TRAINING_JOBS = ("chief", "master", "worker")


def parse_policy(policy: object, allowed: Sequence[str] = _POLICIES) -> str:
    """Takes a name in either case, or a member of TensorFlow's AutoShardPolicy."""
    name = str(getattr(policy, "name", policy)).lower()
    require_known(name, allowed, "Sharding policy {} is unknown")
    return name


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_shard(num_shards: int, index: int) -> None:
    check_count("num_shards", num_shards)
    check_count("index", index, 0)
    if index >= num_shards:
        raise InputError(f"index must be from 0 to {num_shards - 1}, not {index}.")


def balanced_range(rows: int, num_shards: int, index: int) -> range:
    """A shard's run of the rows. The first shards take one more where they do not divide."""
    share, extra = divmod(rows, num_shards)
    start = index * share + min(index, extra)
    return range(start, start + share + (index < extra))


def overlaps(counts: Sequence[int], rows: range) -> Iterator[tuple[int, range]]:
    """Lays parts of `counts` rows end to end, and gives the range of each that is within `rows`."""
    start = 0
    for part, count in enumerate(counts):
        if inside := range(max(0, rows.start - start), min(count, rows.stop - start)):
            yield part, inside
        start += count


def batch_slot(global_batch: int, num_shards: int, index: int) -> range:
    """A shard's places in each global batch under DATA: equal runs, rounded up, as in tf.data."""
    run = -(-global_batch // num_shards)
    return range(min(global_batch, index * run), min(global_batch, (index + 1) * run))


def rows_in_slot(rows: int, period: int, slot: range) -> int:
    return rows // period * len(slot) + len(range(slot.start, min(slot.stop, rows % period)))


def rotating_sizes(global_batch: int, num_shards: int, index: int) -> list[int]:
    """A shard's batch sizes, repeated for ever. In each step all shards' add up to the global one.

    They are what round-robin rows would give, so balanced shards run out in the same step.
    """
    totals = [len(range(index, step * global_batch, num_shards)) for step in range(num_shards + 1)]
    return [after - before for before, after in itertools.pairwise(totals)]


def steps_to_read(rows: int, sizes: Sequence[int]) -> int:
    """How many batches of the repeating `sizes` it takes to read all of `rows`."""
    return full_steps(rows - 1, sizes) + 1 if rows else 0


def full_steps(rows: int, sizes: Sequence[int]) -> int:
    """How many batches of the repeating `sizes` can be filled from `rows`."""
    cycles, rest = divmod(rows, sum(sizes))
    return cycles * len(sizes) + sum(total <= rest for total in itertools.accumulate(sizes))


def worker_shard() -> tuple[int, int]:
    """`(num_shards, index)` of this process. The chief is 0, and (1, 0) means no cluster.

    An evaluator, and the coordinator of parameter servers, take no share: they read everything.
    """
    text = os.environ.get("TF_CONFIG") or "{}"
    try:
        config = json.loads(text)
        cluster = config.get("cluster")
        if not cluster or "ps" in cluster or config["task"]["type"] not in _TRAINING_JOBS:
            return 1, 0
        tasks = [(job, i) for job in _TRAINING_JOBS for i in range(len(cluster.get(job, ())))]
        return len(tasks), tasks.index((config["task"]["type"], int(config["task"]["index"])))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(
            f"TF_CONFIG is {quote(text)}, which is not JSON with a `cluster` and a `task` whose "
            "type and index are in it. Correct it, or unset it to train alone."
        ) from None
