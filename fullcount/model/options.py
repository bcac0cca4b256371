"""The Trainer's keyword arguments and the `trainer:` config keys, with their checks.

It imports nothing heavy, so that a config is checked at once.
"""

import dataclasses
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fullcount.data.ingest.settings import Duration, parse_period
from fullcount.errors import listing, quote, suggestion

_TUNE_KEYS = ("trials", "time_limit", "ranges")
_DEFAULT_TRIALS = 30
_DECISION_KEYS = ("costs", "precision", "recall", "threshold")

_SHARE, _NOT_NEGATIVE = (0.001, 1), (0, math.inf)
_ALIASES = {"learning_rate": "eta", "reg_lambda": "lambda", "reg_alpha": "alpha"}
_ALIASES |= {"min_split_loss": "gamma"}

MONOTONE = "monotone_constraints"

# What our own trees support.
QUANTILE_OBJECTIVES = ("reg:absoluteerror", "reg:quantileerror")
OBJECTIVES = (
    *("binary:logistic", "multi:softprob", "reg:squarederror", "count:poisson", "reg:tweedie"),
    *QUANTILE_OBJECTIVES,
)
# A bin is one byte.
MOST_BINS, MOST_DEPTH = 256, 15

_STREAMING_BOUNDS = {"max_bin": (2, MOST_BINS), "max_depth": (1, MOST_DEPTH)}
_STREAMING_PARAMS = {
    *_STREAMING_BOUNDS,
    *("objective", "eval_metric", "base_score", "tree_method", "booster", "device"),
    *("eta", "lambda", "alpha", "gamma", "min_child_weight"),
    *("subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode"),
    *("max_cat_to_onehot", "max_cat_threshold", MONOTONE),
    *("quantile_alpha", "tweedie_variance_power"),
}

TASKS = ("classification", "regression")
METHODS = ("auto", "memory", "external", "streaming")

_WITHOUT_WINDOWS = (
    "Without it the memory budget chooses the method, and rows that do not fit are streamed from "
    "disk"
)
# Keys that the Trainer refuses, each with the step to upgrade by.
REMOVED_KEYS: Mapping[str, str] = {
    "window_rows": f"The `windows` method is gone, so remove `window_rows`. {_WITHOUT_WINDOWS}."
}

_MINIMUMS = {"trees": 1, "early_stopping": 1, "max_categories": 0, "seed": 0}
_CLASSIFIERS = ("binary:logistic", "multi:softprob")
_REGRESSOR_PREFIXES = ("reg:", "count:")
# XGBoost parameters that the Trainer sets, and what to use in their place.
_RESERVED_PARAMS = {
    "n_estimators": "set `trees`",
    "num_boost_round": "set `trees`",
    "early_stopping_rounds": "set `early_stopping`",
    "nthread": "set `parallelism.workers`",
    "n_jobs": "set `parallelism.workers`",
    "seed": "set `seed`",
    "random_state": "set `seed`",
    "num_class": "the classes are counted from the label",
}
# Feeding XGBoost batch by batch works with these values only.
_FIXED_PARAMS = {"tree_method": "hist", "booster": "gbtree", "device": "cpu"}
# XGBoost cannot explain leaves that are vectors.
_FIXED_PARAMS |= {"multi_strategy": "one_output_per_tree"}


