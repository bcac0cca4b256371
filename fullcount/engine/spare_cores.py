"""Lends the cores of idle workers to a unit that cannot be split, such as one large gzip file."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_current = threading.local()


class SpareCores:
    """The cores of a job that no unit is using."""

    def __init__(self, idle: int, total: int) -> None:
        self.idle = threading.Semaphore(idle)
        self.total = total
        self.pool = ThreadPoolExecutor(total, thread_name_prefix="fullcount-spare")

    @contextmanager
    def offered(self) -> Iterator[None]:
        """Lets this thread borrow cores, and hands over its own when it has finished."""
        outer = getattr(_current, "spare", None)
        _current.spare = self
        try:
            yield
        finally:
            _current.spare = outer
            self.idle.release()


def map_in_order(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, on as many of the running job's cores as are idle, or else on this thread."""
    spare: SpareCores | None = getattr(_current, "spare", None)
    if spare is None:
        yield from map(function, items)
        return
    pending: deque[Future[Result]] = deque()
    for future in _submitted(function, items, spare):
        pending.append(future)
        while pending and (pending[0].done() or len(pending) > spare.total):
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _submitted(
    function: Callable[[Item], Result], items: Iterable[Item], spare: SpareCores
) -> Iterator[Future[Result]]:
    future: Future[Result]
    try:
        for item in items:
            if spare.idle.acquire(blocking=False):
                future = spare.pool.submit(function, item)
                future.add_done_callback(lambda _: spare.idle.release())
            else:
                future = Future()
                future.set_result(function(item))
            yield future
    except Exception as error:  # Raised in its turn, so that the first fault in the data wins.
        future = Future()
        future.set_exception(error)
        yield future
