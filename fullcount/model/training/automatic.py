"""Trains without settings: tries models on rows held out of train, and keeps what did best."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import xgboost

from fullcount.engine import Parallelism
from fullcount.engine.runner import progress_bar
from fullcount.errors import notify
from fullcount.model.inputs import FeatureSet
from fullcount.model.options import Search, by_usual_names
from fullcount.model.training.boosting import Forest
from fullcount.model.training.folds import (
    STEP,
    Blender,
    Fold,
    Member,
    deal_folds,
    grow_blend,
    grow_member,
    seeds_for,
)
from fullcount.model.training.growth import Grown, Growth
from fullcount.model.training.job import Defaults, TreeJob, choose_defaults
from fullcount.model.training.spool import Spool

# All the rows bear more rounds than a fold's do.
_MORE_ROUNDS = 1.1
# A default kind is given up if its loss is this far behind the first kind's, after so many rounds.
_HOPELESS, _ROUNDS_TO_CATCH_UP = 0.1, 200
# Only the best trials may join the blend, which would otherwise fit the held-out rows' noise.
_BLENDED_TRIALS = 8


@dataclass
class Automatic:
    """`held` are training rows that are not among `train`. `report` says what was chosen.

    Attributes:
        shared: The parameters that every model has, the user's among them.
    """

    job: TreeJob
    feature_set: FeatureSet
    train: Spool
    held: Spool
    shared: dict[str, Any]
    base: xgboost.Booster | None
    parallelism: Parallelism
    report: dict[str, Any] = field(default_factory=dict)

    def grow(self) -> Grown:
        options, whole = self.job.options, self.train + self.held
        defaults = choose_defaults(whole.all_rows, whole.width, whole.target.outputs)
        defaults = defaults.yielding_to(options)
        is_plain = self.base is None and not whole.is_sample
        is_averaged = defaults.folds > 1 and is_plain and options.method in ("auto", "memory")
        grown = self._average(defaults) if is_averaged else self._grow_one(defaults)
        if (unit := self.train.unit) == 1:
            return grown
        forest = Forest(grown.booster)
        forest.scale(unit)
        forest.scale_start(unit)
        curve = {name: [unit * value for value in own] for name, own in grown.curve.items()}
        return replace(grown, booster=forest.booster({}), curve=curve)

    @property
    def _by_time(self) -> bool:
        return bool(self.job.latest and self.train.rows and self.held.rows)

    def _growth(self, rows: Spool) -> Growth:
        return Growth(self.job, self.feature_set, rows, self.parallelism)

    def _average(self, defaults: Defaults) -> Grown:
        whole = self.train + self.held
        size = f"{whole.rows:,} rows of {whole.width} features"
        notify(f"Training {whole.target.task} trees on {size}, in memory.")
        matrices = self._growth(whole).matrices
        if self._by_time:
            folds = [Fold(matrices.binned(self.train.loaded()), matrices.plain(self.held.loaded()))]
        else:
            folds = deal_folds(whole.loaded(), defaults.folds, self.job.options.seed, matrices)
        usual, trials = self._members(folds, defaults)
        members, (loss, weights) = usual + trials, self._blend(folds, usual, trials)
        models = []
        for member, weight in zip(members, weights.tolist(), strict=True):
            rounds = min(defaults.most_rounds, round(_MORE_ROUNDS * member.rounds))
            seeds = seeds_for(rounds * whole.target.outputs, weight)
            model = {"params": member.params, "rounds": rounds, "weight": weight, "seeds": seeds}
            models += [model] if weight else []
        leading, held = members[int(weights.argmax())], sum(own.held.num_row() for own in folds)
        self._say(models, len(folds), held, leading.metric, loss)
        self.report["curve_step"] = STEP
        booster = grow_blend(models, partial(matrices.binned, whole.loaded()), self.shared)
        curve = {leading.metric: leading.curve}
        return Grown(booster, booster.num_boosted_rounds(), whole.rows, curve, "memory")

    def _blend(
        self, folds: Sequence[Fold], usual: list[Member], trials: list[Member]
    ) -> tuple[float, np.ndarray]:
        """The held-out loss, and each member's weight. Trials count only if they lower the loss."""
        members = usual + trials
        if self.job.options.params.keys() & {"objective", "eval_metric"}:
            best = int(np.argmin([own.loss for own in members]))
            return members[best].curve_at_best, np.eye(len(members))[best]
        blender = Blender(folds, len(self.train.target.classes))
        loss, weights = blender.best_blend(usual)
        blends = [(loss, np.pad(weights, (0, len(trials))))]
        if self.job.options.tune is not None:
            self.report["default_loss"] = loss * self.train.unit
            blends.append(blender.best_blend(members))
        return min(blends, key=lambda blend: blend[0])

    def _grow_one(self, defaults: Defaults) -> Grown:
        train, held = (self.train, self.held) if self.train.rows else (self.held, self.train)
        growth, params = self._growth(train), defaults.kinds[0]
        if not held.rows:
            notify(
                f"Too few rows to hold any out, so the Trainer grows {defaults.patience} rounds."
            )
            return growth.run(self.shared | params, defaults.patience, None, held, self.base)
        if self.job.options.tune is not None:
            fold = Fold(
                growth.tuning_sample(self.shared | params), growth.matrices.watched(held, True)
            )
            params = min(chain(*self._members([fold], defaults)), key=lambda own: own.loss).params
            del fold
        stopping = defaults.most_rounds, defaults.patience
        grown = growth.run(self.shared | params, *stopping, held, self.base)
        metric, values = list(grown.curve.items())[-1]
        models = [{"params": params, "rounds": grown.rounds, "weight": 1.0, "seeds": 1}]
        self._say(models, 1, held.all_rows, metric, values[grown.rounds - 1])
        if not self._by_time:
            return grown
        unwatched = replace(held, files=[])
        again = self._growth(train + held).run(
            self.shared | params, grown.rounds, None, unwatched, self.base
        )
        return replace(again, curve=grown.curve)

    def _members(
        self, folds: Sequence[Fold], defaults: Defaults
    ) -> tuple[list[Member], list[Member]]:
        """The default kinds, and the best trials."""
        options, members = self.job.options, list[Member]()

        def grow(params: dict[str, Any], *prunes: Any) -> Member:
            stopping = defaults.most_rounds, defaults.patience
            return grow_member(folds, params, self.shared, *stopping, *prunes)

        with progress_bar("Growing trees", len(defaults.kinds), members.__len__):
            members.append(grow(defaults.kinds[0]))
            members += (grow(own, partial(_is_hopeless, members[0])) for own in defaults.kinds[1:])
        if options.tune is None:
            return members, []
        from fullcount.model.training.tuning import tune

        search = Search.of(options.tune, options.params)
        # What a trial gives follows from the rows that fit the budget.
        folder = self.job.work_dir / f"trials-{folds[0].train.num_row()}"
        trials = tune(search, members, grow, options.seed, folder)
        self.report["trials"] = [
            {
                "params": own.params,
                "rounds": own.rounds,
                "loss": own.curve_at_best * self.train.unit,
                "pruned": own.is_pruned,
            }
            for own in trials
        ]
        self.report["default_loss"] = (
            min(members, key=lambda own: own.loss).curve_at_best * self.train.unit
        )
        finished = (own for own in trials if not own.is_pruned)
        return members, sorted(finished, key=lambda own: own.loss)[:_BLENDED_TRIALS]

    def _say(
        self, models: Sequence[dict[str, Any]], folds: int, rows: int, metric: str, loss: float
    ) -> None:
        loss *= self.train.unit
        how = "latest" if self._by_time else "folds" if folds > 1 else "random"
        held_out = {"how": how, "folds": folds, "rows": rows, "metric": metric, "loss": loss}
        self.report |= {"models": models, "held_out": held_out}
        judged = {
            "latest": f"the latest {rows:,} training rows",
            "folds": f"{folds} folds of the training rows",
            "random": f"{rows:,} rows held out of train",
        }
        kinds = " and ".join(map(partial(_described, shared=self.shared), models))
        tuned = f" after {len(self.report['trials'])} trials" if "trials" in self.report else ""
        then = "" if how == "random" else " The model is then grown on all the training rows."
        notify(f"Chose {kinds}{tuned}, judged on {judged[how]}: {metric} {loss:.5g}.{then}")


def _is_hopeless(leader: Member, step: int, loss: float) -> bool:
    best = min(leader.losses[:step])
    return step * STEP >= _ROUNDS_TO_CATCH_UP and loss > best + _HOPELESS * abs(best)


def _described(model: dict[str, Any], shared: dict[str, Any]) -> str:
    params = by_usual_names(shared) | model["params"]
    weight = f" ({model['weight']:.0%})" if model["weight"] < 1 else ""
    shape = f"depth {params['max_depth']} at rate {float(params['eta']):.3g}"
    return f"{model['rounds']} rounds of {shape}{weight}"
