"""`init` and `check`: what a sample of the input says before any long work."""
