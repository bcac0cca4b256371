"""Keeps SQL within a limit of memory.

DuckDB's own limit leaves out the values that a function builds, as `range(n)` does. So an
expression whose values could be large runs in a process of its own, which is watched.
"""

import functools
import math
import re
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pyarrow as pa

from fullcount.data.sql import Node, catalogue, child_nodes, nodes, parsed_expression
from fullcount.engine.processes import WorkerProcess
from fullcount.errors import InputError, WorkerDied

MOST_BYTES = 128 * 2**20
# An expression is refused if so few rows, with so little input, take more than that.
_FEWEST_ROWS, _SMALL_INPUT_BYTES = 64, 2**20
_PIECE_BYTES = 8 * 2**20
_FIXED_WIDTH = re.compile(r"BOOLEAN|U?\w*INT(EGER)?|INTERVAL|FLOAT|DOUBLE|DECIMAL|DATE|TIME[\w ]*")
# For the common functions that give text or lists: how many times their input they can give.
_GROWTH = {
    **dict.fromkeys(["+", "-", "*", "||", "concat", "least", "greatest", "list_value"], 1),
    **dict.fromkeys(["lower", "upper", "lcase", "ucase", "strip_accents", "reverse", "md5"], 1),
    **dict.fromkeys(["trim", "ltrim", "rtrim", "left", "right", "substring", "substr"], 1),
    **dict.fromkeys(["split_part", "regexp_extract", "json_extract_string", "->>"], 1),
    **dict.fromkeys(["strftime", "monthname", "dayname", "date_part", "datepart"], 1),
    **dict.fromkeys(["array_extract", "list_extract", "array_slice", "list_slice"], 1),
    **dict.fromkeys(["list_sum", "list_avg", "list_min", "list_max", "list_distinct"], 1),
    **dict.fromkeys(["string_split", "str_split", "split"], 16),
    "damerau_levenshtein": math.inf,  # It gives a number, from a table of every pair of letters.
}
_REPLACING = ("replace", "regexp_replace")

Query = Callable[[pa.Table], pa.Table]


class _Bound(NamedTuple):
    """A value has at most `factor` times its row's text and lists, and `constant` bytes more."""

    factor: float
    constant: float


def within_memory(query: Query, key: str, sql: str, table: pa.Table) -> pa.Table:
    """The result of `query`, which evaluates `sql` on each row of `table`."""
    factor, constant = _peak(sql)
    variable = sum(c.nbytes for c in table.columns if not pa.types.is_primitive(c.type))
    if factor * (variable + 1) + constant * len(table) <= MOST_BYTES / 2 or not len(table):
        return query(table)
    parts, size = [], 0
    for part in _watched.results(query, key, table):
        if (size := size + part.nbytes) > MOST_BYTES + table.nbytes:
            raise _too_large(key, len(table))
        parts.append(part)
    return pa.concat_tables(parts)


@functools.lru_cache(maxsize=4096)
def _peak(sql: str) -> _Bound:
    """Of the expression's largest value, on the way or at its end."""
    bounds = dict[int, _Bound]()
    for node in reversed(list(nodes(parsed_expression(sql)))):
        bounds[id(node)] = _bound(node, [bounds[id(child)] for child in child_nodes(node)])
    return _Bound(*map(max, zip(*bounds.values(), strict=True)))


def _bound(node: Node, operands: list[_Bound]) -> _Bound:
    if node["class"] == "COLUMN_REF":
        return _Bound(1, 0)
    if node["class"] == "CONSTANT":
        text = node["literal"].get("text") if "literal" in node else node["value"].get("value")
        return _Bound(0, len(str(text)))
    if node["class"] == "LAMBDA" or (node["class"] == "CAST" and "array" in str(node).lower()):
        return _Bound(math.inf, 0)
    if node["class"] != "FUNCTION":  # It chooses among its operands, or compares them.
        return _Bound(*map(max, zip((0, 0), *operands, strict=True)))
    if (name := node["function_name"].lower()) in _REPLACING and len(operands) > 2:
        growth = math.inf if operands[2].factor else 1 + operands[2].constant
    else:
        growth = _growth(name)
    if growth == math.inf:
        return _Bound(math.inf, 0)
    sums = [sum(parts) for parts in zip((0, 0), *operands, strict=True)]
    return _Bound(growth * sums[0], growth * sums[1]) if growth else _Bound(0, 0)


@functools.cache
def _growth(name: str) -> float:
    """0 for a function that gives a number, a time or a truth value."""
    if name in _GROWTH or not (known := catalogue().get(name)):
        return _GROWTH.get(name, math.inf)
    if known.macros:
        return max(1, *(_peak(definition).factor for definition in known.macros))
    return 0 if all(_FIXED_WIDTH.fullmatch(str(kind)) for kind in known.results) else math.inf


class _Watched:
    """One process, which threads take turns to use, so that its memory is spent once."""

    def __init__(self) -> None:
        self._lock, self._most_bytes = threading.Lock(), 0
        self._worker: WorkerProcess | None = None
        # By setting, how many rows at a time have been found to fit.
        self._rows = dict[str, int]()

    def results(self, query: Query, key: str, table: pa.Table) -> Iterator[pa.Table]:
        while len(table):
            fitting = max(1, len(table) * _PIECE_BYTES // max(1, table.nbytes))
            piece = table.slice(0, min(fitting, self._rows.get(key, fitting)))
            with self._lock:
                result = self._result(query, piece)
            if result is not None:
                yield result
                table = table.slice(len(piece))
            elif len(piece) > _FEWEST_ROWS:
                self._rows[key] = _FEWEST_ROWS
            elif len(piece) > 1 and piece.nbytes > _SMALL_INPUT_BYTES:
                self._rows[key] = len(piece) // 4 or 1
            else:
                raise _too_large(key, len(piece))

    def _result(self, query: Query, piece: pa.Table) -> pa.Table | None:
        """None if it takes too much memory."""
        # A slice would be pickled with the whole of its buffers.
        piece = pa.table([pa.concat_arrays(c.chunks) for c in piece.columns], schema=piece.schema)
        worker, self._worker = self._worker or self._started(), None
        try:
            worker.send(functools.partial(query, piece))
            result = worker.wait(lambda: worker.resident_memory() > self._most_bytes)
        except (WorkerDied, MemoryError):
            result = None
        except InputError:
            self._worker = worker
            raise
        if result is None:
            worker.kill()
        else:
            self._worker = worker
        return result

    def _started(self) -> WorkerProcess:
        worker = WorkerProcess()
        worker.send(_load_duckdb)
        worker.wait()
        self._most_bytes = worker.resident_memory() + MOST_BYTES
        return worker


def _load_duckdb() -> None:
    parsed_expression("1")


def _too_large(key: str, rows: int) -> InputError:
    return InputError(
        f"{key}: it takes over {MOST_BYTES // 2**20} MiB of memory for {rows:,} "
        f"row{'s' * (rows != 1)}. Have it build shorter lists or texts."
    )


_watched = _Watched()
