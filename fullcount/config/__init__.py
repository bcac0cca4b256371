"""A pipeline's YAML file and its checks. Nothing heavy is imported, so mistakes show at once."""
