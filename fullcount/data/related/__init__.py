"""Related tables: lookups by key, history as of each row's moment, and labels from later events."""
