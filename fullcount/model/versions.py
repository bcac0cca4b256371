"""The folder that models are pushed to: a numbered version for each, and the last is in use."""

import errno
import json
import os
import shutil
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fullcount.errors import InputError, quote
from fullcount.storage import objects
from fullcount.storage.client import concurrently
from fullcount.storage.digests import folder_digests
from fullcount.storage.files import TEMPORARY_GLOB, copy_tree, temporary_name
from fullcount.storage.layout import SERVING_FOLDER, VERSION_NAME, serving_folder, version_numbers
from fullcount.storage.locations import (
    contents,
    discard,
    is_file,
    read_file,
    remove_file,
    write_file,
)
from fullcount.storage.locks import confirm_leases
from fullcount.storage.mirror import address, fetched, mirrored
from fullcount.storage.objects import create
from fullcount.storage.paths import Location, Url

PUSHED_VERSION = 1
_LIST_FILE = "version.json"
# In a store, an object here takes a version's number for good.
_CLAIMS_FOLDER = ".claims"
# It names a pinned version, so that runs in other output folders leave that in use too.
_PIN_FILE = ".pinned"
# For the same reason, this has the digests of the models that were rolled back from.
_ROLLED_BACK_FILE = ".rolled_back"
# Other servers take a folder for a model once it has this.
SAVED_MODEL_FILE = "saved_model.pb"
ABANDONED_SECONDS = 86_400


def push(
    model: Path, to: Location, name: str | None, added: Mapping[str, str] | None = None
) -> Location:
    """Returns the version that holds the model: a new one, unless the last does already.

    `added` has the text of further files, by name.
    """
    require_own(to, name)
    source = serving_folder(model)
    staging = temporary_name(mirrored(to) / "version")
    try:
        # Copies, since through a link an edit of either side would change the other.
        copy_tree(source, staging, shutil.copy2)
        (staging / _LIST_FILE).unlink(missing_ok=True)  # The source may be a version itself.
        for file, text in (added or {}).items():
            (staging / file).write_text(text, encoding="utf-8")
        listed = {"version": PUSHED_VERSION, "name": name, "files": folder_digests(staging)}
        with suppress(InputError):
            if (last := last_version(to)) and checked_listing(last) == listed:
                return last
        (staging / _LIST_FILE).write_text(json.dumps(listed, indent=1) + "\n")
        if isinstance(to, Url):
            return _uploaded(staging, to)
        _sync(staging)
        return _published(staging, to)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        for left in staging.parent.glob(TEMPORARY_GLOB):  # By a push that was killed.
            with suppress(OSError):
                if time.time() - left.stat().st_ctime > ABANDONED_SECONDS:
                    shutil.rmtree(left)


def versions(to: Location) -> Iterator[Location]:
    """Newest first. In a store, one that we began counts only once it has its list of files."""
    if isinstance(to, Path):
        yield from (to / str(number) for number in reversed(version_numbers(to)))
    else:
        yield from (version for version in _numbered(to) if not _is_unfinished(version))


def last_version(to: Location) -> Location | None:
    return next(versions(to), None)


def is_last_version(to: Location, model: Location) -> bool:
    """Whether the last version holds this Model artifact."""
    prefix, last = f"{SERVING_FOLDER}/", last_version(to)
    with suppress(ValueError, KeyError, TypeError):
        listed = json.loads((last and read_file(last / _LIST_FILE)) or b"")["files"]
        files = {n.removeprefix(prefix): d for n, d in contents(model).items() if prefix in n}
        return bool(files) and files.items() <= listed.items()
    return False


def is_superseded(to: Location, model: Location) -> bool:
    """Whether the last version is sure to hold another model. One with no list may not."""
    last = last_version(to)
    return bool(last and is_file(last / _LIST_FILE)) and not is_last_version(to, model)


def set_pin(to: Location, version: Location | None) -> None:
    write_file(to / _PIN_FILE, version.name.encode()) if version else remove_file(to / _PIN_FILE)


