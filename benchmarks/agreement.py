"""Checks that two sides of a benchmark gave the same answer."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from tensorflow_metadata.proto.v0.statistics_pb2 import DatasetFeatureStatisticsList

from fullcount.data.readers.dataset import Dataset
from fullcount.engine.kernels.hashing import hash_rows


def row_hashes(datasets: Iterable[Dataset]) -> np.ndarray:
    """The sorted hashes of all their rows."""
    batches = (batch for data in datasets for unit in data.units for batch in data.read(unit))
    return np.sort(np.concatenate([hash_rows(batch) for batch in batches]))


def load_statistics(path: Path | str) -> Any:
    return DatasetFeatureStatisticsList.FromString(Path(path).read_bytes())


def differences(ours: Any, theirs: Any, tolerance: float = 1e-6) -> list[str]:
    """Where two statistics protos disagree on the figures that both compute exactly."""
    first, second = exact_figures(ours), exact_figures(theirs)
    return [
        f"{key}: {first.get(key)!r} != {second.get(key)!r}"
        for key in sorted(first.keys() | second.keys())
        if not _same(first.get(key), second.get(key), tolerance)
    ]


def exact_figures(statistics: Any) -> dict[str, Any]:
    """Every scalar in the proto by its path, except TFDV's sketched medians and histograms."""
    figures: dict[str, Any] = {}
    for dataset in statistics.datasets:
        figures[f"{dataset.name}/rows"] = dataset.num_examples
        figures[f"{dataset.name}/weight"] = dataset.weighted_num_examples
        for feature in dataset.features:
            _collect(feature, f"{dataset.name}/{'.'.join(feature.path.step)}", figures)
    return figures


def _collect(message: Any, path: str, figures: dict[str, Any]) -> None:
    for field, value in message.ListFields():
        name = f"{path}.{field.name}"
        if field.name == "histograms":
            figures[f"{path}.num_nan"] = value[0].num_nan
        elif field.name == "custom_stats":
            for custom in value:
                _collect(custom, f"{name}.{custom.name}", figures)
        elif field.name in ("median", "path", "num_values_histogram"):
            continue
        elif field.message_type is None:
            figures[name] = value
        elif hasattr(value, "ListFields"):
            _collect(value, name, figures)
        else:
            for index, item in enumerate(value):
                _collect(item, f"{name}[{index}]", figures)


def _same(first: Any, second: Any, tolerance: float) -> bool:
    if isinstance(first, float) or isinstance(second, float):  # An absent field is zero.
        first, second = first or 0.0, second or 0.0
        both_nan = math.isnan(first) and math.isnan(second)
        return both_nan or math.isclose(first, second, rel_tol=tolerance, abs_tol=1e-12)
    return (first or 0) == (second or 0)
