"""A pinned schema, and what comparing statistics with it and with each other finds."""
