"""A regular package, so that one of the same name on a library's path cannot hide it."""
