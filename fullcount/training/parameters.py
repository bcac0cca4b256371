"""XGBoost's parameters: the user's, completed from the target, and tried before any long work."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import xgboost

from fullcount.errors import InputError
from fullcount.training.features import FeatureSet
from fullcount.training.options import TreeOptions
from fullcount.training.spool import Spool

_DEFAULT_DEPTH = 6
_STARTS_AT_MEAN = (
    *("binary:logistic", "count:poisson"),
    *("reg:squarederror", "reg:logistic", "reg:gamma", "reg:tweedie"),
)


def histogram_bytes(params: Mapping[str, Any], bins: int) -> int:
    """A gradient pair per bin for each node of the largest tree allowed, and a working copy."""
    depth = int(params.get("max_depth", _DEFAULT_DEPTH)) or 16
    nodes = min(2**depth, 2 * int(params.get("max_leaves", 0)) or 2**16)
    return 2 * 16 * bins * nodes


def complete(options: TreeOptions, train: Spool, threads: int) -> dict[str, Any]:
    if not train.weight:
        raise InputError("Every training row has a weight of 0. Check the weight column.")
    classes = len(train.target.classes)
    default = {0: "reg:squarederror", 2: "binary:logistic"}.get(classes, "multi:softprob")
    params = {"objective": default, "tree_method": "hist", **options.params}
    if params["objective"] == "multi:softprob":
        params["num_class"] = classes
    elif classes > 2:
        raise InputError(
            f"Trainer params: objective {params['objective']!r} takes two classes, and the label "
            f"has {classes}. Remove the objective."
        )
    if params["objective"] in _STARTS_AT_MEAN and "base_score" not in params:
        # XGBoost would take it from the first window alone, summed in an order set by its threads.
        mean = train.mean_label
        params["base_score"] = float(np.clip(mean, 1e-6, 1 - 1e-6)) if classes else mean
    elif options.is_automatic and classes > 2 and "base_score" not in params:
        params["base_score"] = _log_shares(train)
    # Seeding each round by its number lets a resumed run sample as an undisturbed one does.
    return {**params, "nthread": threads, "seed": options.seed, "seed_per_iteration": True}


def try_out(options: TreeOptions, feature_set: FeatureSet) -> None:
    """Grows a tree on two made-up rows, so that XGBoost refuses bad parameters at once."""
    params = {**options.params, "nthread": 1, "verbosity": 1, "validate_parameters": True}
    if params.get("objective") == "multi:softprob":
        params["num_class"] = 2
    rows = xgboost.DMatrix(
        np.zeros((2, feature_set.width)), [1, 1], feature_names=feature_set.xgboost_names
    )
    with blamed_on_params(options.params), warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        try:
            outputs = xgboost.train(params, rows, 1).predict(rows).size // 2
        except (TypeError, ValueError) as error:  # Constraints are checked in Python.
            raise xgboost.core.XGBoostError(str(error)) from None
    for notice in notices:
        if unused := re.search(r"Parameters: \{ (.*) \} are not used", str(notice.message)):
            raise InputError(
                f"Trainer params: XGBoost does not use {unused[1]}. Check the spelling, and that "
                "it applies to the objective."
            )
    if outputs != params.get("num_class", 1):
        raise InputError(f"Trainer params: these give {outputs} predictions a row; ask for one.")


@contextmanager
def blamed_on_params(params: Mapping[str, Any]) -> Iterator[None]:
    """Reports XGBoost's refusal as the user's to mend, if they passed it anything."""
    try:
        yield
    except xgboost.core.XGBoostError as error:
        if not params:
            raise
        reason = re.sub(r"^\[[\d:]+\] \S+:\d+: ", "", str(error).split("Stack trace")[0].strip())
        raise InputError(
            f"Trainer params: XGBoost refused {dict(params)}: {reason[:400]}"
        ) from None


def _log_shares(train: Spool) -> list[float]:
    """Each class's starting margin. One that has no rows starts as if it had half of one."""
    margins = np.log(train.class_weights / train.weight + 0.5 / train.all_rows)
    return (margins - margins.mean()).tolist()
