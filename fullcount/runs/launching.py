"""Executes a run's nodes in turn, each on the outputs that ML Metadata has for the run."""

import os
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import asdict, replace

from fullcount.artifacts.artifact import Artifact, read_values
from fullcount.artifacts.layout import output_folder
from fullcount.artifacts.protos import statistics_path
from fullcount.config.sections import Config
from fullcount.engine import Parallelism
from fullcount.engine.processes import POOL
from fullcount.errors import notify
from fullcount.runs.graph import Node
from fullcount.runs.history import History, is_intact
from fullcount.runs.journal import Journal
from fullcount.runs.preloading import Preloader
from fullcount.runs.recording import Recording
from fullcount.steps.execute import Circumstances, execute
from fullcount.steps.settings import ValidatorSettings
from fullcount.steps.step import execution_properties


def run_nodes(nodes: Mapping[str, Node], config: Config, journal: Journal, cache: bool) -> None:
    parallelisms = [config.parallelism, *config.overrides.values()]
    needs_tensorflow = "Transform" in nodes and config.has_graph
    preloader = Preloader(needs_tensorflow, any(own.needs_beam for own in parallelisms))
    # A step that has to run makes it likely that Transform does.
    how = Circumstances(config.parallelism, cache, before_running=preloader.start)
    with POOL.kept(), closing(preloader):
        for name, node in nodes.items():
            with journal.timing(name):
                if name == "Transform":  # Its module may run as soon as the cache is asked.
                    preloader.close()
                _launch(name, node, config, journal, how)


def _launch(name: str, node: Node, config: Config, journal: Journal, how: Circumstances) -> None:
    history, run_id = journal.history, journal.run_id
    done, settings = history.completed(run_id), node.settings.resolved()
    read = {key: done[source].outputs[output] for key, (source, output) in node.inputs.items()}
    if isinstance(settings, ValidatorSettings):
        settings = replace(settings, baseline_file=_baseline(history, run_id))
    elif how.cache and settings.modules() and (before := history.latest_with(name, run_id)):
        made = history.completed(before)[name].provenance
        if made and made.reusable and history.have_same_settings(run_id, before):
            settings.recall_code(made.recipe.code)
    own = config.overrides.get(node.section or "")
    properties = execution_properties(settings.parameters() | {"parallelism": own and asdict(own)})
    recording = Recording(history.store, (config.name, run_id, name), properties, read)
    inputs = {key: [Artifact.from_proto(artifact, artifact.type)] for key, artifact in read.items()}
    outputs = {
        key: Artifact(kind, str(output_folder(config.output, name, key, recording.execution.id)))
        for key, kind in settings.outputs().items()
    }
    parallelism = (own or Parallelism()).completed_by(config.parallelism)
    how = replace(how, parallelism=parallelism, is_published=recording.published)
    try:
        made = execute(name, settings, inputs, {key: [a] for key, a in outputs.items()}, how)
    except Exception:
        with suppress(Exception):  # Whatever stopped the step may stop its record too.
            recording.fail()
        raise
    recording.succeed(outputs, made)


def _baseline(history: History, run_id: str) -> str | None:
    """The train statistics of the last run that trained a model, if they differ from this run's."""
    if (previous := history.latest_with("Trainer", besides=run_id)) is None:
        return None
    now, then = history.completed(run_id), history.completed(previous)
    if "StatisticsGen" not in then or not is_intact(then["StatisticsGen"].outputs["statistics"]):
        notify(f"Drift is not checked: the statistics of run {previous} are missing or altered.")
        return None
    is_same = history.have_same_settings(run_id, previous)
    if is_same and now["ExampleGen"].outputs == then["ExampleGen"].outputs:
        # A run that only repeats that one repeats its findings.
        given = read_values(then["ExampleValidator"].execution.custom_properties)
        return given["baseline_file"] if os.path.exists(given.get("baseline_file", "")) else None
    folders = (nodes["StatisticsGen"].outputs["statistics"].uri for nodes in (now, then))
    own, other = (statistics_path(folder, "train") for folder in folders)
    return str(other) if other.is_file() and other.read_bytes() != own.read_bytes() else None
