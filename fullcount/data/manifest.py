"""An artifact's manifest, which holds its ledger and lists its files, and checks against it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fullcount.engine import Ledger, OutputFile
from fullcount.errors import InputError, LedgerError
from fullcount.storage import objects
from fullcount.storage.digests import file_crc32, file_digest
from fullcount.storage.files import atomic_path
from fullcount.storage.layout import data_files, is_data_file, split_of
from fullcount.storage.locations import contents
from fullcount.storage.mirror import fetched, is_unfetched, url_of
from fullcount.storage.paths import StrPath, is_remote

# The underscore makes readers of the folder, ours and others', pass over it as a marker file.
MANIFEST_NAME = "_fullcount.json"
_MANIFEST_VERSION = 3
# Among the details, says that a later run with more input will have most of the same files.
SHARED_PARTS = "shared_parts"
# Starts the digest of a file in a version 1 manifest, which has CRC-32s.
_CRC_PREFIX = "crc32:"

_REMEDY = "Rerun the step that wrote it."


@dataclass(frozen=True)
class Manifest:
    """`files` are the artifact's data files, with paths relative to it."""

    ledger: Ledger
    files: Sequence[OutputFile]
    details: Mapping[str, Any]


def write_manifest(
    uri: StrPath,
    ledger: Ledger,
    details: Mapping[str, Any] | None = None,
    files: Sequence[OutputFile] = (),
) -> None:
    stored = {
        "version": _MANIFEST_VERSION,
        "ledger": ledger.to_dict(),
        "files": [asdict(file) for file in files],
        "details": details or {},
    }
    with atomic_path(Path(uri, MANIFEST_NAME)) as path:
        path.write_text(json.dumps(stored, indent=1) + "\n")


def read_manifest(uri: StrPath) -> Manifest | None:
    """The artifact's manifest, or None for an artifact that a stock component wrote."""
    path = Path(uri, MANIFEST_NAME)
    if not path.is_file():
        return None
    try:
        stored = json.loads(path.read_text())
        if stored["version"] <= _MANIFEST_VERSION:
            files = [_listed_file(**file) for file in stored["files"]]
            return Manifest(Ledger.from_dict(stored["ledger"]), files, stored["details"])
    except (KeyError, TypeError, ValueError) as error:
        raise LedgerError(f"{path} is damaged ({error}). Rerun the step that wrote it.") from None
    raise InputError(
        f"{path} has format version {stored['version']}; this release reads up to "
        f"{_MANIFEST_VERSION}. Upgrade fullcount."
    )


def _listed_file(crc32: int | None = None, **stored: Any) -> OutputFile:
    return OutputFile(**{"digest": f"{_CRC_PREFIX}{crc32}", **stored})


def check_size(path: str, size: int | None, recorded: OutputFile, remedy: str = _REMEDY) -> None:
    if size is None:
        raise _fault(path, recorded, "is missing", remedy)
    if size != recorded.size:
        fault = f"has {size:,} bytes where {recorded.size:,} were written"
        raise _fault(path, recorded, fault, remedy)


def data_sizes(uri: Path) -> dict[Path, int]:
    """The size of each data file in the splits, here or in the store that `uri` mirrors."""
    stored = objects.find_committed(url) if (url := url_of(uri)) else {}
    sizes = {uri / name: file.size for name, file in stored.items() if is_data_file(uri / name)}
    return sizes | {path: path.stat().st_size for path in data_files(uri) if path.exists()}


def listed_files(folder: StrPath) -> dict[str, int] | None:
    """The rows of each file, all checked, if `folder` is one of our artifacts or a split of one."""
    if is_remote(folder):
        return None
    folder = Path(folder).absolute()
    artifact = folder.parent if split_of(folder) else folder
    manifest = read_manifest(artifact)
    if manifest is None or "splits" not in manifest.details:
        return None
    paths = {artifact / file.path: file for file in manifest.files}
    for path in (sizes := data_sizes(artifact)):
        if path.is_relative_to(folder) and path not in paths:
            raise LedgerError(f"{path} is not in the artifact's manifest. Remove it, or rerun.")
    listed = {str(path): file for path, file in paths.items() if path.is_relative_to(folder)}
    stored = contents(artifact) if any(map(is_unfetched, listed)) else {}
    for name, file in listed.items():
        check_size(name, sizes.get(Path(name)), file)
        if file.digest.startswith(_CRC_PREFIX):
            digest = f"{_CRC_PREFIX}{file_crc32(fetched(name))}"
        else:
            digest = stored[file.path] if is_unfetched(name) else file_digest(name)
        if digest != file.digest:
            raise _fault(name, file, "was altered after it was written", _REMEDY)
    return {name: file.rows for name, file in listed.items()}


def _fault(path: str, recorded: OutputFile, fault: str, remedy: str) -> LedgerError:
    return LedgerError(f"{path} ({recorded.rows:,} rows) {fault}. {remedy}")
