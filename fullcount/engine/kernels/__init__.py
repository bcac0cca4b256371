"""Numba primitives over Arrow columns."""
