"""Which columns the trees see, and how a batch becomes XGBoost's float32 matrix."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.artifacts.protos import is_in_use
from fullcount.errors import InputError, listing, notify, quote, require_known
from fullcount.features.values import is_number, numbers_of
from fullcount.kernels.buffers import scratch, view
from fullcount.kernels.columns import named_columns, value_type
from fullcount.kernels.compiler import kernel
from fullcount.readers.readings import UNNAMED_INDEX
from fullcount.training.options import TreeOptions

# XGBoost refuses infinities, and doubles the largest value to close the last bin.
_LARGEST = np.float32(1e38)
_PLAIN = {pa.int64(): np.int64, pa.float32(): np.float32}


@dataclass(frozen=True)
class Feature:
    """A column of `width` numbers a row.

    With `categories`, values are indices below it. Missing and unseen ones share the index
    `categories`, not NaN: without NaN XGBoost stores 2 bytes a cell instead of 5, and trains
    about twice as fast.
    """

    name: str
    width: int = 1
    categories: int | None = None


@dataclass(frozen=True)
class FeatureSet:
    """The features, in the order of the matrix's columns."""

    features: Sequence[Feature]

    @property
    def width(self) -> int:
        return sum(feature.width for feature in self.features)

    @property
    def columns(self) -> list[str]:
        return [feature.name for feature in self.features]

    @property
    def names(self) -> list[str]:
        """A name for each column of the matrix."""
        return [
            feature.name if feature.width == 1 else f"{feature.name}.{position}"
            for feature in self.features
            for position in range(feature.width)
        ]

    @property
    def xgboost_names(self) -> list[str]:
        """`names` without the characters XGBoost refuses, and numbered if that makes two alike."""
        names = [re.sub(r"[\[\]<\x00-\x1f]", "_", name) for name in self.names]
        if len(set(names)) < len(names):
            return [f"{position}:{name}" for position, name in enumerate(names)]
        return names

    @property
    def xgboost_types(self) -> list[str]:
        return [
            "q" if feature.categories is None else "c"
            for feature in self.features
            for _ in range(feature.width)
        ]

    def matrix(self, batch: pa.RecordBatch) -> np.ndarray:
        rows, columns = batch.num_rows, named_columns(batch)
        by_column, start = scratch((self.width, rows), np.float32), 0
        for feature in self.features:
            values = columns.get(feature.name)
            if (
                values is None
                or feature.width > 1
                or values.null_count
                or values.type not in _PLAIN
            ):
                numbers = numbers_of(batch, feature.name, pa.float32(), feature.width)
            else:
                numbers = view(values.buffers()[1], _PLAIN[values.type])[values.offset :][:rows]
            target = by_column[start : (start := start + feature.width)]
            _fill(view(numbers, numbers.dtype), feature.categories or 0, target)
        matrix = scratch((rows, self.width), np.float32)
        _transpose(by_column, matrix)
        return matrix


@kernel
def _fill(numbers: np.ndarray, categories: int, target: np.ndarray) -> None:
    """`numbers` go row by row, and `target` has a line for each place in a row."""
    width = len(target)
    for place in range(width):
        line = target[place]
        for row in range(len(line)):
            number = np.float32(numbers[row] if width == 1 else numbers[row * width + place])
            if categories:
                line[row] = number if (number >= 0) & (number < categories) else categories
            else:
                line[row] = (
                    _LARGEST if number > _LARGEST else -_LARGEST if number < -_LARGEST else number
                )


@kernel
def _transpose(lines: np.ndarray, matrix: np.ndarray) -> None:
    for tile in range(0, len(matrix), 64):  # Both sides then stay in the processor's cache.
        rows = matrix[tile : tile + 64]
        for column in range(len(lines)):
            line = lines[column, tile : tile + 64]
            for row in range(len(rows)):
                rows[row, column] = line[row]


def choose_features(
    schema: schema_pb2.Schema | None,
    stored: pa.Schema | None,
    options: TreeOptions,
    unused: Sequence[str] = (),
) -> FeatureSet:
    """Every column but the label, the weight and those excluded, in order of name.

    Args:
        schema: Gives shapes and says which integers are categories.
        stored: The files' own schema, which TFRecord lacks.
        unused: Further columns to leave out.
    """
    if schema is not None:
        found = {f.name: _from_schema(f, options) for f in schema.feature if is_in_use(f)}
        held = found if stored is None else set(stored.names)
        if absent := [name for name in found if name not in held]:
            raise InputError(
                f"The examples lack {listing(absent)}, which the schema lists. With a "
                "transform_graph, give the Trainer that Transform's `transformed_examples`."
            )
    elif stored is not None:
        found = {field.name: _from_field(field) for field in stored}
    else:
        raise InputError(
            "TFRecord files do not list their columns. Give the Trainer `schema` or "
            "`transform_graph`."
        )
    named = [("label", options.label), ("weight", options.weight)]
    for key, name in named + [("exclude", name) for name in options.exclude]:
        if name is not None and not UNNAMED_INDEX.fullmatch(name):
            require_known(name, found, f"Trainer {key}: the examples have no column {{}}")
    names = sorted(found.keys() - {options.label, options.weight, *options.exclude, *unused})
    if options.weight:
        notify(f"{quote(options.weight)} weighs the rows, and so is not a feature.")
    if unusable := [name for name in names if found[name] is None]:
        raise InputError(
            f"Trees need numbers, which {listing(unusable)} do not hold. Index text with "
            "tft.compute_and_apply_vocabulary in Transform, or list these under `exclude`."
        )
    if not names:
        raise InputError(f"No column is left to predict {quote(options.label)} from.")
    return FeatureSet(tuple(feature for name in names if (feature := found[name])))


def outputs_named(names: Sequence[str], sources: Mapping[str, Sequence[str]]) -> list[str]:
    """A raw column's name stands for all that a plan made of it."""
    return [
        output
        for name in names
        for output in [own for own, read in sources.items() if name in read] or [name]
    ]


def _from_schema(feature: schema_pb2.Feature, options: TreeOptions) -> Feature | None:
    if feature.type not in (schema_pb2.INT, schema_pb2.FLOAT):
        return None
    width = math.prod(dimension.size for dimension in feature.shape.dim)
    domain = feature.int_domain
    is_index = domain.is_categorical and domain.HasField("max") and domain.min >= -1
    if is_index and 0 <= domain.max < options.max_categories:
        return Feature(feature.name, width, domain.max + 1)
    return Feature(feature.name, width)


def _from_field(field: pa.Field) -> Feature | None:
    if not is_number(value_type(field.type)):
        return None
    return Feature(field.name, getattr(field.type, "list_size", 1))