@dataclasses.dataclass(frozen=True)
class TreeOptions:
    """What to predict and how to grow the trees.

    Attributes:
        label: Column to predict. Rows without one are dropped and counted.
        task: "classification" or "regression"; inferred from the label when left out.
        trees: Boosting rounds. Without it, `early_stopping` and `params`, the Trainer chooses.
        weight: Column of row weights. It is not used as a feature.
        exclude: Columns not to use as features.
        early_stopping: Stop after this many rounds without a better metric on held-out rows.
        params: XGBoost parameters, passed through.
        method: "memory", "external" or "streaming"; "auto" lets the budget choose.
        max_categories: Largest vocabulary that gets categorical splits. Larger ones are split
            on their index, which is a frequency rank. With the category for missing values,
            255 is the most that XGBoost stores in one byte.
        seed: Seeds every sample of rows and columns.
        tune: Search for better parameters: `trials`, `time_limit` and `ranges`.
        positive: The one of two classes that precision and recall are about.
        decision: How to choose the probability from which a row gets the positive class.
        interval: The share of labels that `lower` and `upper` are to enclose.
    """

    label: str
    task: str | None = None
    trees: int | None = None
    weight: str | None = None
    exclude: list[str] = dataclasses.field(default_factory=list)
    early_stopping: int | None = None
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    method: str = "auto"
    max_categories: int = 255
    seed: int = 0
    tune: dict[str, Any] | None = None
    positive: str | None = None
    decision: dict[str, Any] | None = None
    interval: float | None = None

    @property
    def is_automatic(self) -> bool:
        """Whether the Trainer chooses the parameters."""
        return self.tune is not None or not (self.trees or self.early_stopping or self.params)

    @property
    def holds_out(self) -> bool:
        """Whether the Trainer holds rows out of train."""
        return self.is_automatic or bool(self.early_stopping) or self.calibrates

    @property
    def calibrates(self) -> bool:
        """Whether a threshold or bounds are fitted to the scores of held-out rows."""
        return bool(self.interval) or self.chooses_threshold

    @property
    def chooses_threshold(self) -> bool:
        return bool(self.decision and "threshold" not in self.decision)

    @property
    def needs_own_trees(self) -> bool:
        """XGBoost sets the leaves of these objectives without regard to the constraints."""
        return (
            bool(self.params.get(MONOTONE)) and self.params.get("objective") in QUANTILE_OBJECTIVES
        )

    @property
    def own_metrics(self) -> list[str]:
        """The metrics that a model has only with such settings."""
        is_quantile = self.params.get("objective") in QUANTILE_OBJECTIVES
        return metrics_for(self.decision, self.interval, is_quantile)

    def problems(self) -> list[str]:
        """Everything wrong with these settings; each entry starts with the key at fault."""
        problems = []
        if not isinstance(self.label, str) or not self.label:
            problems.append("label: name the column to predict")
        if self.task is not None and self.task not in TASKS:
            problems.append(_not_a_choice("task", self.task, TASKS))
        if self.method == "windows":
            problems.append(f"method: `windows` is gone, so remove this key. {_WITHOUT_WINDOWS}.")
        elif self.method not in METHODS:
            problems.append(_not_a_choice("method", self.method, METHODS))
        for key, least in _MINIMUMS.items():
            value = getattr(self, key)
            if key in ("trees", "early_stopping") and value is None:
                continue
            if isinstance(value, bool) or not isinstance(value, int) or value < least:
                problems.append(
                    f"{key}: expected a whole number of at least {least}, got {value!r}"
                )
        if self.weight is not None and self.weight == self.label:
            problems.append(f"weight: {self.weight!r} is the label; name another column")
        if not isinstance(self.exclude, list | tuple):
            problems.append(f"exclude: expected a list of column names, got {self.exclude!r}")
        if not isinstance(self.params, dict):
            return [*problems, f"params: expected a mapping, got {self.params!r}"]
        if self.tune is not None:
            problems += (f"tune{problem}" for problem in _tune_problems(self.tune, self.params))
        problems += self._param_problems()
        problems += self._aim_problems()
        return problems or self._learner_problems()

    def _aim_problems(self) -> Iterator[str]:
        if self.decision is not None:
            yield from (f"decision{problem}" for problem in _decision_problems(self.decision))
        if self.interval is not None and not (_is_share(self.interval) and self.interval < 1):
            yield f"interval: expected a share such as 0.8, got {self.interval!r}"
        for key, task in {"decision": "classification", "interval": "regression"}.items():
            if getattr(self, key) and self.stated_task in set(TASKS) - {task}:
                yield f"{key}: it is for {task}, not {self.stated_task}; remove it"

    def _learner_problems(self) -> list[str]:
        """The settings that our own trees lack, where those are the only choice."""
        if self.method == "streaming":
            remedy = "Remove it, or use the method `memory` or `external`, which do"
            return [f"{problem}. {remedy}" for problem in self.streaming_problems()]
        if not self.needs_own_trees:
            return []
        keys = [problem.partition(":")[0] for problem in self.streaming_problems()]
        if self.method == "external":
            keys.append("method")
        return [
            f"{key}: it needs XGBoost's trees, which break {MONOTONE} under "
            f"{self.params['objective']}; remove it, or the constraints"
            for key in keys
        ]

    def streaming_problems(self) -> list[str]:
        problems = list(_streaming_problems(self.params, self.tune))
        if self.max_categories >= MOST_BINS:
            problems.append(f"max_categories: streaming does not support over {MOST_BINS - 1}")
        return problems

    def in_use(self, for_run_fn: bool) -> dict[str, Any]:
        """The settings that apply. A run_fn uses only the label."""
        return {"label": self.label or None} if for_run_fn else dataclasses.asdict(self)

    def problems_for_run_fn(self) -> list[str]:
        defaults = TreeOptions(self.label)
        unused = [key for key, value in vars(self).items() if value != getattr(defaults, key)]
        remedy = "only trees use these; pass a run_fn's settings in custom_config"
        return [f"{listing(unused)}: {remedy}"] if unused else []

    @property
    def stated_task(self) -> str | None:
        """The task, if `task` or an objective in `params` settles it."""
        return self.task or _task_of(self.params.get("objective"))

    def _param_problems(self) -> list[str]:
        problems = [
            f"params.{key}: not passed through; {remedy}"
            for key, remedy in _RESERVED_PARAMS.items()
            if key in self.params
        ]
        problems += [
            f"params.{key}: it has no value; give it one, or remove it"
            for key, value in self.params.items()
            if value is None or value != value
        ]
        problems += [
            f"params.{key}: only {value!r} is supported, got {self.params[key]!r}"
            for key, value in _FIXED_PARAMS.items()
            if self.params.get(key, value) != value
        ]
        if not _are_directions(directions := self.params.get(MONOTONE) or {}):
            problems.append(
                f"params.{MONOTONE}: expected 1, -1 or 0 by feature, as {{distance: 1}}, got "
                f"{directions!r}"
            )
        if "objective" in self.params:
            objective = self.params["objective"]
            task = _task_of(objective)
            if task is None:
                problems.append(
                    f"params.objective: {objective!r} is not supported; use "
                    f"{', '.join(_CLASSIFIERS)}, or a reg: or count: objective"
                )
            elif self.task in TASKS and task != self.task:
                problems.append(f"params.objective: {objective!r} is for {task}, not {self.task}")
        return problems


