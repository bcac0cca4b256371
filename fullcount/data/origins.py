"""Traces Examples back to the user's files, which is where a bad value can be corrected."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fullcount.data.manifest import read_manifest
from fullcount.errors import InputError, file_range
from fullcount.storage.layout import split_of


@contextmanager
def naming_origins(artifacts: Iterable[str]) -> Iterator[None]:
    """An InputError that is placed in these artifacts' data files names their input instead."""
    try:
        yield
    except InputError as error:
        for uri in artifacts:
            data_file = rf"{re.escape(uri)}/[^/]+/[\w.-]+"
            place = re.search(rf"{data_file}( to {data_file})?(?=: )", message := str(error))
            if place and (files := _input_files(Path(uri))):
                error.args = (message.replace(place[0], file_range(files[0], files[-1])),)
        raise


def _input_files(artifact: Path) -> list[str]:
    """Through any artifacts between. There are none for one that a stock component wrote."""
    manifest = read_manifest(artifact)
    sources = list(manifest.ledger.files) if manifest else []
    if sources and split_of(folder := Path(sources[0]).parent):
        return _input_files(folder.parent) or sources
    return sources
