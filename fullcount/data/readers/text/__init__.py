"""Delimited text: its dialect, its cells, and the types they add up to."""
