"""Local paths and object stores: atomic writes, locks, digests and the output's layout."""
