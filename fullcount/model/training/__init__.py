"""Trains trees within a memory budget."""
