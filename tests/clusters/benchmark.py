"""What a run costs on each engine, and what a pass over the rows costs on Dask with a delay.

Every run goes from S3 to S3, and must give the local run's metrics.
"""

import argparse
import re
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

from benchmarks.criteo_data import write_criteo
from tests.clusters import engines, network
from tests.clusters.install import python_with
from tests.deploy import support
from tests.deploy.stored_jobs import Job

_TREES = 50


def criteo(store, folder, rows, **trainer):
    settings = Job.settings_of("criteo")
    settings["input"]["path"] = str(write_criteo(folder / f"criteo-{rows}", rows))
    settings["trainer"] |= {"trees": _TREES, **trainer}
    (own := folder / f"job-{rows}").mkdir(exist_ok=True)
    return Job(store, own, settings)


def timed(job, engine):
    """The summary, with the command's seconds and the jobs that Flink or Spark got from it."""
    beam_args, python = (engine.beam_args, engine.python) if engine else ((), python_with("beam"))
    machine, count = engines.machine(job.store, job.folder, python), getattr(engine, "jobs", int)
    config, before, start = job.config(beam_args), count(), time.perf_counter()
    summary = machine.run(config)
    return summary | {"seconds": time.perf_counter() - start, "jobs": count() - before}


def costs(hosts, store, folder, args):
    """A line through the two sizes gives the fixed cost, and that of a further million rows."""
    jobs, expected = [criteo(store, folder, rows) for rows in args.rows], None
    for name in ("local", *args.engines):
        with nullcontext() if name == "local" else engines.engine(name, hosts, store) as engine:
            small, large = runs = [timed(job, engine) for job in jobs]
        expected = expected or [run["metrics"] for run in runs]
        assert [run["metrics"] for run in runs] == expected
        slope = (large["seconds"] - small["seconds"]) / (args.rows[1] - args.rows[0])
        for rows, run in zip(args.rows, runs, strict=True):
            print(f"{name}, {rows:,} rows: {run['seconds']:.1f} s, {run['jobs']} jobs")
        fixed = small["seconds"] - slope * args.rows[0]
        print(f"{name}: {fixed:.1f} s fixed, {slope * 1e6:.1f} s for a million rows", flush=True)


def passes(hosts, store, folder, args):
    """So few rows take next to no time, which leaves the cost of the passes themselves."""
    few, many = (criteo(store, folder, 30_000, method="streaming", trees=n) for n in (2, 22))
    with engines.engine("dask", hosts, store) as dask:
        timed(few, dask)  # The workers load their kernels.
        for delay in (0, args.delay):
            with hosts.delayed(delay) if delay else nullcontext():
                ping = support.call("ping", "-qc", 10, "-i", 0.2, "worker-1").stdout
                runs = [timed(job, dask) for job in (few, many)]
            short, long = (run["components"]["Trainer"]["seconds"] for run in runs)
            tree, round_trip = (long - short) / 20, re.search(r"= [\d.]+/([\d.]+)/", ping)[1]
            # A tree of depth 6 takes a pass for each level, and one for its gradients' scale.
            print(f"round trip {round_trip} ms: {tree:.3f} s a tree, {tree / 7:.3f} s a pass")


def main():
    parts = {"costs": costs, "passes": passes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append", help="default: both")
    parser.add_argument("--engines", nargs="*", choices=engines.ENGINES, default=engines.ENGINES)
    parser.add_argument("--rows", nargs=2, type=int, default=[250_000, 1_250_000])
    parser.add_argument("--delay", type=float, default=20, help="of a round trip, in ms")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        network.network(Path(folder)) as hosts,
        network.store_on(hosts) as store,
    ):
        for name in args.only or parts:
            parts[name](hosts, store, Path(folder), args)


if __name__ == "__main__":
    main()
