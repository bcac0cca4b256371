"""TFDV's statistics from mergeable summaries of Arrow columns."""

from fullcount.statistics.compute import Statistics, compute_split_statistics, compute_statistics

__all__ = ["Statistics", "compute_split_statistics", "compute_statistics"]
