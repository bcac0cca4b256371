"""Searches for parameters with Optuna. Trials are kept, so that a killed search goes on."""

import pickle
import time
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import optuna

from fullcount.engine.progress import progress_bar
from fullcount.errors import notify
from fullcount.model.options import DIMENSIONS, Search
from fullcount.model.training.folds import Candidate, best_of
from fullcount.storage.files import atomic_path
from fullcount.storage.mirror import fetched, send

# Before this many evaluations of the held-out rows, a slow starter cannot be told from a poor one.
_STEPS_BEFORE_PRUNING, _STEPS_BETWEEN = 20, 5
_TRIALS_BEFORE_LEARNING = 6
# A range over this factor is searched by its logarithm.
_WIDE_RANGE = 20

Grow = Callable[[dict[str, Any], Callable[[int, float], bool]], Candidate]


def tune(
    search: Search, presets: Sequence[Candidate], grow: Grow, seed: int, folder: Path
) -> list[Candidate]:
    """A candidate for each trial. Parameters that are not searched come from the best preset."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(
            seed=seed % 2**32, n_startup_trials=_TRIALS_BEFORE_LEARNING
        ),
        pruner=optuna.pruners.MedianPruner(3, _STEPS_BEFORE_PRUNING, _STEPS_BETWEEN),
    )
    space = {name: _distribution(name, *bounds) for name, bounds in search.ranges.items()}
    start = best_of(presets).params
    candidates = list[Candidate]()
    spent = 0.0
    if finished := len(list(fetched(folder).glob("[0-9]*"))):
        notify(f"Tuning: continuing with {finished:,} trials done.")
    total = 100 if search.trials > 10**9 else int(search.trials)

    def completed() -> int:
        return int(total * max(len(candidates) / search.trials, spent / search.seconds))

    with progress_bar("Tuning", total, completed):
        for number in count():
            if number >= search.trials or spent >= search.seconds:
                break
            trial = study.ask(space)
            candidate, seconds = _run(trial, {**start, **trial.params}, grow, folder / str(number))
            if candidate.is_pruned:
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
            else:
                study.tell(trial, candidate.loss)
            candidates, spent = [*candidates, candidate], spent + seconds
    return candidates


def _run(trial: Any, params: dict[str, Any], grow: Grow, path: Path) -> tuple[Candidate, float]:
    """Runs a trial, or replays a stored one's reports, so that later trials are the same too."""

    def should_prune(step: int, loss: float) -> bool:
        trial.report(loss, step)
        reports.append((step, loss))
        return trial.should_prune()

    reports: list[tuple[int, float]] = []
    if path.exists():
        candidate, seconds, reports = pickle.loads(path.read_bytes())
        for step, loss in reports:
            trial.report(loss, step)
        return candidate, seconds
    started = time.monotonic()
    candidate = grow(params, should_prune)
    seconds = time.monotonic() - started
    with atomic_path(path) as temporary:
        temporary.write_bytes(pickle.dumps((candidate, seconds, reports)))
    send([path])
    return candidate, seconds


def _distribution(name: str, low: float, high: float) -> Any:
    by_logarithm = high >= _WIDE_RANGE * low > 0
    if DIMENSIONS[name].is_whole:
        return optuna.distributions.IntDistribution(int(low), int(high), log=by_logarithm)
    return optuna.distributions.FloatDistribution(low, high, log=by_logarithm)
