"""StatisticsGen."""

import json
from typing import Any

import tensorflow_data_validation as tfdv
from tfx import types
from tfx.dsl.components.base import base_beam_component, executor_spec
from tfx.types import standard_component_specs

from fullcount.components import base
from fullcount.engine import Parallelism
from fullcount.pipeline.settings import StatisticsSettings


class StatisticsGenExecutor(base.Executor):
    def settings(self, inputs: Any, outputs: Any, properties: Any) -> StatisticsSettings:
        options = tfdv.StatsOptions() if inputs.get("schema") else None
        if stored := properties.get("stats_options_json"):
            options = tfdv.StatsOptions.from_json(stored)
        excluded = json.loads(properties.get("exclude_splits") or "[]")
        return StatisticsSettings(excluded, options, bool(properties.get("keep_counts")))


class StatisticsGen(base_beam_component.BaseBeamComponent):
    """Stock StatisticsGen's arguments and `statistics` output, for Parquet or TFRecord examples.

    With `keep_counts` that holds the train split's tables of values too, for Transform.
    """

    SPEC_CLASS = base.extended(standard_component_specs.StatisticsGenSpec, keep_counts=int)
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(StatisticsGenExecutor)

    def __init__(
        self,
        examples: types.BaseChannel,
        schema: types.BaseChannel | None = None,
        stats_options: tfdv.StatsOptions | None = None,
        exclude_splits: list[str] | None = None,
        *,
        keep_counts: bool = False,
        parallelism: Parallelism | None = None,
    ) -> None:
        settings = StatisticsSettings(exclude_splits or [], stats_options, bool(keep_counts))
        parameters = base.own_parameters(parallelism, **settings.parameters())
        outputs = base.channels(settings.outputs())
        super().__init__(self.SPEC_CLASS(examples=examples, schema=schema, **parameters, **outputs))
