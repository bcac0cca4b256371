"""UUIDs, which Parquet and Arrow store as 16 bytes, and which everything else has as text."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from fullcount.engine.kernels.buffers import binary_array, binary_parts, validity
from fullcount.engine.kernels.columns import map_values

_BYTES, _LETTERS = 16, 36
_DIGIT_PLACES = np.delete(np.arange(_LETTERS), [8, 13, 18, 23])


def holds_uuids(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.uuid"


def uuids_as_text(batch: pa.RecordBatch, names: Collection[str]) -> pa.RecordBatch:
    """Spells the bytes in these columns as `str(uuid)` does."""
    return map_values(batch, names, _as_text)


def uuids_as_bytes(batch: pa.RecordBatch, names: Collection[str]) -> pa.RecordBatch:
    """Undoes `uuids_as_text`."""
    return map_values(batch, names, _as_bytes)


def _as_text(values: pa.Array) -> pa.Array:
    digits = np.frombuffer(_rows(values, _BYTES).tobytes().hex().encode(), np.uint8)
    letters = np.full((len(values), _LETTERS), ord("-"), np.uint8)
    letters[:, _DIGIT_PLACES] = digits.reshape(-1, 2 * _BYTES)
    return _array(letters, validity(values)).cast(pa.string())


def _as_bytes(text: pa.Array) -> pa.Array:
    packed = bytes.fromhex(_rows(text, _LETTERS)[:, _DIGIT_PLACES].tobytes().decode())
    rows = np.frombuffer(packed, np.uint8).reshape(-1, _BYTES)
    return _array(rows, validity(text)).cast(pa.binary())


def _rows(values: pa.Array, width: int) -> np.ndarray:
    offsets, data = binary_parts(values.fill_null("0" * width))
    return data[offsets[0] : offsets[-1]].reshape(-1, width)


def _array(rows: np.ndarray, is_valid: np.ndarray) -> pa.Array:
    offsets = np.arange(len(rows) + 1) * rows.shape[1]
    return binary_array(pa.large_binary(), offsets, rows.ravel(), is_valid)
