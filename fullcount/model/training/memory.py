"""What fits the memory budget. It goes by estimates alone, so that workers cannot change it."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from fullcount.errors import InputError
from fullcount.model.options import TreeOptions

# TFX, TensorFlow and Beam once imported, the bin and eval samples, and a chunk being read.
# Measured at 1.0 GB. It is a constant so that the method depends on nothing but the budget.
_RUNTIME_BYTES = 1100 * 10**6
# A process that has not loaded TensorFlow takes this much less.
_TENSORFLOW_BYTES = 550 * 10**6
# Tuning on fewer rows than this would say little about the whole split.
_MIN_TUNING_ROWS = 10_000
# Every page is mapped afresh at each level of each tree, so few large ones are faster.
_MAX_PAGE_BYTES = 128 * 2**20
_MIN_PAGE_BYTES = 4 * 2**20
# XGBoost maps the page in use and reads three more ahead.
_PAGES_IN_MEMORY = 4
# A model is held as JSON, as arrays and by XGBoost. Measured on 14,000 trees with a million nodes.
_NODE_BYTES, _TREE_BYTES = 400, 6400
# What the process holds beside a finished model.
_BESIDE_A_MODEL = 400 * 10**6
_DESCRIPTIONS = {
    "memory": "in memory",
    "external": "with XGBoost's external memory",
    "streaming": "streaming them from disk",
}


@dataclass(frozen=True)
class Shape:
    """The sizes that XGBoost's memory use depends on."""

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

    @property
    def in_memory_row_bytes(self) -> int:
        """Sorting rows into nodes takes two more row numbers for each row."""
        return self.binned_row_bytes + self.state_row_bytes + 16


@dataclass(frozen=True)
class Method:
    """`page_bytes` is the size of a page of XGBoost's external memory."""

    name: str
    page_bytes: int = _MAX_PAGE_BYTES

    @property
    def description(self) -> str:
        return _DESCRIPTIONS[self.name]


def room_in(budget: int, taken: int = 0) -> int:
    """The bytes left for the rows. They get some even if the libraries would fill the budget."""
    return max(budget - _RUNTIME_BYTES - taken, budget // 8)


def room_beside_libraries(budget: int, taken: int = 0) -> int:
    """`room_in` for choices that cannot change the trees, and so may look at what is loaded."""
    return room_in(budget, taken - _TENSORFLOW_BYTES * ("tensorflow" not in sys.modules))


def xgboost_method(shape: Shape, budget: int, options: TreeOptions) -> Method:
    """Its two methods grow the same trees."""
    name, room = options.method, room_beside_libraries(budget, shape.histogram_bytes)
    if name == "auto":
        name = "memory" if shape.rows * shape.in_memory_row_bytes <= room else "external"
    return Method(name, min(_MAX_PAGE_BYTES, max(_MIN_PAGE_BYTES, _largest_page(shape, budget))))


def fits_xgboost(shape: Shape, budget: int) -> bool:
    """Whether XGBoost can train within the budget, in memory or with external memory."""
    room = room_in(budget, shape.histogram_bytes)
    fits_in_memory = shape.rows * shape.in_memory_row_bytes <= room
    return fits_in_memory or _largest_page(shape, budget) >= min(_MAX_PAGE_BYTES, room // 16)


def _largest_page(shape: Shape, budget: int) -> int:
    # A page is first held as float32, and then as bins.
    copies = 1 + _PAGES_IN_MEMORY * shape.binned_row_bytes / (4 * shape.width)
    room = room_in(budget, shape.histogram_bytes)
    return int((room - shape.rows * shape.state_row_bytes) / copies)


def over_budget(shape: Shape, budget: int, options: TreeOptions) -> InputError:
    """The refusal for rows that only streaming could fit, with options that streaming lacks."""
    gigabytes = budget // 10**9 + 1
    while not fits_xgboost(shape, gigabytes * 10**9):
        gigabytes += 1 + gigabytes // 20
    return InputError(
        f"Trainer {options.streaming_problems()[0]}, and XGBoost cannot train on {shape.rows:,} "
        f"rows within the memory budget of {budget / 1e9:.3g} GB. Remove that setting, raise "
        f"`parallelism.memory` to {gigabytes}GB, or set `method: external` to exceed the budget."
    )


def require_room_for_trees(
    nodes: Sequence[int], outputs: int, least_rounds: int, most_rounds: int, budget: int
) -> None:
    """Refuses a model as soon as the `nodes` of each round so far show that it cannot fit."""
    held = _NODE_BYTES * sum(nodes) + _TREE_BYTES * outputs * len(nodes)
    latest = _NODE_BYTES * nodes[-1] + _TREE_BYTES * outputs
    smallest = latest - _NODE_BYTES * nodes[-1] // 2  # Later trees may have half as many nodes.
    room = max(budget - _BESIDE_A_MODEL, budget // 2)
    if held + (least_rounds - len(nodes)) * smallest <= room:
        return
    needed = held + (most_rounds - len(nodes)) * latest + _BESIDE_A_MODEL
    each = f", with a tree for each of {outputs:,} classes," if outputs > 1 else ""
    raise InputError(
        f"Trainer: each round{each} adds {latest / 1e6:.2g} MB to the model, so the memory budget "
        f"of {budget / 1e9:.3g} GB holds about {room * len(nodes) // held:,} of up to "
        f"{most_rounds:,} rounds. Raise `parallelism.memory` to {math.ceil(needed / 1e9)}GB, or "
        "set fewer `trees` or a lower `max_depth`."
    )


def tuning_rows(shape: Shape, budget: int) -> int:
    """How many rows a trial may have, since it holds them in memory."""
    row_bytes = shape.in_memory_row_bytes + 8 * shape.outputs
    return max(_MIN_TUNING_ROWS, room_in(budget, shape.histogram_bytes) // row_bytes)
