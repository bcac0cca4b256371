"""TFDV's statistics, from mergeable summaries of Arrow columns, and its schemas and anomalies."""
