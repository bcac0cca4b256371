"""Checks files that we published against the manifest that lists them."""

import os
from pathlib import Path

from fullcount.artifacts.layout import data_files, split_of
from fullcount.artifacts.manifest import CRC_PREFIX, read_manifest
from fullcount.engine import OutputFile
from fullcount.errors import LedgerError
from fullcount.storage.digests import file_crc32, file_digest
from fullcount.storage.paths import StrPath, is_remote

_REMEDY = "Rerun the step that wrote it."


def check_size(path: str, recorded: OutputFile, remedy: str = _REMEDY) -> None:
    if not os.path.isfile(path):
        raise _fault(path, recorded, "is missing", remedy)
    if (size := os.path.getsize(path)) != recorded.size:
        fault = f"has {size:,} bytes where {recorded.size:,} were written"
        raise _fault(path, recorded, fault, remedy)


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
    for path in data_files(artifact):
        if path.is_relative_to(folder) and path not in paths:
            raise LedgerError(f"{path} is not in the artifact's manifest. Remove it, or rerun.")
    listed = {str(path): file for path, file in paths.items() if path.is_relative_to(folder)}
    for name, file in listed.items():
        check_size(name, file)
        is_crc = file.digest.startswith(CRC_PREFIX)
        if (f"{CRC_PREFIX}{file_crc32(name)}" if is_crc else file_digest(name)) != file.digest:
            raise _fault(name, file, "was altered after it was written", _REMEDY)
    return {name: file.rows for name, file in listed.items()}


def _fault(path: str, recorded: OutputFile, fault: str, remedy: str) -> LedgerError:
    return LedgerError(f"{path} ({recorded.rows:,} rows) {fault}. {remedy}")
