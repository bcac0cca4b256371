"""The part of TFDV's StatsOptions that our own summaries need, free of TFDV's imports."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from fullcount.errors import listing

log = logging.getLogger(__name__)

# Settings that trade TFDV's speed against memory or accuracy, with their defaults.
# `use_sketch_based_topk_uniques` only permits approximation, so exact counts honour it.
_TUNING = {
    "desired_batch_size": None,
    "experimental_num_feature_partitions": 1,
    "experimental_result_partitions": 1,
}


@dataclass(frozen=True)
class Settings:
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
    per_feature_stats_config: Any = None
    add_default_generators: bool = True

    allowlist: Collection[str] | None = None
    weight_overrides: Mapping[str, str] = field(default_factory=dict)
    categorical: Collection[str] = ()
    images: Collection[str] = ()

    def weight_of(self, column: str) -> str | None:
        return self.weight_overrides.get(column, self.weight_feature)

    def wants_histograms(self, column: str) -> bool:
        if self.per_feature_stats_config is None:
            return True
        from tensorflow_data_validation import FeaturePath

        return self.per_feature_stats_config.should_compute_histograms(FeaturePath([column]))


def settings_from(options: Any) -> Settings:
    """Reads a TFDV StatsOptions, and says which of its settings make no difference here."""
    if options is None:
        return Settings()
    from tensorflow_data_validation.utils import schema_util

    if tuned := [
        name for name, default in _TUNING.items() if getattr(options, name, default) != default
    ]:
        log.warning(
            f"StatsOptions {listing(tuned)} tune TFDV's own execution and have no effect here."
        )
    if options.label_feature and options.schema is None:
        log.warning("StatsOptions.label_feature has no effect without a schema, as in TFDV.")
    shared = {
        f.name: getattr(options, f.name) for f in fields(Settings) if hasattr(options, f.name)
    }
    allowlist = {_name(path) for path in options.feature_allowlist or ()} or None
    schema = options.schema
    if allowlist is None and schema is not None and options.experimental_filter_read_paths:
        allowlist = {feature.name for feature in schema.feature}
    overrides = options._per_feature_weight_override or {}
    categorical = schema_util.get_categorical_numeric_feature_types(schema) if schema else ()
    return Settings(
        **shared,
        allowlist=allowlist,
        weight_overrides={_name(path): weight for path, weight in overrides.items()},
        categorical={_name(path) for path in categorical},
        images={_name(path) for path in (schema_util.get_bytes_features(schema) if schema else ())},
    )


def _name(path: Any) -> str:
    """Nested fields are columns named `parent.child`."""
    return path if isinstance(path, str) else ".".join(path.steps())
