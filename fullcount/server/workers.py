"""Keeps several server processes running on one socket."""

import multiprocessing
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from fullcount.errors import notify
from fullcount.storage.files import work_area

# Serves on the socket, and calls the function once it is ready.
Work = Callable[[socket.socket, Callable[[], None]], None]


class _Stop(BaseException):
    """A signal asks the server to stop."""


def supervise(work: Work, listener: socket.socket, count: int, on_ready: Callable[[], None]) -> int:
    """Replaces a worker that dies. Returns the exit status of one that cannot start, or else 0."""
    context, workers = multiprocessing.get_context("spawn"), list[BaseProcess]()

    def start(more: int) -> int:
        """Waits until the new workers are ready."""
        starting = []
        for _ in range(more):
            ready, saying = context.Pipe(duplex=False)
            with saying:
                worker = context.Process(target=work, args=[listener, partial(saying.send, True)])
                worker.start()
            workers.append(worker)
            starting.append((worker, ready))
        for worker, ready in starting:
            try:
                ready.recv()
            except EOFError:
                worker.join()
                return max(1, worker.exitcode or 0)
        return 0

    def ignore_signals() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)

    def stop(*_: object) -> None:
        ignore_signals()
        raise _Stop

    with work_area() as folder, suppress(_Stop):
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(folder)
        try:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, stop)
            # One alone at first, so that a model which cannot be served is reported once.
            if not (status := start(1) or start(count - 1)):
                on_ready()
            while not status:
                ended = wait([worker.sentinel for worker in workers])
                for worker in [worker for worker in workers if worker.sentinel in ended]:
                    worker.join()
                    workers.remove(worker)
                    notify(f"Worker {worker.pid} ended with status {worker.exitcode}.")
                status = start(count - len(workers))
            return status
        finally:
            ignore_signals()
            listener.close()
            for worker in workers:
                worker.terminate()
            for worker in workers:
                worker.join()
    return 0
