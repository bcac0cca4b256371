"""TFDV's statistics from mergeable summaries of Arrow columns."""
