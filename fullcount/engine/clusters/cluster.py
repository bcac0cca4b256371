"""A Beam runner that calls a function on its workers, and what a worker checks before it does."""

import logging
import pickle
import re
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from fullcount.engine.beam import beam_pipeline
from fullcount.engine.job import Job
from fullcount.engine.parallelism import Parallelism
from fullcount.engine.versions import library_versions, require_versions
from fullcount.errors import InputError, notify

ENDED = ("DONE", "FAILED", "CANCELLED", "DRAINED")
# For a runner that does not list its slots.
_PROBING_TASKS = 8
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
    """A runner that gets a Beam job for each step. Closing `stack` ends what it has started."""

    # What to do about a failure whose cause has these words.
    REMEDIES: Sequence[tuple[str, str]] = ()

    def __init__(self, parallelism: Parallelism, stack: ExitStack) -> None:
        self._parallelism, self._stack = parallelism, stack
        self._args = parallelism.to_beam_args()

    def slots(self) -> Mapping[str, int] | None:
        """How many more tasks each host could run now. None if the runner does not say."""
        return None

    def probe(self, function: Callable[[int], None], seconds: int) -> None:
        """Calls `function` in every free slot, and gives the calls up after `seconds`."""
        tasks = sum((self.slots() or {}).values()) or _PROBING_TASKS
        with self._explaining():
            self._wait(self._submit(checked(function), range(tasks)), seconds)

    def run_job(self, job: Job, left: Sequence[int]) -> None:
        """Runs these units of a saved job. Raises JobFailed if the runner gives up."""
        with self._explaining():
            self._submit(checked(job.entry), left).wait_until_finish()

    def _free_slots(self) -> int:
        if (slots := self.slots()) is not None and not any(slots.values()):
            notify(f"{self._parallelism.runner} has no free workers. Waiting for one.")
        return sum((slots or {}).values())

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
        if beam_job.wait_until_finish(1000 * seconds) not in ENDED:
            beam_job.cancel()

    def _args_for(self, tasks: int) -> list[str]:
        return self._args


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
