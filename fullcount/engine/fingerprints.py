"""Digests of settings and readers, which are the same in every process."""

import dataclasses
import pickle
from collections.abc import Mapping, Set
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.engine.ledger import Unit
from fullcount.storage.digests import digest_of

# The metadata of a field that follows from the others, and so needs no fingerprint.
DERIVED = {"is_derived": True}
_PLAIN = (type(None), bool, int, float)


class Fingerprints:
    """A file counts by its entry in `digests`, and not by its name. A unit's key does not count."""

    def __init__(self, digests: Mapping[str, str]) -> None:
        self._digests = digests
        # Units share most of what they refer to. The objects are held so that their ids last.
        self._known: dict[int, tuple[Any, str]] = {}

    def __call__(self, value: Any) -> str:
        if id(value) not in self._known:
            self._known[id(value)] = value, digest_of(self._as_json(value))
        return self._known[id(value)][1]

    def _part(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, str):
            return self._digests.get(value, value)
        if isinstance(value, tuple | pa.DataType):
            return self._as_json(value)
        return [self(value)]

    def _as_json(self, value: Any) -> Any:
        if isinstance(value, (*_PLAIN, str)):
            return self._part(value)
        if isinstance(value, Mapping):
            return ["mapping", *([self._part(key), self._part(value[key])] for key in value)]
        if isinstance(value, list | tuple):
            return ["sequence", *map(self._part, value)]
        if isinstance(value, Set):
            return ["set", *sorted(map(self, value))]
        if dataclasses.is_dataclass(value):
            names = [f.name for f in dataclasses.fields(value) if f.metadata != DERIVED]
            if isinstance(value, Unit):
                names.remove("key")
            return [type(value).__name__, *(self._part(getattr(value, name)) for name in names)]
        if isinstance(value, pa.Schema):
            return ["schema", value.names, list(map(str, value.types))]
        if isinstance(value, np.ndarray | np.generic):
            return [str(value.dtype), value.shape, value.tobytes().hex()]
        if isinstance(value, bytes | pa.DataType | PurePath):
            return [repr(value)]
        # Equal values may have different pickles, which costs only a miss.
        return ["pickle", pickle.dumps(value).hex()]
