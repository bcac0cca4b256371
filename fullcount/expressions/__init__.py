"""The SQL of `input.derive` and `input.where`, which DuckDB evaluates row by row."""
