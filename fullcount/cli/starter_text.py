"""Writes a proposal as a config, with its reasons as comments."""

import fnmatch
import math
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from fullcount.cli.sample import InputSample
from fullcount.cli.starter import LONGEST_NAME, Proposal
from fullcount.cli.table_choice import TableChoice
from fullcount.errors import InputError
from fullcount.read_options import ReadOptions
from fullcount.storage.digests import digest_of
from fullcount.storage.paths import scheme_of

_DEFAULTS = asdict(ReadOptions())
_REFIT = "  # refit: true  # once the model is judged, let it learn the newest rows too"


def config_text(proposal: Proposal, data: str, options: ReadOptions, path: Path) -> str:
    """For a config at `path`."""
    name = _pipeline_name(data, proposal.label)
    lines = [
        f"# Drawn from {proposal.sample.rows_read}. Paths are relative to this file.",
        f"name: {_spelled(name)}",
        *_input_lines(proposal, data, options, path),
    ]
    if proposal.tables:
        lines.append("tables:")
    for key, table in proposal.tables.items():
        lines += _table_lines(key, table, path)
    lines.append("splits: {train: 2, eval: 1}  # shares of the rows")
    if (split := proposal.split) and not proposal.has_events:
        lines.append(f"examples: {{{split.setting}: {_spelled(split.column)}}}  # {split.reason}")
    lines += [
        "parallelism: {workers: auto}  # also `memory: 4GB`",
        "features:  # number, category, time, text, list, auto or ignore",
        *(_feature_line(column, proposal) for column in proposal.encodings),
        "trainer:",
        f"  label: {_spelled(proposal.label)}",
        *_task_lines(proposal),
        *[_REFIT] * bool(split and split.setting == "split_by_time"),
        "  # tune: {trials: 30}  # a search for better settings than the Trainer's own",
        "evaluation: {slices: []}  # columns whose values are each measured too",
        "# To publish each model for serving, unless it is clearly worse, add:",
        "# push: {to: serving}",
        f"output: runs/{name}",
    ]
    return "\n".join(lines) + "\n"


def _input_lines(proposal: Proposal, data: str, options: ReadOptions, path: Path) -> Iterator[str]:
    yield "input:"
    yield f"  path: {_spelled(_input_path(data, proposal.sample, path))}"
    for key, value in asdict(options).items():
        if value != _DEFAULTS[key]:
            yield f"  {key}: {_spelled(value)}"
    if proposal.derive:
        yield f"  derive: {_spelled(proposal.derive)}"
    if proposal.split and proposal.has_events:
        yield f"  time: {_spelled(proposal.split.column)}  # each row sees what was known before"


def _table_lines(name: str, table: TableChoice, config_path: Path) -> Iterator[str]:
    yield f"  {_spelled(name)}:"
    yield f"    path: {_spelled(_input_path(table.path, table.sample, config_path))}"
    yield f"    by: {_spelled(table.by)}"
    if table.time:
        yield f"    time: {_spelled(table.time)}  # when a row became known; if later, add `delay`"
    if table.columns is not None:
        yield "    # To use earlier labels too, add them, and a `delay` until they become known."
        yield f"    columns: {_spelled(table.columns)}"
    if table.same_time_by:
        yield "    # If it is known in advance, as a plan is, remove `time` and change `by` to:"
        yield f"    # by: {_spelled(table.same_time_by)}"


def _feature_line(name: str, proposal: Proposal) -> str:
    choices, left_out, split = proposal.encodings[name], proposal.left_out, proposal.split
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


def _task_lines(proposal: Proposal) -> Iterator[str]:
    if (target := proposal.target) is None:
        return
    task, classes = f"task: {target.task}", f"# {len(target.classes):,} classes"
    if proposal.is_count:
        yield f"  {task}  # its values thin out as counts do; for codes, write classification"
    elif not target.classes:
        yield f"  {task}"
    elif proposal.sample.is_whole or isinstance(target.classes[0], str):
        yield f"  {task}  {classes}"
    else:  # Whole numbers that look like classes here may turn out to be amounts.
        yield f"  # {task}  {classes} so far; left out, all the rows decide"


def _pipeline_name(data: str, label: str) -> str:
    """Each label gets a name of its own, and so its own output."""
    plain = re.split(r"[*?\[]", data if scheme_of(data) else os.path.abspath(data))[0].rstrip("/")
    stem = os.path.basename(plain).lstrip(".").partition(".")[0]
    spelled = _plain_name(label)[:LONGEST_NAME]
    suffix = digest_of(label)[:4] if spelled != label or len(label) >= LONGEST_NAME else ""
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
