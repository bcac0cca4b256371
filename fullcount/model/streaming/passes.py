"""A worker's side of a pass: it brings its pages up to date, and adds up their histograms.

A page's margins and nodes follow from the trees alone. So one that is new to a worker, or that a
killed run left half written, is simply taken through all the trees again.
"""

import math
import shutil
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from fullcount.engine import Parallelism, run_units
from fullcount.engine import parallelism as machine
from fullcount.engine.kernels.buffers import scratch, view
from fullcount.engine.kernels.selection import gather
from fullcount.engine.processes import POOL
from fullcount.model.streaming import kernels
from fullcount.model.streaming.pages import Content, Page, PageBuilder, Shard, State
from fullcount.model.streaming.splits import Routes
from fullcount.storage.files import check_disk

Round = Sequence[Routes]

# A mapped page, and its rows' state, gradients and hessians.
_THREAD_BYTES = 60 * 10**6


@dataclass(frozen=True)
class Setup:
    """What stays the same from pass to pass. `start` has each output's first margin."""

    builder: PageBuilder
    loss: int
    start: np.ndarray
    subsample: float


class GrowingTree(NamedTuple):
    """A growing tree, and its nodes that need a histogram. `draw` numbers the first row's draw."""

    routes: Routes
    has_grown: bool
    nodes: Sequence[int]
    draw: int


class Pass(NamedTuple):
    """A pass after `rounds` finished rounds. In each, a row descends one level at most."""

    number: int
    rounds: int
    trees: Sequence[GrowingTree]
    scales: tuple[float, float]


class Sums(NamedTuple):
    """The requested nodes' histograms, and the range of the rows' margins."""

    histograms: np.ndarray
    rows: int = 0
    lowest: float = math.inf
    highest: float = -math.inf


def merged(parts: Iterable[Sums]) -> Sums:
    (total, *others), rows, lowest, highest = zip(*parts, strict=True)
    for histograms in others:
        total = total + histograms
    return Sums(total, sum(rows), min(lowest), max(highest))


class _Slots(NamedTuple):
    """Each node's slot, or -1, and the slots' places among the pass's histograms."""

    by_node: np.ndarray
    places: slice


