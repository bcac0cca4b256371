"""Writes a first config for some data, from a sample of it."""

import fnmatch
import math
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import yaml

from fullcount.cli.sample import (
    InputSample,
    holds_counts,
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
from fullcount.storage.digests import digest_of
from fullcount.storage.paths import scheme_of

_DEFAULTS = asdict(ReadOptions())
# A label with none of these is a column's name, even if it is mistyped.
_SQL_SIGNS = re.compile(r"(?i)[<>=(*/+%]|::|\|\||\s(-|is|in|like|between|and|or|when|as)\s|^not\s")
_OPERATORS = {">": "over", ">=": "from", "<": "under", "<=": "up_to", "=": "is", "*": "times"}
_OPERATORS |= {"<>": "is_not", "!=": "is_not", "/": "per", "+": "plus", "-": "minus"}
_LONGEST_NAME = 60


@dataclass(frozen=True)
class Starter:
    """A config's text, and what it was drawn from. `left_out` gives a reason for each column."""

    text: str
    sample: InputSample
    label: str
    target: Target | None
    left_out: Mapping[str, str]
    split: SplitChoice | None
    tables: Mapping[str, TableChoice]


def draft_config(
    data: str, label: str, options: ReadOptions, config_path: Path, table_paths: Mapping[str, str]
) -> Starter:
    """`label` is a column, or SQL."""
    sample = take_sample(data, options)
    label, derive = _label_and_sql(label, sample.names)
    sources: list[str] = []
    if derive:
        sql = sample.compiled(IngestSettings(derive=derive), options)
        sample, sources = replace(sample, rows=sql(sample.rows)), sql.sources()
    target = sample_target(sample, TreeOptions(label))
    if is_count := bool(target and target.classes and holds_counts(sample, label)):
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
    tables = choose_tables(table_paths, sample, formats, [label, *sources], moment)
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
    name = _pipeline_name(data, label)
    changed = {key: value for key, value in asdict(options).items() if value != _DEFAULTS[key]}
    lines = [
        f"# Drawn from {sample.rows_read}. Paths are relative to this file.",
        f"name: {_spelled(name)}",
        "input:",
        f"  path: {_spelled(_input_path(data, sample, config_path))}",
        *(f"  {key}: {_spelled(value)}" for key, value in changed.items()),
        *[f"  derive: {_spelled(derive)}"] * bool(derive),
        *(
            [f"  time: {_spelled(split.column)}  # each row sees what was known before"]
            if split and events
            else ()
        ),
        *["tables:"] * bool(tables),
        *(
            line
            for name in tables
            for line in _table_lines(name, table_paths[name], tables[name], config_path)
        ),
        "splits: {train: 2, eval: 1}  # shares of the rows",
        *(
            [f"examples: {{{split.setting}: {_spelled(split.column)}}}  # {split.reason}"]
            if split and not events
            else ()
        ),
        "parallelism: {workers: auto}  # also `memory: 4GB`",
        "features:  # number, category, time, text, list, auto or ignore",
        *(_feature_line(name, encodings, left_out, split) for name, encodings in choices.items()),
        "trainer:",
        f"  label: {_spelled(label)}",
        *([_task_line(target, is_count, sample.is_whole)] if target else ()),
        "  # tune: {trials: 30}  # a search for better settings than the Trainer's own",
        "evaluation: {slices: []}  # columns whose values are each measured too",
        "# To publish each model for serving, unless it is clearly worse, add:",
        "# push: {to: serving}",
        f"output: runs/{name}",
    ]
    return Starter("\n".join(lines) + "\n", sample, label, target, left_out, split, tables)


def _table_lines(name: str, path: str, table: TableChoice, config_path: Path) -> Iterator[str]:
    yield f"  {_spelled(name)}:"
    yield f"    path: {_spelled(_input_path(path, table.sample, config_path))}"
    yield f"    by: {_spelled(table.by)}"
    if table.time:
        yield f"    time: {_spelled(table.time)}  # when a row became known; if later, add `delay`"


def _label_and_sql(label: str, columns: Sequence[str]) -> tuple[str, dict[str, str]]:
    """The label's name and, unless it is a column, the `derive` that makes it."""
    is_near = any(name.strip().casefold() == label.strip().casefold() for name in columns)
    if is_near or not _SQL_SIGNS.search(label):
        require_column("--label", label, columns)
        return label, {}
    if named := re.fullmatch(r"(?is)(.+)\s+as\s+(\w+)\s*", label):
        return named[2], {named[2]: named[1]}
    words = (_OPERATORS.get(word, word) for word in re.findall(r"\w+|[<>!]=|<>|[<>=*/+-]", label))
    name = "_".join(words).lower()[:_LONGEST_NAME]
    name = name if name.isidentifier() else "label"
    while name in columns:
        name += "_"
    return name, {name: label}


def _feature_line(
    name: str,
    choices: Sequence[EncodingSpec],
    left_out: Mapping[str, str],
    split: SplitChoice | None,
) -> str:
    # YAML limits the length of a key, unless a question mark announces it.
    key = f"  {spelled}:" if len(spelled := _spelled(name)) < 1000 else f"  ? {spelled}\n  :"
    if name in left_out:
        return f"{key} ignore  # {left_out[name]}"
    if split and (split.setting, split.column) == ("split_by", name):
        return f"{key} auto  # no feature, as long as it splits the rows"
    # Fitting decides which of several to keep, and what holds on later rows.
    if len(choices) > 1 or (split and split.setting == "split_by_time"):
        return f"{key} auto  # {', '.join(choice.kind for choice in choices)}"
    return f"{key} {choices[0].kind}"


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


def _task_line(target: Target, is_count: bool, has_all_rows: bool) -> str:
    task = f"task: {target.task}"
    if is_count:
        return f"  {task}  # its values thin out as counts do; for codes, write classification"
    if not target.classes:
        return f"  {task}"
    task += f"  # {len(target.classes):,} classes"
    # Whole numbers that look like classes here may turn out to be amounts.
    if not has_all_rows and not isinstance(target.classes[0], str):
        return f"  # {task} so far; left out, all the rows decide"
    return f"  {task}"


def _pipeline_name(data: str, label: str) -> str:
    """Each label gets a name of its own, and so its own output."""
    plain = re.split(r"[*?\[]", data if scheme_of(data) else os.path.abspath(data))[0].rstrip("/")
    stem = os.path.basename(plain).lstrip(".").partition(".")[0]
    spelled = _plain_name(label)[:_LONGEST_NAME]
    suffix = digest_of(label)[:4] * (spelled != label or len(label) >= _LONGEST_NAME)
    return "-".join(filter(None, [_plain_name(stem) or "pipeline", spelled, suffix]))


def _plain_name(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return "-".join(re.findall(r"[A-Za-z0-9_]+", letters)).strip("_-")


def _input_path(data: str, sample: InputSample, config_path: Path) -> str:
    """`data` as the config spells it. It must not come to include the config or the runs."""
    if scheme_of(data):
        return data
    path, folder = os.path.abspath(os.path.expanduser(data)), config_path.absolute().parent
    real = Path(os.path.realpath(folder))
    if real.is_relative_to(os.path.realpath(path)) or fnmatch.fnmatch(f"{real}/x.yaml", path):
        kinds = {(os.path.dirname(file), Path(file).suffix) for file in sample.files}
        parent, suffix = kinds.pop()
        if kinds or suffix in ("", config_path.suffix):
            raise InputError(
                f"{config_path} and its runs would be read as part of {data}. Give --dir a folder "
                "outside the data."
            )
        path = os.path.join(parent, f"*{suffix}")
    # From a folder behind a link, ".." depends on how the folder was reached.
    if str(real) != os.path.abspath(folder) or os.path.commonpath([path, real]) == os.sep:
        return path
    return re.sub(r"^~", "./~", os.path.relpath(path, real))


def _spelled(value: Any) -> str:
    """One line of YAML that reads back as `value`, whatever characters it holds."""
    dump: Any = partial(yaml.safe_dump, [value], default_flow_style=True, width=math.inf)
    line = dump(allow_unicode=True).removesuffix("\n")
    return (line if line.isprintable() else dump(default_style='"').strip())[1:-1]
