"""Chooses how to train from the total memory budget alone, and checks that the disk has room."""

import math
from dataclasses import dataclass

from fullcount.model.options import TreeOptions

# TFX, TensorFlow and Beam once imported, the bin and eval samples, and a chunk being read.
# Measured at 1.0 GB. It is a constant so that the method depends on nothing but the budget.
_RUNTIME_BYTES = 1100 * 10**6
# Of that, what a process takes less if it has not loaded TensorFlow.
_TENSORFLOW_BYTES = 550 * 10**6
# Below this many rows a window teaches too little to be worth a tree.
_MIN_WINDOW_ROWS = 10_000
# Every page is mapped afresh at each level of each tree, so few large ones are faster.
_MAX_PAGE_BYTES = 128 * 2**20
_MIN_PAGE_BYTES = 4 * 2**20
# XGBoost maps the page in use and reads three more ahead.
_PAGES_IN_MEMORY = 4
# Later passes double this, since each visit starts by scoring its window with every tree so far.
_FIRST_VISIT_ROUNDS = 16


@dataclass(frozen=True)
class Shape:
    """What XGBoost's memory depends on."""

    rows: int
    width: int
    outputs: int
    has_missing: bool
    widest_bins: int
    histogram_bytes: int

    @property
    def binned_row_bytes(self) -> int:
        """A row's bins, which XGBoost stores once by row and once by column."""
        code = 1 if self.widest_bins <= 256 else 2 if self.widest_bins <= 65536 else 4
        # With missing values the copy by row holds 4-byte codes, and rare columns row numbers.
        return 8 + self.width * (5 + code if self.has_missing else 2 * code)

    @property
    def state_row_bytes(self) -> int:
        """Label, weight and node, then a margin, a gradient pair and their copies per output."""
        return 20 + 16 * self.outputs


@dataclass(frozen=True)
class Schedule:
    method: str
    windows: int = 1
    page_bytes: int = _MAX_PAGE_BYTES

    def describe(self, rows: int) -> str:
        if self.method == "windows":
            return f"in {self.windows:,} windows of {math.ceil(rows / self.windows):,} rows"
        if self.method == "streaming":
            return "streaming them from disk"
        return "in memory" if self.method == "memory" else "with XGBoost's external memory"

    def visits(self, rounds: int) -> list[tuple[int, int]]:
        """Each window in turn, with the round at which its visit ends. All get a visit."""
        if self.windows == 1:
            return [(0, rounds)]
        rounds = max(rounds, self.windows)
        visits, done, length = [], 0, _FIRST_VISIT_ROUNDS
        while done < rounds:
            share = rounds - done
            if share >= 2 * length * self.windows:
                share = length * self.windows
            visits += [(w, done + share * (w + 1) // self.windows) for w in range(self.windows)]
            done, length = done + share, length * 2
        return visits


def room_in(budget: int, taken: int = 0) -> int:
    """A budget that the libraries alone would fill still has to train on something."""
    return max(budget - _RUNTIME_BYTES - taken, budget // 8)


def choose_schedule(
    shape: Shape, budget: int, options: TreeOptions, has_tensorflow: bool = True
) -> Schedule:
    """`has_tensorflow` only decides between the exact methods, which grow the same trees."""
    if options.window_rows:
        return Schedule("windows", math.ceil(shape.rows / options.window_rows))
    room = room_in(budget, shape.histogram_bytes)
    # Sorting rows into nodes takes two more row numbers for each row in memory.
    in_memory = shape.binned_row_bytes + shape.state_row_bytes + 16
    # A page is first held as float32, and then as bins.
    copies = 1 + _PAGES_IN_MEMORY * shape.binned_row_bytes / (4 * shape.width)
    largest_page = int((room - shape.rows * shape.state_row_bytes) / copies)
    method = options.method
    if method == "auto":
        if shape.rows * in_memory <= room:
            method = "memory"
        elif largest_page >= min(_MAX_PAGE_BYTES, room // 16):
            fits = shape.rows * in_memory <= room + _TENSORFLOW_BYTES
            method = "memory" if fits and not has_tensorflow else "external"
        else:
            method = "windows" if options.streaming_problems() else "streaming"
    if method == "windows":
        with_margins = in_memory + 8 * shape.outputs
        return Schedule(method, math.ceil(shape.rows / max(_MIN_WINDOW_ROWS, room // with_margins)))
    return Schedule(method, page_bytes=min(_MAX_PAGE_BYTES, max(_MIN_PAGE_BYTES, largest_page)))