@dataclass(frozen=True)
class Dimension:
    """A tunable parameter: the range searched by default, and the values that XGBoost allows."""

    default: tuple[float, float] | None
    allowed: tuple[float, float]
    is_whole: bool = False


DIMENSIONS = {
    "max_depth": Dimension((1, 10), (1, 30), is_whole=True),
    "min_child_weight": Dimension((0.05, 50), _NOT_NEGATIVE),
    "lambda": Dimension((0.1, 100), _NOT_NEGATIVE),
    "subsample": Dimension((0.4, 1), _SHARE),
    "colsample_bytree": Dimension((0.4, 1), _SHARE),
    "colsample_bynode": Dimension((0.1, 1), _SHARE),
    "max_cat_to_onehot": Dimension((1, 256), (1, 2**16), is_whole=True),
    "eta": Dimension(None, (1e-5, 1)),
    "alpha": Dimension(None, _NOT_NEGATIVE),
    "gamma": Dimension(None, _NOT_NEGATIVE),
    "max_delta_step": Dimension(None, _NOT_NEGATIVE),
    "colsample_bylevel": Dimension(None, _SHARE),
    "max_leaves": Dimension(None, (2, 2**16), is_whole=True),
    "max_cat_threshold": Dimension(None, (1, 2**16), is_whole=True),
}


@dataclass(frozen=True)
class Search:
    trials: float
    seconds: float
    ranges: Mapping[str, tuple[float, float]]

    @classmethod
    def of(cls, tune: Mapping[str, Any], fixed: Mapping[str, Any]) -> "Search":
        """The parameters in `fixed` are not searched."""
        limit, taken = tune.get("time_limit"), without_aliases(fixed)
        default = {
            name: dimension.default for name, dimension in DIMENSIONS.items() if dimension.default
        }
        ranges = default | without_aliases(tune.get("ranges") or {})
        return cls(
            tune.get("trials") or (math.inf if limit else _DEFAULT_TRIALS),
            _seconds(limit) or math.inf,
            {name: (low, high) for name, (low, high) in ranges.items() if name not in taken},
        )


def without_aliases(params: Mapping[str, Any]) -> dict[str, Any]:
    return {_ALIASES.get(name, name): value for name, value in params.items()}


def _tune_problems(tune: Any, fixed: Mapping[str, Any]) -> Iterator[str]:
    """Each message is to follow the word `tune`."""
    if not isinstance(tune, Mapping):
        yield f": expected a mapping, such as {{trials: 30}}, got {tune!r}"
        return
    for key in (str(key) for key in tune if key not in _TUNE_KEYS):
        yield f".{key}: there is no such setting. {suggestion(key, _TUNE_KEYS)}"
    if "trials" in tune and not (type(tune["trials"]) is int and tune["trials"] > 0):
        yield f".trials: expected a whole number of at least 1, got {tune['trials']!r}"
    if "time_limit" in tune and not _seconds(tune["time_limit"]):
        yield f".time_limit: expected seconds, or such as 10min, got {tune['time_limit']!r}"
    if not isinstance(ranges := tune.get("ranges") or {}, Mapping):
        yield ".ranges: expected a lowest and a highest value by parameter, as {max_depth: [3, 8]}"
        return
    for name, bounds in without_aliases(ranges).items():
        if name not in DIMENSIONS:
            hint = suggestion(str(name), DIMENSIONS)
            yield f".ranges: {quote(str(name))} cannot be searched. {hint}"
        elif name in without_aliases(fixed):
            yield f".ranges: {name} is fixed under `params`; remove one"
        elif not _fits(bounds, dimension := DIMENSIONS[name]):
            kind = "whole numbers" if dimension.is_whole else "numbers"
            least, most = dimension.allowed
            yield (
                f".ranges: {name} needs [lowest, highest], two {kind} from {least:g} to "
                f"{most:g}, got {bounds!r}"
            )


