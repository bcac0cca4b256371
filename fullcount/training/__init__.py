"""Training: gradient-boosted trees within a memory budget, a user's run_fn, and prediction."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fullcount.training.prediction import predict
    from fullcount.training.predictor import Predictor

__all__ = ["Predictor", "predict"]

# Loaded on first use, so that checking a config against `options` does not import XGBoost.
_HOMES = {"Predictor": "predictor", "predict": "prediction"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
