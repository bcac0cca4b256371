"""Proposes the settings of a first config, from a sample of the data."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from fullcount.cli.sample import (
    InputSample,
    holds_few_counts,
    require_column,
    sample_target,
    take_sample,
)
from fullcount.cli.split_choice import SplitChoice, candidate_times, choose_split, split_by_time
from fullcount.cli.table_choice import TableChoice, choose_tables
from fullcount.cli.time_choice import moment_among
from fullcount.data.ingest.settings import IngestSettings
from fullcount.engine.kernels.columns import cast, list_parts, value_type, with_values
from fullcount.errors import InputError, quote
from fullcount.features.automatic import FEWEST_VALUES, Sample, automatic, why_useless
from fullcount.features.columns import Column, values_of
from fullcount.features.identifiers import is_unnamed_index
from fullcount.features.spec import EncodingSpec
from fullcount.features.target_encodings import LabelCoding
from fullcount.model.options import TreeOptions
from fullcount.model.target import Target
from fullcount.read_options import ReadOptions

# A label with none of these is a column's name, even if it is mistyped.
_SQL_SIGNS = re.compile(r"(?i)[<>=(*/+%]|::|\|\||\s(-|is|in|like|between|and|or|when|as)\s|^not\s")
_OPERATORS = {">": "over", ">=": "from", "<": "under", "<=": "up_to", "=": "is", "*": "times"}
_OPERATORS |= {"<>": "is_not", "!=": "is_not", "/": "per", "+": "plus", "-": "minus"}
LONGEST_NAME = 60


@dataclass(frozen=True)
class Proposal:
    """The settings for a first config, and the sample that they were drawn from.

    Attributes:
        is_count: The label has few enough values for classes, but they thin out as counts do.
        encodings: Those that `auto` would choose for each column.
        left_out: The reason for each column that is no feature.
    """

    sample: InputSample
    label: str
    target: Target | None
    is_count: bool
    derive: Mapping[str, str]
    encodings: Mapping[str, Sequence[EncodingSpec]]
    left_out: Mapping[str, str]
    split: SplitChoice | None
    tables: Mapping[str, TableChoice]

    @property
    def has_events(self) -> bool:
        return any(table.time for table in self.tables.values())


def propose(
    data: str, label: str, options: ReadOptions, table_paths: Mapping[str, str]
) -> Proposal:
    """`label` is a column, or SQL."""
    sample = take_sample(data, options)
    label, derive = _label_and_sql(label, sample.names)
    sources: list[str] = []
    if derive:
        sql = sample.compiled(IngestSettings(derive=derive), options)
        sample, sources = replace(sample, rows=sql(sample.rows)), sql.sources()
    target = sample_target(sample, TreeOptions(label))
    if is_count := holds_few_counts(sample, label):
        target = Target(label)
    formats = sample.formats(options)
    described, training = sample.columns(formats), sample.for_training
    choices = {n: automatic(column, training) for n, column in described.items() if n != label}
    coding = LabelCoding.of(described[label], None, sample.rows)
    left_out = {
        name: reason
        for name, choice in choices.items()
        if (reason := _reason_to_leave_out(described[name], choice, coding, training))
    } | dict.fromkeys(sources, "the label is computed from it")
    candidates = {name: described[name] for name in choices if name not in sources}
    times = candidate_times(candidates, sample, options, coding)
    moment = moment_among(times) if times else None
    is_amount = bool(target and not target.classes)
    tables = choose_tables(table_paths, sample, formats, [label, *sources], is_amount, moment)
    events = [name for name, table in tables.items() if table.time]
    if len(left_out) == len(sample.names) - 1 and not tables:
        reasons = "".join(f" {quote(name)}: {why}." for name, why in list(left_out.items())[:5])
        raise InputError(f"{data} has no column to predict {quote(label)} from.{reasons}")
    if events and not (moment and moment.is_time):
        raise InputError(
            f"--table {events[0]} holds events, and no column of {data} has the date or time at "
            "which a row is predicted. Add one, or write a config with `outcome`."
        )
    split = split_by_time(moment) if events and moment else None
    split = split or choose_split(candidates, sample, coding, times)
    derive |= {split.column: split.sql} if split and split.sql else {}
    if split and split.setting == "split_by" and {*choices} <= {*left_out, split.column}:
        split = None  # It is the only feature.
    return Proposal(sample, label, target, is_count, derive, choices, left_out, split, tables)


def _label_and_sql(label: str, columns: Sequence[str]) -> tuple[str, dict[str, str]]:
    """The label's name and, unless it is a column, the `derive` that makes it."""
    is_near = any(name.strip().casefold() == label.strip().casefold() for name in columns)
    if is_near or not _SQL_SIGNS.search(label):
        require_column("--label", label, columns)
        return label, {}
    if named := re.fullmatch(r"(?is)(.+)\s+as\s+(\w+)\s*", label):
        return named[2], {named[2]: named[1]}
    words = (_OPERATORS.get(word, word) for word in re.findall(r"\w+|[<>!]=|<>|[<>=*/+-]", label))
    name = "_".join(words).lower()[:LONGEST_NAME]
    name = name if name.isidentifier() else "label"
    while name in columns:
        name += "_"
    return name, {name: label}


def _reason_to_leave_out(
    column: Column, choices: Sequence[EncodingSpec], coding: LabelCoding, sample: Sample
) -> str | None:
    if is_unnamed_index(column.name, column.column_format):
        return "a data frame's index"
    if reason := why_useless(column, sample, coding):
        return reason
    lengths, values = list_parts(_countable(sample.rows.column(column.name)))
    if len(values) < FEWEST_VALUES or lengths.max() > 1:
        return None
    is_code = {choice.kind for choice in choices} == {"category", "label_mean"}
    if is_code and sample.is_whole and len(values.unique()) == len(values):
        return "an identifier, different in every row"
    pair = (_countable(values_of(sample.rows, name)) for name in (column.name, coding.label.name))
    if _spells_label(*pair):
        return "the label under another name, so it would give the answer away"
    return None


def _countable(column: pa.Array) -> pa.Array:
    """pyarrow 10 cannot tell durations apart."""
    is_duration = pa.types.is_duration(value_type(column.type))
    return cast(column, with_values(column.type, pa.int64())) if is_duration else column


def _spells_label(values: pa.Array, labels: pa.Array) -> bool:
    """Whether each value goes with one label and each label with one value, more than by chance."""
    first, second = (
        column.dictionary_encode().indices.fill_null(-1).to_numpy().astype(np.int64) + 1
        for column in (values, labels)
    )
    # Both are numbered in order of first appearance.
    is_same = values.equals(labels) or first.max() < len(first) / 10
    return bool(is_same and first.max() > 1 and np.array_equal(first, second))
