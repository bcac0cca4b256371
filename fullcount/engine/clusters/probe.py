"""For `fullcount check`: a job that has every worker show that it can do a run's work."""

import json
import socket
import time
from functools import partial

import psutil

from fullcount.engine.clusters.cluster import JobFailed
from fullcount.engine.clusters.jobs import cluster_of
from fullcount.engine.job import shared_area, unseen_by_worker
from fullcount.engine.parallelism import Parallelism
from fullcount.engine.processes import POOL
from fullcount.errors import InputError, listing, naming, notify
from fullcount.storage import locations
from fullcount.storage.digests import digest_of
from fullcount.storage.mirror import address, mirrored
from fullcount.storage.paths import Location

_ENGINES = ("dask", "flink", "spark", "portable")
# How long the first workers wait for the others, and how long the command waits for the job.
_WAIT_SECONDS, _JOB_SECONDS = 45, 180


def check_workers(parallelism: Parallelism, output: Location) -> str:
    """Says which workers answered. Raises an error if one did not, or is unfit."""
    if parallelism.engine not in _ENGINES:
        return f"not checked, since {parallelism.runner} may start machines for a job"
    with POOL.kept(), naming(parallelism.runner), shared_area(mirrored(output)) as work_dir:
        cluster, folder, cause = cluster_of(parallelism), address(work_dir), ""
        listed = cluster.slots() or {}
        slots = {host: count for host, count in listed.items() if count}
        locations.write_file(folder / "asked", b"")
        try:
            cluster.probe(partial(_answer, folder, len(slots)), _JOB_SECONDS)
        except JobFailed as failure:
            cause = str(failure)
        answers = locations.children(folder / "answers")
        hosts = sorted(json.loads(locations.read_file(answer) or b"") for answer in answers)
        # Only the counts are compared, since a host need not know the name that it is listed by.
        if len(hosts) < len(slots) and not cause:
            answered = {name for names in hosts for name in names}
            raise InputError(
                f"only {len(hosts)} of its {len(slots)} hosts answered, and not "
                f"{listing(sorted(slots.keys() - answered))}. Check their network and their logs."
            )
        if cause or not hosts:
            raise InputError(cause or "no worker answered. Check the cluster.")
    if busy := sorted(listed.keys() - slots.keys()):
        notify(f"{listing(busy)} had no free slots, and may not have been checked.")
    return f"{listing(names[0] for names in hosts)} can work for {parallelism.runner}"


def _answer(folder: Location, hosts: int, _: int) -> None:
    """Keeps its slot until all `hosts` have answered, so that the other tasks go to them."""
    if not locations.is_file(folder / "asked"):
        raise unseen_by_worker(folder)
    interfaces = psutil.net_if_addrs().values()
    addresses = (entry.address for entries in interfaces for entry in entries)
    names = [socket.gethostname(), socket.getfqdn(), *sorted(addresses)]
    locations.write_file(folder / "answers" / digest_of(names), json.dumps(names).encode())
    deadline = time.monotonic() + _WAIT_SECONDS
    while len(locations.children(folder / "answers")) < hosts:
        if locations.is_file(folder / "over") or time.monotonic() > deadline:
            return locations.write_file(folder / "over", b"")
        time.sleep(0.5)
