"""The Trainer component: gradient-boosted trees, or a user's run_fn."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from tensorflow_metadata.proto.v0 import schema_pb2
from tfx import types
from tfx.components.trainer.executor import GenericExecutor
from tfx.components.util import examples_utils
from tfx.dsl.components.base import base_beam_component, executor_spec
from tfx.orchestration import data_types
from tfx.proto import example_gen_pb2, trainer_pb2
from tfx.types import artifact_utils, standard_artifacts, standard_component_specs
from tfx.utils import io_utils, json_utils, proto_utils

from fullcount.components import base
from fullcount.components.executor import Artifacts, Executor, Step
from fullcount.engine import Ledger, Parallelism, work_area
from fullcount.engine.fresh_process import call_in_fresh_process
from fullcount.errors import InputError, listing, quote, suggestion
from fullcount.formats import Dataset, open_examples
from fullcount.sharding import worker_shard
from fullcount.training.options import TreeOptions
from fullcount.transform.user_code import UserModule, module_digest

_TABLE_PAYLOADS = (example_gen_pb2.FORMAT_TF_EXAMPLE, example_gen_pb2.FORMAT_PARQUET)
_ARGS_TYPES = {"train": trainer_pb2.TrainArgs, "eval": trainer_pb2.EvalArgs}


class TrainerExecutor(Executor):
    MAIN_OUTPUT = "model"
    FOLLOWS_MEMORY = True

    def Do(self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: Any) -> None:
        if _user_function(exec_properties) and worker_shard()[0] > 1:
            # The workers wait for each other, so none may hold a lock or skip its part.
            parallelism = self.parallelism(exec_properties)
            with work_area(None, "fullcount") as folder:
                self.run(Step(input_dict, output_dict, exec_properties, parallelism, folder))
        else:
            super().Do(input_dict, output_dict, exec_properties)

    def modules(self, properties: Any) -> Sequence[UserModule]:
        return [found[0]] if (found := _user_function(properties)) else []

    def run(self, step: Step) -> None:
        model = artifact_utils.get_single_instance(step.outputs["model"])
        settings = json.loads(step.properties.get("options") or "{}")
        if found := _user_function(step.properties):
            ledger, details = _call_run_fn(step, *found, settings.get("label"))
        else:
            ledger, details = _train_trees(step, TreeOptions(**settings))
        base.record_ledger(model, ledger, details)
        for key in ("rows_offered", "rows_read"):
            if details.get(key) is not None:
                model.set_int_custom_property(key, details[key])


def _user_function(properties: Any) -> tuple[UserModule, str] | None:
    if properties.get("module_file"):
        return UserModule(Path(properties["module_file"]).absolute()), "run_fn"
    if properties.get("run_fn"):
        name, _, function = properties["run_fn"].rpartition(".")
        return UserModule(name=name), function
    return None


def _call_run_fn(
    step: Step, module: UserModule, function: str, label: str | None
) -> tuple[Ledger, dict[str, Any]]:
    from fullcount.training.run_fn import call_run_fn

    inputs, datasets = step.inputs, None
    if all(examples_utils.get_payload_format(e) in _TABLE_PAYLOADS for e in inputs["examples"]):
        datasets = {role: _datasets(inputs, step.properties, role) for role in _ARGS_TYPES}
    fn_args = GenericExecutor()._GetFnArgs(inputs, step.outputs, step.properties)
    call = functools.partial(
        call_run_fn, module, function, fn_args, datasets, label, step.parallelism
    )
    # TensorFlow joins a cluster only before its first operation, and Transform may have run.
    return call_in_fresh_process(call, os.environ) if worker_shard()[0] > 1 else call()


def _train_trees(step: Step, options: TreeOptions) -> tuple[Ledger, dict[str, Any]]:
    from fullcount.training.model import SERVING_FOLDER
    from fullcount.training.trees import TreeJob, train_trees

    inputs = step.inputs
    if tuned := _folder(inputs, "hyperparameters"):
        values = json.loads(Path(io_utils.get_only_uri_in_dir(str(tuned))).read_text())
        options = replace(options, params={**options.params, **values.get("values", values)})
    job = TreeJob(
        train=_datasets(inputs, step.properties, "train"),
        evaluation=_datasets(inputs, step.properties, "eval", optional=True),
        options=options,
        model_dir=Path(artifact_utils.get_single_uri(step.outputs["model"]), SERVING_FOLDER),
        run_dir=Path(artifact_utils.get_single_uri(step.outputs["model_run"])),
        work_dir=step.work_dir,
        checkpoint_dir=step.work_dir / "checkpoints",
        schema=_schema(inputs),
        transform_graph=_folder(inputs, "transform_graph"),
        base_model=_folder(inputs, "base_model"),
    )
    return train_trees(job, step.parallelism)


class Trainer(base_beam_component.BaseBeamComponent):
    """Trains gradient-boosted trees within the memory budget, or calls a user's run_fn.

    It takes stock Trainer's arguments and has its outputs, `model` and `model_run`. With neither
    `module_file` nor `run_fn` it trains trees, set by the fields of `TreeOptions` given as
    keywords: `Trainer(examples=..., transform_graph=..., label="late", trees=200)`. With a run_fn
    only `label` applies, and leaves out the rows that have none.
    """

    # `module_digest` makes TFX's cache notice an edited module.
    SPEC_CLASS = base.with_parallelism(
        standard_component_specs.TrainerSpec, options=str, module_digest=str
    )
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(TrainerExecutor)

    def __init__(
        self,
        examples: types.BaseChannel | None = None,
        transformed_examples: types.BaseChannel | None = None,
        transform_graph: types.BaseChannel | None = None,
        schema: types.BaseChannel | None = None,
        base_model: types.BaseChannel | None = None,
        hyperparameters: types.BaseChannel | None = None,
        module_file: str | Path | data_types.RuntimeParameter | None = None,
        run_fn: str | data_types.RuntimeParameter | None = None,
        train_args: trainer_pb2.TrainArgs | data_types.RuntimeParameter | None = None,
        eval_args: trainer_pb2.EvalArgs | data_types.RuntimeParameter | None = None,
        custom_config: dict[str, Any] | data_types.RuntimeParameter | None = None,
        custom_executor_spec: executor_spec.ExecutorSpec | None = None,
        *,
        statistics: types.BaseChannel | None = None,
        parallelism: Parallelism | None = None,
        **options: Any,
    ) -> None:
        if bool(examples) == bool(transformed_examples):
            raise InputError("Trainer: give exactly one of `examples` and `transformed_examples`.")
        if transformed_examples and not transform_graph:
            raise InputError("Trainer: `transformed_examples` needs `transform_graph`.")
        if module_file and run_fn:
            raise InputError("Trainer: give `module_file` or `run_fn`, not both.")
        known = [field.name for field in fields(TreeOptions)]
        for key in options.keys() - known:
            raise InputError(f"Trainer has no argument {quote(key)}. {suggestion(key, known)}")
        if module_file or run_fn or custom_executor_spec:
            problems = _run_fn_problems(options)
        else:
            problems = _tree_problems(options, custom_config, [train_args, eval_args])
            producer = getattr(transform_graph, "producer_component", None)
            if examples and producer and producer.inputs.get("examples") is examples:
                problems.append("examples: these are raw; give Transform's `transformed_examples`")
        counts = {"statistics": statistics} if statistics else {}
        if counts and ("statistics" not in self.SPEC_CLASS.INPUTS or not (module_file or run_fn)):
            problems.append("statistics: only a run_fn receives their counts, and only on TFX 1.21")
        digest = None
        if isinstance(module_file, str | Path):
            path = Path(module_file).absolute()
            if not path.is_file():
                problems.append(f"module_file: there is no file {path}")
            module_file, digest = str(path), module_digest(path)
        if problems:
            raise InputError("\n".join(f"Trainer {problem}" for problem in problems))
        is_parameter = isinstance(custom_config, data_types.RuntimeParameter)
        spec = self.SPEC_CLASS(
            examples=examples or transformed_examples,
            transform_graph=transform_graph,
            schema=schema,
            base_model=base_model,
            hyperparameters=hyperparameters,
            train_args=train_args or trainer_pb2.TrainArgs(),
            eval_args=eval_args or trainer_pb2.EvalArgs(),
            module_file=module_file,
            module_digest=digest,
            run_fn=run_fn,
            custom_config=custom_config if is_parameter else json_utils.dumps(custom_config),
            options=json.dumps(options, sort_keys=True),
            parallelism=base.encode_parallelism(parallelism),
            model=types.Channel(type=standard_artifacts.Model),
            model_run=types.Channel(type=standard_artifacts.ModelRun),
            **counts,
        )
        super().__init__(spec=spec, custom_executor_spec=custom_executor_spec)


def _run_fn_problems(options: Mapping[str, Any]) -> list[str]:
    defaults = asdict(TreeOptions(label=""))
    unused = [key for key, value in options.items() if key != "label" and value != defaults[key]]
    if not unused:
        return []
    return [f"{listing(unused)}: only trees use these; pass a run_fn's settings in custom_config"]


def _tree_problems(
    options: Mapping[str, Any], custom_config: Any, args: Sequence[Any]
) -> list[str]:
    if "label" not in options:
        return ["needs `label` to train trees, or else `module_file` or `run_fn`"]
    problems = TreeOptions(**options).problems()
    if custom_config:
        problems.append("custom_config: only a run_fn receives it; XGBoost's go in `params`")
    if any(getattr(given, "num_steps", 0) for given in args):
        problems.append("num_steps: trees use every row; set `trees` instead")
    return problems


def _datasets(
    inputs: Artifacts, properties: Any, role: str, optional: bool = False
) -> list[Dataset]:
    """The splits named in the role's arguments, or else the one named after the role."""
    args = proto_utils.json_to_proto(properties[f"{role}_args"], _ARGS_TYPES[role]())
    artifacts = [open_examples(artifact.uri) for artifact in inputs["examples"]]
    if optional and not args.splits:
        artifacts = [examples for examples in artifacts if role in examples.splits]
    return [examples.dataset(split) for split in args.splits or [role] for examples in artifacts]


def _folder(inputs: Artifacts, key: str) -> Path | None:
    return Path(artifact_utils.get_single_uri(inputs[key])) if inputs.get(key) else None


def _schema(inputs: Artifacts) -> schema_pb2.Schema | None:
    """The schema of the examples: with a transform graph, that of its output."""
    if graph := _folder(inputs, "transform_graph"):
        path = str(graph / "transformed_metadata" / "schema.pbtxt")
    elif folder := _folder(inputs, "schema"):
        path = io_utils.get_only_uri_in_dir(str(folder))
    else:
        return None
    return io_utils.parse_pbtxt_file(path, schema_pb2.Schema())
