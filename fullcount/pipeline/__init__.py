"""A config and its steps: running them, reusing their results, and the record of each run."""
