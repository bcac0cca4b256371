"""Encodes columns of Python values, without Arrow's fixed cost for each column.

Numbers go through NumPy as one block. Any other value goes through the plan the first time that it
is seen, and what came out is remembered.

Runs each kernel that scoring Python's values can need, so that no request compiles one.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import ColumnFormat, ColumnFormats
from fullcount.data.conversion import read_as, single_values
from fullcount.engine.kernels.columns import (
    MAX_EXACT_FLOAT,
    as_floats,
    bucket_numbers,
    has_any_value,
    is_present,
    make_batch,
)
from fullcount.engine.kernels.farmhash import fingerprints
from fullcount.engine.kernels.hash_table import TextIndex
from fullcount.features.encodings import Category, Number
from fullcount.features.plan import Plan
from fullcount.model.frames import Columns, arrow_column
from fullcount.model.inputs import LARGEST, Feature, FeatureSet
from fullcount.model.tree_inference import Trees

# An encoded row has these flags for each input, after its features.
MISSING, UNSEEN, FLAGS = range(3)
_NUMBERS = {int, float, type(None)}
_REMEMBERED = {str, bool, *_NUMBERS}
_REMEMBERED_BYTES, _ENTRY_BYTES, _LONGEST_KEY = 32 * 2**20, 400, 100


@dataclass
class _Group:
    """The features that `columns` alone decide. `encode` gives what goes in a row's `places`."""

    columns: Sequence[str]
    formats: ColumnFormats
    encode: Callable[[pa.RecordBatch], np.ndarray]
    places: np.ndarray
    room: int = 0
    known: dict[Any, bytes] = field(default_factory=dict)

    def __call__(self, columns: Columns) -> np.ndarray:
        given = [columns[name] for name in self.columns]
        if not (self.room and _REMEMBERED.issuperset(map(type, chain(*given)))):
            return self._encoded(given)
        # With their types, since Python takes 1, 1.0 and True for one key.
        keys = list(zip(*given, *(map(type, own) for own in given), strict=True))
        found: list[Any] = list(map(self.known.get, keys))
        if None in found:
            new = list({key: 0 for key, own in zip(keys, found, strict=True) if own is None})
            rows = self._encoded(list(zip(*new, strict=True))[: len(given)])
            learned = dict(zip(new, (row.tobytes() for row in rows), strict=True))
            found = [own or learned[key] for key, own in zip(keys, found, strict=True)]
            self._remember(learned)
        return np.frombuffer(b"".join(found), np.float32).reshape(len(keys), -1)

    def _encoded(self, given: Sequence[Sequence[Any]]) -> np.ndarray:
        pairs = zip(self.columns, given, strict=True)
        arrays = {name: arrow_column(own, self.formats[name], name) for name, own in pairs}
        return self.encode(make_batch(arrays, len(given[0]))).astype(np.float32, copy=False)

    def _remember(self, learned: Mapping[Any, bytes]) -> None:
        if len(self.known) + len(learned) > self.room:
            self.known = {}
        for key, row in learned.items() if len(learned) <= self.room else ():
            values = key[: len(self.columns)]
            # NaN is not equal to itself, and so would never be found.
            if all(own == own and len(str(own)) <= _LONGEST_KEY for own in values):
                self.known[key] = row


