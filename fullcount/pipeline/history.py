"""A pipeline's past runs, and which of their models is in use."""

import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from fullcount.credentials import without_credentials
from fullcount.errors import InputError, LedgerError, quote
from fullcount.imports import has_extra, require_extra
from fullcount.pipeline.artifact import MODEL_DIGEST_KEY, Artifact
from fullcount.pipeline.cache import DIGEST_KEY
from fullcount.pipeline.config import Config
from fullcount.pipeline.mlmd_import import MetadataSource
from fullcount.pipeline.record import (
    PINNED,
    RecordFiles,
    RunRecord,
    StepRecord,
    time_digits,
)
from fullcount.pipeline.step import REFIT
from fullcount.storage.digests import digest_of
from fullcount.storage.files import METADATA_FILE, RECORDS_FOLDER, naming_a_full_disk
from fullcount.storage.locations import children, contents, is_committed, is_file
from fullcount.storage.locks import locked
from fullcount.storage.paths import Location, location_of

_REFIT = f"{REFIT}Trainer"


class InUse(NamedTuple):
    """`since` is when the step that put the run's model to use started."""

    since: int
    run: RunRecord
    is_promoted: bool = False
    is_pinned: bool = False
    awaits_push: bool = False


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
        waiting = f"Another run is using {config.output}. Waiting for it to end."
        with naming_a_full_disk(config.output), locked(config.output, waiting):
            history = cls(config, may_be_empty)
            history.settle_promotions()
            yield history

    def settle_promotions(self) -> None:
        """One that was cut short has taken effect if its model was pushed, or else is void."""
        for run in self.runs:
            if not all(step.is_complete for step in run.promotions):
                effective = self._promotions(run)
                run.promotions = [replace(step, state="complete") for step in effective]
                self.save(run)

    def _promotions(self, run: RunRecord) -> list[StepRecord]:
        return [step for step in run.promotions if step.is_complete or self._is_pushed(run)]

    def _is_pushed(self, run: RunRecord) -> bool:
        from fullcount.model.versions import is_last_version

        to, model = self.config.push_to, location_of(final_model(run).uri)
        return bool(to and is_last_version(location_of(to), model))

    def is_superseded(self, run: RunRecord) -> bool:
        """Whether servers are sure to have another model than the run's."""
        from fullcount.model.versions import is_superseded

        to, model = self.config.push_to, final_model(run)
        return bool(
            to and is_superseded(location_of(to), location_of(model.uri)) and is_intact(model)
        )

    def is_used_from_elsewhere(self) -> bool:
        """Whether a run in another output folder has pushed since the last one here."""
        in_use = self.in_use()
        was_pushed = in_use and (in_use.is_promoted or "Pusher" in in_use.run.completed)
        return bool(in_use and was_pushed and self.is_superseded(in_use.run))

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
        """The last model that was promoted, or that a run accepted and nothing held back."""
        return self._replayed()[0]

    def why_held_back(self, run: RunRecord) -> str | None:
        """Why the run's model is not put to use, whatever its gate says."""
        from fullcount.model.versions import pinned_version

        in_use = self.in_use()
        pinned = self.config.push_to and pinned_version(location_of(self.config.push_to))
        if pinned and not ((in_use and in_use.is_pinned) or self._is_pushed(run)):
            return f"{pinned} is pinned until `fullcount promote --release`"
        is_in_use = in_use is None or model_digest(run) == model_digest(in_use.run)
        if in_use and in_use.is_pinned and not is_in_use:
            return f"run {in_use.run.run_id}'s is pinned until `fullcount promote --release`"
        if model_digest(run) in self.rolled_back() and not self._is_pushed(run):
            return f"it was rolled back from. `fullcount promote --run {run.run_id}` uses it again"
        if in_use is None or is_in_use:
            return None
        if (accepted := self._accepted(run)) and accepted.since < in_use.since:
            return (
                f"run {in_use.run.run_id}'s came into use after it was judged. "
                f"`fullcount promote --run {run.run_id}` uses it"
            )
        return None

    def rolled_back(self) -> set[str]:
        """The digests of the models that were rolled back from, in any output folder."""
        from fullcount.model.versions import rolled_back

        to = self.config.push_to
        return self._replayed()[1] | (rolled_back(location_of(to)) if to else set())

    def _replayed(self) -> tuple[InUse | None, set[str]]:
        """The model in use, and the digests of those that were rolled back from."""
        promoted = [
            InUse(step.started, run, True, bool(step.properties.get(PINNED)))
            for run in self.runs
            for step in self._promotions(run)
        ]
        events = [*promoted, *filter(None, map(self._accepted, self.runs))]
        used, rolled_back = list[InUse](), set[str]()
        for event in sorted(events, key=lambda event: event.since):
            if event.is_promoted:
                later = (use.run for use in used if use.run.started > event.run.started)
                rolled_back = {*rolled_back, *map(model_digest, later)} - {model_digest(event.run)}
            elif model_digest(event.run) in rolled_back or (used and used[-1].is_pinned):
                continue
            elif event.awaits_push and not all(use.awaits_push for use in used):
                continue  # Servers still have an earlier one.
            used.append(event)
        return used[-1] if used else None, rolled_back

    def _accepted(self, run: RunRecord) -> InUse | None:
        """A run that TFX launched has no graph to say whether it meant to evaluate."""
        trainer, evaluator = map(run.completed.get, ("Trainer", "Evaluator"))
        is_judged = "Evaluator" in run.graph if run.graph else self.config.evaluation
        is_accepted = (
            evaluator.outputs["blessing"].custom["blessed"] if evaluator else not is_judged
        )
        if not (trainer and is_accepted) or (_REFIT in run.graph and _REFIT not in run.completed):
            return None
        awaits_push = "Pusher" in run.graph and "Pusher" not in run.completed
        awaits_push = awaits_push and not ("Pusher" in run.steps and self._is_pushed(run))
        return InUse((evaluator or trainer).started, run, awaits_push=awaits_push)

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


