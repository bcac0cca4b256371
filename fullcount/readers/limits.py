"""The sizes that keep memory bounded whatever a file holds."""

# Inputs beyond these are refused. Each is far above real tables.
MAX_RECORD_BYTES = 64 * 2**20
MAX_COLUMNS = 20_000
MAX_NESTING = 32
# JSON with more columns must fill a share of its cells: 1% here, rising in step with the columns.
SPARSE_COLUMNS = 2_000
_RECORDS_PER_BUDGET = 128
_LONG_ROW_BYTES = 2**18

# Bytes parsed at a time: about 30,000 rows of 40 columns, so per-batch overhead is negligible.
CHUNK_BYTES = 8 * 2**20
# Rows times columns in one batch. Matters for sparse data, where absent cells take no input bytes.
BATCH_CELLS = 4_000_000

TOO_MANY_COLUMNS = f"there are more columns than the limit of {MAX_COLUMNS:,}"
TOO_DEEP = f"values are nested deeper than the limit of {MAX_NESTING} levels"


def record_limit(memory: int) -> int:
    """A record is held several times over, as text, as a column, and in tables of values."""
    return min(MAX_RECORD_BYTES, memory // _RECORDS_PER_BUDGET)


def weight(size: int, rows: int) -> int:
    """What rows count for against a size in memory. Long ones are copied whole at every stage."""
    return size * (4 if size > _LONG_ROW_BYTES * rows else 1)


def widening(columns: int) -> int:
    """A wide table's batches are this many times as large, since each column has a fixed cost."""
    return 2 if columns > 256 else 1


def record_too_large(limit: int) -> str:
    cause = "" if limit == MAX_RECORD_BYTES else f", which is 1/{_RECORDS_PER_BUDGET} of `memory`"
    return f"the record is over the limit of {limit / 2**20:.3g} MiB{cause}"
