"""The Evaluator component."""

import json
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from tfx import types
from tfx.dsl.components.base import base_beam_component, executor_spec
from tfx.types import standard_artifacts, standard_component_specs

from fullcount.components import base
from fullcount.components.trainer import Trainer
from fullcount.engine import Parallelism
from fullcount.errors import InputError, refuse, require_known
from fullcount.evaluation.options import EvaluationOptions
from fullcount.pipeline.settings import ALREADY_TRANSFORMED, EvaluatorSettings

_FOR_TFMA = (
    *("eval_config", "feature_slicing_spec", "fairness_indicator_thresholds"),
    *("module_file", "module_path", "schema"),
)


class EvaluatorExecutor(base.Executor):
    def settings(self, inputs: Any, outputs: Any, properties: Any) -> EvaluatorSettings:
        options = EvaluationOptions(**json.loads(properties["options"]))
        splits = json.loads(properties["example_splits"])
        return EvaluatorSettings(options, properties.get("label"), splits)


class Evaluator(base_beam_component.BaseBeamComponent):
    """Scores a model by slice, beside a baseline, and blesses it if it passes the gate.

    It has stock Evaluator's outputs, `evaluation` and `blessing`. `examples` are ExampleGen's. The
    fields of `EvaluationOptions` are given as keywords, in place of TFMA's `eval_config`:
    `Evaluator(examples=..., model=..., slices=["carrier"], gate={"auc": {"min": 0.7}})`. A run_fn's
    model needs `label` and, if Transform makes that, `transform_graph`. Given the raw
    `baseline_examples` that the baseline trained on, it leaves those rows out of the comparison.
    """

    SPEC_CLASS = base.extended(
        standard_component_specs.EvaluatorSpec,
        {
            "transform_graph": standard_artifacts.TransformGraph,
            "model_run": standard_artifacts.ModelRun,
            "baseline_examples": standard_artifacts.Examples,
        },
        options=str,
        label=str,
    )
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(EvaluatorExecutor)

    def __init__(
        self,
        examples: types.BaseChannel,
        model: types.BaseChannel,
        baseline_model: types.BaseChannel | None = None,
        *,
        example_splits: Sequence[str] | None = None,
        transform_graph: types.BaseChannel | None = None,
        baseline_examples: types.BaseChannel | None = None,
        label: str | None = None,
        parallelism: Parallelism | None = None,
        **options: Any,
    ) -> None:
        for key in options:
            if key in _FOR_TFMA:
                raise InputError(
                    f"Evaluator: `{key}` is for TensorFlow Model Analysis. Give `slices` and "
                    "`gate` instead, or keep stock Evaluator."
                )
            known = [field.name for field in fields(EvaluationOptions)]
            require_known(key, known, "Evaluator has no argument {}")
        if isinstance(example_splits, str):
            raise InputError('Evaluator: example_splits must be a list, such as ["eval"].')
        refuse("Evaluator", (chosen := EvaluationOptions(**options)).problems())
        settings = EvaluatorSettings(chosen, label, list(dict.fromkeys(example_splits or ["eval"])))
        # Our Trainer has scored eval already. The step checks that those are the same rows.
        trainer: Any = getattr(model, "producer_component", None)
        has_scores = isinstance(trainer, Trainer) and trainer.trains_trees
        is_transformed = getattr(examples, "output_key", None) == "transformed_examples"
        if is_transformed and has_scores and "transform_graph" in trainer.inputs:
            raise InputError(ALREADY_TRANSFORMED)
        spec = self.SPEC_CLASS(
            examples=examples,
            model=model,
            baseline_model=baseline_model,
            baseline_examples=baseline_examples,
            transform_graph=transform_graph,
            model_run=trainer.outputs["model_run"] if has_scores else None,
            **base.own_parameters(parallelism, **settings.parameters()),
            **base.channels(settings.outputs()),
        )
        super().__init__(spec=spec)