def final_model(run: RunRecord) -> Artifact:
    """The refit one, or else the one that was judged."""
    return (run.completed.get(_REFIT) or run.completed["Trainer"]).outputs["model"]


def model_digest(run: RunRecord) -> str:
    model = final_model(run)
    return model.custom.get(MODEL_DIGEST_KEY) or model.custom.get(DIGEST_KEY) or model.uri


def is_only_pushed(config: Config) -> bool:
    """True where the pushed versions were deployed without the output, or come from another one."""
    from fullcount.model.versions import last_version

    has_runs = (config.metadata.host and has_extra("metadata")) or (
        children(config.output / RECORDS_FOLDER) or is_file(config.output / METADATA_FILE)
    )
    if not has_runs:
        return True
    if not (config.push_to and last_version(location_of(config.push_to))):
        return False
    history = History(config, may_be_empty=True)
    return history.in_use() is None or history.is_used_from_elsewhere()


def is_intact(artifact: Artifact) -> bool:
    """Whether its files are as they were written. One with no digest can only be taken on trust."""
    if artifact.is_removed or not is_committed(location_of(artifact.uri)):
        return False
    written = artifact.custom.get(DIGEST_KEY)
    return written is None or digest_of(contents(artifact.uri)) == written


def intact_model(run: RunRecord) -> Artifact:
    """The run's Model artifact, after checking its files."""
    if "Trainer" not in run.completed:
        raise InputError(f"Run {run.run_id} trained no model. Use `fullcount run` first.")
    if (model := final_model(run)).is_removed:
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
        run_id, provenance = in_use.run.run_id, in_use.run.completed["Trainer"].provenance
        label = provenance and provenance.cache_key.settings.get("label")
        if label and label != config.trees["label"]:
            raise InputError(
                f"The model in use in {config.output} predicts {quote(label)}, and not "
                f"{quote(config.trees['label'])}. Run this config first. If another one shares its "
                "`name`, give each its own `name` and `output`."
            )
    elif run_id is None and (trained := history.latest_with("Trainer")):
        raise InputError(
            f"No model of {config.name!r} is in use. Use `fullcount run` first, or "
            f"`fullcount promote` with a run such as {trained.run_id}."
        )
    run = history.chosen(run_id)
    return run.run_id, location_of(intact_model(run).uri)
