"""The steps that a config describes, and what feeds each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fullcount.errors import refuse
from fullcount.model.options import TreeOptions
from fullcount.pipeline import settings as steps
from fullcount.pipeline.config import Config
from fullcount.pipeline.settings import EvaluationGateSettings, EvaluatorSettings, PusherSettings
from fullcount.pipeline.step import REFIT, Settings

_EXAMPLES = ("ExampleGen", "examples")
_JOINED = ("Join", "examples")
_STATISTICS = ("StatisticsGen", "statistics")
_SCHEMA = ("SchemaGen", "schema")
_MODEL = ("Trainer", "model")


@dataclass(frozen=True)
class Node:
    """A step with its settings.

    Attributes:
        inputs: By key, the node and the output that feed it.
        section: The config's section that may give it a parallelism of its own.
        after: Nodes that it waits for without reading anything of theirs.
    """

    settings: Settings
    inputs: Mapping[str, tuple[str, str]]
    section: str | None = None
    after: Sequence[str] = ()

    @property
    def upstream(self) -> list[str]:
        return list(dict.fromkeys([*(name for name, _ in self.inputs.values()), *self.after]))


def graph_of(config: Config) -> dict[str, Node]:
    """The nodes by name, in an order in which they can run."""
    validation = config.validation
    limits = steps.ValidatorSettings(
        float(validation.skew_threshold), float(validation.drift_threshold)
    )
    gate = Node(
        steps.GateSettings(validation.stop_on), {"anomalies": ("ExampleValidator", "anomalies")}
    )
    gates = {"ValidationGate": gate} if validation.stop_on else {}
    examples, joining = examples_of(config), dict[str, Node]()
    if config.tables:
        joining["Join"] = Node(_join_settings(config), {"examples": _EXAMPLES}, "examples")
    # A pinned schema cannot know which features the tables will add.
    described = {"statistics": _STATISTICS} | (
        {"examples": examples} if joining and validation.schema else {}
    )
    transformed = {
        "schema": _SCHEMA,
        "examples": ("Transform", "transformed_examples") if config.materializes else examples,
        "transform_graph": ("Transform", "transform_graph"),
    }
    raw = {"examples": examples, "schema": _SCHEMA}
    has_plan = config.transform.module_file is None
    raw |= {"statistics": _STATISTICS} if has_plan else {}
    statistics = steps.StatisticsSettings(keep_counts=has_plan)
    validated = {"statistics": _STATISTICS, "schema": _SCHEMA}
    validated |= {"examples": _EXAMPLES} if config.ingest.profile_per else {}
    training = {
        "ExampleGen": Node(_example_gen_settings(config), {}, "examples"),
        **joining,
        "StatisticsGen": Node(statistics, {"examples": examples}, "statistics"),
        "SchemaGen": Node(steps.SchemaSettings(validation.schema), described),
        "ExampleValidator": Node(limits, validated),
        **gates,
        "Transform": Node(_transform_settings(config), raw, "transform", after=list(gates)),
        "Trainer": Node(_trainer_settings(config), transformed, "trainer"),
    }
    return training | _after_training(config, training)


def examples_of(config: Config) -> tuple[str, str]:
    """The node and the output with the rows that a model learns from."""
    return _JOINED if config.tables else _EXAMPLES


def _after_training(config: Config, training: Mapping[str, Node]) -> dict[str, Node]:
    """The Evaluator's baseline is found when it starts."""
    nodes, pushed = dict[str, Node](), {"model": _MODEL}
    if (options := config.evaluation) is not None:
        inputs, label = {"examples": examples_of(config), "model": _MODEL}, None
        if config.run_fn.module_file:
            inputs["transform_graph"] = "Transform", "transform_graph"
            label = config.trees["label"]
        else:  # The Trainer has scored eval already.
            inputs["model_run"] = "Trainer", "model_run"
        nodes["Evaluator"] = Node(EvaluatorSettings(options, label), inputs, "evaluation")
        pushed["model_blessing"] = "Evaluator", "blessing"
        if options.has_gate:
            judged = {"evaluation": ("Evaluator", "evaluation")}
            nodes["EvaluationGate"] = Node(EvaluationGateSettings(), judged)
    gates = list(nodes)[1:]
    if config.refit:
        nodes |= _refitting(training, gates)
        pushed["model"] = REFIT + "Trainer", "model"
    if config.push_to:
        nodes["Pusher"] = Node(PusherSettings(config.push_to, config.name), pushed, after=gates)
    return nodes


