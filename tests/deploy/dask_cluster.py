"""A Dask scheduler and two worker processes on loopback. `make dask-cluster` adds SeaweedFS."""

import shlex
import signal
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from distributed import Client

from tests.deploy.seaweed import seaweed
from tests.deploy.stored_jobs import Job
from tests.deploy.support import apart, free_port, service

_DASK = [sys.executable, "-m", "dask"]
_LOOPBACK = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]


@contextmanager
def dask_cluster(folder, port=None, environment=None, are_apart=False):
    """Gives the scheduler's address and the workers' processes. A killed worker stays dead.

    Workers that `are_apart` see no temporary folder but their own, `folder`/worker-N.
    """
    port = port or free_port()
    address = f"tcp://127.0.0.1:{port}"
    with ExitStack() as stack:

        def start(name, *args):
            command = [*(apart(folder / name) if are_apart else ()), *_DASK, *args, *_LOOPBACK]
            log = folder / f"{name}.log"
            return stack.enter_context(service(command, log, cwd=folder, env=environment))

        start("scheduler", "scheduler", f"--port={port}")
        worker = ["worker", address, "--nthreads=1", "--no-nanny", "--memory-limit=0"]
        workers = [start(f"worker-{number}", *worker) for number in (1, 2)]
        with Client(address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, workers


def beam_args(address):
    """Even the smallest job goes to the cluster."""
    return ["--runner=DaskRunner", f"--dask_client_address={address}", "--fullcount_local_below=0"]


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory() as logs,
        seaweed(Path(logs), 8333) as store,
        dask_cluster(Path(logs), 8786, store.environment()) as (address, _),
    ):
        variables = Path(logs, "variables")
        variables.write_text("".join(f"export {k}={v}\n" for k, v in store.variables().items()))
        config = shlex.quote(
            str(Job.named("related", store, Path(logs)).config(beam_args(address)))
        )
        print(f"Dask and SeaweedFS are ready, with logs in {logs}. Ctrl-C stops them. Try:")
        print(
            f"  (. {shlex.quote(str(variables))} && .venv-tfx/bin/fullcount run {config})",
            flush=True,
        )
        signal.pause()
