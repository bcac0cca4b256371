"""Types the values of `key=value` folders."""

import re
from collections.abc import Sequence
from contextlib import suppress

import pyarrow as pa

from fullcount.data.column_formats import ColumnFormat
from fullcount.data.conversion import read_as
from fullcount.engine.kernels.columns import is_text
from fullcount.errors import InputError

# Two digits may be padded, as months and hours are. More leading zeros make a code.
_TYPES = {
    r"-?(\d\d|[1-9]\d*|0)": ColumnFormat("int"),
    r"-?([1-9]\d{0,14}|0)(\.\d+(E-?\d+|e[-+]\d+)?)?": ColumnFormat("float"),
    r"true|false|True|False": ColumnFormat("bool"),
    r"\d{4}-\d\d-\d\d": ColumnFormat("date"),
    r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d+)?": ColumnFormat("time", "us"),
    r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d+)?(Z|[-+][\d:]+)": ColumnFormat("time", "us", True),
}


def are_versions(values: pa.Array) -> bool:
    """Whether some folders, such as 3.1 and 3.10, would be the same number."""
    texts = values.drop_null().unique().to_pylist() if is_text(values.type) else ()
    fractions = [text for text in texts if re.fullmatch(r"\d+\.\d+", text)]
    return len(set(map(float, fractions))) < len(fractions)


def typed(values: Sequence[str | None], key: str) -> pa.Array:
    """Folders' values in the narrowest type that holds them all."""
    text = pa.array(values, pa.string())
    # DuckDB writes a missing value as NULL, which only beside other words can be a word.
    distinct = {str(value) for value in values if value not in (None, "NULL")}
    for pattern, column_format in _TYPES.items() if distinct and not are_versions(text) else ():
        if all(re.fullmatch(pattern, value) for value in distinct):
            with suppress(InputError):  # Such as a number beyond 64 bits.
                return read_as(text, column_format, key)
    return text
