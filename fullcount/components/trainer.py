"""The Trainer component: gradient-boosted trees, or a user's run_fn."""

import json
import os
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from tfx import types
from tfx.dsl.components.base import base_beam_component, executor_spec
from tfx.orchestration import data_types
from tfx.proto import trainer_pb2
from tfx.types import standard_component_specs
from tfx.utils import json_utils

from fullcount.components import base, stock
from fullcount.engine import Parallelism
from fullcount.errors import InputError, refuse, require_known
from fullcount.model.options import REMOVED_KEYS, TreeOptions
from fullcount.pipeline.settings import TrainerSettings


class TrainerExecutor(base.Executor):
    def settings(self, inputs: Any, outputs: Any, properties: Any) -> TrainerSettings:
        options = json.loads(properties.get("options") or "{}")
        return TrainerSettings(
            TreeOptions(**options | {"label": options.get("label") or ""}),
            properties.get("module_file"),
            properties.get("run_fn"),
            json.loads(properties.get("custom_config") or "null"),
            base.plain(properties["train_args"], trainer_pb2.TrainArgs),
            base.plain(properties["eval_args"], trainer_pb2.EvalArgs),
            partial(stock.fn_args, inputs, outputs, properties),
        )


class Trainer(base_beam_component.BaseBeamComponent):
    """Trains gradient-boosted trees within the memory budget, or calls a user's run_fn.

    It takes stock Trainer's arguments and has its outputs, `model` and `model_run`. With neither
    `module_file` nor `run_fn` it trains trees, set by the fields of `TreeOptions` given as
    keywords: `Trainer(examples=..., transform_graph=..., label="late", trees=200)`. With a run_fn
    only `label` applies, and leaves out the rows that have none.
    """

    # `module_digest` makes TFX's cache notice an edited module.
    SPEC_CLASS = base.extended(standard_component_specs.TrainerSpec, options=str, module_digest=str)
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
        for key in options:
            if key in REMOVED_KEYS:
                raise InputError(f"Trainer {key}: {REMOVED_KEYS[key]}")
            require_known(key, [f.name for f in fields(TreeOptions)], "Trainer has no argument {}")
        trees = TreeOptions(**{"label": "", **options})
        if has_code := bool(module_file or run_fn or custom_executor_spec):
            problems = trees.problems_for_run_fn()
        else:
            problems = _tree_problems(trees, custom_config, [train_args, eval_args])
            producer = getattr(transform_graph, "producer_component", None)
            is_raw = examples and producer and producer.inputs.get("examples") is examples
            if is_raw and not _leaves_encoding_to_us(producer):
                problems.append("examples: these are raw; give Transform's `transformed_examples`")
        counts = {"statistics": statistics} if statistics else {}
        if counts and ("statistics" not in self.SPEC_CLASS.INPUTS or not (module_file or run_fn)):
            problems.append("statistics: only a run_fn receives their counts, and only on TFX 1.21")
        if isinstance(module_file, str | Path):
            module_file = os.path.abspath(module_file)
            if not os.path.isfile(module_file):
                problems.append(f"module_file: there is no file {module_file}")
        refuse("Trainer", problems)
        settings = TrainerSettings(trees, module_file)
        parameters = {"options": trees.in_use(has_code), "module_digest": settings.module_digest}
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
            run_fn=run_fn,
            custom_config=custom_config if is_parameter else json_utils.dumps(custom_config),
            **base.own_parameters(parallelism, **parameters),
            **base.channels(settings.outputs()),
            **counts,
        )
        super().__init__(spec=spec, custom_executor_spec=custom_executor_spec)
        self.trains_trees = not has_code


def _leaves_encoding_to_us(transform: Any) -> bool:
    return (
        "features" in transform.exec_properties and "transformed_examples" not in transform.outputs
    )


def _tree_problems(options: TreeOptions, custom_config: Any, args: Sequence[Any]) -> list[str]:
    if options.label == "":
        return ["needs `label` to train trees, or else `module_file` or `run_fn`"]
    problems = options.problems()
    if custom_config:
        problems.append("custom_config: only a run_fn receives it; XGBoost's go in `params`")
    if any(getattr(role_args, "num_steps", 0) for role_args in args):
        problems.append("num_steps: trees use every row; set `trees` instead")
    return problems
