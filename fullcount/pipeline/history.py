"""A pipeline's past runs, and which of their models is in use."""

import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from fullcount.credentials import without_credentials
from fullcount.errors import InputError, LedgerError, notify, quote
from fullcount.imports import has_extra, require_extra
from fullcount.pipeline.artifact import Artifact
from fullcount.pipeline.cache import DIGEST_KEY
from fullcount.pipeline.config import Config
from fullcount.pipeline.mlmd_import import MetadataSource
from fullcount.pipeline.record import (
    PROMOTED_RUN,
    PROMOTION,
    RecordFiles,
    RunRecord,
    StepRecord,
    time_digits,
)
from fullcount.pipeline.summary import summarize
from fullcount.storage.digests import digest_of
from fullcount.storage.files import METADATA_FILE, RECORDS_FOLDER
from fullcount.storage.locations import children, contents, is_committed, is_file
from fullcount.storage.locks import locked
from fullcount.storage.mirror import fetched
from fullcount.storage.paths import Location, location_of


class InUse(NamedTuple):
    """`reason` is trained, blessed or promoted, and `since` is when that step started."""

    since: int
    run: RunRecord
    reason: str


class History:
    """The records in a config's output, and the runs that only ML Metadata knows.

    `runs` are the config's, and `all_runs` those of every pipeline there. Both are oldest first.
    """

    def __init__(self, config: Config, may_be_empty: bool = False) -> None:
        self.config, self._files = config, RecordFiles(config.output)
        self._metadata = MetadataSource(config.metadata, config.output)
        recorded = self._files.read_all()
        if config.metadata.host and not recorded:
            require_extra("metadata", "The config's `metadata`")
        self._recorded = {(run.pipeline, run.run_id) for run in recorded}
        imported = self._metadata.runs(besides=self._recorded)
        self.all_runs = sorted([*recorded, *imported], key=lambda run: run.started)
        if not (self.all_runs or may_be_empty):
            raise InputError(f"{config.output} holds no runs. Use `fullcount run` first.")

    @classmethod
    @contextmanager
    def locked(cls, config: Config, may_be_empty: bool = False) -> Iterator["History"]:
        """The history to change, as it is once this process has the output to itself."""
        if config.metadata.host:
            require_extra("metadata", "The config's `metadata`")
        if not may_be_empty:
            cls(config)  # Or a mistyped output would get a lock.
        with locked(config.output, f"Another run is using {config.output}. Waiting for it to end."):
            yield cls(config, may_be_empty)

    @property
    def runs(self) -> list[RunRecord]:
        return [run for run in self.all_runs if run.pipeline == self.config.name]

    def find(self, run_id: str) -> RunRecord | None:
        return next((run for run in self.runs if run.run_id == run_id), None)

    def chosen(self, run_id: str | None, having: str | None = None) -> RunRecord:
        """The run that `run_id` names or starts, or else the last, if possible `having` a step."""
        if not (runs := self.runs):
            root, name = self.config.output, self.config.name
            raise InputError(f"{root} holds no run of {name!r}. Use `fullcount run`.")
        if run_id is None:
            return (self.latest_with(having) if having else None) or runs[-1]
        if exact := self.find(run_id):
            return exact
        if len(matches := [run for run in runs if run.run_id.startswith(run_id)]) != 1:
            fault = f"{len(matches)} runs start with" if matches else "There is no run"
            raise InputError(f"{fault} {quote(run_id)}. `fullcount runs` lists them.")
        return matches[0]

    def latest_with(self, step: str, besides: RunRecord | None = None) -> RunRecord | None:
        """The last run in which `step` was completed."""
        runs = (run for run in reversed(self.runs) if run is not besides)
        return next((run for run in runs if step in run.completed), None)

    def in_use(self) -> InUse | None:
        """The last model that was blessed or promoted or, with no Evaluator, trained."""
        choices = [
            InUse(promotion.started, run, "promoted")
            for run in self.runs
            for promotion in run.promotions
        ]
        accepted = next(filter(None, map(self._accepted, reversed(self.runs))), None)
        return max(filter(None, [*choices, accepted]), key=lambda use: use.since, default=None)

    def _accepted(self, run: RunRecord) -> InUse | None:
        trainer, evaluator = map(run.completed.get, ("Trainer", "Evaluator"))
        if trainer and self.config.evaluation is None:
            return InUse(trainer.started, run, "trained")
        if trainer and evaluator and evaluator.outputs["blessing"].custom.get("blessed"):
            return InUse(evaluator.started, run, "blessed")
        return None

    def published(self, uri: str, digest: str) -> Artifact | None:
        """The recorded artifact in this folder, if it has this content."""
        artifacts = (artifact for run in self.all_runs for artifact in run.artifacts)
        live = (artifact for artifact in artifacts if not artifact.is_removed)
        return next((a for a in live if (a.uri, a.custom.get(DIGEST_KEY)) == (uri, digest)), None)

    def new_run(self, run_id: str) -> RunRecord:
        if run_id in {run.run_id for run in self.all_runs if run.status} | self._metadata.taken_ids:
            raise InputError(f"Run {quote(run_id)} belongs to another pipeline. Choose another ID.")
        self.all_runs.append(run := RunRecord(self.config.name, run_id, self._now()))
        return run

    def new_step(
        self, step: str, properties: dict[str, Any], inputs: Mapping[str, Artifact]
    ) -> StepRecord:
        started, folders = self._now(), {key: [artifact.uri] for key, artifact in inputs.items()}
        execution, shown = str(uuid.uuid4()), without_credentials(properties)
        return StepRecord(step, started, time_digits(started), execution, shown, folders)

    def _now(self) -> int:
        """Later than all that is recorded, even if another machine's clock was ahead."""
        steps = (step for run in self.all_runs for step in (*run.attempts, *run.promotions))
        times = [*(run.started for run in self.all_runs), *(step.started for step in steps)]
        return max(time.time_ns() // 10**6, max(times, default=0) + 1)

    def save(self, run: RunRecord) -> None:
        self._files.write(run)
        self._recorded.add((run.pipeline, run.run_id))

    def export(self) -> None:
        """Brings ML Metadata up to date with the records, where the extra is installed."""
        for run in self.runs:
            if run.status and (run.pipeline, run.run_id) not in self._recorded:
                self.save(run)  # A run from before there were records gets one.
        if has_extra("metadata"):
            from fullcount.pipeline.mlmd import export_runs

            recorded = [run for run in self.runs if (run.pipeline, run.run_id) in self._recorded]
            export_runs(self._metadata, recorded)


def has_history(config: Config) -> bool:
    """False where only the pushed versions were deployed, without the output."""
    if config.metadata.host and has_extra("metadata"):
        return True
    return bool(children(config.output / RECORDS_FOLDER)) or is_file(config.output / METADATA_FILE)


def is_intact(artifact: Artifact) -> bool:
    """Whether its files are as they were written. One with no digest can only be taken on trust."""
    if artifact.is_removed or not is_committed(location_of(artifact.uri)):
        return False
    written = artifact.custom.get(DIGEST_KEY)
    return written is None or digest_of(contents(artifact.uri)) == written


def intact_model(run: RunRecord) -> Artifact:
    """The run's Model artifact, after checking its files."""
    if (trainer := run.completed.get("Trainer")) is None:
        raise InputError(f"Run {run.run_id} trained no model. Use `fullcount run` first.")
    if (model := trainer.outputs["model"]).is_removed:
        raise InputError(
            f"`fullcount clean` removed the model of run {run.run_id}. Use a later run."
        )
    if not is_intact(model):
        raise LedgerError(
            f"{model.uri}: files of the model are missing or altered. `fullcount run` rebuilds it."
        )
    return model


def model_in_use(config: Config, run_id: str | None = None) -> tuple[str, Location]:
    """The ID of its run, and its folder. `run_id` asks for another run's model."""
    history = History(config)
    if run_id is None and (in_use := history.in_use()):
        run_id = in_use.run.run_id
    elif run_id is None and (trained := history.latest_with("Trainer")):
        raise InputError(
            f"No model of {config.name!r} has been blessed. Use `fullcount run` first, or "
            f"`fullcount promote` with a run such as {trained.run_id}."
        )
    run = history.chosen(run_id)
    return run.run_id, location_of(intact_model(run).uri)


def promote(config: Config, run_id: str) -> tuple[str, Location | None]:
    """Puts a run's model to use, whatever the gate said of it.

    Returns the run's whole ID and, if the config pushes, the version that now holds the model.
    """
    from fullcount.model.publishing import publish

    with History.locked(config) as history:
        model = intact_model(run := history.chosen(run_id))
        if (evaluation := summarize(run).get("evaluation")) and not evaluation["blessed"]:
            notify(f"The gate did not bless this model: {evaluation['failures'][0]['description']}")
        # First, so that a push that fails leaves the earlier model in use everywhere.
        version = None
        if config.push_to:
            version = publish(fetched(model.uri), location_of(config.push_to), config.name)
        properties = {PROMOTED_RUN: run.run_id, "pushed_destination": version and str(version)}
        promotion = history.new_step(PROMOTION, properties, {"model": model})
        promotion.state = "complete"
        run.promotions.append(promotion)
        history.save(run)
        history.export()
    return run.run_id, version
