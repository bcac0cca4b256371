"""One schema for files that do not all have the same columns and types."""

import logging
from collections import Counter
from collections.abc import Mapping

import pyarrow as pa

from fullcount.errors import listing, quote
from fullcount.formats.columns import is_bytes, is_text, unify, value_type

log = logging.getLogger(__name__)


def common_schema(by_file: Mapping[str, pa.Schema]) -> pa.Schema:
    """Unifies the files' schemas, and says where they differ in a way that shows in the result."""
    common = unify(by_file.values())
    differing = {path: schema for path, schema in by_file.items() if schema != common}
    texts = {field.name for field in common if _is_textual(field.type)}
    lacking: Counter[str] = Counter()
    for path, schema in differing.items():
        lacking.update(set(common.names) - set(schema.names))
        for field in schema:
            kind = value_type(field.type)
            if field.name in texts and not _is_textual(kind) and not pa.types.is_null(kind):
                texts.remove(field.name)
                log.warning(
                    f"Column {quote(field.name)} is {kind} in {path} but not in every file, "
                    "so it is read as text."
                )
    if lacking:
        log.warning(
            f"Columns that some files lack, and are missing there: {listing(sorted(lacking))}."
        )
    return common


def _is_textual(kind: pa.DataType) -> bool:
    return is_text(value_type(kind)) or is_bytes(value_type(kind))
