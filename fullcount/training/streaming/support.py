"""The parameters that streaming honours. Light enough for a config's checks."""

from collections.abc import Iterator, Mapping
from typing import Any

from fullcount.training.search_space import by_usual_names

OBJECTIVES = ("binary:logistic", "multi:softprob", "reg:squarederror", "count:poisson")
# A bin is one byte, and a node's number two.
MOST_BINS, MOST_DEPTH = 256, 15
OTHER_METHODS = "methods `memory`, `external` and `windows`"

_BOUNDS = {"max_bin": (2, MOST_BINS), "max_depth": (1, MOST_DEPTH)}
_SUPPORTED = {
    *("objective", "eval_metric", "base_score", "tree_method", "booster", "device", *_BOUNDS),
    *("eta", "lambda", "alpha", "gamma", "min_child_weight"),
    *("subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode"),
    *("max_cat_to_onehot", "max_cat_threshold"),
}


def unsupported(params: Mapping[str, Any], tune: Mapping[str, Any] | None) -> Iterator[str]:
    """Each starts with the key at fault."""
    for name, value in params.items():
        if problem := _problem(name, value):
            yield f"params.{name}: {problem}"
    for name, bounds in ((tune or {}).get("ranges") or {}).items():
        if problem := _problem(name, bounds[1]):
            yield f"tune.ranges: {problem}"


def _problem(name: str, value: Any) -> str | None:
    if by_usual_names({name: value}).keys() - _SUPPORTED:
        return f"streaming does not support {name}"
    if name == "objective" and value not in OBJECTIVES:
        return f"streaming does not support the objective {value!r}"
    least, most = _BOUNDS.get(name, (0, 0))
    if name in _BOUNDS and not (str(value).isdecimal() and least <= int(value) <= most):
        return f"streaming does not support a {name} outside {least} to {most}"
    return None
