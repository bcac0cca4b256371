"""A Delta table's live files, from its log. They are then read as any Parquet file is."""

import os
from typing import Any
from urllib.parse import unquote

from deltalake import DeltaTable

from fullcount.errors import InputError, listing
from fullcount.storage.paths import is_remote, local_path, scheme_of

# Features that leave a data file's own rows and names as they are, or that are checked below.
_HONOURED = {
    *("timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "typeWidening", "variantType"),
    *("typeWidening-preview", "variantType-preview", "columnMapping", "deletionVectors"),
}
_REWRITE = "Copy the rows to a table without it, or export them as Parquet."


def live_files(root: str) -> dict[str, dict[str, Any]]:
    """The files of the table's latest version, in order of name, with their partition values."""
    try:
        is_plain = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http:") and is_remote(root)
        table = DeltaTable(root, storage_options={"allow_http": "true"} if is_plain else None)
        _refuse_unhonoured(table, root)
        actions = table.get_add_actions(flatten=True)
        keys = table.metadata().partition_columns
        paths = actions.column("path").to_pylist()
        values = {key: actions.column(f"partition.{key}").to_pylist() for key in keys}
    except InputError:
        raise
    except Exception as error:  # The library raises its own classes, OSError and plain Exception.
        cause = " ".join(str(error).split())[:240]
        raise InputError(
            f"{root}: the Delta log is damaged, or needs a feature that is not supported "
            f"({cause}). Export the rows as Parquet."
        ) from None
    live = {
        _place(root, path): {key: values[key][row] for key in keys}
        for row, path in enumerate(paths)
    }
    return dict(sorted(live.items()))


def _refuse_unhonoured(table: DeltaTable, root: str) -> None:
    features = set(table.protocol().reader_features or ())
    if lacking := sorted(features - _HONOURED):
        raise InputError(
            f"{root}: the Delta feature {listing(lacking)} is not supported. {_REWRITE}"
        )
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        raise InputError(f"{root}: the Delta feature 'columnMapping' is not supported. {_REWRITE}")
    if "deletionVectors" in features and any(batch.num_rows for batch in table.deletion_vectors()):
        raise InputError(
            f"{root}: the Delta feature 'deletionVectors' is not supported, and some rows are "
            "deleted by it. Run `REORG TABLE ... APPLY (PURGE)` first."
        )


def _place(root: str, path: str) -> str:
    """The log has URLs, most of them relative."""
    if is_remote(path):
        return unquote(path)
    return local_path(path) if scheme_of(path) else os.path.join(root, unquote(path))
