"""What ML Metadata knows about past runs."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cached_property
from pathlib import Path
from typing import Any

from ml_metadata.proto import Artifact, Event, Execution

from fullcount.errors import InputError, quote
from fullcount.pipeline import artifact as evaluation
from fullcount.pipeline import cache
from fullcount.pipeline.artifact import read_values
from fullcount.pipeline.config import Config
from fullcount.pipeline.mlmd import NODE_CONTEXT, RUN_CONTEXT, StoredMetadata, open_store
from fullcount.statistics import findings
from fullcount.storage.digests import digest_of
from fullcount.storage.files import METADATA_FILE, REPORTS_FOLDER
from fullcount.storage.layout import moved_output
from fullcount.storage.locks import confirm_leases, is_locked, locked
from fullcount.storage.paths import Place, Url, place_of
from fullcount.storage.places import contents, is_committed

# The custom property of a run's context in which `fullcount run` describes it.
RECORD = "fullcount"
# The property of an Evaluator's execution that names the run whose model was its baseline.
BASELINE_RUN = "baseline_run"
_NO_ROWS = {"rows_in": 0, "rows_out": 0, "rows_dropped": {}}
# Parameters that follow from others, and that no user sets.
_PLUMBING = re.compile(
    "outputs|opaque_records|output_(data|file)_format|replaces_stock|baseline_fault"
)
_STATES = {
    Execution.COMPLETE: "complete",
    Execution.CACHED: "complete",
    Execution.FAILED: "failed",
    Execution.CANCELED: "interrupted",
}


@dataclass(frozen=True)
class Attempt:
    """One execution of a node. `outputs` is empty unless it is complete."""

    name: str
    execution: Any
    events: list[Any]
    outputs: Mapping[str, Any]

    @property
    def state(self) -> str:
        return _STATES.get(self.execution.last_known_state, "running")

    @cached_property
    def provenance(self) -> cache.Provenance | None:
        return next(map(cache.Provenance.from_json, self.texts(cache.PROVENANCE_KEY)), None)

    def texts(self, key: str) -> Iterator[str]:
        """The outputs' values of a custom property."""
        for artifact in self.outputs.values():
            if key in artifact.custom_properties:
                yield artifact.custom_properties[key].string_value


