"""Join, and the ExampleGen that makes an outcome's rows."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from tfx import types
from tfx.components.example_gen import driver
from tfx.dsl.components.base import base_beam_component, executor_spec
from tfx.proto.orchestration import driver_output_pb2
from tfx.types import standard_artifacts
from tfx.types.component_spec import ChannelParameter, ComponentSpec

from fullcount.components import base
from fullcount.credentials import has_credentials
from fullcount.data.ingest.settings import IngestSettings
from fullcount.data.related.settings import (
    MOMENT,
    OUTCOME_SPLITS,
    Outcome,
    Table,
    all_tables,
    table_problems,
)
from fullcount.engine import Parallelism
from fullcount.errors import InputError, refuse
from fullcount.pipeline.settings import JoinSettings, OutcomeSettings
from fullcount.read_options import ReadOptions

_EXAMPLES = {"examples": ChannelParameter(type=standard_artifacts.Examples)}


class OutcomeGenSpec(ComponentSpec):
    PARAMETERS, INPUTS, OUTPUTS = dict[str, Any](), dict[str, Any](), _EXAMPLES


class JoinSpec(ComponentSpec):
    PARAMETERS, INPUTS = dict[str, Any](), {"rows": _EXAMPLES["examples"]}
    OUTPUTS = _EXAMPLES


def _tables(given: Mapping[str, Mapping[str, Any]]) -> dict[str, Table]:
    try:
        tables = {name: Table.of(settings) for name, settings in given.items()}
    except TypeError as error:
        raise InputError(f"tables: {error}. They take the keys that a config's do.") from None
    for key, table in all_tables(tables):
        if not table.path or has_credentials(table.path):
            raise InputError(f"{key}.path is required, without a token, which TFX would record.")
    return tables


def _settings(properties: Mapping[str, Any]) -> JoinSettings | OutcomeSettings:
    if "outcome" in properties:
        outcome, table, ingest = (json.loads(properties[k]) for k in ("outcome", "table", "ingest"))
        table = Table.from_stored(table)
        # Pairs keep the splits in order, which JSON with sorted keys would not.
        ingest = IngestSettings(**ingest | {"shares": dict(ingest["shares"])})
        reading = table.path, {"single_split": "*"}, ReadOptions(), ingest
        return OutcomeSettings(*reading, outcome=Outcome(**outcome), table=table)
    tables = {n: Table.from_stored(table) for n, table in json.loads(properties["tables"]).items()}
    keep = json.loads(properties["keep"])
    return JoinSettings(tables, properties.get("time"), properties.get("label"), keep)


class TablesExecutor(base.Executor):
    def settings(self, inputs: Any, outputs: Any, properties: Any) -> Any:
        return _settings(properties)

    def Do(self, input_dict: Any, output_dict: Any, exec_properties: Any) -> None:
        """A component cannot have an input and an output of one name."""
        inputs = {"examples": input_dict["rows"]} if input_dict else {}
        super().Do(inputs, output_dict, exec_properties)


class Driver(driver.Driver):
    """Looks at the tables before TFX looks in its cache, so that new rows are not taken for old."""

    def resolve_exec_properties(self, exec_properties: Any, *_: Any, **__: Any) -> Any:
        return exec_properties | {"input_fingerprint": _settings(exec_properties).fingerprint}

    def run(self, execution_info: Any) -> Any:
        output = driver_output_pb2.DriverOutput()
        fingerprint = _settings(execution_info.exec_properties).fingerprint
        output.exec_properties["input_fingerprint"].string_value = fingerprint
        for key, artifacts in execution_info.output_dict.items():
            output.output_artifacts[key].artifacts.extend(a.mlmd_artifact for a in artifacts)
        return output


class Join(base_beam_component.BaseBeamComponent):
    """Adds to each example what the related tables held at its moment.

    Args:
        tables: As a config's `tables`.
        time: The examples' column of moments. By default, the one that splits them.
        label: Where windows are not given, the features are chosen that say most about it.
        keep: Names or patterns of features to add in any case.

    Outputs `examples`.
    """

    SPEC_CLASS = base.extended(
        JoinSpec, tables=str, time=str, label=str, keep=str, input_fingerprint=str
    )
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(TablesExecutor)
    DRIVER_CLASS = Driver

    def __init__(
        self,
        examples: types.BaseChannel,
        tables: Mapping[str, Mapping[str, Any]],
        *,
        time: str | None = None,
        label: str | None = None,
        keep: Sequence[str] = (),
        parallelism: Parallelism | None = None,
    ) -> None:
        parsed = _tables(tables)
        refuse("", table_problems(parsed, MOMENT))
        stored = {name: asdict(table) for name, table in parsed.items()}
        parameters = base.own_parameters(
            parallelism, tables=stored, time=time, label=label, keep=[*keep]
        )
        super().__init__(
            self.SPEC_CLASS(rows=examples, **parameters, **base.channels(JoinSettings.OUTPUTS))
        )


class OutcomeGen(base_beam_component.BaseBeamComponent):
    """Takes ExampleGen's place, and makes the rows and their `label` from a table of events.

    Args:
        tables, outcome, splits: As in a config.

    Outputs `examples`, for a Join with the same tables.
    """

    SPEC_CLASS = base.extended(
        OutcomeGenSpec, outcome=str, table=str, ingest=str, input_fingerprint=str
    )
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(TablesExecutor)
    DRIVER_CLASS = Driver

    def __init__(
        self,
        tables: Mapping[str, Mapping[str, Any]],
        outcome: Mapping[str, Any],
        label: str,
        *,
        splits: Mapping[str, int | str] = OUTCOME_SPLITS,
        parallelism: Parallelism | None = None,
    ) -> None:
        parsed, wanted = _tables(tables), Outcome.of(outcome, label)
        ingest = IngestSettings(shuffle=False, split_by_time=MOMENT, gap=wanted.within).divided_as(
            splits
        )
        refuse(
            "", [*table_problems(parsed, MOMENT), *wanted.problems(parsed), *ingest.time_problems()]
        )
        stored = asdict(ingest) | {"shares": [*ingest.shares.items()]}
        described = {
            "outcome": asdict(wanted),
            "table": asdict(parsed[wanted.table]),
            "ingest": stored,
        }
        parameters = base.own_parameters(parallelism, **described)
        super().__init__(self.SPEC_CLASS(**parameters, **base.channels(OutcomeSettings.OUTPUTS)))
