"""Checks files that we published against the manifest that lists them."""

import os
from collections.abc import Mapping
from pathlib import Path

from fullcount.engine import OutputFile, read_manifest
from fullcount.engine.storage import StrPath
from fullcount.errors import LedgerError
from fullcount.formats.remote import is_remote
from fullcount.formats.streams import file_crc32

_REMEDY = "Rerun the step that wrote it."


def check_file(path: str, recorded: OutputFile, remedy: str = _REMEDY) -> None:
    if not os.path.isfile(path):
        fault = "is missing"
    elif (size := os.path.getsize(path)) != recorded.size:
        fault = f"has {size:,} bytes where {recorded.size:,} were written"
    elif file_crc32(path) != recorded.crc32:
        fault = "was altered after it was written"
    else:
        return
    raise LedgerError(f"{path} ({recorded.rows:,} rows) {fault}. {remedy}")


def listed_files(folder: StrPath) -> dict[str, int] | None:
    """The rows of each file, all checked, if `folder` is one of our artifacts or a split of one."""
    if is_remote(folder):
        return None
    folder = Path(folder).absolute()
    artifact = folder.parent if folder.name.startswith("Split-") else folder
    manifest = read_manifest(artifact)
    if manifest is None or "splits" not in manifest.details:
        return None
    listed = {artifact / file.path: file for file in manifest.files}
    listed = {path: file for path, file in listed.items() if path.is_relative_to(folder)}
    for path in artifact.glob("Split-*/[!._]*"):
        if path.is_relative_to(folder) and path not in listed:
            raise LedgerError(f"{path} is not in the artifact's manifest. Remove it, or rerun.")
    for path, file in listed.items():
        check_file(str(path), file)
    return {str(path): file.rows for path, file in listed.items()}


def check_rows(found: Mapping[str, int], listed: Mapping[str, int]) -> None:
    for path, rows in found.items():
        if rows != listed.get(path, rows):
            raise LedgerError(
                f"{path} holds {rows:,} rows but its manifest says {listed[path]:,}. {_REMEDY}"
            )
