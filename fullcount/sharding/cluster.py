"""This process's place among the training workers, from TF_CONFIG."""

import json
import os

from fullcount.errors import InputError, quote

# In the order of TensorFlow's own worker numbering.
_TRAINING_JOBS = ("chief", "master", "worker")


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
