"""The one DuckDB database of a process. It is empty, and can reach no file or network."""

import functools
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import duckdb

from fullcount.errors import InputError

_SETTINGS: Any = {
    "threads": 1,  # A query then runs on its caller's thread alone.
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
}
_CAUSE_CHARACTERS = 240
_opening = threading.Lock()


@functools.cache
def _database() -> Any:
    database = duckdb.connect(config=_SETTINGS)
    # Both would otherwise follow the machine's locale.
    database.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'")
    return database


@contextmanager
def session(key: str, remedy: str = "") -> Iterator[Any]:
    """A connection for one thread. Its errors are put down to the setting `key`."""
    with _opening:
        connection = _database().cursor()
    try:
        with connection:
            yield connection
    except duckdb.Error as error:
        cause = re.sub(r"^[\w ]+ Error: ", "", str(error)).split("\n")[0][:_CAUSE_CHARACTERS]
        raise InputError(f"{key}: {cause.rstrip('. ')}. {remedy}".strip()) from None
