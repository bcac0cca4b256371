"""The metrics that the server gives Prometheus. No label is a client's text."""

import json
from collections import Counter as Tally
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector

from fullcount.model.row_encoder import MISSING, UNSEEN
from fullcount.server.reloading import Follower

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_FLAGS = {MISSING: ("missing", "missing"), UNSEEN: ("unseen", "not in the vocabulary")}


class Metrics:
    """With `is_shared`, the counts are those of all workers, which keep them in mapped files."""

    def __init__(self, follower: Follower, is_shared: bool) -> None:
        own = CollectorRegistry()
        self._follower, self._counts = follower, MultiProcessCollector(None) if is_shared else own
        self._process = [] if is_shared else [ProcessCollector(registry=None)]
        common: Any = {"namespace": "fullcount", "registry": own}
        requests = Counter("requests", "Requests answered.", ["route", "status"], **common)
        seconds = Histogram("request_seconds", "Latency.", ["route"], buckets=_SECONDS, **common)
        # By the model's columns, since a column's share is of the rows that had it.
        rows = Counter("rows", "", ["columns"], **common)
        self._flags = Counter("flags", "", ["flag", "column"], **common)
        # `labels` takes longer than the counting.
        self._requests, self._seconds = lru_cache(requests.labels), lru_cache(seconds.labels)
        self._rows = lru_cache(lambda columns: rows.labels(json.dumps(columns)))

    def answered(self, route: str, status: int, seconds: float) -> None:
        self._requests(route, status).inc()
        self._seconds(route).observe(seconds)

    def scored(self, inputs: Mapping[str, str], rows: int, flags: np.ndarray) -> None:
        self._rows(columns := tuple(inputs)).inc(rows)
        for column, flag in zip(*flags.nonzero(), strict=True):
            self._flags.labels(_FLAGS[flag][0], columns[column]).inc(flags[column, flag])

    def collect(self) -> Iterator[Any]:
        served, counted = self._follower.served, {f.name: f for f in self._counts.collect()}
        by_columns, flagged = (
            _totals(counted.pop(f"fullcount_{name}", None)) for name in ("rows", "flags")
        )
        yield from counted.values()
        yield from (family for process in self._process for family in process.collect())
        model = GaugeMetricFamily("fullcount_model", "The one in use.", labels=["name", "version"])
        model.add_metric([served.name, served.version], 1)
        yield model
        if joiner := served.predictor.joiner:
            yield from _table_ages(joiner.loaded.tables)
        refused = self._follower.refused
        yield CounterMetricFamily(
            "fullcount_damaged_models", "Versions that did not load.", refused
        )
        yield CounterMetricFamily("fullcount_rows", "Rows scored.", by_columns.total())
        rows = Tally(dict.fromkeys(served.predictor.inputs, 0))
        for (columns,), count in by_columns.items():
            rows.update(dict.fromkeys(json.loads(columns), count))
        for word, meaning in _FLAGS.values():
            counts = CounterMetricFamily(
                f"fullcount_{word}_values", f"Values that were {meaning}.", labels=["column"]
            )
            shares = GaugeMetricFamily(
                f"fullcount_{word}_share", "Their share of all rows so far.", labels=["column"]
            )
            for name, count in rows.items():
                counts.add_metric([name], flagged[name, word])
                shares.add_metric([name], flagged[name, word] / max(1, count))
            yield from (counts, shares)


def _table_ages(tables: Sequence[Any]) -> Iterator[Any]:
    about = "Since a table's newest event or, for a lookup, since its files last changed."
    ages = GaugeMetricFamily("fullcount_table_age_seconds", about, labels=["table"])
    rows = GaugeMetricFamily("fullcount_table_rows", "Those kept in memory.", labels=["table"])
    for table in (inner for outer in tables for inner in outer.with_lookups()):
        ages.add_metric([table.plan.name], table.age_seconds)
        rows.add_metric([table.plan.name], max(len(index.events) for index in table.indexes))
    yield from (ages, rows)


def _totals(family: Any) -> Tally[tuple[str, ...]]:
    """A counter's values by its labels, in the order of their names."""
    totals = (s for s in (family.samples if family else ()) if s.name.endswith("_total"))
    return Tally({tuple(v for _, v in sorted(s.labels.items())): int(s.value) for s in totals})
