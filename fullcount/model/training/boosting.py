"""Boosting with XGBoost: its rounds, learning curve and checkpoints, and edits to its model."""

import json
import math
import pickle
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import xgboost

from fullcount.errors import InputError, notify
from fullcount.model.xgboost_format import booster_of, document_of, parse_model, scale_leaves
from fullcount.storage.files import atomic_path
from fullcount.storage.mirror import fetched, send

Saved = TypeVar("Saved")

_CHECKPOINT_SECONDS = 5.0
_HIGHER_IS_BETTER = ("auc", "map", "ndcg", "pre")


class Forest:
    """XGBoost's JSON model, for what its API lacks: joining, scaling and adding trees."""

    def __init__(self, booster: xgboost.Booster) -> None:
        self._document = parse_model(booster.save_raw("json"))
        self.model = self._document["learner"]["gradient_booster"]["model"]

    @property
    def document(self) -> bytes:
        return document_of(self._document)

    @property
    def width(self) -> int:
        return int(self._document["learner"]["learner_model_param"]["num_feature"])

    @property
    def rounds(self) -> int:
        return len(self.model["iteration_indptr"]) - 1

    def booster(self, params: dict[str, Any]) -> xgboost.Booster:
        return booster_of(self._document, params)

    def extend(self, other: "Forest") -> None:
        before = len(self.model["trees"])
        self.model["iteration_indptr"] += [before + i for i in other.model["iteration_indptr"][1:]]
        self.model["tree_info"] += other.model["tree_info"]
        self.model["trees"] += [{**t, "id": before + t["id"]} for t in other.model["trees"]]
        self.model["gbtree_model_param"]["num_trees"] = str(len(self.model["trees"]))

    def add_round(self, trees: Sequence[dict[str, Any]]) -> None:
        """`trees` has one for each output."""
        before = len(self.model["trees"])
        self.model["trees"] += [{**tree, "id": before + at} for at, tree in enumerate(trees)]
        self.model["tree_info"] += range(len(trees))
        self.model["iteration_indptr"].append(before + len(trees))
        self.model["gbtree_model_param"]["num_trees"] = str(before + len(trees))

    def clear(self) -> None:
        """Leaves only the starting margin."""
        self.model.update(trees=[], tree_info=[], iteration_indptr=[0])
        self.model["gbtree_model_param"]["num_trees"] = "0"

    def scale(self, factor: float) -> None:
        for tree in self.model["trees"]:
            scale_leaves(tree, factor)

    def scale_start(self, factor: float) -> None:
        """Scales the `base_score` of a model with one output."""
        params = self._document["learner"]["learner_model_param"]
        params["base_score"] = f"[{float(params['base_score'].strip('[]')) * factor:.9E}]"


def is_higher_better(metric: str) -> bool:
    return metric.partition("@")[0].removesuffix("pr") in _HIGHER_IS_BETTER


def parse_eval(report: str) -> dict[str, float]:
    """Parses the text of `Booster.eval`, without the digits that depend on how threads summed."""
    entries = (entry.removeprefix("eval-").rpartition(":") for entry in report.split()[1:])
    return {name: float(f"{float(value):.8g}") for name, _, value in entries}


@dataclass
class Progress:
    """The model so far. `curve` has each eval metric after each round that this run grew."""

    booster: xgboost.Booster | None
    patience: int | None
    rounds: int = 0
    curve: dict[str, list[float]] = field(default_factory=dict)

    @property
    def kept_rounds(self) -> int:
        """With early stopping, the rounds up to the last metric's best value, as in XGBoost."""
        if not (self.patience and self.curve):
            return self.rounds
        name, values = list(self.curve.items())[-1]
        best = max if is_higher_better(name) else min
        return values.index(best(values)) + 1

    @property
    def has_stalled(self) -> bool:
        return self.patience is not None and self.rounds - self.kept_rounds >= self.patience

    def note(self, report: str) -> None:
        """Adds the text of `Booster.eval` to the curve."""
        for name, value in parse_eval(report).items():
            self.curve.setdefault(name, []).append(value)
        if self.patience and math.isnan(self.curve[name][0]):
            raise InputError(
                f"Trainer params: {name} is undefined on the held-out rows, so it cannot tell when "
                "to stop. Choose another `eval_metric`."
            )

    def kept_trees(self) -> xgboost.Booster:
        assert self.booster is not None
        return self.booster[: self.booster.num_boosted_rounds() - self.rounds + self.kept_rounds]

    def encode(self) -> bytearray:
        assert self.booster is not None
        self.booster.set_attr(progress=json.dumps({"rounds": self.rounds, "curve": self.curve}))
        encoded = self.booster.save_raw("ubj")
        self.booster.set_attr(progress=None)
        return encoded

    @classmethod
    def decode(cls, encoded: bytes, patience: int | None) -> "Progress":
        booster = xgboost.Booster(model_file=bytearray(encoded))
        progress = cls(booster, patience, **json.loads(booster.attr("progress") or ""))
        booster.set_attr(progress=None)
        notify(f"Continuing an interrupted training from round {progress.rounds}.")
        return progress


class Checkpoint:
    """One file in the work area, whose key names everything that decides the model."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._due = time.monotonic() + _CHECKPOINT_SECONDS

    def read(self, decode: Callable[[bytes], Saved]) -> Saved | None:
        if not fetched(self._path).exists():
            return None
        try:
            return decode(self._path.read_bytes())
        except (ValueError, EOFError, pickle.UnpicklingError):
            notify(f"Checkpoint {self._path} is damaged; training starts over.")
            return None

    def write_if_due(self, encode: Callable[[], bytes | bytearray]) -> None:
        if (started := time.monotonic()) < self._due:
            return
        with atomic_path(self._path) as path:
            path.write_bytes(encode())
        send([self._path])
        # However large the model grows, saving it takes at most a twentieth of the time.
        now = time.monotonic()
        self._due = now + max(_CHECKPOINT_SECONDS, 20 * (now - started))


def boost(
    progress: Progress,
    params: dict[str, Any],
    rounds: int,
    matrix: xgboost.DMatrix,
    watched: xgboost.DMatrix | None,
    checkpoint: Checkpoint,
) -> None:
    """Advances `progress` to `rounds`, every tree seeing all of `matrix`."""
    booster = progress.booster = xgboost.Booster(params, [matrix], progress.booster)
    while progress.rounds < rounds and not progress.has_stalled:
        if any(key.startswith(("colsample_", "subsample")) for key in params):
            _renew_column_sampler(booster)
        booster.update(matrix, booster.num_boosted_rounds())
        progress.rounds += 1
        if watched is not None:
            progress.note(booster.eval(watched))
        checkpoint.write_if_due(progress.encode)


def _renew_column_sampler(booster: xgboost.Booster) -> None:
    """Makes this round's samples follow from its own seed, as a resumed run needs.

    The sampler keeps a random state that no checkpoint holds, and building it shifts the numbers
    that pick the rows. XGBoost builds a new one when the tree method changes, which takes effect
    when the configuration is next read.
    """
    booster.set_param("tree_method", "approx")
    booster.save_config()
    booster.set_param("tree_method", "hist")