def _refitting(training: Mapping[str, Node], gates: Sequence[str]) -> dict[str, Node]:
    """The steps that learn, again on all rows. Each keeps to what its first run chose."""
    judged = {
        "ExampleGen": {"judged_examples": _EXAMPLES},
        **({"Join": {"judged_examples": _JOINED}} if "Join" in training else {}),
        **({"StatisticsGen": {}} if "statistics" in training["Transform"].inputs else {}),
        "Transform": {"judged_graph": ("Transform", "transform_graph")},
        "Trainer": {"judged_model": _MODEL},
    }
    nodes = dict[str, Node]()
    for name, added in judged.items():
        settings, inputs = training[name].settings, training[name].inputs.items()
        if isinstance(settings, steps.ExampleGenSettings):
            ingest = replace(settings.ingest, is_whole=True, profile_per=None)
            settings = replace(settings, ingest=ingest)
        again = {key: (REFIT * (step in judged) + step, output) for key, (step, output) in inputs}
        after = [] if nodes else ["Trainer", *gates]
        nodes[REFIT + name] = Node(settings, again | added, training[name].section, after)
    return nodes


def upstream_of(graph: Mapping[str, Node]) -> dict[str, list[str]]:
    return {name: node.upstream for name, node in graph.items()}


def input_types(graph: Mapping[str, Node], name: str) -> dict[str, str]:
    inputs = graph[name].inputs.items()
    return {key: graph[source].settings.outputs()[output] for key, (source, output) in inputs}


def _example_gen_settings(config: Config) -> steps.ExampleGenSettings:
    ingest = config.ingest
    # "single_split" is TFX's name for input that is yet to be divided.
    patterns: Any = {"single_split": "*"} if ingest.shares else config.splits
    reading = config.input.path, patterns, config.input.options, ingest
    if outcome := config.outcome:
        return steps.OutcomeSettings(*reading, outcome=outcome, table=config.related[outcome.table])
    return steps.ExampleGenSettings(*reading)


def _join_settings(config: Config) -> steps.JoinSettings:
    """What other settings name must be among the examples' columns."""
    features = config.features if isinstance(config.features, Mapping) else {}
    ignore = [name for name, spec in features.items() if spec == "ignore"]
    keep = [name for name in features if name not in ignore and name != "*"]
    keep += [config.trees["label"], config.trees.get("weight") or ""]
    keep += config.evaluation.slice_columns if config.evaluation else ()
    ignore += [*config.transform.exclude, *config.trees.get("exclude", ())]
    starts = (*config.tables, "*", "?", "[")
    named = (
        sorted({name for name in names if name.startswith(starts)}) for names in (keep, ignore)
    )
    return steps.JoinSettings(config.related, config.input.time, config.trees["label"], *named)


def _transform_settings(config: Config) -> steps.TransformSettings:
    given = config.transform
    return steps.TransformSettings(
        given.module_file,
        custom_config=given.custom_config,
        label=config.trees["label"],
        features=config.features,
        graph=None if given.module_file else config.has_graph,
        weight=None if config.features is None else config.trees.get("weight"),
        exclude=given.exclude,
        keep_filled_labels=given.keep_filled_labels,
        output_format=given.format,
        materialize=config.materializes,
        disable_statistics=not (
            config.materializes if given.statistics is None else given.statistics
        ),
        disable_analyzer_cache=True,  # It spares old spans, and a config's rows are one span.
    )


def _trainer_settings(config: Config) -> steps.TrainerSettings:
    options, given = TreeOptions(**config.trees), config.run_fn
    if given.module_file:
        refuse("Trainer", options.problems_for_run_fn())
    args: Any = [{"num_steps": n} if n else {} for n in (given.train_steps, given.eval_steps)]
    return steps.TrainerSettings(options, given.module_file, None, given.custom_config, *args)
