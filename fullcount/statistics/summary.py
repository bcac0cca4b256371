"""A mergeable summary of one column over some rows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.data.feature_types import BYTES, FLOAT, feature_parts, feature_type
from fullcount.data.readers.schemas import one_type
from fullcount.engine.kernels.buffers import validity
from fullcount.engine.kernels.columns import (
    cast,
    count_true,
    is_bytes,
    is_list,
    is_text,
    is_utf8,
    is_whole_decimal,
)
from fullcount.engine.kernels.selection import without_nulls
from fullcount.statistics.distribution import Distribution
from fullcount.statistics.frequencies import Frequencies

_TABLES = ("valency", "numbers", "frequencies", "sizes")


@dataclass(frozen=True)
class Summary:
    """One column.

    Attributes:
        kind: INT, FLOAT or STRING; None if no row gave it a type.
        valency: How many values each row that is not missing holds.
        numbers: The values, if they are quantities.
        frequencies, sizes: The values and their lengths in bytes, if they are text or categories.
        weighted: The same with each row counted by its weight.
    """

    kind: str | None
    valency: Distribution
    numbers: Distribution | None = None
    frequencies: Frequencies | None = None
    sizes: Distribution | None = None
    invalid_utf8: int = 0
    weighted: "Summary | None" = None

    @property
    def nbytes(self) -> int:
        tables = (getattr(self, name) for name in (*_TABLES, "weighted"))
        return sum(table.nbytes for table in tables if table is not None)

    def compact(self, nbytes: int) -> "Summary":
        tables = {name: getattr(self, name) for name in ("numbers", "frequencies", "weighted")}
        return replace(self, **{n: t.compact(nbytes) for n, t in tables.items() if t is not None})


def summarize(
    name: str,
    chunks: Sequence[pa.Array],
    *,
    categorical: bool = False,
    image: bool = False,
    weights: Sequence[np.ndarray] | None = None,
) -> Summary:
    """Summarises a column given in chunks, with one array of row weights for each if weighted."""
    kind = one_type(name, (kind_of(chunk.type) for chunk in chunks))
    parts = [_parts(chunk, keep_nulls=kind == BYTES.kind and weights is None) for chunk in chunks]
    values = [
        _comparable(chunk_values, kind)
        for _, chunk_values in parts
        if len(chunk_values) > chunk_values.null_count
    ]
    summary = Summary(kind, _valency(chunks, [lengths for lengths, _ in parts]))
    summary = _with_values(summary, values, None, categorical, image)
    if weights is None:
        return summary
    lengths = [
        validity(c).astype(int) if n is None else n for c, (n, _) in zip(chunks, parts, strict=True)
    ]
    per_row, per_list = np.concatenate(weights), np.concatenate(lengths)
    present = np.concatenate([validity(chunk) for chunk in chunks])
    weighted = Summary(kind, Distribution.of(per_list[present], per_row[present]))
    per_value = [np.repeat(w, n) for w, n in zip(weights, lengths, strict=True) if n.any()]
    weighted = _with_values(weighted, values, per_value, categorical, image)
    return replace(summary, weighted=weighted)


def merge_summaries(name: str, parts: Sequence[Summary]) -> Summary:
    if len(parts) == 1:
        return parts[0]
    merged: dict[str, Any] = {}
    for field in _TABLES:
        tables = [table for part in parts if (table := getattr(part, field)) is not None]
        merged[field] = type(tables[0]).merge(tables) if tables else None
    weighted = [part.weighted for part in parts if part.weighted]
    return Summary(
        one_type(name, (part.kind for part in parts)),
        **merged,
        invalid_utf8=sum(part.invalid_utf8 for part in parts),
        weighted=merge_summaries(name, weighted) if weighted else None,
    )


def _parts(chunk: pa.Array, keep_nulls: bool) -> tuple[np.ndarray | None, pa.Array]:
    """The values, and for a list column how many each row holds."""
    if is_list(chunk.type):
        return feature_parts(chunk)
    return None, chunk if keep_nulls else without_nulls(chunk)


def _valency(chunks: Sequence[pa.Array], lengths: Sequence[np.ndarray | None]) -> Distribution:
    """How many values the rows hold. `lengths` is None for a flat chunk."""
    lists = [row_lengths for row_lengths in lengths if row_lengths is not None]
    counts = np.bincount(np.concatenate(lists), minlength=2) if lists else np.zeros(2, np.int64)
    for chunk, row_lengths in zip(chunks, lengths, strict=True):
        if row_lengths is None:
            counts[1] += len(chunk) - chunk.null_count
        else:
            counts[0] -= chunk.null_count
    return Distribution.of_counts(counts)


def _comparable(values: pa.Array, kind: str | None) -> pa.Array:
    """Numbers as floats or 64-bit integers, and everything else as text or bytes."""
    if kind == BYTES.kind:
        return values if is_text(values.type) else cast(values, pa.large_binary())
    if kind == FLOAT.kind:
        return values if values.type == pa.float32() else cast(values, pa.float64())
    if is_whole_decimal(values.type):
        with suppress(pa.ArrowInvalid):
            return cast(values, pa.int64())
        return cast(values, pa.float64())  # Beyond 64 bits.
    return values if values.type == pa.uint64() else cast(values, pa.int64())


def _with_values(
    summary: Summary,
    values: Sequence[pa.Array],
    weights: Sequence[np.ndarray] | None,
    categorical: bool,
    image: bool,
) -> Summary:
    if not values:
        return summary
    if summary.kind != BYTES.kind and not categorical:
        numbers = np.concatenate([chunk.to_numpy() for chunk in values])
        per_value = None if weights is None else np.concatenate(weights)
        return replace(summary, numbers=Distribution.of(numbers, per_value))
    if image:
        lengths = pc.binary_length(pa.chunked_array(values)).drop_null()
        return replace(summary, sizes=Distribution.of(lengths.to_numpy()))
    frequencies = Frequencies.of(values, weights)
    counts = np.bincount(frequencies.lengths(), frequencies.weights)
    sizes = Distribution.of_counts(counts.astype(np.int64))
    has_bytes = any(is_bytes(chunk.type) for chunk in values)
    invalid = _count_invalid_utf8(values, frequencies.values) if has_bytes else 0
    return replace(summary, frequencies=frequencies, sizes=sizes, invalid_utf8=invalid)


def _count_invalid_utf8(values: Sequence[pa.Array], distinct: pa.Array) -> int:
    try:
        distinct.cast(pa.large_string())
    except pa.ArrowInvalid:
        matches = (is_utf8(chunk) for chunk in values if is_bytes(chunk.type))
        return sum(count_true(pc.invert(valid)) for valid in matches)
    return 0


def kind_of(column_type: pa.DataType) -> str | None:
    return getattr(feature_type(column_type), "kind", None)
