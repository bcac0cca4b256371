"""Frees the disk space of old runs. Their records and reports stay."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fullcount.model.versions import ABANDONED_SECONDS, remove_abandoned
from fullcount.pipeline.baselines import validation_baselines
from fullcount.pipeline.cache import (
    forget_removed,
    forget_unused_receipts,
    unused_entries,
    used_units,
)
from fullcount.pipeline.config import Config
from fullcount.pipeline.execute import local_work_folder
from fullcount.pipeline.history import History
from fullcount.pipeline.record import RunRecord
from fullcount.pipeline.summary import summarize
from fullcount.storage import locations, objects
from fullcount.storage.client import abort_uploads, concurrently, is_s3
from fullcount.storage.files import WORK_FOLDER
from fullcount.storage.paths import Location, Url, is_remote, location_of

_FINISHED = ("complete", "partial", "stopped")


@dataclass(frozen=True)
class Cleaned:
    kept: list[str]
    removed: list[str]
    freed_bytes: int
    aborted_uploads: int


def clean(config: Config, keep: int, dry_run: bool = False) -> Cleaned:
    """Keeps the last `keep` runs and, unless that is 0, those that validation compares with.

    The model in use always stays, and so does the baseline of each kept run.
    """
    with History.locked(config) as history:
        runs, kept_ids = history.runs, _ids_to_keep(history, keep)
        old = [run for run in runs if run.run_id not in kept_ids]
        others = [r for r in history.all_runs if r.pipeline != config.name or r.run_id in kept_ids]
        live = {
            artifact.uri for run in old for artifact in run.artifacts if not artifact.is_removed
        }
        unused = {uri for uri in live - _folders_used_by(others) if _is_within(uri, config.output)}
        emptied = [run for run in old if any(artifact.uri in unused for artifact in run.artifacts)]
        folders, work, used = [*map(location_of, unused)], [], {}
        # What an unfinished last run left there is what the next one continues from.
        if not keep or not runs or summarize(runs[-1])["status"] in _FINISHED:
            used = used_units(config.output, unused)
            work = [*_work_areas(config.output), *unused_entries(used)]
        freed, aborted = _bytes_freed([*folders, *work]), 0
        if not dry_run:
            # First, since on a full disk no record can be written.
            locations.discard_committed(folders)
            locations.discard(work)
            for run in emptied:
                for artifact in run.artifacts:
                    artifact.is_removed |= artifact.uri in unused
                history.save(run)
            history.export()
            forget_removed(config.output)
            if isinstance(config.output, Url):
                forget_unused_receipts(config.output, used)
            aborted = _remove_unfinished_uploads(config)
    kept = [run.run_id for run in runs if run.run_id in kept_ids]
    return Cleaned(kept, [run.run_id for run in emptied], freed, aborted)


def _ids_to_keep(history: History, keep: int) -> set[str]:
    kept = [*history.runs[-keep:], *validation_baselines(history)] if keep else []
    if in_use := history.in_use():
        kept.append(in_use.run)
    return {run.run_id for run in kept if run}


def _folders_used_by(runs: Sequence[RunRecord]) -> set[str]:
    inputs = (uris for run in runs for step in run.attempts for uris in step.inputs.values())
    return {artifact.uri for run in runs for artifact in run.artifacts}.union(*inputs)


def _work_areas(root: Location) -> list[Location]:
    roots: list[Location] = [root, local_work_folder(root)] if isinstance(root, Url) else [root]
    steps = [step for folder in roots for step in locations.children(folder / WORK_FOLDER)]
    return [area for step in steps for area in locations.children(step)]


def _remove_unfinished_uploads(config: Config) -> int:
    """Under the lock, all of the output's are abandoned. Other pipelines may be pushing, though."""
    ages = {str(config.output): 0}
    if config.push_to and isinstance(to := location_of(config.push_to), Url):
        remove_abandoned(to)
        ages[to] = ABANDONED_SECONDS
    return sum(abort_uploads(url, age) for url, age in ages.items() if is_s3(url))


def _is_within(uri: str, root: Location) -> bool:
    """A metadata server also has runs of the same pipeline in other roots."""
    if isinstance(root, Url) or is_remote(uri):
        return Url(uri).is_relative_to(root)
    return Path(uri).resolve().is_relative_to(root.resolve())


def _bytes_freed(folders: Sequence[Location]) -> int:
    """A file that a kept run links to frees nothing."""
    listings = concurrently(objects.find, (url for url in folders if isinstance(url, Url)))
    paths = (path for folder in folders if isinstance(folder, Path) for path in folder.rglob("*"))
    files = [path.lstat() for path in paths if path.is_file()]
    links = Counter(file.st_ino for file in files)
    sizes = {file.st_ino: file.st_size for file in files if links[file.st_ino] == file.st_nlink}
    return sum(sizes.values()) + sum(file.size for found in listings for file in found.values())
