"""Chooses a first config's split from a sample: by time or by a key, where chance would flatter."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fullcount.cli.derived_times import derivable_times
from fullcount.cli.key_choice import (
    Z_SCORE,
    are_neighbours_alike,
    entity_keys,
    key_in_runs,
    label_ranks,
)
from fullcount.cli.sample import InputSample
from fullcount.cli.time_choice import EventTime, event_times, moment_among, numbered_steps
from fullcount.data.derived_columns import Derivation
from fullcount.data.ingest.settings import IngestSettings
from fullcount.data.names import words
from fullcount.errors import notify, quote
from fullcount.features.columns import Column
from fullcount.features.target_encodings import LabelCoding
from fullcount.pipeline.config import Config
from fullcount.read_options import ReadOptions

# As in `last_login`: a snapshot's column, and not when the row came about.
_LAST = re.compile(r"\b(last|latest) (?!updat|modif|edit|chang)")


class SplitChoice(NamedTuple):
    """`setting` is the key under `examples`. With `sql`, the column has to be derived."""

    setting: str
    column: str
    reason: str
    sql: str | None = None

    @property
    def description(self) -> str:
        return quote(self.column) + (f", derived as {self.sql}" if self.sql else "")


def split_for(config: Config, sample: InputSample, derivation: Derivation) -> SplitChoice | None:
    """The choice for a sample of a config's own rows, which has their derived columns."""
    options, label = config.input.options, config.trees["label"]
    columns = sample.columns(sample.formats(options))
    coding = LabelCoding.of(columns[label], None, sample.rows)
    for name in (*derivation.behind([label]), config.trees.get("weight", "")):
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
    keys = entity_keys(others, sample.rows, coding)
    key = max(keys, key=keys.__getitem__, default=None)
    if key is not None and (keys[key].settles_label or not times):
        return SplitChoice("split_by", key, keys[key].reason)
    if times:
        return split_by_time(moment_among(times))
    are_alike = are_neighbours_alike(others, sample.rows, coding)
    reason = "neighbouring rows are nearly alike"
    if are_alike and (key := key_in_runs(others, sample.rows)):
        return SplitChoice("split_by", key, reason)
    if steps := numbered_steps(others, sample.for_training):
        return split_by_time(moment_among(steps))
    if are_alike:
        notify(
            f"A random split flatters the model, since {reason}. Split by a column that says when "
            "or of whom they were recorded."
        )
    return None


def split_by_time(time: EventTime) -> SplitChoice:
    reason = "a model is used on later rows than it learned"
    return SplitChoice("split_by_time", time.name, reason, time.sql)


def candidate_times(
    columns: Mapping[str, Column], sample: InputSample, options: ReadOptions, coding: LabelCoding
) -> list[EventTime]:
    """Those that the rows can be split by, without dropping rows of one kind of label."""
    ranks, usable = label_ranks(sample.rows, coding)

    def is_fair(time: EventTime) -> bool:
        is_missing = np.isnan(time.numbers)[usable]
        return not (time.has_gaps and any(_differ_by(is_missing, labels) for labels in ranks))

    own = {name: column for name, column in columns.items() if not _LAST.search(words(name))}
    times = [*filter(is_fair, event_times(own, sample.for_training))]
    derived = next(filter(is_fair, _derived_times(columns, sample, options)), None)
    stated = [time for time in times if time.may_be_moment]
    if derived and not any(t.is_time >= derived.is_time and t.follows(derived) for t in stated):
        times.append(derived)
    return times


def _derived_times(
    columns: Mapping[str, Column], sample: InputSample, options: ReadOptions
) -> Iterator[EventTime]:
    for sql, name in derivable_times(columns, sample.for_training):
        while name in map(str.lower, sample.names):
            name = f"_{name}"
        rows = sample.compiled(IngestSettings(derive={name: sql}), options)(sample.rows)
        derived = replace(sample, rows=rows)
        column = derived.columns(derived.formats(options))[name]
        for time in event_times({name: column}, derived.for_training):
            yield time._replace(sql=sql)


def _differ_by(is_marked: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the marked rows have other labels than the rest, beyond chance."""
    marked, others = labels[is_marked], labels[~is_marked]
    if not (len(marked) and len(others)):
        return False
    error = labels.std() * np.sqrt(1 / len(marked) + 1 / len(others))
    return bool(abs(marked.mean() - others.mean()) > Z_SCORE * error)
