"""What `auto` makes of a column, and what a config without `features` does."""

import pyarrow as pa
import pyarrow.compute as pc

from fullcount.features.columns import SPANS, Column
from fullcount.features.spec import Choice
from fullcount.kernels.columns import cast

# Keeps a column of identifiers from filling memory with its lookup table.
MAX_TOKENS = 100_000
# Text is free text when it averages this many words, and this share of it is distinct.
_FEWEST_WORDS, _MOSTLY_DISTINCT = 3, 0.3
_JUDGED_VALUES = 10_000


def automatic(column: Column, sample: pa.RecordBatch) -> Choice:
    """`sample` needs the column only if `needs_sample` says so."""
    is_number = column.meaning in ("int", "float", *SPANS) or column.reading.type == "bool"
    if column.is_list and not (is_number and column.width):
        return Choice("list") if column.meaning not in ("date", "time") else Choice("ignore")
    if is_number:
        return Choice("number")
    if column.meaning in ("date", "time"):
        return Choice("time")
    if needs_sample(column) and _is_free_text(column.values(sample)[0]):
        return Choice("text")
    # A token that training saw once teaches nothing about new rows.
    return Choice("category", {"min_count": 2, "top": MAX_TOKENS})


def needs_sample(column: Column) -> bool:
    return column.meaning == "string" and not column.is_list


def as_in_release_1(column: Column) -> Choice:
    """Numbers as they are, and anything that TensorFlow sees as text by its vocabulary."""
    return Choice("category", {"top": MAX_TOKENS}) if column.type == "string" else Choice("number")


def _is_free_text(values: pa.Array) -> bool:
    try:
        text = cast(values.slice(0, _JUDGED_VALUES), pa.string()).drop_null()
    except pa.ArrowInvalid:
        return False
    if not len(text):
        return False
    words = pc.mean(pc.list_value_length(pc.utf8_split_whitespace(text))).as_py()
    return words >= _FEWEST_WORDS and len(text.unique()) >= _MOSTLY_DISTINCT * len(text)
