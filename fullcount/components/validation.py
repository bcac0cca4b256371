"""The config pipeline's schema and checks: stock's executors, with a pinned schema and a cache."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import tensorflow_data_validation as tfdv
from tensorflow_metadata.proto.v0.anomalies_pb2 import Anomalies
from tfx import types
from tfx.components.example_validator import executor as stock_validator
from tfx.components.schema_gen import executor as stock_schema_gen
from tfx.dsl.components.base import (
    base_beam_component,
    base_component,
    base_executor,
    executor_spec,
)
from tfx.types import artifact_utils, standard_artifacts, standard_component_specs
from tfx.types.component_spec import ChannelParameter, ComponentSpec, ExecutionParameter

from fullcount.components import base
from fullcount.components.executor import Artifacts, Executor, Step
from fullcount.errors import ValidationStop
from fullcount.validation import findings as found
from fullcount.validation.comparison import anomalies_in, shifts_between
from fullcount.validation.schema_file import read_schema

# The parameter that names an earlier run's train statistics, to measure drift from.
_BASELINE = "baseline_file"


class SchemaGenExecutor(Executor):
    MAIN_OUTPUT = "schema"

    def read_files(self, properties: Any) -> Sequence[str]:
        return [properties["schema_file"]] if properties.get("schema_file") else []

    def run(self, step: Step) -> None:
        if pinned := step.properties.get("schema_file"):
            folder = artifact_utils.get_single_uri(step.outputs["schema"])
            target = os.path.join(folder, stock_schema_gen.DEFAULT_FILE_NAME)
            tfdv.write_schema_text(read_schema(pinned), target)
        else:
            stock_schema_gen.Executor().Do(step.inputs, step.outputs, step.properties)


class SchemaGen(base_beam_component.BaseBeamComponent):
    """Infers a schema as stock does, or publishes `schema_file` in its place."""

    SPEC_CLASS = base.with_parallelism(standard_component_specs.SchemaGenSpec, schema_file=str)
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(SchemaGenExecutor)

    def __init__(self, statistics: types.BaseChannel, schema_file: str | None = None) -> None:
        schema = types.Channel(type=standard_artifacts.Schema)
        super().__init__(
            self.SPEC_CLASS(statistics=statistics, schema_file=schema_file, schema=schema)
        )


class ExampleValidatorExecutor(Executor):
    MAIN_OUTPUT = "anomalies"

    def prepare(self, inputs: Artifacts, outputs: Artifacts, properties: Any) -> Any:
        baseline = properties.get(_BASELINE)
        if baseline and Path(baseline).read_bytes() == _statistics(inputs, "train").read_bytes():
            return {**properties, _BASELINE: None}  # No drift, and no reason to run again.
        return properties

    def run(self, step: Step) -> None:
        stock_validator.Executor().Do(step.inputs, step.outputs, step.properties)
        artifact = artifact_utils.get_single_instance(step.outputs["anomalies"])
        schema_folder = artifact_utils.get_single_uri(step.inputs["schema"])
        schema = read_schema(Path(schema_folder, stock_schema_gen.DEFAULT_FILE_NAME))
        train = tfdv.load_stats_binary(str(_statistics(step.inputs, "train")))
        findings: list[found.Finding] = []
        others = []
        for split in artifact_utils.decode_split_names(artifact.split_names):
            stored = Path(artifact.uri, f"Split-{split}", "SchemaDiff.pb").read_bytes()
            findings += anomalies_in(Anomalies.FromString(stored), split)
            if split != "train":
                others.append(("skew", split, _statistics(step.inputs, split)))
        if baseline := step.properties.get(_BASELINE):
            others.append(("drift", "train", baseline))
        for kind, split, path in others:
            other, threshold = (
                tfdv.load_stats_binary(str(path)),
                step.properties[f"{kind}_threshold"],
            )
            findings += shifts_between(train, other, schema, kind, split, threshold)
        artifact.set_string_custom_property(found.KEY, json.dumps(list(map(asdict, findings))))


class ExampleValidator(base_beam_component.BaseBeamComponent):
    """Stock's anomalies, with skew between splits and drift from `baseline_file` as findings."""

    SPEC_CLASS = base.with_parallelism(
        standard_component_specs.ExampleValidatorSpec,
        baseline_file=str,
        skew_threshold=float,
        drift_threshold=float,
    )
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(ExampleValidatorExecutor)

    def __init__(
        self, statistics: types.BaseChannel, schema: types.BaseChannel, **checks: Any
    ) -> None:
        anomalies = types.Channel(type=standard_artifacts.ExampleAnomalies)
        super().__init__(
            self.SPEC_CLASS(statistics=statistics, schema=schema, anomalies=anomalies, **checks)
        )


class _GateSpec(ComponentSpec):
    PARAMETERS: ClassVar = {"stop_on": ExecutionParameter(type=str)}
    INPUTS: ClassVar = {"anomalies": ChannelParameter(type=standard_artifacts.ExampleAnomalies)}
    OUTPUTS: ClassVar[dict[str, Any]] = {}


class ValidationGateExecutor(base_executor.BaseExecutor):
    def Do(self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: Any) -> None:
        artifact = artifact_utils.get_single_instance(input_dict["anomalies"])
        findings = json.loads(artifact.get_string_custom_property(found.KEY))
        kinds = [found.KINDS[name] for name in json.loads(exec_properties["stop_on"])]
        if stopping := [finding for finding in findings if finding["kind"] in kinds]:
            raise ValidationStop(
                "\n".join(
                    [
                        "Validation stopped the run before Transform:",
                        *(f"  {line}" for line in found.describe(stopping)),
                        "Correct the data, or change the schema, a threshold or `stop_on` under "
                        "`validation`.",
                    ]
                )
            )


class ValidationGate(base_component.BaseComponent):
    """Fails on findings. It is a node of its own, so that the validator's output is published."""

    SPEC_CLASS = _GateSpec
    EXECUTOR_SPEC = executor_spec.ExecutorClassSpec(ValidationGateExecutor)

    def __init__(self, anomalies: types.BaseChannel, stop_on: Sequence[str]) -> None:
        super().__init__(_GateSpec(anomalies=anomalies, stop_on=json.dumps(list(stop_on))))


def _statistics(inputs: Artifacts, split: str) -> Path:
    return Path(artifact_utils.get_split_uri(inputs["statistics"], split), "FeatureStats.pb")
