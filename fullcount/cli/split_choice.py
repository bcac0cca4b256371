"""Chooses a first config's split from a sample: by time or by a key, where chance would flatter."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fullcount.cli.sample import take_sample
from fullcount.engine.kernels.columns import as_floats
from fullcount.engine.kernels.hashing import hash_cells
from fullcount.features.automatic import Sample
from fullcount.features.columns import Column
from fullcount.features.encodings import MICROSECONDS_A_DAY
from fullcount.features.identifiers import is_named_as_id
from fullcount.features.target_encodings import LabelCoding
from fullcount.pipeline.config import Config

_BIRTH = re.compile(r"(?i)birth|born|(^|[\W_])dob($|[\W_])")
_TIME_NAME = re.compile(r"(?i)time|date|epoch|(^|[\W_])(ts|at|dt)$")
_PERIOD_NAME = re.compile(r"(?i)(^|[\W_])(year|quarter|month|week|day|period|step|wave)s?$")
_ENTITY_NAME = re.compile(
    r"(?i)(patient|person|subject|participant|student|employee|customer|client|user|member|account|"
    r"household|device|session)s?([\W_]?(no|nr|num|number|name|code))?$"
)
# Whole numbers that spell a date, or count from 1970 in seconds or less.
_DATES, _FIRST_EPOCH = (19_000_101, 21_001_231), 10**8
# A row without a time is dropped, and fewer times than this leave none for eval.
_MOST_MISSING, _FEWEST_TIMES = 0.02, 5
# Times that span more years than this describe people or things, unless the file follows them.
_MOST_YEARS, _IN_ORDER = 40, 0.9
_FEWEST_KEYS, _MANY_KEYS, _FEWEST_ROWS_A_KEY, _FEW_ROWS_A_KEY = 20, 100, 1.2, 100
# The shares of the label's variance between keys from which a key matters, may be an entity
# without being named as one, and settles the label.
_MATTERS, _CLUSTERS, _SETTLES, _Z_SCORE = 0.05, 0.3, 0.9, 4


class SplitChoice(NamedTuple):
    """`setting` is the key under `examples`."""

    setting: str
    column: str
    reason: str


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
    split = choose_split(columns, sample.for_training, coding)
    return None if split and split.setting == "split_by" and len(columns) == 1 else split


def choose_split(
    columns: Mapping[str, Column], sample: Sample, coding: LabelCoding, needs_time: bool = False
) -> SplitChoice | None:
    """A key comes before a time only if it settles the label, which leaves nothing to forecast.

    With `needs_time`, only a date or a time will do.
    """
    single = {name: column for name, column in columns.items() if not column.is_list}
    single = {n: c for n, c in single.items() if c.meaning in ("date", "time") or not needs_time}
    times = {n: rank for n, column in single.items() if (rank := as_event_time(column, sample))}
    keys = _entity_keys({n: c for n, c in single.items() if n not in times}, sample.rows, coding)
    key = max(keys, key=keys.__getitem__, default=None)
    if key is not None and (keys[key][0] or not times):
        return SplitChoice("split_by", key, "rows with one value of it have much the same label")
    if times:
        time = max(times, key=times.__getitem__)
        return SplitChoice("split_by_time", time, "a model is used on later rows than it learned")
    return None


def as_event_time(column: Column, sample: Sample) -> tuple[bool, bool, float] | None:
    """How likely the column says when each row happened, or None. Later times come first."""
    values, is_time = column.values(sample.rows)[0], column.meaning in ("date", "time")
    if _BIRTH.search(column.name) or not (is_time or column.meaning in ("int", "float")):
        return None
    numbers = as_floats(column.times(values)) if is_time else column.numbers(values)
    known = numbers[np.isfinite(numbers)]
    fewest = _FEWEST_TIMES if sample.is_whole else 2
    if len(known) < (1 - _MOST_MISSING) * len(numbers) or len(np.unique(known)) < fewest:
        return None
    ranks = np.sort(known).searchsorted(known)
    is_in_order = bool(abs(np.corrcoef(ranks, np.arange(len(ranks)))[0, 1]) > _IN_ORDER)
    if is_time:
        is_event = is_in_order or np.ptp(known) < _MOST_YEARS * 365 * MICROSECONDS_A_DAY
    else:
        is_moment = (
            known.min() >= _FIRST_EPOCH or _DATES[0] <= known.min() <= known.max() <= _DATES[1]
        )
        is_event = bool(_TIME_NAME.search(column.name) and is_moment)
        is_event |= bool(_PERIOD_NAME.search(column.name)) and is_in_order
    return (is_time, is_in_order, float(np.median(known))) if is_event else None


def _entity_keys(
    columns: Mapping[str, Column], rows: pa.RecordBatch, coding: LabelCoding
) -> dict[str, tuple[bool, bool, float]]:
    """For each: whether it settles the label, whether it is named as a key, and its share."""
    targets, usable = coding(rows)
    cells = {name: hash_cells(rows.column(name))[usable] for name in columns}
    labels = [np.sort(target).searchsorted(target).astype(float) for target in targets[usable].T]
    keys: dict[str, tuple[bool, bool, float]] = {}
    for name in (name for name, column in columns.items() if column.meaning in ("int", "string")):
        _, first, groups = np.unique(cells[name], return_index=True, return_inverse=True)
        rows_a_key = len(groups) / max(1, len(first))
        if len(first) < _FEWEST_KEYS or rows_a_key < _FEWEST_ROWS_A_KEY:
            continue
        share = max(_share_between(groups, ranks) for ranks in labels)
        is_named = is_named_as_id(name) or bool(_ENTITY_NAME.search(name))
        if is_named:
            is_key = share >= _MATTERS and (
                len(first) >= _MANY_KEYS or rows_a_key <= _FEW_ROWS_A_KEY
            )
        else:  # An entity has attributes: other columns that never vary within it.
            attributes = (
                len(np.unique(other[first])) > 1 and np.array_equal(other[first][groups], other)
                for other_name, other in cells.items()
                if other_name != name
            )
            is_entity = columns[name].meaning == "string" and share >= _SETTLES
            is_key = (
                share >= _CLUSTERS and len(first) >= _MANY_KEYS and (is_entity or any(attributes))
            )
        keys |= {name: (share >= _SETTLES, is_named, share)} if is_key else {}
    return keys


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
