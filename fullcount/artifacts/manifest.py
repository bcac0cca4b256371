"""The file beside an artifact that holds its ledger and lists its data files."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fullcount.engine import Ledger, OutputFile
from fullcount.errors import InputError, LedgerError
from fullcount.storage.files import atomic_path
from fullcount.storage.paths import StrPath

# The underscore makes readers of the folder, ours and others', pass over it as a marker file.
MANIFEST_NAME = "_fullcount.json"
MANIFEST_VERSION = 2
# Starts the digest of a file in a version 1 manifest, which has CRC-32s.
CRC_PREFIX = "crc32:"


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
        "version": MANIFEST_VERSION,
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
        if stored["version"] <= MANIFEST_VERSION:
            files = [_listed_file(**file) for file in stored["files"]]
            return Manifest(Ledger.from_dict(stored["ledger"]), files, stored["details"])
    except (KeyError, TypeError, ValueError) as error:
        raise LedgerError(f"{path} is damaged ({error}). Rerun the step that wrote it.") from None
    raise InputError(
        f"{path} has format version {stored['version']}; this release reads up to "
        f"{MANIFEST_VERSION}. Upgrade fullcount."
    )


def _listed_file(crc32: int | None = None, **stored: Any) -> OutputFile:
    return OutputFile(**{"digest": f"{CRC_PREFIX}{crc32}", **stored})
