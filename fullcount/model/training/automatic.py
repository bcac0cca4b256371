"""Compares models on rows held out of train, and keeps the best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import xgboost

from fullcount.engine import Parallelism
from fullcount.engine.progress import progress_bar
from fullcount.errors import notify
from fullcount.model.inputs import FeatureSet
from fullcount.model.options import Search, without_aliases
from fullcount.model.training.boosting import is_higher_better
from fullcount.model.training.calibration import HeldOut
from fullcount.model.training.folds import (
    STEP,
    Blender,
    Candidate,
    Fold,
    best_of,
    cross_validate,
    grow_blend,
    make_folds,
    seeds_for,
)
from fullcount.model.training.growth import Grower, GrownModel
from fullcount.model.training.job import DEFAULT_ROUNDS, Defaults, TreeJob, choose_defaults
from fullcount.model.training.matrices import ENOUGH_ROWS, Matrices, complete_params
from fullcount.model.training.row_copy import RowCopy, Rows
from fullcount.model.tree_inference import scores_of

# The final model's rounds, over those of a model on four folds.
_MORE_ROUNDS = 1.1
# If more than this share of the rows was held out, the model is grown again with them. The default
# model holds out that much only where its time matters.
_MOST_UNUSED, _MOST_UNUSED_BY_DEFAULT = 0.02, 0.15
# A preset is pruned if its loss is this share above the first preset's, after this many rounds.
_HOPELESS, _ROUNDS_TO_CATCH_UP = 0.1, 200
# A loss is as good as the lowest within this share of what training has gained.
_PLATEAU = 0.01
# The rounds times the rate by which boosting has learned nearly all of a plain signal.
_LEAST_LEARNING = 6
# Only the best trials may join the blend, which would otherwise fit the held-out rows' noise.
_BLENDED_TRIALS = 8


@dataclass
class ModelSelection:
    """Chooses the parameters and the number of rounds, and grows the model.

    Attributes:
        holdout: Training rows that are not among `train`. Those in a gap judge nothing.
        shared: The parameters that every model has, the user's among them.
        report: Receives what was chosen, for metrics.json.
        held_out: Receives the chosen model's held-out scores, if the options need them.
    """

    job: TreeJob
    feature_set: FeatureSet
    train: RowCopy
    holdout: RowCopy
    shared: dict[str, Any]
    base: xgboost.Booster | None
    parallelism: Parallelism
    report: dict[str, Any] = field(default_factory=dict)
    held_out: HeldOut | None = None

    def grow(self) -> GrownModel:
        options, whole = self.job.options, self.train + self.holdout
        defaults = self._defaults(whole).overridden_by(options)
        is_plain = self.base is None and not whole.is_sample
        is_averaged = defaults.folds > 1 and is_plain and options.method in ("auto", "memory")
        grown = self._grow_blend(defaults) if is_averaged else self._grow_one(defaults)
        return grown.in_units_of(self.train.label_scale)

    def _defaults(self, whole: RowCopy) -> Defaults:
        options, join = self.job.options, self.job.join
        if not options.is_automatic:
            return Defaults([{}], 1, DEFAULT_ROUNDS, 0)
        defaults = choose_defaults(whole.all_rows, whole.width, whole.target.outputs)
        if whole.target.classes:
            shares = [weight / whole.weight for weight in whole.class_weights.tolist() if weight]
            # Among many classes, each is small without being rare.
            return defaults.for_rarest_class(min(shares) * len(shares) / 2)
        if join and join.outcome and "objective" not in options.params:
            return defaults.for_tails_of(whole.loaded(ENOUGH_ROWS).labels)
        return defaults

    @property
    def _by_time(self) -> bool:
        groups, latest = self.job.groups, self.holdout.outside_the_gap
        return bool(groups and groups.is_by_time and self.train.rows and latest.rows)

    @cached_property
    def _shared_while_judging(self) -> dict[str, Any]:
        """A start at all rows' mean would know the latest level, which learning could only lose."""
        if self._by_time and self.train.weight and self.base is None:
            return complete_params(self.job.options, self.train, self.parallelism.worker_count)
        return self.shared

    @property
    def _more_rounds(self) -> float:
        """With more rows, the final model takes more rounds before it overfits."""
        return math.sqrt(1 + self.holdout.all_rows / self.train.all_rows)

    def _least_rounds(self, params: dict[str, Any]) -> int:
        """The latest rows may be of an unseen season, in which any learning seems to harm."""
        options = self.job.options
        if (
            not (self._by_time and options.is_automatic)
            or options.tune is not None
            or self.base is not None
        ):
            return 0
        return round(_LEAST_LEARNING / params["eta"] / self._more_rounds)

    def _grower(self, rows: RowCopy) -> Grower:
        return Grower(self.job, self.feature_set, rows, self.parallelism)

    def _grow_blend(self, defaults: Defaults) -> GrownModel:
        whole = self.train + self.holdout
        size = f"{whole.rows:,} rows of {whole.width} features"
        notify(f"Training {whole.target.task} trees on {size}, in memory.")
        matrices = (grower := self._grower(whole)).matrices
        if self._by_time:
            latest, more = self.holdout.outside_the_gap.loaded(), self._more_rounds
            folds = [Fold.of(matrices.binned(self.train.loaded()), latest, matrices)]
        else:
            seed, more = self.job.options.seed, _MORE_ROUNDS
            folds = make_folds(whole.loaded(), whole.groups, defaults.folds, seed, matrices)
        presets, trials = self._candidates(folds, defaults)
        candidates, (loss, weights) = presets + trials, self._blend(folds, presets, trials)
        if self._is_cut_short(
            candidates[int(weights.argmax())], first := presets[0].params, matrices
        ):
            least = self._least_rounds(first)
            longer = cross_validate(folds, first, self._shared_while_judging, least, None)
            candidates, loss, weights = [longer], longer.curve_at_best, np.ones(1)
        models = []
        for candidate, weight in zip(candidates, weights.tolist(), strict=True):
            rounds = min(defaults.most_rounds, round(more * candidate.rounds))
            seeds = seeds_for(rounds * whole.target.outputs, weight)
            model = {"params": candidate.params, "rounds": rounds, "weight": weight, "seeds": seeds}
            models += [model] if weight else []
        if self.job.options.calibrates:
            margins = np.tensordot(weights, [candidate.margins for candidate in candidates], 1)
            rows = Rows(*map(np.concatenate, zip(*(f.held_rows for f in folds), strict=True)))
            scores = scores_of(margins, self.shared["objective"])
            by_fold = np.repeat(range(len(folds)), [len(f.held_rows.labels) for f in folds])
            held_out = HeldOut(rows, scores, by_fold if self.job.groups else None, self._by_time)
            self.held_out = held_out.in_units_of(whole.label_scale)
        leading = candidates[int(weights.argmax())]
        holdout_rows = sum(fold.holdout.num_row() for fold in folds)
        self._report_choice(models, len(folds), holdout_rows, leading.metric, loss)
        self.report["curve_step"] = STEP
        forest = grow_blend(models, partial(matrices.binned, whole.loaded()), self.shared)
        curve = {leading.metric: leading.curve}
        return GrownModel(forest, forest.rounds, whole.rows, curve, "memory", grower.has_gaps)

    def _is_cut_short(self, leading: Candidate, params: dict[str, Any], matrices: Matrices) -> bool:
        """Whether the latest rows stopped it early, though rows held out at random do not."""
        if leading.rounds >= self._least_rounds(leading.params):
            return False
        rows, least = (self.train + self.holdout).loaded(), self._least_rounds(params)
        folds = make_folds(rows, np.empty(0), 1, self.job.options.seed, matrices)
        return cross_validate(folds, params, self.shared, least, least).rounds > least / 2

    def _blend(
        self, folds: Sequence[Fold], presets: list[Candidate], trials: list[Candidate]
    ) -> tuple[float, np.ndarray]:
        """The held-out loss, and each candidate's weight. Trials count only if they lower it."""
        candidates = presets + trials
        if self.job.options.params.keys() & {"objective", "eval_metric"}:
            best = int(np.argmin([candidate.loss for candidate in candidates]))
            return candidates[best].curve_at_best, np.eye(len(candidates))[best]
        blender = Blender(folds, len(self.train.target.classes))
        loss, weights = blender.best_blend(presets)
        blends = [(loss, np.pad(weights, (0, len(trials))))]
        if self.job.options.tune is not None:
            self.report["default_loss"] = loss * self.train.label_scale
            blends.append(blender.best_blend(candidates))
        return min(blends, key=lambda blend: blend[0])

    def _grow_one(self, defaults: Defaults) -> GrownModel:
        train, holdout, params = self.train, self.holdout.outside_the_gap, defaults.presets[0]
        whole, no_rows = train + self.holdout, replace(holdout, files=[])
        if not (train.rows and holdout.rows):
            rounds = defaults.patience or defaults.most_rounds
            notify(f"Too few rows to hold any out, so the Trainer grows {rounds} rounds.")
            return self._grower(whole).run(self.shared | params, rounds, None, no_rows, self.base)
        grower = self._grower(train)
        if self.job.options.tune is not None:
            watched = grower.watched(holdout, stops_early=True)
            fold = Fold.of(grower.tuning_sample(self.shared | params), watched, grower.matrices)
            params = best_of(chain(*self._candidates([fold], defaults))).params
            del fold, watched
        stopping = defaults.most_rounds, defaults.patience or None
        grown = grower.run(self._shared_while_judging | params, *stopping, holdout, self.base)
        if grown.rounds < (least := self._least_rounds(params)):
            grown = grower.run(self._shared_while_judging | params, least, None, holdout, None)
        if self.job.options.calibrates:
            self.held_out = grower.held_out(grown, holdout)
        metric, values = list(grown.curve.items())[-1]
        is_default, rounds = self.job.options.is_automatic, grown.rounds
        unused = (_MOST_UNUSED_BY_DEFAULT if is_default else _MOST_UNUSED) * whole.all_rows
        if self._by_time and is_default and not is_higher_better(metric):
            rounds = max(least, _end_of_plateau(values))
        if (grows_again := self._by_time or holdout.all_rows > unused) and is_default:
            rounds = min(defaults.most_rounds, round(self._more_rounds * rounds))
        models = [{"params": params, "rounds": rounds, "weight": 1.0, "seeds": 1}]
        loss = values[grown.rounds - 1]
        self._report_choice(models, 1, holdout.all_rows, metric, loss, grows_again)
        if not grows_again:
            return grown
        again = self._grower(whole).run(self.shared | params, rounds, None, no_rows, self.base)
        return replace(again, curve=grown.curve)

    def _candidates(
        self, folds: Sequence[Fold], defaults: Defaults
    ) -> tuple[list[Candidate], list[Candidate]]:
        """The cross-validated presets, and the best trials of `tune`."""
        options, candidates = self.job.options, list[Candidate]()

        def grow(params: dict[str, Any], *should_prune: Any) -> Candidate:
            stopping = defaults.most_rounds, defaults.patience
            return cross_validate(
                folds, params, self._shared_while_judging, *stopping, *should_prune
            )

        with progress_bar("Growing trees", len(defaults.presets), candidates.__len__):
            candidates.append(grow(defaults.presets[0]))
            candidates += (
                grow(preset, partial(_is_hopeless, candidates[0]))
                for preset in defaults.presets[1:]
            )
        if options.tune is None:
            return candidates, []
        from fullcount.model.training.tuning import tune

        search = Search.of(options.tune, options.params)
        # A trial's result depends on how many rows fit the budget.
        folder = self.job.work_dir / f"trials-{folds[0].train.num_row()}"
        trials = tune(search, candidates, grow, options.seed, folder)
        self.report["trials"] = [
            {
                "params": trial.params,
                "rounds": trial.rounds,
                "loss": trial.curve_at_best * self.train.label_scale,
                "pruned": trial.is_pruned,
            }
            for trial in trials
        ]
        self.report["default_loss"] = best_of(candidates).curve_at_best * self.train.label_scale
        finished = (trial for trial in trials if not trial.is_pruned)
        return candidates, sorted(finished, key=lambda trial: trial.loss)[:_BLENDED_TRIALS]

    def _report_choice(
        self,
        models: Sequence[dict[str, Any]],
        folds: int,
        rows: int,
        metric: str,
        loss: float,
        grows_again: bool = True,
    ) -> None:
        loss *= self.train.label_scale
        selection = "latest" if self._by_time else "folds" if folds > 1 else "random"
        held_out = {"how": selection, "folds": folds, "rows": rows, "metric": metric, "loss": loss}
        self.report |= {"models": models, "held_out": held_out}
        basis = {
            "latest": f"the latest {rows:,} training rows",
            "folds": f"{folds} folds of the training rows",
            "random": f"{rows:,} rows held out of train",
        }
        choice = " and ".join(map(partial(_described, shared=self.shared), models))
        tuned = f" after {len(self.report['trials'])} trials" if "trials" in self.report else ""
        then = " The model is then grown on all the training rows." * grows_again
        notify(f"Chose {choice}{tuned}, judged on {basis[selection]}: {metric} {loss:.5g}.{then}")


def _end_of_plateau(losses: Sequence[float]) -> int:
    """Where one period's curve is flat, chance sets its lowest point, and stopping early costs."""
    limit = min(losses) + _PLATEAU * (losses[0] - min(losses))
    return max(at for at, loss in enumerate(losses, 1) if at == 1 or loss <= limit)


def _is_hopeless(leader: Candidate, step: int, loss: float) -> bool:
    best = min(leader.losses[:step])
    return step * STEP >= _ROUNDS_TO_CATCH_UP and loss > best + _HOPELESS * abs(best)


def _described(model: dict[str, Any], shared: dict[str, Any]) -> str:
    params = {"max_depth": 6, "eta": 0.3} | without_aliases(shared) | model["params"]
    weight = f" ({model['weight']:.0%})" if model["weight"] < 1 else ""
    shape = f"depth {params['max_depth']} at rate {float(params['eta']):.3g}"
    return f"{model['rounds']} rounds of {shape}{weight}"
