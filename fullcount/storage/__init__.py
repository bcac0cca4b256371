"""Paths and URLs, atomic writes, locks and the one digest."""
