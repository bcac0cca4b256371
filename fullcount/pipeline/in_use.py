"""Which run's model is in use: the last that was blessed or promoted or, with no gate, trained."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ml_metadata.proto import Artifact, Execution

from fullcount.errors import InputError, LedgerError
from fullcount.pipeline.artifact import read_values
from fullcount.pipeline.config import Config
from fullcount.pipeline.history import History, is_intact
from fullcount.pipeline.mlmd import NODE_CONTEXT
from fullcount.storage.paths import Place, place_of

PROMOTION, PROMOTED_RUN = "Promotion", "promoted_run"


class Choice(NamedTuple):
    """The execution that put a run's model to use: its Evaluator, its Trainer or a promotion."""

    execution_id: int
    run_id: str
    how: str


def run_in_use(history: History, has_gate: bool) -> Choice | None:
    run_ids = history.run_ids()
    choices = [
        Choice(own.id, run_id, "promoted")
        for own in promotions(history)
        if own.last_known_state == Execution.COMPLETE
        and (run_id := read_values(own.custom_properties)[PROMOTED_RUN]) in run_ids
    ]
    latest = next(_accepted(history, run_ids[::-1], has_gate), None)
    return max(filter(None, [*choices, latest]), default=None)


def _accepted(history: History, run_ids: list[str], has_gate: bool) -> Iterator[Choice]:
    for run_id in run_ids:
        nodes = history.completed(run_id)
        trainer, judge = nodes.get("Trainer"), nodes.get("Evaluator")
        if trainer and not has_gate:
            yield Choice(trainer.execution.id, run_id, "trained")
        elif trainer and judge and judge.outputs["blessing"].custom_properties["blessed"].int_value:
            yield Choice(judge.execution.id, run_id, "blessed")


def promotions(history: History) -> list[Any]:
    name = f"{history.pipeline}.{PROMOTION}"
    node = history.store.get_context_by_type_and_name(NODE_CONTEXT, name)
    return history.store.get_executions_by_context(node.id) if node else []


def intact_model(history: History, run_id: str) -> Any:
    """The run's Model artifact, after checking its files."""
    if (trainer := history.completed(run_id).get("Trainer")) is None:
        raise InputError(f"Run {run_id} trained no model. Use `fullcount run` first.")
    model = trainer.outputs["model"]
    if model.state == Artifact.DELETED:
        raise InputError(f"`fullcount clean` removed the model of run {run_id}. Use a later run.")
    if not is_intact(model):
        raise LedgerError(
            f"{model.uri}: files of the model are missing or altered. `fullcount run` rebuilds it."
        )
    return model


def model_in_use(config: Config, run_id: str | None = None) -> tuple[str, Place]:
    """Its run and its folder. `run_id` asks for another run's."""
    history, has_gate = History.of(config), config.evaluation is not None
    if run_id is None and (choice := run_in_use(history, has_gate)):
        run_id = choice.run_id
    elif run_id is None and has_gate and (trained := history.latest_with("Trainer")):
        raise InputError(
            f"No model of {config.name!r} has been blessed. Use `fullcount run` first, or "
            f"`fullcount promote` with a run such as {trained}."
        )
    run_id = history.chosen(run_id)
    return run_id, place_of(intact_model(history, run_id).uri)
