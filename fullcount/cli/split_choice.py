"""Chooses a first config's split from a sample: by time or by a key, where chance would flatter."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fullcount.cli.sample import InputSample, take_sample
from fullcount.cli.time_choice import EventTime, derivable_dates, event_times, moment_among
from fullcount.data.ingest.settings import IngestSettings
from fullcount.data.names import is_named_as_id
from fullcount.engine.kernels.hashing import hash_cells
from fullcount.errors import quote
from fullcount.features.columns import Column
from fullcount.features.target_encodings import LabelCoding
from fullcount.pipeline.config import Config
from fullcount.read_options import ReadOptions

_ENTITY_NAME = re.compile(
    r"(?i)(patient|person|subject|participant|student|employee|customer|client|user|member|account|"
    r"household|device|session)s?([\W_]?(id|no|nr|nbr|num|number|name|code))?$|(^|_)(mrn|e-?mail)$"
)
# A study's model is for other people than its own, however few those are.
_STUDIED = re.compile(r"(?i)patient|participant|subject[\W_]?(id|no|nr|num)")
# A business's model is for the same stores and products as its own.
_CATALOGUED = re.compile(r"(?i)(store|shop|branch|product|item|sku)s?([\W_]?(id|no|nr|code))?$")
_FEWEST_KEYS, _MANY_KEYS, _FEWEST_ROWS_A_KEY, _FEW_ROWS_A_KEY = 20, 100, 1.2, 100
# The shares of the label's variance between keys from which a key matters, may be an entity
# without being named as one, and settles the label.
_MATTERS, _CLUSTERS, _SETTLES, _Z_SCORE = 0.05, 0.3, 0.9, 4
# From this share the label describes the key itself, as a product's category does.
_IS_ATTRIBUTE = 0.999
# Chance must make this many rows agree in a key and a step, for it to mean something that none do.
_FEWEST_CHANCE_PAIRS = 50
# The quartiles of the keys' last steps are this share of the steps apart, unless all end together.
_UNEVEN_ENDS = 0.05
# A label lasts if it has this correlation with that of its key's next step.
_LASTS = 0.3


class SplitChoice(NamedTuple):
    """`setting` is the key under `examples`. With `sql`, the column has to be derived."""

    setting: str
    column: str
    reason: str
    sql: str | None = None

    @property
    def description(self) -> str:
        return quote(self.column) + (f", derived as {self.sql}" if self.sql else "")


def split_for(config: Config) -> SplitChoice | None:
    """The choice for a config's own rows. Faults in its label are left for the run to name."""
    options, label = config.input.options, config.trees["label"]
    sample = take_sample(config.input.path, options)
    sql = sample.compiled(config.ingest, options)
    sample = replace(sample, rows=sql(sample.rows))
    if label not in sample.names or not len(sample.rows):
        return None
    columns = sample.columns(sample.formats(options))
    coding = LabelCoding.of(columns[label], None, sample.rows)
    for name in (*sql.derivation.behind([label]), config.trees.get("weight", "")):
        columns.pop(name, None)
    split = choose_split(columns, sample, coding, candidate_times(columns, sample, options, coding))
    return None if split and split.setting == "split_by" and len(columns) == 1 else split


def choose_split(
    columns: Mapping[str, Column],
    sample: InputSample,
    coding: LabelCoding,
    times: Sequence[EventTime],
) -> SplitChoice | None:
    """A key comes before a time only if it settles the label, which leaves nothing to forecast."""
    timed = {time.name for time in times}
    others = {n: column for n, column in columns.items() if not (column.is_list or n in timed)}
    keys = _entity_keys(others, sample.rows, coding)
    key = max(keys, key=keys.__getitem__, default=None)
    if key is not None and (keys[key][0] or not times):
        return SplitChoice("split_by", key, "rows with one value of it have much the same label")
    return split_by_time(moment_among(times)) if times else None


def split_by_time(time: EventTime) -> SplitChoice:
    reason = "a model is used on later rows than it learned"
    return SplitChoice("split_by_time", time.name, reason, time.sql)


def candidate_times(
    columns: Mapping[str, Column], sample: InputSample, options: ReadOptions, coding: LabelCoding
) -> list[EventTime]:
    """Those that the rows can be split by, without dropping rows of one kind of label."""
    ranks, usable = _label_ranks(sample.rows, coding)

    def is_fair(time: EventTime) -> bool:
        is_missing = np.isnan(time.numbers)[usable]
        return not (time.has_gaps and any(_differ_by(is_missing, labels) for labels in ranks))

    times = [*filter(is_fair, event_times(columns, sample.for_training))]
    derived = next(filter(is_fair, _derived_times(columns, sample, options)), None)
    if derived and not any(time.is_time and time.follows(derived) for time in times):
        times.append(derived)
    return times


def _derived_times(
    columns: Mapping[str, Column], sample: InputSample, options: ReadOptions
) -> Iterator[EventTime]:
    name = "period"
    while name in map(str.lower, sample.names):
        name = f"_{name}"
    for sql in derivable_dates(columns, sample.for_training):
        rows = sample.compiled(IngestSettings(derive={name: sql}), options)(sample.rows)
        derived = replace(sample, rows=rows)
        column = derived.columns(derived.formats(options))[name]
        for time in event_times({name: column}, derived.for_training):
            yield time._replace(sql=sql)


def _label_ranks(rows: pa.RecordBatch, coding: LabelCoding) -> tuple[list[np.ndarray], np.ndarray]:
    """The ranks of each of the label's targets, and the rows that have a label."""
    targets, usable = coding(rows)
    ranks = [np.sort(target).searchsorted(target).astype(float) for target in targets[usable].T]
    return ranks, usable


