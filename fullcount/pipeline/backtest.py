"""Trains and judges a config on each of its last periods, as if it had been run then."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fullcount.data.ingest.settings import TIME, Backtest, EmptyPeriod
from fullcount.engine.processes import POOL
from fullcount.errors import InputError, notify
from fullcount.evaluation.labels import MOST_UNKNOWN
from fullcount.evaluation.options import NO_GATE, EvaluationOptions
from fullcount.pipeline.artifact import Artifact, read_evaluation
from fullcount.pipeline.config import Config, ValidationConfig
from fullcount.pipeline.execute import RunOptions, execute
from fullcount.pipeline.graph import Node, examples_of, graph_of
from fullcount.pipeline.history import History
from fullcount.pipeline.step import BACKTEST
from fullcount.storage.layout import output_folder
from fullcount.storage.listing_cache import caching_listings
from fullcount.storage.locations import discard

# The artifacts of one period, by their step and key.
_Outputs = dict[tuple[str, str], Artifact]
# Hidden, since it is removed whole, and a user may keep results in a folder named "backtest".
_FOLDER = ".backtest"
_FIRST = ("Join", "first")
_TRAINING = ("StatisticsGen", "SchemaGen", "Transform", "Trainer")
# The ages, in periods, at which a model is judged again. All of them would take the square's time.
_AGES = {*range(1, 7), *(factor << power for factor in (2, 3) for power in range(2, 12))}


@caching_listings()
def backtest(config: Config, periods: int, length: str | None = None) -> dict[str, Any]:
    """Leaves no run and no artifact. `length` is that of a period, by default that of eval."""
    if config.examples.split_by_time is None:
        raise InputError(
            f"{config.path}: a backtest needs the rows in order of time. Set {TIME} to the column "
            "that has it."
        )
    config.require_extras()
    judging = EvaluationOptions(
        gate=NO_GATE, output=(config.evaluation or EvaluationOptions()).output
    )
    validation = ValidationConfig(config.validation.schema)
    config = replace(config, evaluation=judging, validation=validation, push_to=None, refit=False)
    with History.locked(config, may_be_empty=True), POOL.kept(), config.placing_errors():
        discard([folder := config.output / _FOLDER])  # What a killed one left.
        try:
            steps = _Steps(config)
            results = list(steps.results(Backtest(n, periods, length) for n in range(periods)))
        finally:
            discard([folder])
    measured = {name for result in results for name in result["metrics"]}
    loss = next((name for name in ("logloss", "quantile_loss") if name in measured), "rmse")
    named = {"pipeline": config.name, "time": config.examples.split_by_time, "loss": loss}
    return named | {"periods": results, "ageing": list(_ageing(results, loss))}


class _Steps:
    def __init__(self, config: Config) -> None:
        self._config, self._graph, self._executions = config, graph_of(config), 0

    def results(self, periods: Iterable[Backtest]) -> Iterator[dict[str, Any]]:
        """Oldest first. Each has the metrics that the `earlier_models` get on its rows."""
        models, examples = dict[int, _Outputs](), examples_of(self._config)
        for number, period in enumerate(periods):
            try:
                outputs = self._examples(period)
            except EmptyPeriod as empty:
                notify(str(empty))
                figures: Any = {"rows": 0, "train_rows": 0, "metrics": {}, "constant": {}}
                yield {**empty.bounds, **figures, "earlier_models": []}
                continue
            if joining := self._graph.get("Join"):
                # Earlier models are judged on these rows, so all have the first one's features.
                first = {_FIRST: models[min(models)][examples]} if models else {}
                inputs = {**joining.inputs, **({"judged_examples": _FIRST} if first else {})}
                outputs |= self._run("Join", replace(joining, inputs=inputs), outputs | first)
            for name in _TRAINING:
                outputs |= self._run(name, self._graph[name], outputs)
            models[number], rows = outputs, {examples: outputs[examples]}
            if transformed := outputs.get(("Transform", "transformed_examples")):
                discard([transformed.uri])
            judged = {
                number - trained: self._evaluation(model | rows)
                for trained, model in reversed(models.items())
                if number - trained in {0, *_AGES}
            }
            by_time, fresh = (
                json.loads(outputs["ExampleGen", "examples"].custom["time_split"]),
                judged.pop(0),
            )
            yield {
                **by_time["period"],
                "rows": fresh["rows"],
                "train_rows": by_time["splits"][0]["rows"],
                **{key: fresh[key] for key in ("metrics", "constant")},
                "earlier_models": [
                    {"age": age, "rows": result["rows"], "metrics": result["metrics"]}
                    for age, result in judged.items()
                ],
            }

    def _examples(self, period: Backtest) -> _Outputs:
        node: Any = self._graph["ExampleGen"]
        settings = replace(node.settings, ingest=replace(node.settings.ingest, backtest=period))
        return self._run("ExampleGen", replace(node, settings=settings), {})

    def _evaluation(self, outputs: _Outputs) -> dict[str, Any]:
        evaluated = self._run("Evaluator", self._graph["Evaluator"], outputs)
        return read_evaluation(evaluated["Evaluator", "evaluation"].uri)

    def _run(self, name: str, node: Node, earlier: _Outputs) -> _Outputs:
        config, settings = self._config, node.settings.resolved()
        self._executions += 1
        outputs = {
            key: [Artifact(kind, str(output_folder(config.output, _FOLDER, key, self._executions)))]
            for key, kind in settings.outputs().items()
        }
        inputs = {key: [earlier[source]] for key, source in node.inputs.items()}
        options = RunOptions(config.parallelism_of(node.section), is_temporary=True)
        execute(BACKTEST + name, settings, inputs, outputs, options)
        return {(name, key): artifact for key, (artifact,) in outputs.items()}


def _ageing(periods: Sequence[Mapping[str, Any]], loss: str) -> Iterator[dict[str, Any]]:
    """For each age, the loss of the models that had it, and of fresh ones on the same rows."""
    by_age = dict[int, list[tuple[float, ...]]]()
    for period in (period for period in periods if loss in period["metrics"]):
        for model in {**period, "age": 0}, *period["earlier_models"]:
            if abs(unscored := period["rows"] - model["rows"]) > MOST_UNKNOWN * period["rows"]:
                notify(
                    f"The ageing leaves out the model of age {model['age']} on the period from "
                    f"{period['start']}: {abs(unscored):,} rows have a class that only it, or only "
                    "the fresh model, knows."
                )
            elif loss in model["metrics"]:
                losses = model["metrics"][loss], period["metrics"][loss]
                by_age.setdefault(model["age"], []).append((*losses, period["rows"]))
    for age, entries in sorted(by_age.items()):
        table = np.array(entries)
        aged, fresh = np.average(table[:, :2], axis=0, weights=table[:, 2]).tolist()
        figures = {
            "loss": aged,
            "fresh_loss": fresh,
            "increase": aged / fresh - 1 if fresh else 0.0,
        }
        yield {"age": age, "periods": len(entries), **figures}
