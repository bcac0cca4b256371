"""A config's graph of steps: running it, recording it in ML Metadata, and its history."""
