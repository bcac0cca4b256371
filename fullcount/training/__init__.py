"""Training: gradient-boosted trees within a memory budget, a user's run_fn, and prediction."""
