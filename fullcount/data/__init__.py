"""Users' tables: reading them, SQL on their rows, splits, examples and shards."""
