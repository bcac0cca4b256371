"""Training from Python: `fit` for data frames, and `run` for configs."""