def _decision_problems(rule: Any) -> Iterator[str]:
    """Each message is to follow the word `decision`."""
    if not (isinstance(rule, Mapping) and len(rule) == 1):
        yield f": expected one of {', '.join(_DECISION_KEYS)}, as {{recall: 0.8}}, got {rule!r}"
        return
    ((key, value),) = rule.items()
    if key not in _DECISION_KEYS:
        yield f".{key}: there is no such setting. {suggestion(str(key), _DECISION_KEYS)}"
    elif key != "costs":
        if not _is_share(value):
            yield f".{key}: expected a number above 0 and at most 1, got {value!r}"
    elif not (
        isinstance(value, Mapping)
        and value.keys() == {"false_positive", "false_negative"}
        and all(is_number(cost) and 0 < cost < 1e18 for cost in value.values())
    ):
        yield (
            ".costs: expected false_positive and false_negative, each above 0 and under 1e18, "
            f"got {value!r}"
        )


def is_number(value: Any) -> bool:
    """Whether a setting is a number that a float can hold, and finite."""
    is_numeric = isinstance(value, int | float) and not isinstance(value, bool)
    return is_numeric and abs(value) <= sys.float_info.max


def _is_share(value: Any) -> bool:
    return is_number(value) and 0 < value <= 1


def _are_directions(value: Any) -> bool:
    """XGBoost's forms by position, such as "(1,0)", are left for XGBoost to check."""
    if isinstance(value, Mapping):
        return all(type(direction) is int for direction in value.values())
    return isinstance(value, str | tuple)


def _fits(bounds: Any, dimension: Dimension) -> bool:
    kinds, (least, most) = (int,) if dimension.is_whole else (int, float), dimension.allowed
    is_pair = isinstance(bounds, list | tuple) and len(bounds) == 2
    is_typed = is_pair and all(type(bound) in kinds and abs(bound) < 2**63 for bound in bounds)
    return is_typed and least <= bounds[0] <= bounds[1] <= most


def _seconds(limit: Any) -> float | None:
    if type(limit) in (int, float):
        return limit if limit > 0 else None
    period = parse_period(limit) if isinstance(limit, str) else None
    return period.microseconds / 1e6 if isinstance(period, Duration) else None


def _streaming_problems(params: Mapping[str, Any], tune: Mapping[str, Any] | None) -> Iterator[str]:
    """The parameters that streaming lacks. Each message starts with the key at fault."""
    for name, value in params.items():
        if problem := _streaming_problem(name, value):
            yield f"params.{name}: {problem}"
    for name, bounds in ((tune or {}).get("ranges") or {}).items():
        if problem := _streaming_problem(name, bounds[1]):
            yield f"tune.ranges: {problem}"


def _streaming_problem(name: str, value: Any) -> str | None:
    if without_aliases({name: value}).keys() - _STREAMING_PARAMS:
        return f"streaming does not support {name}"
    if name == "objective" and value not in OBJECTIVES:
        return f"streaming does not support the objective {value!r}"
    least, most = _STREAMING_BOUNDS.get(name, (0, 0))
    if name in _STREAMING_BOUNDS and not (str(value).isdecimal() and least <= int(value) <= most):
        return f"streaming does not support a {name} outside {least} to {most}"
    return None


def _task_of(objective: object) -> str | None:
    if objective in _CLASSIFIERS:
        return "classification"
    if isinstance(objective, str) and objective.startswith(_REGRESSOR_PREFIXES):
        return "regression"
    return None


def metrics_for(
    rule: Mapping[str, Any] | None, interval: float | None, is_quantile: bool
) -> list[str]:
    """The further metrics of a model with such a decision rule, interval or objective."""
    applies = {
        "cost": "costs" in (rule or ()),
        "coverage": interval,
        "width": interval,
        "quantile_loss": is_quantile,
    }
    return [name for name in applies if applies[name]]


def _not_a_choice(key: str, value: object, choices: tuple[str, ...]) -> str:
    return f"{key}: cannot be {value!r}. {suggestion(str(value), choices)}"
