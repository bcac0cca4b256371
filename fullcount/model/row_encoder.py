"""Encodes columns of Python values, without Arrow's fixed cost for each column.

Numbers go through NumPy as one block. Any other value goes through the plan the first time that it
is seen, and the result is cached.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import ColumnFormats
from fullcount.data.conversion import single_values
from fullcount.engine.kernels.columns import (
    MAX_EXACT_FLOAT,
    as_floats,
    has_any_value,
    make_batch,
)
from fullcount.features.encodings import Category, Number
from fullcount.features.plan import Plan
from fullcount.model.frames import Columns, arrow_column
from fullcount.model.inputs import LARGEST, FeatureSet

# An encoded row has these flags for each input, after its features.
MISSING, UNSEEN, FLAGS = range(3)
_NUMBERS = {int, float, type(None)}
_CACHED_TYPES = {str, bool, *_NUMBERS}
_CACHE_BYTES, _ENTRY_BYTES, _LONGEST_KEY = 32 * 2**20, 400, 100
# Marks some rows of a batch, given their features.
_Marker = Callable[[pa.RecordBatch, np.ndarray], np.ndarray]


@dataclass
class _Group:
    """The features that depend on `columns` alone, with a cache of up to `capacity` rows.

    `encode` gives the values for `places` in an encoded row.
    """

    columns: Sequence[str]
    formats: ColumnFormats
    encode: Callable[[pa.RecordBatch], np.ndarray]
    places: np.ndarray
    capacity: int = 0
    cache: dict[Any, bytes] = field(default_factory=dict)

    def __call__(self, columns: Columns) -> np.ndarray:
        inputs = [columns[name] for name in self.columns]
        if not (self.capacity and _CACHED_TYPES.issuperset(map(type, chain(*inputs)))):
            return self._encoded(inputs)
        # With their types, since Python takes 1, 1.0 and True for one key.
        keys = list(zip(*inputs, *(map(type, values) for values in inputs), strict=True))
        cached: list[Any] = list(map(self.cache.get, keys))
        if None in cached:
            new = list({key: 0 for key, row in zip(keys, cached, strict=True) if row is None})
            rows = self._encoded(list(zip(*new, strict=True))[: len(inputs)])
            new_rows = dict(zip(new, (row.tobytes() for row in rows), strict=True))
            cached = [row or new_rows[key] for key, row in zip(keys, cached, strict=True)]
            self._add_to_cache(new_rows)
        return np.frombuffer(b"".join(cached), np.float32).reshape(len(keys), -1)

    def _encoded(self, inputs: Sequence[Sequence[Any]]) -> np.ndarray:
        pairs = zip(self.columns, inputs, strict=True)
        arrays = {name: arrow_column(values, self.formats[name], name) for name, values in pairs}
        return self.encode(make_batch(arrays, len(inputs[0]))).astype(np.float32, copy=False)

    def _add_to_cache(self, new_rows: Mapping[Any, bytes]) -> None:
        if len(self.cache) + len(new_rows) > self.capacity:
            self.cache = {}
        # What the text 1.234 means can depend on the other rows.
        floats = [at for at, name in enumerate(self.columns) if self.formats[name].type == "float"]
        for key, row in new_rows.items() if len(new_rows) <= self.capacity else ():
            values = key[: len(self.columns)]
            if any(isinstance(values[at], str) for at in floats):
                continue
            # NaN is not equal to itself, and so would never be found.
            if all(value == value and len(str(value)) <= _LONGEST_KEY for value in values):
                self.cache[key] = row


class RowEncoder:
    """Gives each row's features and flags. Threads may share one.

    `matrix` turns a batch into features, and is used if there is no plan.
    """

    def __init__(
        self,
        feature_set: FeatureSet,
        formats: ColumnFormats,
        plan: Plan | None,
        matrix: Callable[[pa.RecordBatch], np.ndarray],
    ) -> None:
        self._formats, self._width = formats, feature_set.width
        self._features = {feature.name: feature for feature in feature_set.features}
        starts = accumulate((feature.width for feature in feature_set.features), initial=0)
        self._starts = dict(zip(self._features, starts, strict=False))
        self._flags = {name: self._width + FLAGS * at for at, name in enumerate(formats)}
        numbers = (
            encoding
            for encoding in (plan.encodings if plan else ())
            if isinstance(encoding, Number)
        )
        self._numbers = list(filter(self._is_direct, numbers))
        self._number_columns = list(dict.fromkeys(number.column.name for number in self._numbers))
        self._block_rows = {name: at for at, name in enumerate(self._number_columns)}
        self._is_whole = np.array([formats[name].type == "int" for name in self._block_rows], bool)
        plain = [number for number in self._numbers if number.is_plain]
        self._plain_rows = np.array(
            [self._block_rows[number.column.name] for number in plain], np.intp
        )
        self._plain_places = np.array([self._starts[number.name] for number in plain], np.intp)
        self._number_flags = np.array(
            [self._flags[name] + MISSING for name in self._block_rows], np.intp
        )
        self._shaped = [number for number in self._numbers if not number.is_plain]
        if plan is None:
            self._groups = [self._group(list(formats), feature_set, matrix, {})]
        else:
            self._groups = self._groups_of(plan)

    def __call__(self, columns: Columns, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """The features, and the flags by row and input."""
        encoded = np.zeros((rows, self._width + FLAGS * len(self._flags)), np.float32)
        if rows and self._numbers:
            self._put_numbers(self._block(columns), encoded)
        for group in self._groups if rows else ():
            encoded[:, group.places] = group(columns)
        flags = encoded[:, self._width :].reshape(rows, len(self._flags), FLAGS)
        return np.ascontiguousarray(encoded[:, : self._width]), flags

    def _is_direct(self, encoding: Number) -> bool:
        column, column_format = encoding.column, self._formats.get(encoding.column.name)
        is_number = (
            column_format and column_format.type in ("int", "float") and column.type != "string"
        )
        # A number such as -999 may stand for missing.
        has_numeric_nulls = column_format and any(
            map(str.isdigit, "".join(column_format.nulls or ()))
        )
        return bool(is_number) and not (column.is_list or has_numeric_nulls)

    def _block(self, columns: Columns) -> np.ndarray:
        """The numeric inputs as doubles, by column and row."""
        inputs = [columns[name] for name in self._number_columns]
        if _NUMBERS.issuperset(map(type, chain(*inputs))):
            try:
                whole = (block := np.array(inputs, np.float64))[self._is_whole]
                if not ((np.floor(whole) < whole) | (np.abs(whole) > MAX_EXACT_FLOAT)).any():
                    return block
            except OverflowError:
                pass
        pairs = zip(self._number_columns, inputs, strict=True)
        arrays = ((name, arrow_column(values, self._formats[name], name)) for name, values in pairs)
        return np.array([as_floats(single_values(array, name)) for name, array in arrays])

    def _put_numbers(self, block: np.ndarray, encoded: np.ndarray) -> None:
        is_missing = np.isnan(block)
        encoded[:, self._number_flags] = is_missing.T
        bounded = np.maximum(np.minimum(block[self._plain_rows], LARGEST), -LARGEST)
        encoded[:, self._plain_places] = bounded.T
        for number in self._shaped:
            block_row = self._block_rows[number.column.name]
            target = np.empty((1, len(encoded)), np.float32)
            numbers = np.where(
                is_missing[block_row],
                np.nan if number.fill is None else number.fill,
                block[block_row],
            )
            self._features[number.name].fill(number.encode(numbers), target)
            encoded[:, self._starts[number.name]] = target[0]

    def _groups_of(self, plan: Plan) -> list[_Group]:
        by_sources, direct = defaultdict(list), {number.name for number in self._numbers}
        for name, sources in plan.output_sources.items():
            if name in self._features and name not in direct:
                by_sources[tuple(plan.derivation.sources(sources))].append(name)
        groups = []
        for columns, names in by_sources.items():
            part, features = plan.only(names), FeatureSet([self._features[name] for name in names])
            # An expression of constants reads no column, and still needs the number of rows.
            read = columns or list(self._formats)[:1]
            group = self._group(
                read, features, partial(_matrix, part, features), _unseen_in(part, features)
            )
            group.capacity = (
                _CACHE_BYTES // len(by_sources) // (_ENTRY_BYTES + 4 * len(group.places))
            )
            groups.append(group)
        return groups

    def _group(
        self,
        columns: Sequence[str],
        features: FeatureSet,
        matrix: Callable[[pa.RecordBatch], np.ndarray],
        unseen: Mapping[str, _Marker],
    ) -> _Group:
        unseen = {name: unseen[name] for name in columns if name in unseen}

        def encode(batch: pa.RecordBatch) -> np.ndarray:
            encoded, missing = matrix(batch), [~has_any_value(batch, name) for name in columns]
            marks = (mark(batch, encoded) for mark in unseen.values())
            return np.column_stack([encoded, *missing, *marks])

        places = [
            self._starts[feature.name] + at
            for feature in features.features
            for at in range(feature.width)
        ]
        places += [self._flags[name] + MISSING for name in columns]
        places += [self._flags[name] + UNSEEN for name in unseen]
        return _Group(columns, self._formats, encode, np.array(places, np.intp))


def _matrix(plan: Plan, features: FeatureSet, batch: pa.RecordBatch) -> np.ndarray:
    return features.matrix(plan.apply(batch))


def _unseen_in(plan: Plan, features: FeatureSet) -> dict[str, _Marker]:
    """For each column of single values that has a vocabulary, marks those that are not in it."""
    markers: dict[str, _Marker] = {}
    categories = (e for e in plan.encodings if isinstance(e, Category) and not e.column.is_list)
    for encoding in (encoding for encoding in categories if encoding.indexing.file):
        # Where the feature shows it, the value need not be looked up again.
        if type(encoding) is Category and encoding.indexing.has_unseen_index:
            place = features.names.index(encoding.name)
            markers[encoding.column.name] = partial(_has_index, place, encoding.indexing.unseen)
        else:
            markers.setdefault(encoding.column.name, partial(_looks_up_unseen, encoding, plan))
    return markers


def _has_index(place: int, index: int, _: pa.RecordBatch, features: np.ndarray) -> np.ndarray:
    return features[:, place] == index


def _looks_up_unseen(encoding: Category, plan: Plan, batch: pa.RecordBatch, _: Any) -> np.ndarray:
    return encoding.unseen(batch, plan.vocabularies)
