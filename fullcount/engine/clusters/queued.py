"""A runner that is slow to start a job, and so gets one for a whole run."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from fullcount.engine.clusters.cluster import ENDED, Cluster, JobFailed, checked
from fullcount.engine.clusters.work_queue import WorkQueue
from fullcount.engine.job import Job, shared_area, unseen_by_worker
from fullcount.engine.parallelism import Parallelism
from fullcount.storage.files import WORK_FOLDER
from fullcount.storage.mirror import address

# For a runner that does not list its slots. It is as many as Spark SQL makes by default.
_USUAL_TASKS = 200
_ENDING_SECONDS = 60


class QueuedCluster(Cluster):
    """Its tasks serve a `WorkQueue`, so the runner's `run` must return before they end."""

    def __init__(self, parallelism: Parallelism, stack: ExitStack) -> None:
        super().__init__(parallelism, stack)
        self._queue: WorkQueue | None = None
        # Where the queue is, and the Beam job whose tasks serve it.
        self._root: Path | None = None
        self._beam_job: Any = None

    def run_job(self, job: Job, left: Sequence[int]) -> None:
        root = _root_of(job.folder)
        if not (self._queue and root == self._root and self._queue.hold() and self._is_running()):
            self._end_queue()  # Spark's job server cannot run two jobs at once.
            self._queue, self._root = self._new_queue(root), root
        self._queue.run(job, left, self._require_tasks)

    def _end_queue(self) -> None:
        if self._queue:
            self._queue.close()
            self._queue = None
            with suppress(Exception):
                self._wait(self._beam_job, _ENDING_SECONDS)

    def _new_queue(self, root: Path) -> WorkQueue:
        slots = self._free_slots()
        folder, tasks = address(self._stack.enter_context(shared_area(root))), self._tasks(slots)
        queue = WorkQueue(folder, slots or tasks, self._stack)
        with self._explaining():
            self._beam_job = self._submit(checked(queue.task), range(tasks))
        return queue

    def _tasks(self, slots: int) -> int:
        """More than there are slots, for the workers that join later."""
        return 4 * slots or _USUAL_TASKS

    def _is_running(self) -> bool:
        with self._explaining():
            return self._beam_job.state not in ENDED

    def _require_tasks(self) -> None:
        if self._queue and not self._is_running():
            with self._explaining():
                self._beam_job.wait_until_finish()
            raise JobFailed(f"A worker ended early. {unseen_by_worker(self._queue.folder)}")


def _root_of(job_folder: Path) -> Path:
    """The folder whose work areas include the job's. Each of them lasts only for a step."""
    areas = [parent for parent in job_folder.parents if parent.name == WORK_FOLDER]
    return (areas[0] if areas else job_folder).parent
