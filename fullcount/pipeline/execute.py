"""Runs any step, on local folders: reuses an earlier result, or continues an interrupted one."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from fullcount.credentials import without_credentials
from fullcount.data.manifest import MANIFEST_NAME, read_manifest
from fullcount.data.origins import naming_origins
from fullcount.data.readers.downloads import downloading, named_as_text
from fullcount.engine import Parallelism
from fullcount.engine.job import kept_work_area
from fullcount.engine.processes import POOL
from fullcount.engine.runner import start_early
from fullcount.engine.unit_cache import UnitCache, caching_units
from fullcount.engine.user_modules import discard_bytecode, isolated_imports
from fullcount.engine.versions import library_versions
from fullcount.errors import listing, notify
from fullcount.pipeline.artifact import Artifact, Artifacts
from fullcount.pipeline.cache import (
    DIGEST_KEY,
    FIRST_RUN,
    PROVENANCE_KEY,
    Cache,
    CacheKey,
    IsPublished,
    Provenance,
    Result,
    unit_entries,
)
from fullcount.pipeline.data_files import DataFiles, watched
from fullcount.pipeline.step import Execution, Settings
from fullcount.storage import digests, locations, mirror
from fullcount.storage.digests import digest_of
from fullcount.storage.files import WORK_FOLDER, work_area
from fullcount.storage.layout import DIGESTS_FILE, is_data_file, root_of
from fullcount.storage.listing_cache import caching_listings
from fullcount.storage.locations import is_file
from fullcount.storage.locks import is_locked, locked
from fullcount.storage.mirror import fetched, mirrored, private_folder
from fullcount.storage.paths import Location, Url, is_remote, output_location

# Parameters that only stand in for content under TFX's own cache.
_NOT_SETTINGS = ("input_fingerprint", "module_digest")
# Parameters that bundle keyword arguments, which users know by their own names.
_KEYWORDS = ("options", "read_options", "ingest_settings")
# A URL in these is a value, all of which decides the result.
_SQL = ("derive", "where")


@dataclass(frozen=True)
class RunOptions:
    """How a step runs, as far as that cannot change its result.

    Attributes:
        cache: With None, results are not reused but an interrupted run continues.
        is_published: Whether a run has recorded an artifact with this folder and digest. If so, a
            reused result keeps its folders. If not, its files are linked into the new ones.
        before_running: Called unless a result is reused.
        is_temporary: The result will be removed, so only those of its work units are cached.
        has_new_folders: No earlier attempt had the outputs' folders.
    """

    parallelism: Parallelism
    cache: bool | None = True
    is_published: IsPublished = lambda uri, digest: False
    before_running: Callable[[], Any] = lambda: None
    is_temporary: bool = False
    has_new_folders: bool = False


@caching_listings()
def execute(
    name: str, settings: Settings, inputs: Artifacts, outputs: Artifacts, options: RunOptions
) -> Provenance | None:
    """Fills the outputs' folders and sets their properties. Returns None if nothing is cached."""
    step = _Step(name, settings, inputs, outputs, options)
    if not outputs or settings.is_distributed():
        step.run_uncached()
        return None
    root = step.root
    waiting = f"Another run is executing {name} in {root}. Waiting for it to end."
    memo = digests.remembered_in(root / DIGESTS_FILE) if isinstance(root, Path) else nullcontext()
    with locked(root / WORK_FOLDER / name, waiting), memo, mirror.naming_urls():
        return step.reuse_or_run()