class History:
    """One pipeline's runs in one metadata store, under the output folder `root` if known."""

    def __init__(
        self, store: Any, pipeline: str, root: Place | None = None, moves: bool = False
    ) -> None:
        """`moves` says that the store is a file in `root`, which goes wherever that is taken."""
        self.store, self.pipeline, self.root, self._moves = store, pipeline, root, moves
        self._stored: StoredMetadata | None = None

    @classmethod
    def of(cls, config: Config, create: bool = False) -> "History":
        root, is_file = config.output, config.metadata.host is None
        stored = StoredMetadata(root) if is_file and isinstance(root, Url) else None
        folder = stored.folder if stored else root
        if is_file and not (create or Path(folder, METADATA_FILE).exists()):
            raise InputError(f"{root} holds no runs. Use `fullcount run` first.")
        history = cls(open_store(config.metadata, folder), config.name, root, is_file)
        history._stored = stored
        return history

    @classmethod
    @contextmanager
    def locked(cls, config: Config, create: bool = False) -> Iterator["History"]:
        """The history to change, as it is once this process has the output to itself."""
        if not create:
            cls.of(config)  # Or a mistyped output would get a lock.
        with locked(config.output, f"Another run is using {config.output}. Waiting for it to end."):
            yield cls.of(config, create)

    def commit(self) -> None:
        """Makes the changes so far known to other machines."""
        confirm_leases()
        if self._stored:
            self._stored.save()

    def run_ids(self) -> list[str]:
        """Oldest first."""
        runs = sorted(self.store.get_contexts_by_type(RUN_CONTEXT), key=lambda run: run.id)
        return [run.name for run in runs if self._is_ours(run)]

    def chosen(self, run_id: str | None, having: str | None = None) -> str:
        """The run that `run_id` names or starts, or else the last, if possible `having` a node."""
        known = self.run_ids()
        if not known:
            raise InputError(f"{self.root} holds no run of {self.pipeline!r}. Use `fullcount run`.")
        if run_id is None:
            return (having and self.latest_with(having)) or known[-1]
        matches = [run_id] if run_id in known else [r for r in known if r.startswith(run_id)]
        if len(matches) != 1:
            fault = f"{len(matches)} runs start with" if matches else "There is no run"
            raise InputError(f"{fault} {quote(run_id)}. `fullcount runs` lists them.")
        return matches[0]

    def latest_with(self, component: str, besides: str | None = None) -> str | None:
        """The last run in which `component` was completed."""
        runs = (run_id for run_id in reversed(self.run_ids()) if run_id != besides)
        return next((run_id for run_id in runs if component in self.completed(run_id)), None)

    def context(self, run_id: str) -> Any:
        return self.store.get_context_by_type_and_name(RUN_CONTEXT, run_id)

    def nodes(self, run_id: str) -> dict[str, Attempt]:
        """The last attempt at each that started, in the order in which they did."""
        return {node.name: node for node in self.attempts(run_id)}

    def record(self, run_id: str) -> dict[str, Any]:
        return record_of(self.context(run_id))

    def have_same_settings(self, run_id: str, other: str) -> bool:
        return self.record(run_id).get("key") == self.record(other).get("key")

    def completed(self, run_id: str) -> dict[str, Attempt]:
        return {name: n for name, n in self.nodes(run_id).items() if n.state == "complete"}

    def summary(self, run_id: str) -> dict[str, Any]:
        """The run as `fullcount run --json` prints it."""
        context, nodes = self.context(run_id), self.nodes(run_id).values()
        record = record_of(context)
        unfinished = (node.state for node in nodes if node.state != "complete")
        status = record.get("status") or next(unfinished, "complete")  # A script keeps no record.
        if status == "running" and record and self.root and not is_locked(self.root):
            status = "interrupted"
        components = {node.name: _component(node, list(nodes), record) for node in nodes}
        for component in components.values():
            if component["state"] == "running" and status != "running":
                component["state"] = "interrupted"
        started = datetime.fromtimestamp(context.create_time_since_epoch / 1000, timezone.utc)
        summary = {
            "run_id": run_id,
            "pipeline": self.pipeline,
            "status": status,
            "started": started.isoformat(timespec="seconds"),
            "seconds": record.get("seconds") or sum(c["seconds"] for c in components.values()),
            "metrics": next((json.loads(t) for n in nodes for t in n.texts("metrics")), {}),
            "findings": [f for n in nodes for t in n.texts(findings.KEY) for f in json.loads(t)],
            "components": components,
            "cleaned": any(a.state == Artifact.DELETED for n in nodes for a in n.outputs.values()),
        }
        if judged := [
            _evaluation(node) for node in nodes if any(node.texts(evaluation.EVALUATION_KEY))
        ]:
            summary["evaluation"] = judged[-1]
        elif "Evaluator" in record.get("graph", {}):
            summary["evaluation"] = None
        for version in (text for node in nodes for text in node.texts("pushed_destination")):
            summary["pushed"] = version
        if record.get("store"):
            summary["store"] = record["store"]
        if record.get("error"):
            summary["error"] = record["error"]
        if self.root:
            summary["report"] = str(self.root / REPORTS_FOLDER / f"{run_id.replace(':', '-')}.html")
        return summary

    def lineage(self, run_id: str) -> dict[str, Any]:
        """Which files, rows, code and settings made the run's artifacts."""
        nodes = self.completed(run_id)
        recipes = {name: node.provenance.recipe for name, node in nodes.items() if node.provenance}
        inputs = []
        for name, recipe in recipes.items():
            rows: Any = next(map(json.loads, nodes[name].texts("rows_by_file")), {})
            inputs += [
                {"path": path, "digest": digest, **rows.get(path, _NO_ROWS)}
                for path, digest in recipe.files.items()
                if "examples" in nodes[name].outputs
            ]
        read = {item["path"] for item in inputs}
        others = {p: d for r in recipes.values() for p, d in {**r.files, **r.code}.items()}
        models = [node.outputs["model"].uri for node in nodes.values() if "model" in node.outputs]
        return {
            "run_id": run_id,
            "model": models[-1] if models else None,
            "inputs": inputs,
            "code": [{"path": p, "digest": d} for p, d in others.items() if p not in read],
            "settings": {name: _shown(recipe.settings) for name, recipe in recipes.items()},
            "versions": {k: v for recipe in recipes.values() for k, v in recipe.versions.items()},
            "components": self.summary(run_id)["components"],
        }

    def _is_ours(self, run: Any) -> bool:
        if not (record := record_of(run)):
            return any(self.attempts(run.name))
        # A server holds the runs of many folders. A file moves with its folder.
        return record["pipeline"] == self.pipeline and record.get("root") in (None, str(self.root))

    def attempts(self, run_id: str) -> Iterator[Attempt]:
        run, prefix = self.context(run_id), f"{self.pipeline}."
        for execution in sorted(self.store.get_executions_by_context(run.id), key=lambda e: e.id):
            for context in self.store.get_contexts_by_execution(execution.id):
                if context.type == NODE_CONTEXT and context.name.startswith(prefix):
                    events = self.store.get_events_by_execution_ids([execution.id])
                    outputs = self._outputs(execution, events)
                    yield Attempt(context.name.removeprefix(prefix), execution, events, outputs)

    def _outputs(self, execution: Any, events: list[Any]) -> dict[str, Any]:
        if _STATES.get(execution.last_known_state) != "complete":
            return {}
        keys = {e.artifact_id: e.path.steps[0].key for e in events if e.type == Event.OUTPUT}
        artifacts = sorted(self.store.get_artifacts_by_id(list(keys)), key=lambda a: a.id)
        self._follow_root(artifacts)
        return {keys[artifact.id]: artifact for artifact in artifacts}

    def relocate(self) -> None:
        """Records where the artifacts are now, if the output folder was moved or copied."""
        if moved := self._follow_root(self.store.get_artifacts()) if self._moves else []:
            self.store.put_artifacts(moved)

    def _follow_root(self, artifacts: list[Any]) -> list[Any]:
        """Points those that another folder's store recorded into this one, and returns them."""
        moved = []
        for artifact in artifacts:
            here = self.root and self._moves and moved_output(artifact.uri, self.root)
            if here and str(here) != artifact.uri:
                artifact.uri = str(here)
                moved.append(artifact)
        return moved


