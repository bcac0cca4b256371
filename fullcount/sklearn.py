"""scikit-learn estimators that train with fullcount's pipeline. They need scikit-learn 1.6."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from fullcount.api.fitting import fit_model
from fullcount.data.frames import is_frame, table_of
from fullcount.data.odd_cells import converted_or_missing
from fullcount.data.readers.schemas import flatten
from fullcount.engine.kernels.columns import single_batch
from fullcount.errors import InputError, notices_where, require_known

__all__ = ["Classifier", "Regressor"]

# The checks of `check_estimator` that do not hold, for its `expected_failed_checks`.
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": (
        "Folds, bins and each tree's sample are drawn by row, so a weight of 2 is not two rows."
    ),
}


class _Estimator(BaseEstimator):
    """Learns from all the rows that it is given, since judging it is left to scikit-learn.

    A data frame's columns keep their names, and may hold text, times and missing values. An
    array's are called x0, x1 and so on.

    Args:
        features: As in a config.
        trees, params, tune: The Trainer's settings. Without them it chooses its own.
        config: Any other arguments of `fullcount.fit`, such as `decision` or `split_by_time`.
        random_state: The Trainer's seed.
        verbose: Whether the pipeline's notes are logged.

    Attributes:
        model_: What `fullcount.fit` would return, but without metrics.
    """

    def __init__(
        self,
        features: Any = "auto",
        *,
        trees: int | None = None,
        params: Mapping[str, Any] | None = None,
        tune: Mapping[str, Any] | None = None,
        config: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        self.features, self.trees, self.params, self.tune = features, trees, params, tune
        self.config, self.random_state, self.verbose = config, random_state, verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _fit(
        self, X: Any, labels: np.ndarray, sample_weight: Any, config: Any, **trainer: Any
    ) -> None:
        table = self._table(X, reset=True)
        check_consistent_length(np.empty(len(table)), labels)
        columns = {"label": labels}
        if sample_weight is not None:
            weights = check_array(sample_weight, ensure_2d=False, dtype=float)
            if weights.shape != labels.shape or not weights.any():
                raise InputError("sample_weight must hold a weight for each row, not all zero.")
            columns["weight"] = weights
        for key, values in columns.items():
            trainer[key] = key
            while trainer[key] in table.schema.names:
                trainer[key] += "_"
            table = table.append_column(trainer[key], pa.array(values))
        trainer |= {"trees": self.trees, "params": self.params, "tune": self.tune}
        seed = self.random_state
        seed = int(seed.randint(2**31)) if isinstance(seed, np.random.RandomState) else seed
        keywords = {"features": self.features, "seed": seed, **trainer}
        keywords = {key: value for key, value in keywords.items() if value is not None}
        with notices_where(lambda _: self.verbose):
            self.model_ = fit_model(table, keywords | dict(config or {}), is_judged=False)

    def _outputs(self, X: Any) -> pa.Table:
        check_is_fitted(self)
        rows = single_batch(self._table(X, reset=False))
        # As in `fit`, and in a file, a rare cell that is not of its column's type is missing.
        typed, odd = converted_or_missing(flatten(rows), self.model_.formats)
        are_slips = all(cells.are_slips(len(rows)) for cells in odd.values())
        return self.model_(pa.Table.from_batches([typed if odd and are_slips else rows]))

    def _table(self, X: Any, reset: bool) -> pa.Table:
        """After `fit`, the columns get the names that they had there."""
        if is_frame(X):
            validate_data(self, X, reset=reset, skip_check_array=True)
            columns = table_of(X, "X", with_index=False).columns
        else:
            dtype = [np.float64, np.float32]
            matrix = validate_data(self, X, reset=reset, dtype=dtype, ensure_all_finite="allow-nan")
            columns = [pa.array(np.ascontiguousarray(values, np.float64)) for values in matrix.T]
        names = getattr(self, "feature_names_in_", [f"x{at}" for at in range(len(columns))])
        return pa.table(columns, list(names))


class Classifier(ClassifierMixin, _Estimator):
    """Of two classes the second is the positive one, as everywhere in scikit-learn."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "Classifier":
        check_classification_targets(y := _labels(y, None))
        self.classes_, positions = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError("y has only one class, so there is nothing to learn.")
        config = self._with_position(self.config or {})
        self._fit(X, positions, sample_weight, config, task="classification")
        return self

    def _with_position(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The model knows the class that `positive` names only by its position."""
        config, names = dict(config), [str(name).casefold() for name in self.classes_]
        if isinstance(trainer := config.get("trainer"), Mapping):
            config["trainer"] = self._with_position(trainer)
        if (positive := config.get("positive")) is not None:
            equal = [at for at, name in enumerate(self.classes_.tolist()) if name == positive]
            if not equal:
                require_known(str(positive).casefold(), names, "positive: y has no class {}")
            config["positive"] = equal[0] if equal else names.index(str(positive).casefold())
        return config

    def predict_proba(self, X: Any) -> np.ndarray:
        outputs = self._outputs(X)
        probabilities = np.zeros((len(outputs), len(self.classes_)))
        for at in range(len(self.classes_)):
            # A filter in `config` may have left no row of a class.
            if (name := f"probability_{at}") in outputs.schema.names:
                probabilities[:, at] = outputs[name].to_numpy()
        return probabilities

    def predict(self, X: Any) -> np.ndarray:
        positions = self._outputs(X)["prediction"].to_numpy()
        return self.classes_[positions]


class Regressor(RegressorMixin, _Estimator):
    """Predicts an amount."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "Regressor":
        self._fit(X, _labels(y, np.float64), sample_weight, self.config, task="regression")
        return self

    def predict(self, X: Any) -> np.ndarray:
        return self._outputs(X)["prediction"].to_numpy().astype(np.float64)

    def predict_interval(self, X: Any) -> np.ndarray:
        """Each row's lower and upper bound."""
        if "lower" not in (outputs := self._outputs(X)).schema.names:
            raise InputError('The model has no bounds. Fit it with config={"interval": 0.8}.')
        return np.column_stack([outputs[name].to_numpy() for name in ("lower", "upper")])


def _labels(y: Any, dtype: Any) -> np.ndarray:
    if y is None:
        raise InputError("The estimator requires y to be passed, but the target y is None.")
    return column_or_1d(check_array(y, ensure_2d=False, dtype=dtype, input_name="y"), warn=True)
