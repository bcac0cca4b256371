"""Deciding by content whether a step has to run."""
