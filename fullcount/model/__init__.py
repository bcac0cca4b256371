"""Gradient-boosted trees: training them, storing them, and scoring rows."""
