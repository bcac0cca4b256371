"""Chooses the columns of the examples that become the trees' features."""

import math
from collections.abc import Mapping, Sequence

import pyarrow as pa
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.data.column_formats import UNNAMED_INDEX
from fullcount.engine.kernels.columns import value_type
from fullcount.errors import InputError, listing, notify, quote, require_known
from fullcount.features.columns import is_number
from fullcount.model.inputs import Feature, FeatureSet
from fullcount.model.options import TreeOptions
from fullcount.statistics.files import is_in_use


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
        columns = {f.name: _from_schema(f, options) for f in schema.feature if is_in_use(f)}
        present = columns if stored is None else set(stored.names)
        if absent := [name for name in columns if name not in present]:
            raise InputError(
                f"The examples lack {listing(absent)}, which the schema lists. With a "
                "transform_graph, give the Trainer that Transform's `transformed_examples`."
            )
    elif stored is not None:
        columns = {field.name: _from_field(field) for field in stored}
    else:
        raise InputError(
            "TFRecord files do not list their columns. Give the Trainer `schema` or "
            "`transform_graph`."
        )
    named = [("label", options.label), ("weight", options.weight)]
    for key, name in named + [("exclude", name) for name in options.exclude]:
        if name is not None and not UNNAMED_INDEX.fullmatch(name):
            require_known(name, columns, f"Trainer {key}: the examples have no column {{}}")
    names = sorted(columns.keys() - {options.label, options.weight, *options.exclude, *unused})
    if options.weight:
        notify(f"{quote(options.weight)} weighs the rows, and so is not a feature.")
    if unusable := [name for name in names if columns[name] is None]:
        raise InputError(
            f"Trees need numbers, which {listing(unusable)} do not hold. Index text with "
            "tft.compute_and_apply_vocabulary in Transform, or list these under `exclude`."
        )
    if not names:
        raise InputError(f"No column is left to predict {quote(options.label)} from.")
    return FeatureSet(tuple(feature for name in names if (feature := columns[name])))


def outputs_named(names: Sequence[str], sources: Mapping[str, Sequence[str]]) -> list[str]:
    """Replaces each raw column's name with those of the plan's outputs that read it."""
    return [
        output
        for name in names
        for output in [source for source, read in sources.items() if name in read] or [name]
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
