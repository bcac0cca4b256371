"""A Beam runner that calls a function on its workers, and what a worker checks before it does."""

import logging
import pickle
import re
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from fullcount.engine.beam import beam_pipeline
from fullcount.engine.clusters.work_queue import WorkQueue
from fullcount.engine.job import Job, shared_area, unseen_by_worker
from fullcount.engine.parallelism import Parallelism
from fullcount.engine.versions import library_versions, require_versions
from fullcount.errors import InputError, notify
from fullcount.storage.files import WORK_FOLDER
from fullcount.storage.mirror import address

# For a runner that does not list its slots. It is as many as Spark SQL makes by default.
_USUAL_TASKS = 200
_ENDED, _ENDING_SECONDS = ("DONE", "FAILED", "CANCELLED", "DRAINED"), 60
_CAUSE_CHARACTERS = 400
# A runner wraps an error in stack traces, where these find it again. The first match counts.
_CAUSES = (
    re.compile(r"UnfitWorker: (.*?)(?: \[while running .*)?$", re.MULTILINE),
    re.compile(r"(?ms)\A.*^(?:Caused by: )?([\w.]*(?:Error|Exception): [^\n]*)"),
    re.compile(r"(.*)"),
)


class UnfitWorker(RuntimeError):
    """A worker has other versions than the command, or cannot reach its files."""


class JobFailed(RuntimeError):
    """The runner gave a job up. The message is the cause, in one line."""

    @classmethod
    def after(cls, error: Exception, remedies: Sequence[tuple[str, str]] = ()) -> "JobFailed":
        text = f"{type(error).__name__}: {error}"
        cause = next(match[1] for pattern in _CAUSES if (match := pattern.search(text)))
        cause = cause.rpartition("in state FAILED: ")[2][:_CAUSE_CHARACTERS].rstrip(". ")
        return cls(" ".join([f"{cause}.", *(remedy for sign, remedy in remedies if sign in cause)]))


class Cluster:
    """A runner that gets `beam_args` as they are. Closing `stack` ends what it has started."""

    # What to do about a failure whose cause has these words.
    REMEDIES: Sequence[tuple[str, str]] = ()

    def __init__(self, parallelism: Parallelism, stack: ExitStack) -> None:
        self._parallelism, self._stack = parallelism, stack
        self._args = parallelism.to_beam_args()
        self._queue: WorkQueue | None = None
        # Where the queue is, and the Beam job whose tasks serve it.
        self._root: Path | None = None
        self._beam_job: Any = None

    def slots(self) -> Mapping[str, int] | None:
        """How many more tasks each host could run now. None if the runner does not say."""
        return None

    def probe(self, function: Callable[[int], None], tasks: int, seconds: int) -> None:
        """Calls `function` in that many tasks, and gives them up after `seconds`."""
        with self._explaining():
            self._wait(self._submit(checked(function), range(tasks)), seconds)

    def run_job(self, job: Job) -> None:
        """Runs a saved job's units. Raises JobFailed if the runner leaves some undone."""
        root = _root_of(job.folder)
        if not (self._queue and root == self._root and self._queue.hold() and self._is_running()):
            self._start_queue(root)
        assert self._queue
        self._queue.run(job, self._require_tasks)

    def _start_queue(self, root: Path) -> None:
        if self._queue:  # Spark's job server cannot run two jobs at once.
            self._queue.close()
            with suppress(Exception):
                self._wait(self._beam_job, _ENDING_SECONDS)
        self._queue, slots = None, self._free_slots()
        folder, tasks = address(self._stack.enter_context(shared_area(root))), self._tasks(slots)
        queue = WorkQueue(folder, slots or tasks, self._stack)
        with self._explaining():
            self._beam_job = self._submit(checked(queue.task), range(tasks))
        self._queue, self._root = queue, root

    def _free_slots(self) -> int:
        if (slots := self.slots()) is not None and not any(slots.values()):
            notify(f"{self._parallelism.runner} has no free workers. Waiting for one.")
        return sum((slots or {}).values())

    def _tasks(self, slots: int) -> int:
        """More than there are slots, for the workers that join later."""
        return 4 * slots or _USUAL_TASKS

    def _is_running(self) -> bool:
        with self._explaining():
            return self._beam_job.state not in _ENDED

    def _require_tasks(self) -> None:
        if self._queue and not self._is_running():
            with self._explaining():
                self._beam_job.wait_until_finish()
            raise JobFailed(f"A worker ended early. {unseen_by_worker(self._queue.folder)}")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # Each runner has exceptions of its own.
            raise JobFailed.after(error, self.REMEDIES) from error

    def _submit(self, call: Callable[[int], None], numbers: Sequence[int]) -> Any:
        import apache_beam as beam

        logging.getLogger("fullcount").info(f"Starting a job on {self._parallelism.runner}.")
        with beam_pipeline(self._args_for(len(numbers)), run=False) as pipeline:
            # Without the shuffle, a runner would fuse every call into the task that creates them.
            created = pipeline | beam.Create(numbers, reshuffle=False)
            created | beam.Reshuffle() | "RunUnits" >> beam.Map(call)
            return pipeline.run()

    def _wait(self, beam_job: Any, seconds: int) -> None:
        if beam_job.wait_until_finish(1000 * seconds) not in _ENDED:
            beam_job.cancel()

    def _args_for(self, tasks: int) -> list[str]:
        return self._args


def _root_of(job_folder: Path) -> Path:
    """The folder whose work areas include the job's. Each of them lasts only for a step."""
    areas = [parent for parent in job_folder.parents if parent.name == WORK_FOLDER]
    return (areas[0] if areas else job_folder).parent


def checked(function: Callable[[int], None]) -> Callable[[int], None]:
    """The function, for workers that have this process's versions."""
    return partial(_call, library_versions(), pickle.dumps(function))


def _call(versions: Mapping[str, str], pickled_function: bytes, number: int) -> None:
    """The function is still a pickle, since other versions may not be able to load it."""
    try:
        require_versions(versions)
        pickle.loads(pickled_function)(number)
    except InputError as error:
        raise UnfitWorker(f"Worker {socket.gethostname()}: {error}") from None
