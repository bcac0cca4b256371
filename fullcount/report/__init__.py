"""Self-contained HTML pages for a run and for statistics."""

from fullcount.report.page import (
    write_backtest_report,
    write_evaluation_report,
    write_run_report,
    write_statistics_report,
)

__all__ = [
    "write_backtest_report",
    "write_evaluation_report",
    "write_run_report",
    "write_statistics_report",
]
