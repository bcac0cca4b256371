"""The sizes that keep memory bounded whatever a file holds."""

# Inputs beyond these are refused. Each is far above real tables.
MAX_RECORD_BYTES = 64 * 2**20
MAX_COLUMNS = 20_000
MAX_NESTING = 32

# Bytes parsed at a time: about 30,000 rows of 40 columns, so per-batch overhead is negligible.
CHUNK_BYTES = 8 * 2**20
# Rows times columns in one batch. Matters for sparse data, where absent cells take no input bytes.
BATCH_CELLS = 4_000_000

RECORD_TOO_LARGE = f"the record is over the limit of {MAX_RECORD_BYTES >> 20} MiB"
TOO_MANY_COLUMNS = f"there are more columns than the limit of {MAX_COLUMNS:,}"
TOO_DEEP = f"values are nested deeper than the limit of {MAX_NESTING} levels"
