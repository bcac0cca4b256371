"""Puts a run's model to use by hand, and pins it."""

from pathlib import Path

from fullcount.data.related.settings import paths_of
from fullcount.errors import InputError, notify
from fullcount.model.publishing import moved_tables, publish
from fullcount.model.versions import last_version, set_pin, set_rolled_back
from fullcount.pipeline.config import Config
from fullcount.pipeline.history import History, intact_model, model_digest
from fullcount.pipeline.record import PINNED, PROMOTED_RUN, PROMOTION
from fullcount.pipeline.summary import summarize
from fullcount.storage.mirror import fetched
from fullcount.storage.paths import Location, location_of


def promote(
    config: Config, run_id: str | None, pin: bool = False
) -> tuple[str | None, Location | None]:
    """Puts a run's model to use, whatever the gate said of it. By default, the one in use stays.

    Until the next promotion, a model that is pinned is replaced by no run. Returns the run's whole
    ID, or None for a model from another output, and any pushed version that holds the model.
    """
    with History.locked(config) as history:
        in_use = history.in_use()
        if run_id is None and in_use is None:
            raise InputError(f"No model of {config.name!r} is in use. Name a run with --run.")
        run = in_use.run if in_use and run_id is None else history.chosen(run_id)
        model, evaluation = intact_model(run), summarize(run).get("evaluation")
        if run_id and evaluation and evaluation["failures"]:
            notify(f"The gate did not bless this model: {evaluation['failures'][0]['description']}")
        if run_id and in_use and in_use.is_pinned and not pin:
            notify(f"The model of run {in_use.run.run_id} is no longer pinned.")
        is_elsewhere = run_id is None and history.is_used_from_elsewhere()
        properties = {PROMOTED_RUN: run.run_id, PINNED: (pin and not is_elsewhere) or None}
        run.promotions.append(step := history.new_step(PROMOTION, properties, {"model": model}))
        version = None
        if config.push_to:
            history.save(run)  # The push alone then decides, wherever this is cut short.
            to = location_of(config.push_to)
            if is_elsewhere:
                version = last_version(to)
            else:
                moved = moved_tables(model.uri, paths_of(config.related), Path(config.path).parent)
                version = publish(fetched(model.uri), to, config.name, moved)
                set_rolled_back(to, history.rolled_back() - {model_digest(run)})
            set_pin(to, version if pin else None)
        step.properties["pushed_destination"], step.state = version and str(version), "complete"
        history.save(run)
        history.export()
    return None if is_elsewhere else run.run_id, version
