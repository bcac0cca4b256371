"""Pushes a model together with the list of the packages that serve it, and finds it again."""

import json
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from fullcount import __version__
from fullcount.errors import InputError
from fullcount.model.tree_model import (
    MOVED_TABLES,
    SIGNATURE_FILE,
    is_tree_model,
    join_plan,
    needs_tensorflow,
)
from fullcount.model.versions import last_version, push
from fullcount.storage import objects
from fullcount.storage.layout import SERVING_FOLDER
from fullcount.storage.mirror import fetched
from fullcount.storage.paths import Location, StrPath, Url, location_of


def publish(
    model: Path, to: Location, name: str | None, tables: Mapping[str, str] | None = None
) -> Location:
    """Returns the version that holds it. A run_fn's model is pushed as it is.

    `tables` says where the related tables are now, for a model that was trained before they moved.
    """
    added = {"requirements.txt": _requirements(model)} if is_tree_model(model) else {}
    added |= {MOVED_TABLES: json.dumps(tables, indent=1) + "\n"} if tables else {}
    return push(model, to, name, added)


def moved_tables(model: StrPath, paths: Mapping[str, str], project: Path) -> dict[str, str]:
    """Those of a config's `paths` that the model read at the same place in another project folder.

    Any other path may name other data, which a rollback is to leave.
    """
    folder, join = f"{project.absolute()}/", join_plan(fetched(model)) if paths else None
    trained = {n: p for n, p in join.paths.items() if n not in join.embedded} if join else {}
    return {
        name: paths[name]
        for name, path in sorted(trained.items())
        if paths.get(name, "").startswith(folder) and not path.startswith(folder)
        if path.endswith(f"/{paths[name].removeprefix(folder)}")
    }


def _requirements(model: Path) -> str:
    """fullcount's core dependencies, pinned to the versions that are installed here."""
    python = ".".join(platform.python_version_tuple()[:2])
    lines = [f"# For Python {python}. Install these together with fullcount {__version__}."]
    if needs_tensorflow(model):
        lines.append("# This model has a transform graph, and needs fullcount's `tfx` extra.")
    with suppress(metadata.PackageNotFoundError):  # Run from a source folder, it has no metadata.
        lines += filter(None, map(_pinned, metadata.requires("fullcount") or ()))
    return "\n".join(lines) + "\n"


def _pinned(requirement: str) -> str | None:
    """None for a requirement of an extra, or of another platform."""
    parts = re.fullmatch(r"([\w.-]+)(\[.*?\])?[^;]*(;.*)?", requirement)
    if parts and "extra ==" not in requirement:
        name, extras, marker = parts.groups("")
        with suppress(metadata.PackageNotFoundError):
            return f"{name}{extras}=={metadata.version(name)}{marker}"
    return None


def tables_in(model: StrPath, paths: Mapping[str, str]) -> dict[str, str]:
    """Of a config's tables, those that the model has. The config may have changed since."""
    join = join_plan(local_model(model)) if paths else None
    return {name: path for name, path in paths.items() if join and name in join.paths}


def local_model(model: StrPath) -> Path:
    """The model's folder. From a store it fetches the model, or the last version pushed there."""
    if not isinstance(place := location_of(model), Url):
        return place
    place = Url(last_version(place) or place)
    # The place may be a whole bucket, so look before fetching it.
    if not {SERVING_FOLDER, SIGNATURE_FILE} & set(objects.children(place)):
        raise InputError(
            f"{place} holds no tree model. Name a Model artifact, or where it was pushed."
        )
    return fetched(place)
