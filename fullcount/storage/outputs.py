"""Result files that a user names. One replaces only a file of its own kind.

A slip such as `--html *.csv` would otherwise destroy the first of the files.
"""

import io
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

from fullcount.errors import InputError
from fullcount.storage.objects import look_up
from fullcount.storage.paths import Location, StrPath, Url, output_location
from fullcount.storage.remote import RemoteReader

SAVED_CONFIG_HEADER = "# Written by save_config. Remove this line to keep it from being replaced."
_HEAD_BYTES = 2**16
# Before and after a TFRecord's content.
_RECORD_HEADER, _RECORD_FOOTER = 12, 4


@dataclass(frozen=True)
class Kind:
    """A kind of result.

    Attributes:
        recognises: It is given an existing file, open for reading, and its size.
        suffixes: They say enough by themselves, since no data, config or module has them.
    """

    name: str
    recognises: Callable[[BinaryIO, int], bool]
    suffixes: tuple[str, ...] = ()


def _starting_with(pattern: bytes) -> Callable[[BinaryIO, int], bool]:
    return lambda file, _: re.match(pattern, file.read(_HEAD_BYTES)) is not None


def _is_statistics(file: BinaryIO, size: int) -> bool:
    """A list of one dataset's statistics: a field numbered 1 that fills the file."""
    field = re.match(rb"\n([\x80-\xff]{0,5}[\x00-\x7f])", file.read(8))
    digits = field[1] if field else b""
    length = sum((digit & 0x7F) << 7 * place for place, digit in enumerate(digits))
    return field is not None and field.end() + length == size


def _is_statistics_record(file: BinaryIO, size: int) -> bool:
    length = int.from_bytes(file.read(_RECORD_HEADER)[:8], "little")
    return _RECORD_HEADER + length + _RECORD_FOOTER == size


PAGE = Kind("a web page", _starting_with(rb"(?i)\s*<(!doctype )?html"), (".html", ".htm"))
STATISTICS = Kind("a statistics proto", _is_statistics, (".pb",))
STATISTICS_RECORD = Kind("a TFRecord of statistics", _is_statistics_record)
QUARANTINE = Kind("a quarantine file", _starting_with(rb'\{"version": \d+, "file": .*"cause": '))
AIRFLOW_DAG = Kind("a compiled DAG", _starting_with(rb'"""An Airflow DAG written by `fullcount'))
SAVED_CONFIG = Kind("a config from `save_config`", _starting_with(SAVED_CONFIG_HEADER.encode()))
KUBEFLOW_SPEC = Kind("a compiled pipeline", _starting_with(rb"(?s)pipelineInfo:.*: fullcount-"))


def output_file(path: StrPath, kind: Kind) -> Location:
    """Checks where a user asks us to write. Call it before the work, which may be long."""
    location = output_location(path)
    if isinstance(location, Url):
        if (stored := look_up(location)) is None:
            return location
        raw: io.RawIOBase = RemoteReader(stored)
    elif not location.exists():
        return location
    elif location.is_file():
        raw = io.FileIO(location)
    else:
        raise InputError(f"{location} is a folder or a device. Name a file to write.")
    with io.BufferedReader(raw) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if size and not (location.name.endswith(kind.suffixes) or kind.recognises(file, size)):
            raise InputError(
                f"{location} exists and is not {kind.name}, so it is not replaced. Name another "
                "file, or remove this one."
            )
    return location