def pinned_version(to: Location) -> Location | None:
    """The last version, if it was pinned."""
    name = read_file(to / _PIN_FILE)
    return last if name and (last := last_version(to)) and last.name.encode() == name else None


def set_rolled_back(to: Location, digests: Collection[str]) -> None:
    file = to / _ROLLED_BACK_FILE
    write_file(file, "\n".join(sorted(digests)).encode()) if digests else remove_file(file)


def rolled_back(to: Location) -> set[str]:
    return {*(read_file(to / _ROLLED_BACK_FILE) or b"").decode().splitlines()}


def require_own(to: Location, name: str | None, label: str | None = None) -> None:
    """Refuses a folder whose last version is another pipeline's, or predicts another `label`."""
    last = last_version(to)
    for file, key, ours in (_LIST_FILE, "name", name), ("signature.json", "label", label):
        theirs = None
        with suppress(ValueError, KeyError, TypeError):  # Loading it says what is damaged.
            theirs = json.loads((last and ours and read_file(last / file)) or b"")[key]
        if theirs and theirs != ours:
            raise InputError(
                f"push.to: {to} holds the models of another pipeline, whose {key} is "
                f"{quote(theirs)}. Give each pipeline a folder of its own."
            )


def remove_abandoned(to: Url) -> None:
    """Removes the unfinished versions that killed pushes left."""
    claims = objects.find(to / _CLAIMS_FOLDER).items()
    old = [to / name for name, claim in claims if time.time() - claim.modified > ABANDONED_SECONDS]
    discard(version for version in set(old) & set(_numbered(to)) if _is_unfinished(version))


def _numbered(folder: Url) -> list[Url]:
    names = filter(VERSION_NAME.fullmatch, objects.children(folder))
    return [folder / name for name in sorted(names, key=int, reverse=True)]


def _is_unfinished(version: Url) -> bool:
    claim = version.parent / _CLAIMS_FOLDER / version.name
    return not is_file(version / _LIST_FILE) and is_file(claim)


def checked_listing(place: Location) -> dict[str, Any] | None:
    """A version's list of files, after checking them. None for a folder that we did not push."""
    version = fetched(place) if isinstance(place, Url) else place
    if not (version / _LIST_FILE).exists():
        return None
    try:
        listed = json.loads((version / _LIST_FILE).read_text())
        is_later, digests = listed["version"] > PUSHED_VERSION, folder_digests(version)
        altered = [file for file, digest in listed["files"].items() if digests.get(file) != digest]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        is_later, altered = False, [_LIST_FILE]
    if is_later:
        raise InputError(f"A later release pushed {address(version)}. Upgrade fullcount.")
    if altered:
        raise InputError(
            f"{address(version / altered[0])} is missing or damaged. Push the model again."
        )
    return listed


def _sync(folder: Path) -> None:
    """Without this, a power cut could leave a version that has its name but not its content."""
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        with suppress(OSError):  # Some file systems cannot sync a folder.
            os.fsync(descriptor)
        os.close(descriptor)


def _published(staging: Path, to: Path) -> Path:
    """Renames to the next free number. The rename fails if another push has taken it."""
    number = max(version_numbers(to), default=0)
    while True:
        number += 1
        try:
            return staging.rename(to / str(number))
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
                raise


def _uploaded(staging: Path, to: Url) -> Url:
    """Uploads as the next free number. Creating its claim fails if another push has taken it."""
    taken = [*_numbered(to), *_numbered(to / _CLAIMS_FOLDER)]
    number = max((int(version.name) for version in taken), default=0) + 1
    while not create(to / _CLAIMS_FOLDER / str(number), uuid.uuid4().hex.encode()):
        number += 1
    version = to / str(number)

    def upload(path: Path) -> None:
        objects.upload(path, version / path.relative_to(staging))

    last = [staging / SAVED_MODEL_FILE, staging / _LIST_FILE]
    others = [path for path in staging.rglob("*") if path.is_file() and path not in last]
    concurrently(upload, others, objects.TRANSFERS_AT_ONCE)
    confirm_leases()
    for path in filter(Path.exists, last):
        upload(path)
    return version
