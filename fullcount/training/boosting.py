"""The boosting loop: rounds over one matrix or successive windows, with checkpoints."""

import json
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xgboost

from fullcount.engine import atomic_path, machine
from fullcount.engine.progress import progress_bar

_CHECKPOINT_SECONDS = 5.0
_HIGHER_IS_BETTER = ("auc", "map", "ndcg", "pre")

_log = logging.getLogger(__name__)


@dataclass
class Progress:
    """The model so far. `curve` has each eval metric after each round that this run grew."""

    booster: xgboost.Booster | None = None
    rounds: int = 0
    curve: dict[str, list[float]] = field(default_factory=dict)

    @property
    def best_round(self) -> int:
        """How many rounds gave the best value of the last metric, which XGBoost also stops on."""
        name, values = list(self.curve.items())[-1]
        best = max if name.partition("@")[0].removesuffix("pr") in _HIGHER_IS_BETTER else min
        return values.index(best(values)) + 1

    def has_stalled(self, patience: int | None) -> bool:
        return bool(patience and self.curve and self.rounds - self.best_round >= patience)


class Checkpoint:
    """One file, named after everything that decides the model, so a stale one is never found."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._due = time.monotonic() + _CHECKPOINT_SECONDS

    def load(self) -> Progress | None:
        if not self._path.exists():
            return None
        try:
            booster = xgboost.Booster(model_file=bytearray(self._path.read_bytes()))
            progress = Progress(booster, **json.loads(booster.attr("progress") or ""))
        except ValueError:
            _log.warning("Checkpoint %s is damaged; training starts over.", self._path)
            return None
        booster.set_attr(progress=None)
        _log.warning("Continuing an interrupted training from round %d.", progress.rounds)
        return progress

    def save_if_due(self, booster: xgboost.Booster, progress: Progress) -> None:
        started = time.monotonic()
        if started < self._due:
            return
        booster.set_attr(progress=json.dumps({"rounds": progress.rounds, "curve": progress.curve}))
        with atomic_path(self._path) as path:
            path.write_bytes(booster.save_raw("ubj"))
        booster.set_attr(progress=None)
        # However large the model grows, saving it takes at most a twentieth of the time.
        now = time.monotonic()
        self._due = now + max(_CHECKPOINT_SECONDS, 20 * (now - started))

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)


def boost(
    progress: Progress,
    params: dict[str, Any],
    visits: Sequence[tuple[int, int]],
    load_window: Callable[[int], xgboost.DMatrix],
    watched: xgboost.DMatrix | None,
    patience: int | None,
    checkpoint: Checkpoint,
) -> xgboost.Booster:
    """Advances `progress` through `visits`, and returns the trees worth keeping."""
    booster = None
    with progress_bar("Growing trees", visits[-1][1], lambda: progress.rounds):
        for window, end in visits:
            if progress.rounds >= end or progress.has_stalled(patience):
                continue
            matrix = load_window(window)
            if booster is None:
                booster = xgboost.Booster(params, [matrix], progress.booster)
                progress.booster = booster
            while progress.rounds < end and not progress.has_stalled(patience):
                if any(key.startswith("colsample_") for key in params):
                    _renew_column_sampler(booster)
                booster.update(matrix, booster.num_boosted_rounds())
                progress.rounds += 1
                if watched is not None:
                    _extend_curve(progress.curve, booster.eval(watched))
                checkpoint.save_if_due(booster, progress)
            del matrix
            machine.resident_memory()  # Hands the window's memory back before the next is built.
    assert progress.booster is not None
    surplus = progress.rounds - progress.best_round if patience else 0
    return progress.booster[: progress.booster.num_boosted_rounds() - surplus]


def _renew_column_sampler(booster: xgboost.Booster) -> None:
    """Makes this round's columns follow from its own seed, as a resumed run needs.

    The sampler keeps a random state that no checkpoint holds. XGBoost builds a new one when the
    tree method changes, which takes effect when the configuration is next read.
    """
    booster.set_param("tree_method", "approx")
    booster.save_config()
    booster.set_param("tree_method", "hist")


def _extend_curve(curve: dict[str, list[float]], report: str) -> None:
    for entry in report.split()[1:]:
        name, _, value = entry.removeprefix("eval-").rpartition(":")
        # The last digits depend on the order in which threads summed.
        curve.setdefault(name, []).append(float(f"{float(value):.8g}"))
