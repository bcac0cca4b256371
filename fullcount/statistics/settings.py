"""The part of TFDV's StatsOptions that our own summaries need, free of TFDV's imports."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class SummarySettings:
    """Fields down to `add_default_generators` have StatsOptions' names and defaults."""

    num_top_values: int = 20
    frequency_threshold: int = 1
    weighted_frequency_threshold: float = 1.0
    num_rank_histogram_buckets: int = 1000
    num_values_histogram_buckets: int = 10
    num_histogram_buckets: int = 10
    num_quantiles_histogram_buckets: int = 10
    epsilon: float = 0.01
    sample_rate: float | None = None
    weight_feature: str | None = None
    add_default_generators: bool = True

    allowlist: Collection[str] | None = None
    weight_overrides: Mapping[str, str] = field(default_factory=dict)
    categorical: Collection[str] = ()
    images: Collection[str] = ()
    histogram_filter: Callable[[str], bool] | None = None

    def weight_of(self, column: str) -> str | None:
        return self.weight_overrides.get(column, self.weight_feature)

    def wants_histograms(self, column: str) -> bool:
        return self.histogram_filter is None or self.histogram_filter(column)
