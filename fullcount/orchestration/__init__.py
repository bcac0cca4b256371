"""From a config file to a TFX pipeline, running it, and reading its history."""