@dataclass(frozen=True)
class _Step:
    name: str
    settings: Settings
    inputs: Artifacts
    outputs: Artifacts
    options: RunOptions

    @cached_property
    def _named_outputs(self) -> dict[str, Artifact]:
        return dict(_named(self.outputs))

    @property
    def _main_key(self) -> str:
        return next(iter(self.settings.outputs()))

    @cached_property
    def root(self) -> Location:
        return root_of(output_location(self._named_outputs[self._main_key].uri))

    def run_uncached(self) -> None:
        with work_area() as work_dir, mirror.naming_urls():
            _run(self.settings, self._execution_in(work_dir))
            for artifact in self._named_outputs.values():  # The others are writing there too.
                mirror.send(filter(Path.is_file, mirrored(artifact.uri).rglob("*")))

    def reuse_or_run(self) -> Provenance:
        cache, outputs, options = Cache(self.root, self.name), self._named_outputs, self.options
        states = digests.local_states(self.settings.files())
        cache_key = _cache_key(self.settings, self.inputs, list(outputs), options.parallelism)
        result, reason = self._look_up(cache, cache_key)
        if result:
            provenance = Provenance(result.cache_key, True, reason, reusable=True)
            if cache.adopt(result, outputs, options.is_published):
                return provenance
            cache.restore(result, outputs)
        else:
            result, is_reusable = self._produce(cache_key, partial(digests.check_unchanged, states))
            provenance = Provenance(cache_key, False, reason, reusable=is_reusable)
        for key, artifact in outputs.items():
            digests.remember(mirrored(artifact.uri), result.contents[key])
            artifact.custom[DIGEST_KEY] = digest_of(result.contents[key])
        if provenance.reusable and not options.is_temporary:
            cache.store(result, outputs)
        for key, links in self.settings.links(self.inputs).items():
            outputs[key].custom |= links
        outputs[self._main_key].custom[PROVENANCE_KEY] = provenance.to_json()
        return provenance

    def _look_up(self, cache: Cache, cache_key: CacheKey) -> tuple[Result | None, str]:
        """A result that still holds, or else why there is none."""
        settings = self.settings
        if not self.options.cache or self.options.is_temporary:
            return None, "the cache is off"
        result, reason = cache.look_up(cache_key, settings.GAINS_FROM_MEMORY)
        if result and (
            change := settings.why_stale(result.properties[self._main_key][1])
            or result.data_changes(settings.module_folder)
        ):
            result, reason = None, change
        if result is None and reason != FIRST_RUN:
            notify(f"{self.name} runs again because {reason}.")
        return result, reason

    def _produce(
        self, cache_key: CacheKey, check_inputs: Callable[[], None]
    ) -> tuple[Result, bool]:
        """Runs the step and commits its outputs. Also says whether they may be reused."""
        settings, outputs, options = self.settings, self._named_outputs, self.options
        options.before_running()
        if not options.has_new_folders:  # A failed attempt may have left files.
            locations.discard(artifact.uri for artifact in outputs.values())
        area = self.root, self.name, cache_key.work_digest, options.parallelism
        with _work_area(*area, fresh=options.cache is False) as work_dir:
            execution, units = self._execution_in(work_dir), None
            shared = settings.shared_files(execution.inputs, cache_key.files)
            if shared and options.cache is not None:
                entries = unit_entries(self.root, self.name)
                units = UnitCache(entries, cache_key.versions, shared, options.cache, check_inputs)
            with caching_units(work_dir, units):
                is_reusable, data_files = _run_watching_modules(self.name, settings, execution)
            check_inputs()
            used = sorted(units.used if units else ())
            result = replace(Result.of(cache_key, outputs), data_files=data_files, units=used)
            for key, artifact in outputs.items():
                locations.commit(artifact.uri, result.contents[key], last=MANIFEST_NAME)
            if units:
                is_kept = is_reusable and not options.is_temporary
                units.entries.finish(result.digests if is_kept else ())
        return result, is_reusable

    def _execution_in(self, work_dir: Path) -> Execution:
        """With local copies of the artifacts, which share their properties with the originals."""
        parallelism = self.options.parallelism
        with_rows = parallelism.is_local or self.settings.reads_examples_itself()
        read = {
            key: [local_artifact(artifact, with_rows) for artifact in members]
            for key, members in self.inputs.items()
        }
        written = {
            key: [replace(artifact, uri=str(mirrored(artifact.uri))) for artifact in members]
            for key, members in self.outputs.items()
        }
        return Execution(read, written, parallelism, work_dir)


def _run(settings: Settings, execution: Execution) -> None:
    for _, artifact in _named(execution.outputs):
        Path(artifact.uri).mkdir(parents=True, exist_ok=True)
    files, parallelism = settings.files(), execution.parallelism
    examples = [a.uri for _, a in _named(execution.inputs) if a.type == "Examples"]
    with POOL.kept(), naming_origins(examples):
        if settings.WORKER_IMPORTS and not any(map(is_remote, files)):
            start_early(sum(map(os.path.getsize, files)), parallelism, settings.WORKER_IMPORTS)
        with downloading(named_as_text(files), parallelism, execution.work_dir):
            function = settings.function()  # It loads the step's libraries.
        function(settings, execution)
    for _, artifact in _named(execution.outputs):
        if manifest := read_manifest(artifact.uri):
            artifact.describe_manifest(manifest)


