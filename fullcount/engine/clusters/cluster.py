"""A Beam runner that calls a function on its workers, and what a worker checks before it does."""

import pickle
import re
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from fullcount.engine.beam import beam_pipeline
from fullcount.engine.parallelism import Parallelism
from fullcount.engine.versions import library_versions, require_versions
from fullcount.errors import InputError

_CAUSE_CHARACTERS = 400
# A runner wraps an error in stack traces, where these find it again. The first match counts.
_CAUSES = (
    re.compile(r"UnfitWorker: (.*?)(?: \[while running .*)?$", re.MULTILINE),
    re.compile(r".*^(?:Caused by: )?([\w.]*(?:Error|Exception): [^\n]*)", re.MULTILINE | re.DOTALL),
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

    def slots(self) -> Mapping[str, int] | None:
        """How many more tasks each host could run now. None if the runner does not say."""
        return None

    def run(
        self, function: Callable[[int], None], numbers: Sequence[int], seconds: int | None = None
    ) -> None:
        """Calls `function` at least once with each number. After `seconds`, it gives that up."""
        call = partial(_call, library_versions(), pickle.dumps(function))
        try:
            self._run(call, numbers, seconds and 1000 * seconds)
        except InputError:
            raise
        except Exception as error:  # Each runner has exceptions of its own.
            raise JobFailed.after(error, self.REMEDIES) from error

    def _run(self, call: Callable[[int], None], numbers: Sequence[int], timeout_ms: Any) -> None:
        import apache_beam as beam
        from apache_beam.runners.runner import PipelineState

        with beam_pipeline(self._args_for(len(numbers)), run=False) as pipeline:
            # Without the shuffle, a runner would fuse every unit into the task that creates them.
            pipeline | beam.Create(numbers, reshuffle=False) | beam.Reshuffle() | beam.Map(call)
            result = pipeline.run()
        try:
            state = result.wait_until_finish(timeout_ms)
        except KeyboardInterrupt:
            result.cancel()
            raise
        if not PipelineState.is_terminal(state):
            result.cancel()

    def _args_for(self, tasks: int) -> list[str]:
        return self._args


def _call(versions: Mapping[str, str], pickled_function: bytes, number: int) -> None:
    """The function is still a pickle, since other versions may not be able to load it."""
    try:
        require_versions(versions)
        pickle.loads(pickled_function)(number)
    except InputError as error:
        raise UnfitWorker(f"Worker {socket.gethostname()}: {error}") from None
