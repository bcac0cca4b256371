"""Grows XGBoost's trees from pages on disk, with a pass over all the rows for each level."""