def record_of(run: Any) -> dict[str, Any]:
    """Empty for a run that a script started."""
    stored = run.custom_properties
    return json.loads(stored[RECORD].string_value) if RECORD in stored else {}


def is_intact(artifact: Any) -> bool:
    """Whether its files are as they were written. One with no digest can only be taken on trust."""
    if artifact.state == Artifact.DELETED or not is_committed(place_of(artifact.uri)):
        return False
    written = read_values(artifact.custom_properties).get(cache.DIGEST_KEY)
    return written is None or digest_of(contents(artifact.uri)) == written


def _evaluation(node: Attempt) -> dict[str, Any]:
    found = evaluation.read_evaluation(
        node.outputs["evaluation"].uri, *node.texts(evaluation.EVALUATION_KEY)
    )
    run_id = read_values(node.execution.custom_properties).get(BASELINE_RUN)
    if run_id or found["baseline"]:
        # A model is not scored a second time to compare it with itself.
        same = {
            "rows": found["rows"],
            "metrics": {} if found["baseline_fault"] else found["metrics"],
        }
        found["baseline"] = {"run_id": run_id, **(found["baseline"] or same)}
    return found


def _shown(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in sorted(settings.items()) if not _PLUMBING.fullmatch(key)}


def _component(node: Attempt, nodes: list[Attempt], record: Mapping[str, Any]) -> dict[str, Any]:
    execution, made = node.execution, node.provenance
    read = {event.artifact_id for event in node.events if event.type == Event.INPUT}
    feeding = [n.name for n in nodes if read & {artifact.id for artifact in n.outputs.values()}]
    repeated = execution.last_known_state == Execution.CACHED
    elapsed = execution.last_update_time_since_epoch - execution.create_time_since_epoch
    return {
        "state": node.state,
        "seconds": record.get("node_seconds", {}).get(node.name, elapsed / 1000),
        "cached": repeated or bool(made and made.cached),
        "reason": "nothing changed" if repeated else made and made.reason,
        "upstream": record.get("graph", {}).get(node.name, feeding),
        **_counts(node.outputs),
        "artifacts": {key: artifact.uri for key, artifact in node.outputs.items()},
    }


def _counts(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """A component's ledger: that of its examples if it wrote any, or else of whatever has one."""
    counted = [artifact for artifact in outputs.values() if "rows_in" in artifact.custom_properties]
    if not counted:
        return {}
    main = min(counted, key=lambda artifact: (artifact.type != "Examples", artifact.id))
    found = read_values(main.custom_properties)
    found |= {key: json.loads(found[key]) for key in ("rows_dropped", "time_split") if key in found}
    shown = (*_NO_ROWS, "rows_offered", "rows_read", "time_split")
    return {key: found[key] for key in shown if key in found}
