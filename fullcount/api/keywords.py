"""Turns the arguments of `fit` into a config, and its data frames into files."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fullcount.data.frames import has_unnamed_times, is_path, write_frame
from fullcount.engine import Parallelism
from fullcount.errors import InputError, quote, require_known
from fullcount.pipeline.config import SQLITE
from fullcount.pipeline.config_file import FIELDS, PATH_KEYS, plain_values

# A key of these may be given without its section. The first that has it takes it.
_OPEN_SECTIONS = ("trainer", "input", "examples", "evaluation", "parallelism")
_SECTION_OF = {key: section for section in _OPEN_SECTIONS[::-1] for key in FIELDS[section]}
INPUT = "input"
_INDEX = "index"


def settings_of(
    data: Any, keywords: Mapping[str, Any], folder: Path
) -> tuple[dict[str, Any], dict[str, str]]:
    """The config, and what to call each file in `folder` that a frame was written to."""
    settings = _in_sections(keywords)
    if "path" in settings.get(INPUT, ()):
        if data is not None:
            raise InputError("fit was given both its data and input.path. Remove one.")
        data = settings[INPUT]["path"]
    if "tables" in settings:
        settings["tables"] = _as_sections(settings["tables"], "tables")
    if "outcome" in settings:
        events = settings.get("tables", {}).get(settings["outcome"].get("table"), {})
        if data is not None and events.setdefault("path", data) is not data:
            raise InputError("An outcome makes the rows from its table, so give no other data.")
    elif data is None:
        raise InputError("fit needs a data frame or a path, or else an `outcome`.")
    else:
        is_open = not (states_a_split(settings) or "tables" in settings)
        if is_open and has_unnamed_times(data) and _INDEX not in data:
            # They may split the rows. As a feature, every later frame would need such an index.
            data, transform = data.rename_axis(_INDEX), settings.setdefault("transform", {})
            transform["exclude"] = [*(transform.get("exclude") or ()), _INDEX]
        settings.setdefault(INPUT, {})["path"] = data
    files, subjects = dict[int, Path](), dict[str, str]()
    for name, section in sources(settings):
        if is_path(frame := section.get("path", data)) or frame is None:
            continue
        if name is not None:  # The model would otherwise read a file that is gone.
            section.setdefault("embed", True)
        if id(frame) not in files:  # A table may be the input itself.
            files[id(frame)] = path = folder / f"{len(files)}.parquet"
            subjects[str(path)] = "the data" if name is None else f"table {quote(name)}"
            write_frame(frame, path, subjects[str(path)].capitalize())
        section["path"] = files[id(frame)]
    return plain_values(settings), subjects


def states_a_split(settings: Mapping[str, Any]) -> bool:
    """Even None does, since it asks for a random one."""
    return bool(settings.get("examples", {}).keys() & {"split_by", "split_by_time"})


def sources(settings: Mapping[str, Any]) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """The input's section, which has no name, and each table's."""
    if "path" in settings.get(INPUT, ()):
        yield None, settings[INPUT]
    for name, table in settings.get("tables", {}).items():
        yield name, table
        yield from sources({"tables": table.get("tables") or {}})


def change_paths(settings: dict[str, Any], change: Callable[[str], str]) -> None:
    """Replaces every path in a config, also that in the URL of an SQLite database."""
    keys = (key.split(".") for key in (*PATH_KEYS, "push.to") if key != "input.path")
    places = [(section, "path") for _, section in sources(settings)]
    places += [*((settings.get(name, {}), key) for name, key in keys), (settings, "output")]
    for section, key in places:
        if section.get(key):
            section[key] = change(section[key])
    if (uri := settings.get("mlflow", {}).get("uri") or "").startswith(SQLITE):
        settings["mlflow"]["uri"] = SQLITE + change(uri.removeprefix(SQLITE))


def _in_sections(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The caller's own dicts stay as they are."""
    settings: dict[str, Any] = {"name": "model", "trainer": {}}
    for key, value in ((key, value) for key, value in keywords.items() if key in FIELDS):
        value = asdict(value) if isinstance(value, Parallelism) else value
        if isinstance(FIELDS[key], dict) and not isinstance(value, Mapping | None):
            raise InputError(f"{key} must be a dict, not a {type(value).__name__}.")
        settings |= {} if value is None else {key: copy.copy(value)}
    for key, value in ((key, value) for key, value in keywords.items() if key not in FIELDS):
        require_known(key, [*FIELDS, *_SECTION_OF], "fit has no argument {}")
        if key in (section := settings.setdefault(_SECTION_OF[key], {})):
            raise InputError(f"{key} is given twice: by itself, and in `{_SECTION_OF[key]}`.")
        section[key] = value
    return settings


def _as_sections(tables: Any, key: str) -> dict[str, Any]:
    """A frame or a path alone stands for a table with that `path`."""
    if not isinstance(tables, Mapping):
        raise InputError(f"{key} must be a dict from names to tables.")
    sections = {
        name: dict(table) if isinstance(table, Mapping) else {"path": table}
        for name, table in tables.items()
    }
    for name, section in sections.items():
        if section.get("tables"):
            section["tables"] = _as_sections(section["tables"], f"{key}.{name}.tables")
    return sections