class RowEncoder:
    """Gives each row's features and flags. Threads may share one.

    `matrix` is the model's own way from a batch to features, which serves if there is no plan.
    """

    def __init__(
        self,
        feature_set: FeatureSet,
        formats: ColumnFormats,
        plan: Plan | None,
        matrix: Callable[[pa.RecordBatch], np.ndarray],
    ) -> None:
        self._formats, self._width = formats, feature_set.width
        self._features = {own.name: own for own in feature_set.features}
        starts = accumulate((own.width for own in feature_set.features), initial=0)
        self._starts = dict(zip(self._features, starts, strict=False))
        self._flags = {name: self._width + FLAGS * at for at, name in enumerate(formats)}
        numbers = (own for own in (plan.encodings if plan else ()) if isinstance(own, Number))
        self._numbers = list(filter(self._is_direct, numbers))
        self._number_columns = list(dict.fromkeys(own.column.name for own in self._numbers))
        self._lines = {name: at for at, name in enumerate(self._number_columns)}
        self._is_whole = np.array([formats[name].type == "int" for name in self._lines], bool)
        plain = [own for own in self._numbers if own.is_plain]
        self._plain_lines = np.array([self._lines[own.column.name] for own in plain], np.intp)
        self._plain_places = np.array([self._starts[own.name] for own in plain], np.intp)
        self._number_flags = np.array(
            [self._flags[name] + MISSING for name in self._lines], np.intp
        )
        self._shaped = [own for own in self._numbers if not own.is_plain]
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
        has_marks = column_format and any(
            map(str.isdigit, "".join(column_format.nulls or ()))
        )  # As -999.
        return bool(is_number) and not (column.is_list or has_marks)

    def _block(self, columns: Columns) -> np.ndarray:
        """A line of doubles for each column of numbers."""
        given = [columns[name] for name in self._number_columns]
        if _NUMBERS.issuperset(map(type, chain(*given))):
            try:
                whole = (block := np.array(given, np.float64))[self._is_whole]
                if not ((np.floor(whole) < whole) | (np.abs(whole) > MAX_EXACT_FLOAT)).any():
                    return block
            except OverflowError:
                pass
        pairs = zip(self._number_columns, given, strict=True)
        arrays = ((name, arrow_column(own, self._formats[name], name)) for name, own in pairs)
        return np.array([as_floats(single_values(own, name)) for name, own in arrays])

    def _put_numbers(self, block: np.ndarray, encoded: np.ndarray) -> None:
        is_missing = np.isnan(block)
        encoded[:, self._number_flags] = is_missing.T
        bounded = np.maximum(np.minimum(block[self._plain_lines], LARGEST), -LARGEST)
        encoded[:, self._plain_places] = bounded.T
        for own in self._shaped:
            line, target = self._lines[own.column.name], np.empty((1, len(encoded)), np.float32)
            numbers = np.where(
                is_missing[line], np.nan if own.fill is None else own.fill, block[line]
            )
            self._features[own.name].fill(own.encode(numbers), target)
            encoded[:, self._starts[own.name]] = target[0]

    def _groups_of(self, plan: Plan) -> list[_Group]:
        members, direct = defaultdict(list), {own.name for own in self._numbers}
        for name, sources in plan.output_sources.items():
            if name in self._features and name not in direct:
                members[tuple(plan.derivation.sources(sources))].append(name)
        groups = []
        for columns, names in members.items():
            part, features = plan.only(names), FeatureSet([self._features[name] for name in names])
            # An expression of constants reads no column, and still needs the number of rows.
            read = columns or list(self._formats)[:1]
            group = self._group(read, features, partial(_matrix, part, features), _unseen_in(part))
            group.room = _REMEMBERED_BYTES // len(members) // (_ENTRY_BYTES + 4 * len(group.places))
            groups.append(group)
        return groups

    def _group(
        self,
        columns: Sequence[str],
        features: FeatureSet,
        matrix: Callable[[pa.RecordBatch], np.ndarray],
        unseen: Mapping[str, Callable[[pa.RecordBatch], np.ndarray]],
    ) -> _Group:
        unseen = {name: unseen[name] for name in columns if name in unseen}

        def encode(batch: pa.RecordBatch) -> np.ndarray:
            missing = [~has_any_value(batch, name) for name in columns]
            return np.column_stack([matrix(batch), *missing, *(f(batch) for f in unseen.values())])

        places = [
            self._starts[own.name] + at for own in features.features for at in range(own.width)
        ]
        places += [self._flags[name] + MISSING for name in columns]
        places += [self._flags[name] + UNSEEN for name in unseen]
        return _Group(columns, self._formats, encode, np.array(places, np.intp))


def _matrix(plan: Plan, features: FeatureSet, batch: pa.RecordBatch) -> np.ndarray:
    return features.matrix(plan.apply(batch))


def _unseen_in(plan: Plan) -> dict[str, Callable[[pa.RecordBatch], np.ndarray]]:
    """For each column of single values that has a vocabulary, marks those that are not in it."""

    def marker(own: Category) -> Callable[[pa.RecordBatch], np.ndarray]:
        def mark(batch: pa.RecordBatch) -> np.ndarray:
            tokens = own.tokens(batch)
            return (plan.vocabularies.indices(own.indexing, tokens) < 0) & is_present(tokens)

        return mark

    categories = (own for own in plan.encodings if isinstance(own, Category) and own.indexing.file)
    return {own.column.name: marker(own) for own in categories if not own.column.is_list}


_NO_TREES = b"""{"learner": {"objective": {"name": "reg:squarederror"},
"gradient_booster": {"model": {"trees": [], "tree_info": []}},
"learner_model_param": {"num_feature": "2", "num_class": "0", "base_score": "0"}}}"""


def warm_up_scoring() -> None:
    numbers = pa.array(range(9))
    words = numbers.cast(pa.string())
    TextIndex(words)(words)
    fingerprints(words)
    read_as(words, ColumnFormat("int"), "n")
    for column in numbers, numbers.cast(pa.float64()):
        bucket_numbers(as_floats(column), np.zeros(1, np.float32))
    batch = pa.record_batch([numbers, numbers.cast(pa.float32())], ["a", "b"])
    Trees(_NO_TREES)(FeatureSet([Feature("a"), Feature("b")]).matrix(batch))


if __name__ == "__main__":
    warm_up_scoring()
