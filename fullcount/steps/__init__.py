"""One plain function for each step, and `execute`, which adds the cache and recovery."""
