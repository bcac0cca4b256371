"""A worker's side of a pass: it brings its pages up to date, and adds up what the pass asks for.

A page's margins and nodes follow from the trees alone. So one that is new to a worker, or that a
killed run left half written, is simply taken through all the trees again.
"""

import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from fullcount.engine import Parallelism, run_units
from fullcount.engine import parallelism as machine
from fullcount.engine.kernels.buffers import view
from fullcount.engine.processes import POOL
from fullcount.engine.runner import next_in
from fullcount.model.histogram_trees import histograms, losses
from fullcount.model.histogram_trees.bins import WORD_BYTES
from fullcount.model.histogram_trees.counters import ChosenRows, Counters, copies_for, even_ranges
from fullcount.model.histogram_trees.histograms import MOST_PAGE_ROWS
from fullcount.model.histogram_trees.pages import Content, Page, PageBuilder, Shard, State
from fullcount.model.options import MOST_BINS
from fullcount.storage.files import check_disk

# Keeps the rows of a scratch array from sharing the same sets of the processor's cache.
_PADDING = 80
# A finished node takes about 100 bytes, and as much again while a checkpoint is written.
_HELD_NODE_BYTES = 200


class Routes(NamedTuple):
    """A round's trees as arrays by node. The first nodes are the roots, in the outputs' order.

    A leaf is its own left child, and a right child follows the left. `columns` are the bytes that
    the nodes split on, and `goes_right` has a bit for each code.
    """

    lefts: np.ndarray
    columns: np.ndarray
    goes_right: np.ndarray
    values: np.ndarray
    depth: int


class Slots(NamedTuple):
    """Each node's slot or -1. `draws` number the first row's draw, for the outputs with a slot."""

    by_node: np.ndarray
    size: int
    draws: Mapping[int, int]


class HistogramTask(NamedTuple):
    """Asks for each slot's histogram, to be put at its place. `scales` are by output."""

    slots: Slots
    scales: np.ndarray
    places: np.ndarray


class ResidualTask(NamedTuple):
    """Asks for `count_residuals` of each slot."""

    slots: Slots
    scale: float
    prefixes: np.ndarray
    shift: int


# None asks for `count_exponents` of each output.
Task = HistogramTask | ResidualTask | None


class Pass(NamedTuple):
    """A pass after `rounds` finished rounds. `routes` have grown by a level at most."""

    number: int
    rounds: int
    routes: Routes | None = None
    has_grown: bool = False
    task: Task = None


class Sums(NamedTuple):
    values: np.ndarray
    rows: int


@dataclass(frozen=True)
class Setup:
    """What stays the same from pass to pass. `start` has each output's first margin."""

    builder: PageBuilder
    loss: losses.Loss
    start: np.ndarray
    subsample: float
    most_slots: int


class Workers(Protocol):
    """Runs a pass. Histograms go to their places in `histograms`, and not into the result."""

    def __call__(
        self, request: Pass, history: Sequence[Routes], histograms: np.ndarray
    ) -> Sums: ...


def in_parts(
    function: Callable[[int, range], None], size: int, threads: int, pool: Executor
) -> None:
    """Calls `function` with the number and the range of each thread's part. This one takes part."""
    parts = even_ranges(size, threads)
    others = [pool.submit(function, at, parts[at]) for at in range(1, len(parts))]
    function(0, parts[0])
    for other in others:
        other.result()


class Descent:
    """Takes rows down a round's trees."""

    def __init__(self, routes: Routes) -> None:
        self._routes, self._goes_right = routes, np.unpackbits(routes.goes_right)
        words, places = np.divmod(routes.columns.astype(np.uint64), np.uint64(WORD_BYTES))
        self._word_starts, self._places = words * np.uint64(WORD_BYTES), places

    def __call__(self, words: np.ndarray, nodes: np.ndarray, is_next: bool) -> None:
        """With `is_next` the rows are where the last pass left them, and otherwise at the root."""
        routes, codes = self._routes, view(words)
        starts = self._word_starts * np.uint64(words.shape[1]) + self._places
        levels = min(routes.depth, 1) if is_next else routes.depth
        for output_nodes in nodes if levels else ():
            histograms.descend(codes, output_nodes, routes.lefts, starts, self._goes_right, levels)

    def finish(self, nodes: np.ndarray, margins: np.ndarray) -> None:
        """Adds the leaves to the margins, and takes the rows back to the roots."""
        for output_nodes, output_margins in zip(nodes, margins, strict=True):
            histograms.add_leaves(self._routes.values, output_nodes, output_margins)
        at_roots(nodes)


