"""Pushes a model together with the list of the packages that serve it, and finds it again."""

import platform
import re
from contextlib import suppress
from importlib import metadata, resources
from pathlib import Path

from fullcount.data.column_formats import typed
from fullcount.errors import InputError
from fullcount.model.tree_model import SIGNATURE_FILE, TreeModel, has_plan, is_tree_model
from fullcount.model.versions import last_version, push
from fullcount.storage import objects
from fullcount.storage.layout import SERVING_FOLDER
from fullcount.storage.mirror import fetched
from fullcount.storage.paths import Place, StrPath, Url, place_of

_NOT_SLIM = "# This model has no plan, and needs the full install of fullcount.\n"


def publish(model: Path, to: Place, name: str | None) -> Place:
    """Returns the version that holds it. A run_fn's model is pushed as it is."""
    requirements = _pinned_requirements(model) if has_plan(model) else _NOT_SLIM
    return push(model, to, name, {"requirements.txt": requirements} if is_tree_model(model) else {})


def _pinned_requirements(model: Path) -> str:
    """To the versions that are installed here."""
    formats = (TreeModel.load(model).formats or {}).values()
    # Only durations need pandas, which would add a twelfth.
    unneeded = () if any(typed(own).type == "duration" for own in formats) else ["pandas"]
    python = ".".join(platform.python_version_tuple()[:2])
    lines = [f"# For Python {python}. Then install fullcount with --no-deps."]
    for line in (resources.files(__package__) / "requirements.in").read_text().splitlines():
        wanted, _, marker = line.partition(";")
        with suppress(metadata.PackageNotFoundError):
            if (name := re.match(r"[\w-]+", wanted)) and name[0] not in unneeded:
                lines.append(f"{wanted}=={metadata.version(name[0])}{marker and ';'}{marker}")
    return "\n".join(lines) + "\n"


def local_model(model: StrPath) -> Path:
    """From a store, a copy of the model or of the last of the versions there."""
    if not isinstance(place := place_of(model), Url):
        return place
    place = Url(last_version(place) or place)
    if not {SERVING_FOLDER, SIGNATURE_FILE} & set(
        objects.children(place)
    ):  # It may be a whole bucket.
        raise InputError(
            f"{place} holds no tree model. Name a Model artifact, or where it was pushed."
        )
    return fetched(place)
