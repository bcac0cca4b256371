"""Which encodings a transform graph can do as the plan does. It sees int64, float32 and text."""

from collections.abc import Iterator, Sequence

from fullcount.errors import quote
from fullcount.features.columns import SPANS, Column
from fullcount.features.encodings import Bag, Category, Encoding, Number, Summary, Time


def inexpressible(encodings: Sequence[Encoding]) -> Iterator[str]:
    """A clause for each that it cannot."""
    for encoding in encodings:
        if fault := _fault(encoding, encoding.column):
            yield f"a transform graph cannot {fault} in {quote(encoding.column.name)}"


def graph_problems(encodings: Sequence[Encoding]) -> Iterator[str]:
    for clause in dict.fromkeys(inexpressible(encodings)):
        yield (
            f"transform.graph: {clause}. Give that column another encoding or a type under "
            "`input.types`, or do without the graph."
        )


def _fault(encoding: Encoding, column: Column) -> str | None:
    if isinstance(encoding, Time) and not _is_iso(column):
        return "read times that are not written as 2024-06-30 13:45:00"
    if isinstance(encoding, Number | Summary) and column.type == "string":
        return f"read the text as {'durations' if column.meaning in SPANS else 'numbers'}"
    if isinstance(encoding, Category | Bag) and column.type == "float":
        return "tell apart the fractions, which it rounds to float32,"
    return None


def _is_iso(column: Column) -> bool:
    reading, spelling = column.reading, str(column.reading.spelling)
    is_written_so = spelling.replace("%-", "%").startswith("%Y-%m-%d") and "%p" not in spelling
    return reading.type in ("date", "time") or (column.meaning != "string" and is_written_so)
