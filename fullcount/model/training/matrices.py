"""Gives XGBoost its matrices and its parameters.

Rows are fed a chunk at a time, and binned on edges taken from a sample. The user's parameters are
completed from the target, and checked before any long work.
"""

import functools
import json
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import xgboost

from fullcount.errors import InputError, listing, require_known
from fullcount.model.histogram_trees.bins import just_above
from fullcount.model.histogram_trees.losses import loss_of
from fullcount.model.inputs import FeatureSet
from fullcount.model.options import MONOTONE, TreeOptions
from fullcount.model.training.row_copy import CHUNK_BYTES, RowCopy, Rows

_DEFAULT_BINS = 256
# Sketching every row costs as much as 25 trees, and a sample this large gives as good a model.
_SAMPLE_CELLS = 8_000_000
_SAMPLE_ROWS = (20_000, 250_000)
# Where the rows are sampled in any case, this many leave over 200 to each bin.
ENOUGH_ROWS = 60_000
# Enough for a learning curve that is only looked at.
_CURVE_ROWS, _CURVE_CELLS = 20_000, 4_000_000
# Rows times outputs. It leaves 5,000 rows to tell when to stop with 1,000 classes.
_WATCHED_MARGINS = 5_000_000

_DEFAULT_DEPTH = 6
_BELOW_A_CAP = 1e-3
_XGBOOSTS_LEAST_SHARE = 1e-6
_STARTS_AT_MEAN = (
    *("binary:logistic", "count:poisson"),
    *("reg:squarederror", "reg:logistic", "reg:gamma", "reg:tweedie"),
)


