"""Worker processes, and the one pool of them that serves a whole run."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from fullcount.engine.parallelism import tune_own_process
from fullcount.errors import WorkerDied
from fullcount.imports import hidden_packages, hide

Connected = TypeVar("Connected")

# Unlike `multiprocessing`, this does not run the caller's script a second time.
_START = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve()"
# How long the pool waits for a TFX pipeline's next component.
_LINGER_SECONDS = 30


class WorkerProcess:
    """Calls functions in order, in a new Python process. It ends when this one does."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = environment
        self._start()

    def _start(self) -> None:
        self._connection, child_end = Pipe()
        self._unanswered = 0
        with child_end:
            arguments = str(child_end.fileno()), " ".join(hidden_packages()), *sys.path
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *arguments],
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=_standard_output(),
                pass_fds=[child_end.fileno()],
            )

    def send(self, function: Callable[[], Any]) -> None:
        """Starts a call. The answers to earlier ones that nobody waited for are dropped."""
        import cloudpickle

        if self._process.poll() is not None:
            self.kill()
            self._start()
        with suppress(BrokenPipeError):  # `wait` reports that the process died.
            self._connection.send_bytes(cloudpickle.dumps(function))
        self._unanswered += 1

    def wait(self, give_up: Callable[[], bool] = bool) -> Any:
        """The last call's result, or None as soon as `give_up` says so. Raises its failure."""
        result = error = None
        while self._unanswered:
            if give_up():
                return None
            try:
                if self._connection.poll(0.01):
                    result, error = self._connection.recv()
                    self._unanswered -= 1
            except (EOFError, ConnectionError):
                raise WorkerDied(
                    f"A worker process died with status {self._process.wait()}. If the system ran "
                    "out of memory, lower `memory` or `workers`. --verbose shows the worker's logs."
                ) from None
        if error is not None:
            raise unpickled_failure(error)
        return result

    def resident_memory(self) -> int:
        """Without the libraries' code, which it shares with this process."""
        import psutil

        if self._process.poll() is not None:
            return 0
        memory = psutil.Process(self._process.pid).memory_info()
        return memory.rss - getattr(memory, "shared", 0)  # Only Linux tells.

    def kill(self) -> None:
        with self._process, self._connection:
            self._process.kill()

    def finish(self) -> None:
        """Lets the process exit by itself, so that a user's exit handlers run."""
        self._connection.close()
        self._process.wait()
        self.kill()


def call_in_fresh_process(function: Callable[[], Any], environment: Mapping[str, str]) -> Any:
    worker = WorkerProcess(environment)
    try:
        worker.send(function)
        result = worker.wait()
        worker.finish()
        return result
    finally:
        worker.kill()


class _Pool:
    """Processes and connections start when a job first needs them, and wait here between jobs."""

    def __init__(self) -> None:
        self.idle: list[WorkerProcess] = []
        # What the run will need. This process imports it while the others can work.
        self.later_imports: list[str] = []
        self._lock = threading.RLock()
        self._holders = 0
        self._run: str | None = None
        self._timer: threading.Timer | None = None
        self._connections: dict[Hashable, Any] = {}
        self._stack = ExitStack()

    @contextmanager
    def kept(self, run: str | None = None, linger: bool = False) -> Iterator[None]:
        """Keeps the processes until the outermost such block ends.

        With `linger` they stay a little longer, for another block of the same `run`.
        """
        with self._lock:
            if self._timer:
                self._timer.cancel()
            if not self._holders and run != self._run:  # They may hold the other run's modules.
                self._close()
                self._run = run
            self._holders += 1
        try:
            yield
        except BaseException:
            linger = False
            raise
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders and linger and (self.idle or self._connections):
                    self._timer = threading.Timer(_LINGER_SECONDS, self._close)
                    self._timer.daemon = True
                    self._timer.start()
                elif not self._holders:
                    self._close()

    def connection(self, key: Hashable, connect: Callable[[ExitStack], Connected]) -> Connected:
        """What `connect` gave for this key. Its stack is closed when the processes end."""
        with self._lock:
            if key not in self._connections:
                self._connections[key] = connect(self._stack)
            return self._connections[key]

    def _close(self) -> None:
        with self._lock:
            self.dismiss()
            self.later_imports.clear()
            self._connections.clear()
            self._stack.close()

    @contextmanager
    def borrowed(self, count: int) -> Iterator[list[WorkerProcess]]:
        with self.kept():
            with self._lock:
                workers = [self.idle.pop(0) if self.idle else WorkerProcess() for _ in range(count)]
            try:
                yield workers
            except BaseException:
                for worker in workers:
                    worker.kill()
                raise
            with self._lock:
                self.idle[:0] = workers

    def dismiss(self, keep: int = 0) -> None:
        with self._lock:
            while len(self.idle) > keep:
                self.idle.pop().kill()


POOL = _Pool()


def _standard_output() -> int | None:
    """Where `print` goes now, which a caller may have redirected."""
    try:
        return sys.stdout.fileno()
    except (OSError, ValueError):
        return None


def serve() -> None:
    """The main loop of a worker process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and ends us.
    tune_own_process()
    for package in sys.argv[2].split():
        hide(package)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with Connection(int(sys.argv[1])) as connection, suppress(EOFError, ConnectionError):
        while True:
            connection.send(_outcome(connection.recv_bytes()))


def _outcome(call: bytes) -> tuple[Any, bytes | None]:
    try:
        return pickle.loads(call)(), None
    except Exception as error:
        return None, pickled_failure(error)
    finally:
        sys.stdout.flush()


def pickled_failure(error: Exception) -> bytes:
    trace = RuntimeError("".join(["In a worker:\n", *traceback.format_exception(error)]))
    try:
        pickle.loads(outcome := pickle.dumps((error, trace)))
    except Exception:  # Some libraries' exceptions do not survive pickling.
        outcome = pickle.dumps((RuntimeError(f"{type(error).__name__}: {error}"), trace))
    return outcome


def unpickled_failure(outcome: bytes) -> Exception:
    error, trace = pickle.loads(outcome)
    error.__cause__ = trace
    return error


def _exit_with_parent() -> None:
    """Only the parent holds the other end of standard input, and it never writes to it."""
    os.read(0, 1)
    os._exit(1)
