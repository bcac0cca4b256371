"""Connects to the cluster that `beam_args` name, and sees a job through on it."""

import logging
from contextlib import ExitStack

from fullcount.engine.beam import beam_pipeline
from fullcount.engine.clusters.cluster import Cluster, JobFailed
from fullcount.engine.clusters.queued import QueuedCluster
from fullcount.engine.job import Job
from fullcount.engine.parallelism import LOCAL_BELOW, Parallelism
from fullcount.engine.processes import POOL
from fullcount.errors import WorkerDied, notify


def cluster_of(parallelism: Parallelism) -> Cluster:
    """One connection serves every job in the outermost `POOL.kept` block."""
    parallelism.require_extras()

    def connect(stack: ExitStack) -> Cluster:
        if parallelism.is_dask:
            from fullcount.engine.clusters.dask import DaskCluster

            return DaskCluster(parallelism, stack)
        from fullcount.engine.clusters.portable import FlinkCluster, PortableCluster, SparkCluster

        kinds = {"flink": FlinkCluster, "spark": SparkCluster, "portable": PortableCluster}
        if parallelism.engine in kinds:
            return kinds[parallelism.engine](parallelism, stack)
        with beam_pipeline(parallelism.to_beam_args(), run=False):  # It refuses an unknown runner.
            kind = QueuedCluster if parallelism.engine == "dataflow" else Cluster
            return kind(parallelism, stack)

    return POOL.connection(tuple(parallelism.beam_args), connect)


def suits_cluster(job: Job, parallelism: Parallelism, label: str) -> bool:
    """Whether the work that is left takes longer than handing it to the cluster does."""
    cluster_of(parallelism)  # A wrong address must not show only once the data has grown.
    size = sum(job.units[index].size for index in job.left())
    if is_large := size >= parallelism.local_below:
        place = f"on {parallelism.runner}"
    else:
        place = "on this machine"
        notify(
            f"Work on less than {parallelism.local_below / 1e6:,g} MB is quicker on this machine "
            f"than on {parallelism.runner}, and runs here. --{LOCAL_BELOW} in `beam_args` sets "
            "that size."
        )
    logging.getLogger("fullcount").info(f"{label.lstrip('_')}: {size / 1e6:,.1f} MB {place}.")
    return is_large


def run_on_cluster(job: Job, parallelism: Parallelism) -> None:
    """Runs the unfinished units, largest first. After a failed job, another runs what is left."""
    cluster, left, is_first = cluster_of(parallelism), job.left(), True
    job.save()
    while True:
        try:
            cluster.run_job(job, left)
            cause = None  # DaskRunner also reports success when its scheduler dies.
        except JobFailed as failure:
            cause = str(failure)
        before, left = left, job.left_unless_failed()
        if not left:
            return
        if not (cause and (is_first or left != before)):
            raise WorkerDied(
                f"{parallelism.runner} ended with {len(left):,} of {len(job.units):,} work units "
                f"not done. {cause or 'Check the cluster.'} Run again to continue."
            )
        notify(f"A job on {parallelism.runner} failed, and its work runs again. {cause}")
        is_first = False
