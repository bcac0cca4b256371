"""One plain function for each step. Each is imported only when it has to run."""
