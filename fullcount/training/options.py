"""Settings for tree training: the Trainer's keyword arguments and the `trainer:` config keys."""

import dataclasses
from typing import Any

from fullcount.errors import listing, suggestion
from fullcount.training.search_space import tune_problems
from fullcount.training.streaming import support

TASKS = ("classification", "regression")
METHODS = ("auto", "memory", "external", "streaming", "windows")

_LEAST = {"trees": 1, "early_stopping": 1, "window_rows": 1, "max_categories": 0, "seed": 0}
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


@dataclasses.dataclass(frozen=True)
class TreeOptions:
    """What to predict and how to grow the trees.

    Attributes:
        label: Column to predict. Rows without one are dropped and counted.
        task: "classification" or "regression"; inferred from the label when left out.
        trees: Boosting rounds. Without it, `early_stopping` and `params`, the Trainer chooses.
        weight: Column of row weights. It is not used as a feature.
        exclude: Columns not to use as features.
        early_stopping: Stop after this many rounds without a better eval metric.
        params: XGBoost parameters, passed through.
        method: "memory", "external", "streaming" or "windows"; "auto" lets the budget choose.
        window_rows: Train in windows of at most this many rows, whatever the budget.
        max_categories: Largest vocabulary that gets categorical splits. Larger ones are split
            on their index, which is a frequency rank. With the category for missing values,
            255 is the most that XGBoost stores in one byte.
        seed: Seeds the shuffle and XGBoost's sampling.
        tune: Search for better parameters: `trials`, `time_limit` and `ranges`.
    """

    label: str
    task: str | None = None
    trees: int | None = None
    weight: str | None = None
    exclude: list[str] = dataclasses.field(default_factory=list)
    early_stopping: int | None = None
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    method: str = "auto"
    window_rows: int | None = None
    max_categories: int = 255
    seed: int = 0
    tune: dict[str, Any] | None = None

    @property
    def is_automatic(self) -> bool:
        """Whether the Trainer holds rows out of train, and stops by itself."""
        return self.tune is not None or not (self.trees or self.early_stopping or self.params)

    def problems(self) -> list[str]:
        """Everything wrong with these settings; each entry starts with the key at fault."""
        found = []
        if not isinstance(self.label, str) or not self.label:
            found.append("label: name the column to predict")
        if self.task is not None and self.task not in TASKS:
            found.append(_not_a_choice("task", self.task, TASKS))
        if self.method not in METHODS:
            found.append(_not_a_choice("method", self.method, METHODS))
        if self.window_rows is not None and self.method not in ("auto", "windows"):
            found.append(f"window_rows: has no meaning with method {self.method!r}; remove one")
        for key, least in _LEAST.items():
            value = getattr(self, key)
            if key in ("trees", "early_stopping", "window_rows") and value is None:
                continue
            if isinstance(value, bool) or not isinstance(value, int) or value < least:
                found.append(f"{key}: expected a whole number of at least {least}, got {value!r}")
        if self.weight is not None and self.weight == self.label:
            found.append(f"weight: {self.weight!r} is the label; name another column")
        if not isinstance(self.exclude, list | tuple):
            found.append(f"exclude: expected a list of column names, got {self.exclude!r}")
        if not isinstance(self.params, dict):
            return [*found, f"params: expected a mapping, got {self.params!r}"]
        if self.tune is not None:
            found += (f"tune{problem}" for problem in tune_problems(self.tune, self.params))
        found += self._param_problems()
        if self.method == "streaming" and not found:
            remedy = f"Remove it, or use one of the {support.OTHER_METHODS}, which do"
            return [f"{problem}. {remedy}" for problem in self.streaming_problems()]
        return found

    def streaming_problems(self) -> list[str]:
        found = list(support.unsupported(self.params, self.tune))
        if self.max_categories >= support.MOST_BINS:
            found.append(f"max_categories: streaming does not support over {support.MOST_BINS - 1}")
        return found

    def in_use(self, for_run_fn: bool) -> dict[str, Any]:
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
        found = [
            f"params.{key}: not passed through; {remedy}"
            for key, remedy in _RESERVED_PARAMS.items()
            if key in self.params
        ]
        found += [
            f"params.{key}: only {value!r} is supported, got {self.params[key]!r}"
            for key, value in _FIXED_PARAMS.items()
            if self.params.get(key, value) != value
        ]
        if "objective" in self.params:
            objective = self.params["objective"]
            task = _task_of(objective)
            if task is None:
                found.append(
                    f"params.objective: {objective!r} is not supported; use "
                    f"{', '.join(_CLASSIFIERS)}, or a reg: or count: objective"
                )
            elif self.task in TASKS and task != self.task:
                found.append(f"params.objective: {objective!r} is for {task}, not {self.task}")
        return found


def _task_of(objective: object) -> str | None:
    if objective in _CLASSIFIERS:
        return "classification"
    if isinstance(objective, str) and objective.startswith(_REGRESSOR_PREFIXES):
        return "regression"
    return None


def _not_a_choice(key: str, value: object, choices: tuple[str, ...]) -> str:
    return f"{key}: cannot be {value!r}. {suggestion(str(value), choices)}"