def at_roots(nodes: np.ndarray) -> np.ndarray:
    nodes[:] = np.arange(len(nodes), dtype=np.uint32)[:, None]
    return nodes


class _Adder:
    """One thread's part in the passes."""

    def __init__(self, setup: Setup, counters: Counters) -> None:
        self._counters = counters
        self._setup, self._limit = setup, round(setup.subsample * histograms.DRAWS)
        self._all_rows = np.arange(MOST_PAGE_ROWS, dtype=np.uint32)
        self._chosen = np.empty_like(self._all_rows)
        self._floats = np.empty((7, MOST_PAGE_ROWS + _PADDING), np.float32)
        self._scratch = np.empty(MOST_PAGE_ROWS, np.int64), np.empty_like(self._all_rows)
        is_softmax = setup.loss.kind == losses.SOFTMAX
        self._terms = np.empty((2, MOST_PAGE_ROWS * is_softmax), np.float32)

    def add(
        self, content: Content, state: State, first_row: int, task: Task, sums: np.ndarray
    ) -> None:
        labels, weights, floats = content.labels, content.weights, self._floats
        if self._terms.size:
            losses.softmax_terms(state.margins, *(term[: len(labels)] for term in self._terms))
        for output in task.slots.draws if task else range(len(state.margins)):
            margins, nodes, rows = (
                state.margins[output],
                state.nodes[output],
                self._all_rows[: len(labels)],
            )
            if task:
                slots, draw, chosen = (
                    task.slots.by_node,
                    task.slots.draws[output] + first_row,
                    self._chosen,
                )
                rows = chosen[: histograms.choose_rows(nodes, slots, draw, self._limit, chosen)]
            if isinstance(task, ResidualTask):
                histograms.count_residuals(
                    rows, nodes, slots, margins, labels, weights, *task[1:], sums
                )
                continue
            histograms.derive_chosen(
                rows, *self._setup.loss, output, margins, labels, weights, self._terms, floats
            )
            if task:
                derived = ChosenRows(content.words, rows, floats, *self._scratch)
                self._counters.add(derived, nodes, slots, task.slots.size, task.scales[output])
            else:
                histograms.count_exponents(
                    floats[0, : len(rows)], floats[1, : len(rows)], sums[output]
                )