def _differ_by(is_marked: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the marked rows have other labels than the rest, beyond chance."""
    marked, others = labels[is_marked], labels[~is_marked]
    if not (len(marked) and len(others)):
        return False
    error = labels.std() * np.sqrt(1 / len(marked) + 1 / len(others))
    return bool(abs(marked.mean() - others.mean()) > _Z_SCORE * error)


def _may_be_key(column: Column, rows: pa.RecordBatch) -> bool:
    """pandas holds whole numbers as floats once one of them is missing."""
    if column.meaning != "float":
        return column.meaning in ("int", "string")
    numbers = column.numbers(column.values(rows)[0])
    return not (np.floor(numbers) < numbers).any()


class _Groups(NamedTuple):
    """The rows by a column's value: each row's group, and each group's first row and size."""

    first: np.ndarray
    numbers: np.ndarray
    sizes: np.ndarray
    largest: int

    @classmethod
    def of(cls, values: np.ndarray) -> "_Groups":
        _, first, numbers, sizes = np.unique(
            values, return_index=True, return_inverse=True, return_counts=True
        )
        return cls(first, numbers, sizes, int(sizes.max(initial=0)))


def _entity_keys(
    columns: Mapping[str, Column], rows: pa.RecordBatch, coding: LabelCoding
) -> dict[str, tuple[bool, bool, float]]:
    """For each: whether it settles the label, whether it is named as a key, and its share."""
    labels, usable = _label_ranks(rows, coding)
    cells = {name: hash_cells(rows.column(name))[usable] for name in columns}
    counters = [
        _Groups.of(column.numbers(column.values(rows)[0])[usable])
        for column in columns.values()
        if column.meaning == "int"
    ]
    keys: dict[str, tuple[bool, bool, float]] = {}
    for name in (name for name, column in columns.items() if _may_be_key(column, rows)):
        groups = _Groups.of(cells[name])
        if not _FEWEST_KEYS <= len(groups.sizes) <= len(groups.numbers) / _FEWEST_ROWS_A_KEY:
            continue
        share = max(_share_between(groups.numbers, ranks) for ranks in labels)
        if share < _IS_ATTRIBUTE and _CATALOGUED.search(name):
            continue
        others = (cells[other] for other in cells if other != name)
        if _is_entity(columns[name], groups, share, others):
            keys[name] = share >= _SETTLES, _is_named_as_entity(name), share
        elif any(_lasts_through_steps(groups, steps, labels) for steps in counters):
            keys[name] = False, _is_named_as_entity(name), share
    return keys


def _is_named_as_entity(name: str) -> bool:
    return is_named_as_id(name) or bool(_ENTITY_NAME.search(name))


def _is_entity(column: Column, groups: _Groups, share: float, others: Iterable[np.ndarray]) -> bool:
    """Whether new rows are likely to have new values of it, and their labels to follow those."""
    first, count = groups.first, len(groups.sizes)
    has_few_rows = len(groups.numbers) <= _FEW_ROWS_A_KEY * count
    if _is_named_as_entity(column.name):
        may_be_new = count >= _MANY_KEYS or has_few_rows or _STUDIED.search(column.name)
        return share >= _MATTERS and bool(may_be_new)
    # An entity has attributes: other columns that never vary within it.
    attributes = (
        len(np.unique(other[first])) > 1 and np.array_equal(other[first][groups.numbers], other)
        for other in others
    )
    settles = column.meaning == "string" and share >= _SETTLES and has_few_rows
    return share >= _CLUSTERS and count >= _MANY_KEYS and (settles or any(attributes))


def _lasts_through_steps(keys: _Groups, steps: _Groups, labels: Sequence[np.ndarray]) -> bool:
    """Whether each key counts steps of its own, as an engine its cycles, and its label lasts.

    A random split would then judge each row by the steps just before and after it.
    """
    if keys.largest > len(steps.sizes) or steps.largest > len(keys.sizes):
        return False
    key_pairs, step_pairs = (side.sizes @ (side.sizes - 1.0) for side in (keys, steps))
    if key_pairs * step_pairs < 2 * _FEWEST_CHANCE_PAIRS * len(keys.numbers) ** 2:
        return False
    order = np.lexsort((steps.numbers, keys.numbers))
    ordered_steps, goes_on = steps.numbers[order], np.diff(keys.numbers[order]) == 0
    lower, upper = np.quantile(ordered_steps[np.append(~goes_on, True)], [0.25, 0.75])
    if not np.diff(ordered_steps)[goes_on].all() or upper - lower < _UNEVEN_ENDS * len(steps.sizes):
        return False
    within = (r - (np.bincount(keys.numbers, r) / keys.sizes)[keys.numbers] for r in labels)
    return any(
        np.square(np.diff(deviations[order])[goes_on]).mean() < 2 * (1 - _LASTS) * deviations.var()
        for deviations in within
    )


def _share_between(groups: np.ndarray, labels: np.ndarray) -> float:
    """The intraclass correlation, or 0 if chance explains it."""
    counts, labels = np.bincount(groups), labels - labels.mean()
    explained, rows, count = (
        (np.bincount(groups, labels) ** 2 / counts).sum(),
        len(labels),
        len(counts),
    )
    within = max(0.0, labels @ labels - explained) / (rows - count)
    excess = explained - (count - 1) * within
    if excess <= _Z_SCORE * within * np.sqrt(2 * (count - 1) * (rows - 1) / (rows - count)):
        return 0.0
    between = excess / (rows - counts @ counts / rows)
    return float(between / (between + within))
