"""The `tune` setting: how long to search, and where. Light enough for a config's checks."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fullcount.errors import quote, suggestion
from fullcount.ingest.periods import Duration, parse_period

_KEYS = ("trials", "time_limit", "ranges")
_USUAL_TRIALS = 30


@dataclass(frozen=True)
class Dimension:
    """A parameter's `usual` range, and the values that XGBoost allows."""

    usual: tuple[float, float] | None
    allowed: tuple[float, float]
    is_whole: bool = False


_SHARE, _AMOUNT = (0.001, 1), (0, math.inf)
DIMENSIONS = {
    "max_depth": Dimension((1, 10), (1, 30), is_whole=True),
    "min_child_weight": Dimension((0.05, 50), _AMOUNT),
    "lambda": Dimension((0.1, 100), _AMOUNT),
    "subsample": Dimension((0.4, 1), _SHARE),
    "colsample_bytree": Dimension((0.4, 1), _SHARE),
    "colsample_bynode": Dimension((0.1, 1), _SHARE),
    "max_cat_to_onehot": Dimension((1, 256), (1, 2**16), is_whole=True),
    "eta": Dimension(None, (1e-5, 1)),
    "alpha": Dimension(None, _AMOUNT),
    "gamma": Dimension(None, _AMOUNT),
    "max_delta_step": Dimension(None, _AMOUNT),
    "colsample_bylevel": Dimension(None, _SHARE),
    "max_leaves": Dimension(None, (2, 2**16), is_whole=True),
    "max_cat_threshold": Dimension(None, (1, 2**16), is_whole=True),
}
_ALIASES = {"learning_rate": "eta", "reg_lambda": "lambda", "reg_alpha": "alpha"}
_ALIASES |= {"min_split_loss": "gamma"}


@dataclass(frozen=True)
class Search:
    trials: float
    seconds: float
    ranges: Mapping[str, tuple[float, float]]

    @classmethod
    def of(cls, tune: Mapping[str, Any], fixed: Mapping[str, Any]) -> "Search":
        """The parameters in `fixed` are not searched."""
        limit, taken = tune.get("time_limit"), by_usual_names(fixed)
        usual = {name: own.usual for name, own in DIMENSIONS.items() if own.usual}
        ranges = usual | by_usual_names(tune.get("ranges") or {})
        return cls(
            tune.get("trials") or (math.inf if limit else _USUAL_TRIALS),
            _seconds(limit) or math.inf,
            {name: (low, high) for name, (low, high) in ranges.items() if name not in taken},
        )


def by_usual_names(params: Mapping[str, Any]) -> dict[str, Any]:
    return {_ALIASES.get(name, name): value for name, value in params.items()}


def tune_problems(tune: Any, fixed: Mapping[str, Any]) -> Iterator[str]:
    """Each goes on from the word `tune`."""
    if not isinstance(tune, Mapping):
        yield f": expected a mapping, such as {{trials: 30}}, got {tune!r}"
        return
    for key in (str(key) for key in tune if key not in _KEYS):
        yield f".{key}: there is no such setting. {suggestion(key, _KEYS)}"
    if "trials" in tune and not (type(tune["trials"]) is int and tune["trials"] > 0):
        yield f".trials: expected a whole number of at least 1, got {tune['trials']!r}"
    if "time_limit" in tune and not _seconds(tune["time_limit"]):
        yield f".time_limit: expected seconds, or such as 10min, got {tune['time_limit']!r}"
    if not isinstance(ranges := tune.get("ranges") or {}, Mapping):
        yield ".ranges: expected a lowest and a highest value by parameter, as {max_depth: [3, 8]}"
        return
    for name, bounds in by_usual_names(ranges).items():
        if name not in DIMENSIONS:
            hint = suggestion(str(name), DIMENSIONS)
            yield f".ranges: {quote(str(name))} cannot be searched. {hint}"
        elif name in by_usual_names(fixed):
            yield f".ranges: {name} is fixed under `params`; remove one"
        elif not _fits(bounds, own := DIMENSIONS[name]):
            kind = "whole numbers" if own.is_whole else "numbers"
            yield (
                f".ranges: {name} needs [lowest, highest], two {kind} from {own.allowed[0]:g} to "
                f"{own.allowed[1]:g}, got {bounds!r}"
            )


def _fits(bounds: Any, dimension: Dimension) -> bool:
    kinds, (least, most) = (int,) if dimension.is_whole else (int, float), dimension.allowed
    is_pair = isinstance(bounds, list | tuple) and len(bounds) == 2
    is_typed = is_pair and all(type(own) in kinds and math.isfinite(own) for own in bounds)
    return is_typed and least <= bounds[0] <= bounds[1] <= most


def _seconds(limit: Any) -> float | None:
    if type(limit) in (int, float):
        return limit if limit > 0 else None
    period = parse_period(limit) if isinstance(limit, str) else None
    return period.microseconds / 1e6 if isinstance(period, Duration) else None