class PageWorker:
    """Passes over the pages in one folder. `history` has the finished rounds."""

    def __init__(self, setup: Setup, folder: Path, threads: int) -> None:
        self.history: list[Round] = []
        self.pool = ThreadPoolExecutor(threads, "fullcount")
        self._setup, self._folder, self._threads = setup, folder, threads
        self._format, self._offsets = setup.builder.format, setup.builder.bins.offsets
        # The pass that each page last saw, the rounds before it, and the range of its margins.
        self._seen: dict[Page, tuple[int, int, tuple[float, float]]] = {}

    def forget(self, shard: Shard) -> None:
        for page in self._format.pages_of(shard):
            self._seen.pop(page, None)
        for name in shard.key, f"{shard.key}.state":
            (self._folder / name).unlink(missing_ok=True)

    def run(self, request: Pass, shards: Iterable[Shard]) -> Sums:
        pages = [page for shard in shards for page in self._format.pages_of(shard)]
        queue, slots, count = deque(enumerate(pages)), [], 0
        for routes, _, nodes, _ in request.trees:
            by_node = np.full(len(routes.lefts), -1, np.int32)
            by_node[list(nodes)] = range(len(nodes))
            slots.append(_Slots(by_node, slice(count, count := count + len(nodes))))

        def work(_: int) -> Sums:
            totals = scratch((count, self._offsets[-1], 2), np.int64)
            totals.fill(0)
            sums = Sums(totals)
            while True:
                try:
                    place, page = queue.popleft()
                except IndexError:
                    return sums
                with suppress(IndexError):
                    self._format.read_ahead(self._folder, pages[place + self._threads])
                lowest, highest = self._visit(page, request, slots, totals)
                bounds = min(lowest, sums.lowest), max(highest, sums.highest)
                sums = Sums(totals, sums.rows + page.rows, *bounds)

        try:
            return merged(self.pool.map(work, range(max(1, min(self._threads, len(pages))))))
        finally:
            queue.clear()

    def _visit(
        self, page: Page, request: Pass, slots: Sequence[_Slots], totals: np.ndarray
    ) -> tuple[float, float]:
        content = self._format.read(self._folder, page)
        state = State(self._format, self._folder, page)
        margins, nodes = state.margins, state.nodes
        number, rounds, bounds = self._seen.pop(page, (None, 0, None))
        if number is not None:
            state.read()
        elif self._format.has_base:
            margins[:] = content.base_margins.reshape(margins.shape)
        else:
            margins[:] = self._setup.start[:, None]
        if not (is_next := number == request.number - 1):
            nodes.fill(0)
        for trees in self.history[rounds : request.rounds]:
            for routes, output_nodes, output_margins in zip(trees, nodes, margins, strict=True):
                _descend(content, output_nodes, routes, is_next)
                kernels.add_leaves(routes.values, output_nodes, output_margins)
            is_next, bounds = False, None
        for tree, output_nodes in zip(request.trees, nodes, strict=False):
            if tree.has_grown or not is_next:
                _descend(content, output_nodes, tree.routes, is_next)
        self._add(page, content, state, request, slots, totals)
        state.write(with_margins=bounds is None)
        bounds = bounds or (float(margins.min()), float(margins.max()))
        self._seen[page] = request.number, request.rounds, bounds
        return bounds

    def _add(
        self,
        page: Page,
        content: Content,
        state: State,
        request: Pass,
        slots: Sequence[_Slots],
        totals: np.ndarray,
    ) -> None:
        margins, nodes = state.margins, state.nodes
        loss, limit = self._setup.loss, round(self._setup.subsample * kernels.DRAWS)
        chosen, ordered = scratch((2, page.rows), np.uint32)
        gathered, pairs = scratch((5, page.rows), np.float32), scratch((2, page.rows), np.int64)
        terms = scratch((2, page.rows * (loss == kernels.SOFTMAX)), np.float32)
        if terms.size:
            kernels.softmax_terms(margins, *terms)
        gathered[2] = 1
        for output, (by_node, places) in enumerate(slots):
            if not len(ends := np.empty(places.stop - places.start, np.int64)):
                continue
            draw = request.trees[output].draw + page.first_row, limit
            kernels.rows_by_slot(nodes[output], by_node, draw, chosen, ordered, ends)
            rows, (gradients, hessians) = ordered[: ends[-1]], (pair[: ends[-1]] for pair in pairs)
            arrays = margins[output], content.labels, content.weights, *terms
            for values, into in zip(arrays, gathered, strict=True):
                if len(values):
                    gather(view(values, np.float32), rows, into)
            kernels.derivatives(loss, output, gathered, request.scales, gradients, hessians)
            kernels.accumulate(
                content.bins, self._offsets, rows, ends, gradients, hessians, totals[places]
            )


def _descend(content: Content, nodes: np.ndarray, routes: Routes, is_next: bool) -> None:
    """With `is_next` the rows are where the last pass left them, and otherwise at the root."""
    if levels := min(routes.depth, 1) if is_next else routes.depth:
        kernels.descend(content.bins, nodes, *routes[:3], levels)


class Workers(Protocol):
    def __call__(self, request: Pass, history: Sequence[Round]) -> Sums: ...


@contextmanager
def local_workers(
    setup: Setup, shards: Sequence[Shard], folder: Path, parallelism: Parallelism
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
    write = partial(setup.builder.write, folder=folder)
    run_units(write, shards, parallelism, folder, label="Writing pages", resume="")
    POOL.dismiss()
    room = parallelism.memory_bytes - machine.resident_memory()
    threads = max(1, min(parallelism.worker_count, room // _THREAD_BYTES))
    page_worker = PageWorker(setup, folder, threads)

    def run(request: Pass, history: Sequence[Round]) -> Sums:
        page_worker.history += history[len(page_worker.history) :]
        return page_worker.run(request, shards)

    with page_worker.pool:
        yield run
