"""Evaluates a model: its metrics by slice, its baseline, and the gate."""