class PageWorker:
    """Passes over the pages in one folder, and keeps some of them in memory.

    `history` has the finished rounds. As it grows, it takes the pages' place in `room`.
    """

    def __init__(self, setup: Setup, folder: Path, threads: int, room: float = 0) -> None:
        self.history: list[Routes] = []
        self.pool = ThreadPoolExecutor(threads, "fullcount")
        self._setup, self._folder, self._format = setup, folder, setup.builder.format
        teams = even_ranges(threads, copies_for(words := self._format.words, threads))
        self._counters = {team: Counters(words, setup.most_slots, len(team)) for team in teams}
        self._adders = [_Adder(setup, self._counters[team]) for team in teams for _ in team]
        self._room, self._kept_rows = room, 0.0
        self._kept: dict[Page, tuple[Content, State]] = {}
        # The pass that each page last saw, and the rounds before that one.
        self._seen: dict[Page, tuple[int, int]] = {}

    def forget(self, shard: Shard) -> None:
        for page in self._format.pages_of(shard):
            self._seen.pop(page, None)
        for name in shard.key, f"{shard.key}.state":
            (self._folder / name).unlink(missing_ok=True)

    def run(self, request: Pass, pages: Sequence[Page], into: np.ndarray) -> Sums:
        """As `Workers` does."""
        queue, task = deque(enumerate(pages)), request.task
        adders = self._adders[: max(1, len(pages))]
        shape: tuple[int, ...] = self._format.outputs, 2, histograms.EXPONENTS
        if task is None:  # A round starts.
            nodes = sum(len(routes.lefts) for routes in self.history)
            self._kept_rows = (self._room - _HELD_NODE_BYTES * nodes) / self._format.row_bytes
        else:
            shape = task.slots.size * isinstance(task, ResidualTask), MOST_BINS
        sums, rows = np.zeros((len(adders), *shape), np.int64), [0] * len(adders)
        last = Descent(self.history[request.rounds - 1]) if request.rounds and not task else None
        growing = Descent(request.routes) if request.routes else None

        def work(thread: int, _: range) -> None:
            while (entry := next_in(queue)) is not None:
                place, page = entry
                with suppress(IndexError):
                    if (ahead := pages[place + len(adders)]) not in self._kept:
                        self._format.read_ahead(self._folder, ahead)
                content, state = self._brought_up_to_date(page, request, last, growing)
                adders[thread].add(content, state, page.first_row, task, sums[thread])
                rows[thread] += page.rows

        try:
            in_parts(work, len(adders), len(adders), self.pool)
        finally:
            queue.clear()
        if isinstance(task, HistogramTask):
            self._hand_over(into, task.places, len(adders))
        return Sums(sums.sum(axis=0), sum(rows))

    def _hand_over(self, into: np.ndarray, places: np.ndarray, threads: int) -> None:
        """Moves the sums that the first `threads` have made."""
        used = [counters for team, counters in self._counters.items() if team.start < threads]

        def move(_: int, words: range) -> None:
            for number, counters in enumerate(used):
                counters.move_to(into, places, words, is_added=number > 0)

        in_parts(move, self._format.words, threads, self.pool)
        for counters in used:
            counters.reset()

    def _brought_up_to_date(
        self, page: Page, request: Pass, last: Descent | None, growing: Descent | None
    ) -> tuple[Content, State]:
        is_kept = page.first_row + page.rows <= self._kept_rows
        was_kept = (held := self._kept.pop(page, None)) is not None
        content, state = held or (
            self._format.read(self._folder, page, is_kept),
            State(self._format, self._folder, page),
        )
        number, rounds = self._seen.pop(page, (None, 0))
        if number is None:
            state.margins[:] = content.base_margins if self._format.has_base else self._setup.start
        elif not was_kept:
            state.read()
        if not (is_next := number == request.number - 1):
            at_roots(state.nodes)
        has_moved = not is_next or rounds < request.rounds or request.has_grown
        for finished in range(rounds, request.rounds):
            descent = (finished == request.rounds - 1 and last) or Descent(self.history[finished])
            descent(content.words, state.nodes, is_next)
            descent.finish(state.nodes, state.margins)
            is_next = False
        if growing and has_moved:
            growing(content.words, state.nodes, is_next)
        if is_kept:
            self._kept[page] = content, state
        elif has_moved or was_kept:
            state.write(with_margins=was_kept or number is None or rounds < request.rounds)
        self._seen[page] = request.number, request.rounds
        return content, state


def pages_in(shards: Iterable[Shard], setup: Setup) -> list[Page]:
    return [page for shard in shards for page in setup.builder.format.pages_of(shard)]


@contextmanager
def local_workers(
    setup: Setup, shards: Sequence[Shard], folder: Path, parallelism: Parallelism, room: float
) -> Iterator[Workers]:
    """Workers on this machine's threads. An interrupted run's pages in `folder` are reused.

    The folders beside it hold another model's pages, and are removed.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for other in set(folder.parent.iterdir()) - {folder}:
        shutil.rmtree(other)
    needed = sum(shard.size_in_rows for shard in shards) * setup.builder.format.row_bytes
    written = sum(path.stat().st_size for path in folder.iterdir())
    check_disk(folder, needed - written, "the trees' pages")
    machine.resident_memory()  # Returns the memory that finding the bins used to the system.
    units = [unit for shard in shards for unit, _ in shard.parts]
    write, needs = partial(setup.builder.write, folder=folder), units[0].needs.to_read(units)
    run_units(write, shards, parallelism, folder, label="Writing pages", needs=needs, resume="")
    POOL.dismiss()
    machine.resident_memory()
    page_worker = PageWorker(setup, folder, parallelism.worker_count, room)
    pages = pages_in(shards, setup)

    def run(request: Pass, history: Sequence[Routes], histograms: np.ndarray) -> Sums:
        page_worker.history += history[len(page_worker.history) :]
        return page_worker.run(request, pages, histograms)

    with page_worker.pool:
        yield run
