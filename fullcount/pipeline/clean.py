"""Frees the disk space of old runs. Their records and reports stay."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ml_metadata.proto import Artifact

from fullcount.model.versions import ABANDONED_SECONDS, remove_abandoned
from fullcount.pipeline.cache import forget_removed
from fullcount.pipeline.config import Config
from fullcount.pipeline.execute import own_work_folder
from fullcount.pipeline.history import History
from fullcount.pipeline.in_use import promotions, run_in_use
from fullcount.storage import objects, places
from fullcount.storage.client import abort_uploads, concurrently, is_s3
from fullcount.storage.files import WORK_FOLDER
from fullcount.storage.paths import Place, Url, is_remote, place_of


@dataclass(frozen=True)
class Cleaned:
    kept: list[str]
    removed: list[str]
    freed_bytes: int
    aborted_uploads: int


def clean(config: Config, keep: int, dry_run: bool = False) -> Cleaned:
    """Keeps the last `keep` runs and, unless that is 0, the last that trained a model.

    A blessed or promoted model in use always stays, and so does the baseline of each kept run.
    """
    with History.locked(config) as history:
        nodes = {run_id: history.nodes(run_id).values() for run_id in history.run_ids()}
        spared = {*list(nodes)[-keep:], history.latest_with("Trainer")} if keep else set()
        choice = run_in_use(history, config.evaluation is not None)
        spared |= {choice.run_id} if choice and (keep or choice.how != "trained") else set()
        old = {run_id: found for run_id, found in nodes.items() if run_id not in spared}
        executions = {node.execution.id for found in old.values() for node in found}
        executions |= {execution.id for execution in promotions(history)}
        artifacts = {
            run_id: [a for n in found for a in n.outputs.values() if a.state != Artifact.DELETED]
            for run_id, found in old.items()
        }
        unused = {
            artifact.id: artifact
            for found in artifacts.values()
            for artifact in found
            if _is_within(artifact, config.output) and _users(history, artifact) <= executions
        }
        folders, work = [place_of(artifact.uri) for artifact in unused.values()], []
        # What an unfinished last run left there is what the next one continues from.
        if not keep or not nodes or history.summary(list(nodes)[-1])["status"] == "complete":
            work = _work_areas(config.output)
        freed, aborted = _bytes_freed([*folders, *work]), 0
        if not dry_run:
            # First, since on a full disk the store cannot be written.
            places.discard_committed(folders)
            places.discard(work)
            for artifact in unused.values():
                artifact.state = Artifact.DELETED
            history.store.put_artifacts(list(unused.values()))
            history.commit()
            forget_removed(config.output)
            aborted = _remove_unfinished_uploads(config)
    removed = [run for run, found in artifacts.items() if any(a.id in unused for a in found)]
    return Cleaned([run_id for run_id in nodes if run_id in spared], removed, freed, aborted)


def _work_areas(root: Place) -> list[Place]:
    roots: list[Place] = [root, own_work_folder(root)] if isinstance(root, Url) else [root]
    steps = [step for own in roots for step in places.children(own / WORK_FOLDER)]
    return [area for step in steps for area in places.children(step)]


def _remove_unfinished_uploads(config: Config) -> int:
    """Under the lock, all of the output's are abandoned. Other pipelines may be pushing, though."""
    ages = {str(config.output): 0}
    if config.push_to and isinstance(to := place_of(config.push_to), Url):
        remove_abandoned(to)
        ages[to] = ABANDONED_SECONDS
    return sum(abort_uploads(url, age) for url, age in ages.items() if is_s3(url))


def _is_within(artifact: Any, root: Place) -> bool:
    """A copied output folder has records that point into the original."""
    if isinstance(root, Url) or is_remote(artifact.uri):
        return Url(artifact.uri).is_relative_to(root)
    return Path(artifact.uri).resolve().is_relative_to(root.resolve())


def _users(history: History, artifact: Any) -> set[int]:
    """Every execution that wrote or read it, in any pipeline."""
    return {event.execution_id for event in history.store.get_events_by_artifact_ids([artifact.id])}


def _bytes_freed(folders: Sequence[Place]) -> int:
    """A file that a kept run links to takes its space with it."""
    listed = concurrently(objects.find, (own for own in folders if isinstance(own, Url)))
    paths = (path for own in folders if isinstance(own, Path) for path in own.rglob("*"))
    files = [path.lstat() for path in paths if path.is_file()]
    links = Counter(file.st_ino for file in files)
    sizes = {f.st_ino: f.st_size for f in files if links[f.st_ino] == f.st_nlink}
    return sum(sizes.values()) + sum(file.size for own in listed for file in own.values())