def _run_watching_modules(
    name: str, settings: Settings, execution: Execution
) -> tuple[bool, dict[str, str]]:
    """Says whether the cache key named all the code that ran, and which data files that read."""
    if not (code := set(map(Path, settings.code))):
        _run(settings, execution)
        return True, {}
    discard_bytecode(code)
    data_files = DataFiles(settings.module_folder)
    for file in settings.named_files():
        data_files.note(file)
    with isolated_imports() as imported, watched(data_files):
        _run(settings, execution)
    if unforeseen := sorted(file.name for file in imported - code):
        notify(
            f"{name} is not cached, since its module found {listing(unforeseen)} only while it "
            "ran. Import that at the top of the module."
        )
    now = digests.file_digests(filter(is_file, settings.code))
    if edited := [Path(f).name for f, digest in settings.code.items() if now.get(f) != digest]:
        notify(f"{name} is not cached, since {listing(edited)} changed while it ran.")
    artifacts = [a.uri for side in (execution.inputs, execution.outputs) for _, a in _named(side)]
    read = data_files.digests([*artifacts, str(execution.work_dir), *settings.code])
    return not (unforeseen or edited), read


def _cache_key(
    settings: Settings, inputs: Artifacts, outputs: Sequence[str], parallelism: Parallelism
) -> CacheKey:
    values: dict[str, Any] = {"outputs": sorted(outputs), **settings.outside_state()}
    for key, value in json.loads(json.dumps(settings.parameters())).items():
        if key == "ingest_settings":  # The input has a `format` too.
            value["output_format"] = value.pop("format")
        values |= value if key in _KEYWORDS else {} if key in _NOT_SETTINGS else {key: value}
    if settings.FOLLOWS_MEMORY:
        values["memory"] = parallelism.memory_bytes
    values = {
        key: value if key in _SQL else without_credentials(value)
        for key, value in values.items()
        if value is not None
    }
    artifacts = {key: _input_digest(artifact) for key, artifact in _named(inputs)}
    files = digests.file_digests(settings.files())
    return CacheKey(values, files, artifacts, settings.code, library_versions())


def _input_digest(artifact: Artifact) -> str:
    """Examples are checked against their manifest when they are read, so are not read here."""
    content = artifact.type == "Examples" and artifact.custom.get(DIGEST_KEY)
    described = [artifact.declared, artifact.custom.get("version"), artifact.payload]
    described += [artifact.custom.get("blessed")] * artifact.type.endswith("Blessing")
    return digests.digest_of([content or locations.contents(artifact.uri), described])


def _named(artifacts: Artifacts) -> Iterator[tuple[str, Artifact]]:
    for key, members in artifacts.items():
        for index, artifact in enumerate(members):
            yield f"{key}[{index}]" if index else key, artifact


def local_artifact(artifact: Artifact, with_rows: bool) -> Artifact:
    """Unless `with_rows`, the rows that a manifest lists stay in the store, for workers to read."""
    if not is_remote(artifact.uri):
        return artifact
    is_ours = (
        artifact.type == "Examples" and not with_rows and is_file(f"{artifact.uri}/{MANIFEST_NAME}")
    )
    folder = fetched(artifact.uri, besides=lambda path: is_ours and is_data_file(path))
    folder.mkdir(parents=True, exist_ok=True)
    return replace(artifact, uri=str(folder))


def local_work_folder(root: Url) -> Path:
    """Where this machine keeps the work of steps that have no workers elsewhere."""
    return private_folder() / f"work-{digest_of(root)}"


@contextmanager
def _work_area(
    root: Location, step: str, key: str, parallelism: Parallelism, fresh: bool
) -> Iterator[Path]:
    """The step's work area is in a store only if workers on other machines need it there."""
    areas = mirrored(root) / WORK_FOLDER / step
    with ExitStack() as stack:
        if isinstance(root, Url) and parallelism.is_local:
            areas = local_work_folder(root) / WORK_FOLDER / step
            if is_locked(areas):  # By a run that has lost its lease, and does not know it yet.
                areas = stack.enter_context(work_area())
            stack.enter_context(locked(areas, None))
        yield stack.enter_context(kept_work_area(areas, key, fresh))
