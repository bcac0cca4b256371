"""Recognises, without importing TFX, a run that would only repeat the one before it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from fullcount.engine import Parallelism
from fullcount.orchestration.config import Config
from fullcount.orchestration.history import History, Node, is_intact, record_of
from fullcount.reuse.digests import digest_of
from fullcount.reuse.imports import imported_files
from fullcount.reuse.recipe import library_versions
from fullcount.reuse.results import digests_under


def settings_key(config: Config) -> str:
    """Covers what can change a result, besides files: not the workers, the mode or the runner."""
    pipeline = config.parallelism.to_beam_args()
    budgets = {key: own.within(pipeline).memory_bytes for key, own in config.overrides.items()}
    plain = asdict(replace(config, parallelism=Parallelism(), overrides={}))
    # The search path decides which files a module's imports find.
    search_path = os.environ.get("PYTHONPATH")
    return digest_of([repr(plain), config.parallelism.memory_bytes, budgets, search_path])


def repeatable_nodes(
    history: History, config: Config, wanted: Sequence[str], run_id: str
) -> list[Node]:
    """The previous run's `wanted` nodes if they would all come out the same, and otherwise none."""
    previous = next((other for other in reversed(history.run_ids()) if other != run_id), None)
    if previous is None or record_of(history.context(previous)).get("key") != settings_key(config):
        return []
    completed = history.completed(previous)
    if not completed.keys() >= set(wanted):
        return []
    nodes = [completed[name] for name in wanted]
    made = {node.name: node.provenance for node in nodes if node.provenance}
    if not all(m.reusable and m.recipe.versions == library_versions() for m in made.values()):
        return []
    files = {p: d for m in made.values() for p, d in {**m.recipe.files, **m.recipe.code}.items()}
    inputs = _input_files(config)
    if inputs is None or inputs != list(made["ExampleGen"].recipe.files):
        return []
    modules = {"Transform": config.transform.module_file, "Trainer": config.run_fn.module_file}
    if not _covers_imports(files, [module for name, module in modules.items() if name in wanted]):
        return []
    digests = digests_under(config.output)
    try:
        same = digests.of_files([*inputs, *(files.keys() - inputs)]) == files
    except OSError:
        return []
    intact = (is_intact(artifact, digests) for node in nodes for artifact in node.outputs.values())
    return nodes if same and all(intact) else []


def _input_files(config: Config) -> list[str] | None:
    """None where only TFX can say which span the patterns mean."""
    from fullcount.formats.files import list_files

    patterns = [share for share in config.splits.values() if isinstance(share, str)]
    if any("{" in pattern for pattern in patterns):
        return None
    paths = [os.path.join(config.input.path, pattern) for pattern in patterns]
    return [file for path in paths or [config.input.path] for file in list_files(path, quiet=True)]


def _covers_imports(files: Mapping[str, str], modules: Sequence[str | None]) -> bool:
    """A new file can answer an import that used to fail or to find another."""
    return all(
        str(file) in files
        for module in filter(None, modules)
        for file in imported_files(Path(module), may_run=False)
    )
