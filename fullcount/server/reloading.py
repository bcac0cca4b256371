"""Keeps the model that is in use loaded, as a push folder or a config's history changes."""

import gc
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from fullcount.engine import parallelism
from fullcount.errors import InputError, notify
from fullcount.model.predictor import Predictor
from fullcount.model.publishing import tables_in
from fullcount.model.versions import last_version, require_own, versions
from fullcount.pipeline.config import Config
from fullcount.server.limits import Costs
from fullcount.storage import objects
from fullcount.storage.digests import file_state
from fullcount.storage.files import METADATA_FILE, RECORDS_FOLDER
from fullcount.storage.layout import serving_folder
from fullcount.storage.mirror import forget, mirrored
from fullcount.storage.objects import VersionedObject
from fullcount.storage.paths import Location, Url, location_of

_PAUSE_SECONDS, _SERVER_PAUSE_SECONDS = 0.25, 2
_PAUSES_A_LOOK, _LONGEST_PAUSE_SECONDS = 20, 30
_UNNAMED = "model"


class Candidate(NamedTuple):
    version: str
    folder: Location


class TableSources(NamedTuple):
    """Where related tables are, by flags and by the config, and the `history` to keep of them."""

    given: Mapping[str, str] = {}
    configured: Mapping[str, str] = {}
    history: int | None = None

    def predictor(self, folder: Location) -> Predictor:
        """With its tables loaded."""
        paths = {**tables_in(folder, self.configured), **self.given}
        if joiner := (predictor := Predictor(folder, threads=1, tables=paths)).joiner:
            joiner.loaded.keep_only(self.history)
            joiner.loaded.refresh()
        return predictor


@dataclass(frozen=True)
class Served:
    name: str
    version: str
    predictor: Predictor
    costs: Costs


def in_folder(folder: Location) -> Iterator[Candidate]:
    """The versions, newest first, or else the folder itself."""
    pushed = versions(folder)
    first = next(pushed, folder)
    yield Candidate(first.name if first.name.isdigit() else "1", first)
    yield from (Candidate(version.name, version) for version in pushed)


class InConfig:
    """Its pushed versions or, while there are none, the model of the run that is in use."""

    def __init__(self, config: Config) -> None:
        self._config, self._state, self._in_use = config, None, list[Candidate]()

    def __call__(self) -> Iterable[Candidate]:
        config = self._config
        if config.push_to and last_version(to := location_of(config.push_to)):
            require_own(to, config.name, config.trees["label"])
            return in_folder(to)
        from fullcount.pipeline.history import model_in_use

        state: Any = time.monotonic() // _SERVER_PAUSE_SECONDS
        if not config.metadata.host:
            file = config.output / METADATA_FILE  # A run that TFX launched is only there.
            state = [*_states(config.output / RECORDS_FOLDER), _state_of(file)]
        if state != self._state:
            self._in_use, self._state = [Candidate(*model_in_use(config))], state
        return self._in_use


class Follower:
    """`served` is the first candidate that loads. A request keeps the one that it started with."""

    def __init__(
        self,
        candidates: Callable[[], Iterable[Candidate]],
        name: str | None,
        tables: TableSources,
    ) -> None:
        self._tables, self._tables_due, self._tables_fault = tables, 0.0, ""
        self._candidates, self._name, self.refused = candidates, name, 0
        self._faults: dict[Candidate, tuple[Any, str]] = {}
        self._loaded: tuple[Candidate, Any] | None = None
        self._copies: list[Location] = []
        self.served: Served
        self.refresh()
        if self._loaded is None:
            raise InputError(next(iter(self._faults.values()))[1])

    def follow(self, stopped: threading.Event) -> None:
        assert self._loaded
        is_remote = isinstance(self._loaded[0].folder, Url)
        while not stopped.wait(_SERVER_PAUSE_SECONDS if is_remote else _PAUSE_SECONDS):
            try:
                self.refresh()
            except Exception as error:  # The model that is loaded must outlast any fault.
                notify(f"Version {self.served.version} stays in use: {error}")
            self.refresh_tables()

    def refresh_tables(self) -> None:
        """A table that is slow to list, or to refuse, is looked at less often."""
        if (
            not (joiner := self.served.predictor.joiner)
            or (start := time.monotonic()) < self._tables_due
        ):
            return
        has_changed, fault = False, ""
        try:
            has_changed = joiner.loaded.refresh()
        except Exception as error:  # As when a file is only half written.
            fault = f"The related tables stay as they were: {error}"
        if fault not in ("", self._tables_fault):
            notify(fault)
        if has_changed:
            notify("Took in the related tables' new rows.")
            parallelism.resident_memory()
        pause = (
            0
            if has_changed
            else min(_PAUSES_A_LOOK * (time.monotonic() - start), _LONGEST_PAUSE_SECONDS)
        )
        self._tables_due, self._tables_fault = time.monotonic() + pause, fault

    def refresh(self) -> None:
        for candidate in self._candidates():
            state = list(_states(candidate.folder))
            if (candidate, state) == self._loaded or self._load(candidate, state):
                return
            if self._loaded and candidate == self._loaded[0]:  # Damaged since; memory has it whole.
                return

    def _load(self, candidate: Candidate, state: Any) -> bool:
        """A damaged one is tried again only once its files change, as they do during a copy."""
        if self._faults.get(candidate, [None])[0] == state:
            return False
        try:
            predictor = self._tables.predictor(candidate.folder)
            costs = Costs(predictor)
            with suppress(InputError):  # A graph may need a value in every column.
                predictor([dict.fromkeys(predictor.inputs)])
        except Exception as error:
            self._faults[candidate], self.refused = (state, str(error)), self.refused + 1
            if self._loaded or len(list(self._candidates())) > 1:
                notify(f"Version {candidate.version} is ignored: {error}")
            return False
        # The name is in the routes, so it stays as long as the server does.
        self._name = self._name or (predictor.listing or {}).get("name") or _UNNAMED
        self.served = Served(self._name, candidate.version, predictor, costs)
        # A request may still be using the one before, whose tables load on first use.
        self._copies = [
            *(copy for copy in self._copies if copy != candidate.folder),
            candidate.folder,
        ]
        while len(self._copies) > 2:
            if isinstance(old := self._copies.pop(0), Url):
                forget(mirrored(old))
        self._loaded = candidate, state
        notify(f"Serving version {candidate.version}, from {candidate.folder}.")
        gc.collect()  # The earlier predictor is a cycle.
        parallelism.resident_memory()  # Hands back what it held.
        return True


def _state_of(file: Location) -> Any:
    with suppress(OSError):
        return VersionedObject(file).tag() if isinstance(file, Url) else file_state(str(file))
    return None


def _states(folder: Location) -> Iterator[Any]:
    if isinstance(folder, Url):
        yield from ((name, file.version) for name, file in objects.find(folder).items())
        return
    for path in sorted(serving_folder(folder).rglob("*")):
        yield path.name, _state_of(path)
