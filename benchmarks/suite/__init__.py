"""The parts of `python -m benchmarks`, and how their results are shown."""