class Matrices:
    """Builds XGBoost matrices that all share one set of bin edges."""

    def __init__(
        self, train: RowCopy, feature_set: FeatureSet, options: TreeOptions, threads: int
    ) -> None:
        self._train = train
        self._weighted = options.weight is not None
        self._columns = {
            "feature_names": feature_set.xgboost_names,
            "feature_types": feature_set.xgboost_types,
        }
        self._settings: dict[str, Any] = {
            "max_bin": int(options.params.get("max_bin", _DEFAULT_BINS)),
            "nthread": threads,
            "enable_categorical": True,
        }
        if (stride := _sample_stride(train)) > 1:
            enough = ENOUGH_ROWS * max(1, self._settings["max_bin"] // _DEFAULT_BINS)
            stride = max(stride, train.rows // enough)
        sample = [*train.chunks(CHUNK_BYTES, stride), _extremes(train, feature_set)]
        sample += [_beside_the_commonest(sample[0], feature_set)] if stride > 1 else []
        self._edges = xgboost.QuantileDMatrix(self._feed(lambda: sample), **self._settings)
        self._settings["ref"] = self._edges

    @property
    def bins(self) -> np.ndarray:
        """How many bins each feature has."""
        is_number = np.array(self._columns["feature_types"]) == "q"
        return np.diff(self.cuts[0]).astype(np.int64) - is_number

    @property
    def cuts(self) -> tuple[np.ndarray, np.ndarray]:
        return self._edges.get_quantile_cut()

    def in_memory(self, stride: int = 1) -> xgboost.DMatrix:
        """One training row in `stride`."""
        feed = self._feed(lambda: self._train.chunks(CHUNK_BYTES, stride))
        return xgboost.QuantileDMatrix(feed, **self._settings)

    def external(self, page_bytes: int, folder: Path) -> xgboost.DMatrix:
        folder.mkdir(exist_ok=True)
        feed = self._feed(lambda: self._train.chunks(page_bytes), str(folder / "pages"))
        return xgboost.ExtMemQuantileDMatrix(feed, **self._settings)

    def binned(self, rows: Rows) -> xgboost.DMatrix:
        return xgboost.QuantileDMatrix(self._feed(lambda: [rows]), **self._settings)

    def plain(self, rows: Rows) -> xgboost.DMatrix:
        """An unbinned matrix, for rows that are only scored. That is faster than from bins."""
        settings = {key: self._settings[key] for key in ("nthread", "enable_categorical")}
        return xgboost.DMatrix(**self._arguments(rows), **settings)

    def _feed(self, chunks: Callable[[], Iterable[Rows]], cache: str | None = None) -> "_Feed":
        return _Feed(lambda: map(self._arguments, chunks()), cache)

    def _arguments(self, rows: Rows) -> dict[str, Any]:
        weights = rows.weights if self._weighted else None
        data = _as_sparse(rows.features)
        return dict(data=data, label=rows.labels, weight=weights, **self._columns)


class _Feed(xgboost.DataIter):
    def __init__(self, start: Callable[[], Iterator[dict[str, Any]]], cache: str | None) -> None:
        super().__init__(cache_prefix=cache)
        self._start = start
        self._pending = start()

    def reset(self) -> None:
        self._pending = self._start()

    def next(self, input_data: Callable[..., None]) -> bool:
        arguments = next(self._pending, None)
        if arguments is not None:
            input_data(**arguments)
        return arguments is not None


def _as_sparse(features: np.ndarray) -> scipy.sparse.csr_matrix:
    """A CSR matrix with every cell stored, NaN too. XGBoost bins this form a quarter faster."""
    rows, width = features.shape
    columns = _column_numbers(rows, width)
    starts = np.arange(0, features.size + 1, width, dtype=np.int32)
    return scipy.sparse.csr_matrix((features.ravel(), columns, starts), features.shape)


@functools.lru_cache(maxsize=1)
def _column_numbers(rows: int, width: int) -> np.ndarray:
    return np.tile(np.arange(width, dtype=np.int32), rows)


def sample_rows(width: int) -> int:
    """How many rows give the bin edges, or are watched for early stopping."""
    return int(np.clip(_SAMPLE_CELLS // width, *_SAMPLE_ROWS))


def watched_rows(width: int, outputs: int, stops_early: bool) -> int:
    """How many rows are few enough to score after every round."""
    most = min(sample_rows(width), _WATCHED_MARGINS // outputs)
    return most if stops_early else max(1, min(most, _CURVE_ROWS, _CURVE_CELLS // width))


def _sample_stride(row_copy: RowCopy) -> int:
    return math.ceil(row_copy.rows / sample_rows(max(row_copy.width, row_copy.target.outputs)))


def _extremes(train: RowCopy, feature_set: FeatureSet) -> Rows:
    """Rows that give a bin to every category and to each feature's lowest and highest value.

    Without them, a flag that the sample happens never to set could not be split on.
    """
    categories = np.array([f.categories or 0 for f in feature_set.features for _ in range(f.width)])
    count = max(2, categories.max() + 1)
    features = np.full((count, feature_set.width), np.nan, np.float32)
    features[0] = np.fmin.reduce([file.lowest for file in train.files])
    features[1] = np.fmax.reduce([file.highest for file in train.files])
    indices = np.minimum(np.arange(count)[:, None], categories)
    features[:, categories > 0] = indices[:, categories > 0]
    return Rows(features, np.zeros(count), np.ones(count, np.float32))


def _beside_the_commonest(rows: Rows, feature_set: FeatureSet) -> Rows:
    """A row that ends the bin of a value that most rows have, so that no rare one shares it."""
    ordered = np.sort(rows.features[:: 1 + len(rows.labels) // 1000], axis=0)
    present = np.count_nonzero(~np.isnan(ordered), axis=0)
    medians = np.take_along_axis(ordered, present[None] // 2, axis=0)
    is_number = np.array(feature_set.xgboost_types) == "q"
    is_common = is_number & (2 * (ordered == medians).sum(axis=0) > present)
    highest = np.fmax.reduce(rows.features)
    ends = just_above(medians, np.where(highest > 0, highest, 1))
    return Rows(np.where(is_common, ends, np.float32("nan")), np.zeros(1), np.ones(1, np.float32))


def histogram_bytes(params: Mapping[str, Any], bins: int) -> int:
    """A gradient pair per bin for each node of the largest tree allowed, and a working copy."""
    depth = int(params.get("max_depth", _DEFAULT_DEPTH)) or 16
    nodes = min(2**depth, 2 * int(params.get("max_leaves", 0)) or 2**16)
    return 2 * 16 * bins * nodes


def complete_params(options: TreeOptions, train: RowCopy, threads: int) -> dict[str, Any]:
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
    # XGBoost would sum either start in an order set by its threads.
    if params["objective"] in _STARTS_AT_MEAN and "base_score" not in params:
        mean = train.mean_label
        if params["objective"] == "reg:tweedie":  # From 0, XGBoost's gradients are not numbers.
            mean = mean or _XGBOOSTS_LEAST_SHARE
        params["base_score"] = float(np.clip(mean, 1e-6, 1 - 1e-6)) if classes else mean
    elif params["objective"] == "multi:softprob" and "base_score" not in params:
        least = 0.5 / train.all_rows if options.is_automatic else _XGBOOSTS_LEAST_SHARE
        params["base_score"] = _log_shares(train, least)
    elif params["objective"] == "reg:quantileerror" and "base_score" not in params:
        params |= _start_below_a_cap(train, loss_of(params).parameter)
    # Seeding each round by its number lets a resumed run sample as an undisturbed one does.
    return {**params, "nthread": threads, "seed": options.seed, "seed_per_iteration": True}


def _start_below_a_cap(train: RowCopy, alpha: float) -> dict[str, float]:
    """From the highest label, every row has the same gradient, and so no tree would split."""
    rows, (lowest, highest) = train.loaded(sample_rows(train.width)), train.label_range
    is_at_cap = rows.labels >= highest
    if not rows.weights.any() or np.average(is_at_cap, weights=rows.weights) < 1 - alpha:
        return {}
    return {"base_score": highest - _BELOW_A_CAP * (highest - lowest)}


def check_params(options: TreeOptions, feature_set: FeatureSet) -> np.ndarray:
    """Grows a tree on two made-up rows, so that XGBoost refuses bad parameters at once.

    Returns each feature's monotone constraint.
    """
    params = {**options.params, "nthread": 1, "verbosity": 1, "validate_parameters": True}
    if isinstance(named := params.get(MONOTONE), Mapping):
        renamed = dict(zip(feature_set.names, feature_set.xgboost_names, strict=True))
        for name in named:
            require_known(str(name), renamed, f"Trainer {MONOTONE}: there is no feature {{}}")
        params[MONOTONE] = {renamed[str(name)]: named[name] for name in named}
    if params.get("objective") == "multi:softprob":
        params["num_class"] = 2
    rows = xgboost.DMatrix(
        np.zeros((2, feature_set.width)), [1, 1], feature_names=feature_set.xgboost_names
    )
    with blamed_on_params(options.params), warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        try:
            outputs = (booster := xgboost.train(params, rows, 1)).predict(rows).size // 2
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
    directions = directions_of(booster)
    described = zip(feature_set.names, feature_set.xgboost_types, directions, strict=True)
    if unordered := [name for name, kind, direction in described if direction and kind == "c"]:
        raise InputError(
            f"Trainer params: monotone_constraints names {listing(unordered)}, whose categories "
            "have no order. Encode the column as a number, or remove the constraint."
        )
    return directions


def directions_of(booster: xgboost.Booster) -> np.ndarray:
    """Each feature's monotone constraint, however the parameter gave them."""
    directions = np.zeros(booster.num_features(), np.int64)
    stated = re.findall(r"-?\d+", tree_config(booster)["monotone_constraints"])[: len(directions)]
    directions[: len(stated)] = stated
    return directions


def tree_config(booster: xgboost.Booster) -> dict[str, Any]:
    """The parameters of growth, with XGBoost's defaults and without aliases."""
    return json.loads(booster.save_config())["learner"]["gradient_booster"]["tree_train_param"]


@contextmanager
def blamed_on_params(params: Mapping[str, Any]) -> Iterator[None]:
    """Turns XGBoost's error into an InputError, if the user passed it any parameters."""
    try:
        yield
    except xgboost.core.XGBoostError as error:
        if not params:
            raise
        reason = re.sub(r"^\[[\d:]+\] \S+:\d+: ", "", str(error).split("Stack trace")[0].strip())
        raise InputError(
            f"Trainer params: XGBoost refused {dict(params)}: {reason[:400]}"
        ) from None


def _log_shares(train: RowCopy, least: float) -> list[float]:
    """Each class's starting margin. One that has no rows starts as if its share were `least`."""
    margins = np.log(train.class_weights / train.weight + least)
    return (margins - margins.mean()).tolist()
