"""A Dask scheduler and two worker processes on loopback: `make dask-cluster`."""

import signal
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from distributed import Client

from tests.deploy.support import free_port, service

_DASK = [sys.executable, "-m", "dask"]
_LOOPBACK = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]


@contextmanager
def dask_cluster(folder, port=None):
    """Gives the scheduler's address and the workers' processes. A killed worker stays dead."""
    port = port or free_port()
    address = f"tcp://127.0.0.1:{port}"
    with ExitStack() as stack:

        def start(name, *args):
            command = [*_DASK, *args, *_LOOPBACK]
            return stack.enter_context(service(command, folder / f"{name}.log", cwd=folder))

        start("scheduler", "scheduler", f"--port={port}")
        worker = ["worker", address, "--nthreads=1", "--no-nanny", "--memory-limit=0"]
        workers = [start(f"worker-{number}", *worker) for number in (1, 2)]
        with Client(address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, workers


def beam_args(address):
    return ["--runner=DaskRunner", f"--dask_client_address={address}"]


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory() as logs,
        dask_cluster(Path(logs), 8786) as (address, _),
    ):
        flags = " ".join(f"--beam-arg={arg}" for arg in beam_args(address))
        print(f"Ready, with logs in {logs}. Ctrl-C stops it. Try:")
        print(f"  .venv/bin/fullcount run configs/flights.yaml --no-cache {flags}", flush=True)
        signal.pause()
