"""A run's record: one JSON file in the output's `runs` folder."""

import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from fullcount.errors import InputError, LockLost
from fullcount.pipeline.artifact import Artifact
from fullcount.pipeline.cache import PROVENANCE_KEY, Provenance
from fullcount.storage.client import concurrently
from fullcount.storage.files import RECORDS_FOLDER, atomic_path
from fullcount.storage.locations import children
from fullcount.storage.locks import confirm_leases
from fullcount.storage.objects import VersionedObject
from fullcount.storage.paths import Location, Url, is_remote

RECORD_VERSION = 1
ERROR_CHARACTERS = 2000
# The step that `fullcount promote` records, and its properties.
PROMOTION, PROMOTED_RUN, PINNED = "Promotion", "promoted_run", "pinned"
# The property of an Evaluator that names the run whose model was its baseline.
BASELINE_RUN = "baseline_run"
_FILE_NAME = re.compile(r"\d{17}-.*\.json")


@dataclass
class StepRecord:
    """One attempt at one step.

    Attributes:
        started: Milliseconds since 1970. They also put the attempts of all runs in order.
        number: The name of its output folders.
        execution: The name of its execution in ML Metadata.
        inputs: The folders of the artifacts that it read, by key.
        state: running, complete, cached (it reuses earlier artifacts), failed or interrupted.
    """

    step: str
    started: int
    number: int
    execution: str
    properties: dict[str, Any]
    inputs: dict[str, list[str]]
    outputs: dict[str, Artifact] = field(default_factory=dict)
    state: str = "running"
    seconds: float = 0.0

    @property
    def is_complete(self) -> bool:
        return self.state in ("complete", "cached")

    @property
    def provenance(self) -> Provenance | None:
        return next(map(Provenance.from_json, self.output_values(PROVENANCE_KEY)), None)

    def output_values(self, key: str) -> Iterator[Any]:
        """The values that its outputs have for a custom property."""
        return (output.custom[key] for output in self.outputs.values() if key in output.custom)


@dataclass
class RunRecord:
    """All that is known of one run.

    Attributes:
        status: None for a run that TFX launched, whose steps tell how it went.
        settings_key: A digest of the settings that can change a result.
        graph: The steps that each step waits for.
        traffic: The requests and bytes that went to an object store.
        is_tidy: Whether the folders of its unfinished steps have been removed.
        promotions: Each time that its model was put to use by hand.
    """

    pipeline: str
    run_id: str
    started: int
    status: str | None = None
    error: str | None = None
    seconds: float = 0.0
    settings_key: str | None = None
    graph: dict[str, list[str]] = field(default_factory=dict)
    traffic: dict[str, int] = field(default_factory=dict)
    is_tidy: bool = True
    attempts: list[StepRecord] = field(default_factory=list)
    promotions: list[StepRecord] = field(default_factory=list)

    @property
    def steps(self) -> dict[str, StepRecord]:
        """The last attempt at each step that started."""
        return {attempt.step: attempt for attempt in self.attempts}

    @property
    def completed(self) -> dict[str, StepRecord]:
        return {name: step for name, step in self.steps.items() if step.is_complete}

    @property
    def artifacts(self) -> list[Artifact]:
        return [artifact for attempt in self.attempts for artifact in attempt.outputs.values()]


def as_time(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(0, timezone.utc) + timedelta(milliseconds=milliseconds)


def time_digits(milliseconds: int) -> int:
    """Such as 20240321093000250. TFX's own numbers for folders in the same root never get there."""
    return int(as_time(milliseconds).strftime("%Y%m%d%H%M%S%f")[:-3])


class RecordFiles:
    """The records of one output. Their paths are relative, so that the folder can be moved."""

    def __init__(self, root: Location) -> None:
        self._root, self._folder = root, root / RECORDS_FOLDER
        self._objects: dict[Url, VersionedObject] = {}

    def read_all(self) -> list[RunRecord]:
        files = [file for file in children(self._folder) if _FILE_NAME.fullmatch(file.name)]
        return [*concurrently(self._read, files)]

    def write(self, run: RunRecord) -> None:
        name = re.sub(r"[^\w.-]", "-", f"{time_digits(run.started)}-{run.pipeline}-{run.run_id}")
        file = self._folder / f"{name[:180]}.json"
        stored = {"version": RECORD_VERSION, **vars(_with_folders(run, self._relative))}
        content = json.dumps(stored, default=vars).encode()  # `asdict` would copy every value.
        if isinstance(file, Url):
            confirm_leases()
            if not self._objects.setdefault(file, VersionedObject(file)).replace(content):
                raise LockLost(
                    f"Another run has written {file}. Nothing more was committed. Run again."
                )
            return
        with atomic_path(file) as temporary, temporary.open("wb") as out:
            out.write(content)
            out.flush()
            os.fsync(out.fileno())  # Unlike an artifact, a record cannot be made again.

    def _read(self, file: Location) -> RunRecord:
        if isinstance(file, Url):
            content = self._objects.setdefault(file, VersionedObject(file)).read() or b""
        else:
            content = file.read_bytes()
        try:
            stored = json.loads(content)
            if stored.pop("version") > RECORD_VERSION:
                raise InputError(f"A later release wrote {file}. Upgrade fullcount.")
            steps = {key: [*map(_step_from, stored[key])] for key in ("attempts", "promotions")}
            return _with_folders(RunRecord(**stored | steps), self._absolute)
        except (json.JSONDecodeError, UnicodeError, AttributeError, KeyError, TypeError):
            raise InputError(
                f"{file} is not a whole record of a run. Restore it, or move it away."
            ) from None

    def _relative(self, uri: str) -> str:
        return uri.removeprefix(f"{self._root}/")

    def _absolute(self, uri: str) -> str:
        return uri if is_remote(uri) or Path(uri).is_absolute() else str(self._root / uri)


def _step_from(stored: dict[str, Any]) -> StepRecord:
    outputs = {key: Artifact(**output) for key, output in stored.pop("outputs").items()}
    return StepRecord(**stored, outputs=outputs)


def _with_folders(run: RunRecord, respell: Callable[[str], str]) -> RunRecord:
    def respelled(step: StepRecord) -> StepRecord:
        inputs = {key: [*map(respell, uris)] for key, uris in step.inputs.items()}
        outputs = {key: replace(out, uri=respell(out.uri)) for key, out in step.outputs.items()}
        return replace(step, inputs=inputs, outputs=outputs)

    attempts, promotions = ([*map(respelled, steps)] for steps in (run.attempts, run.promotions))
    return replace(run, attempts=attempts, promotions=promotions)
