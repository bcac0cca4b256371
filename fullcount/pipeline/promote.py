"""Puts any run's model to use, whatever the gate said of it."""

from fullcount.errors import notify
from fullcount.model.publishing import publish
from fullcount.pipeline.config import Config
from fullcount.pipeline.history import History
from fullcount.pipeline.in_use import PROMOTED_RUN, PROMOTION, intact_model
from fullcount.pipeline.mlmd import Recording
from fullcount.storage.mirror import fetched
from fullcount.storage.paths import Place, place_of


def promote(config: Config, run_id: str) -> tuple[str, Place | None]:
    """The run's whole ID and, if the config pushes, the version that now holds its model."""
    with History.locked(config) as history:
        history.relocate()
        model = intact_model(history, run_id := history.chosen(run_id))
        if (found := history.summary(run_id).get("evaluation")) and not found["blessed"]:
            notify(f"The gate did not bless this model: {found['failures'][0]['description']}")
        # First, so that a push that fails leaves the earlier model in use everywhere.
        version = None
        if config.push_to:
            version = publish(fetched(model.uri), place_of(config.push_to), config.name)
        properties = {PROMOTED_RUN: run_id, "pushed_destination": version and str(version)}
        names = config.name, "", PROMOTION
        Recording(history.store, names, properties, {"model": model}).succeed({}, None)
        history.commit()
    return run_id, version
