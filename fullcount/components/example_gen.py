"""ExampleGen, and its variants with stock signatures."""

import json
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from tfx import types
from tfx.components.example_gen import driver, utils
from tfx.components.util import examples_utils
from tfx.dsl.components.base import base_beam_component, executor_spec
from tfx.proto import example_gen_pb2
from tfx.types import artifact_utils, standard_artifacts, standard_component_specs
from tfx.utils import proto_utils

from fullcount.components import base, input_resolution
from fullcount.components.executor import Artifacts, Executor, Step
from fullcount.engine import Parallelism
from fullcount.errors import InputError, quote, suggestion
from fullcount.formats.files import list_files
from fullcount.ingest import IngestSettings, ingest
from fullcount.read_options import ReadOptions

log = logging.getLogger(__name__)

_PAYLOADS = {
    "parquet": example_gen_pb2.FORMAT_PARQUET,
    "tfrecord": example_gen_pb2.FORMAT_TF_EXAMPLE,
}


class ExampleGenExecutor(Executor):
    MAIN_OUTPUT = "examples"

    def prepare(self, inputs: Artifacts, outputs: Artifacts, properties: Any) -> Any:
        return input_resolution.resolved(properties)

    def read_files(self, properties: Any) -> Sequence[str]:
        paths = _inputs_and_settings(properties)[0].values()
        return [file for path in paths for file in list_files(path, quiet=True)]

    def run(self, step: Step) -> None:
        properties = dict(step.properties)
        artifact = artifact_utils.get_single_instance(step.outputs["examples"])
        driver.update_output_artifact(properties, artifact.mlmd_artifact)
        artifact.span = properties[utils.SPAN_PROPERTY_NAME]
        inputs, settings = _inputs_and_settings(properties)
        options = ReadOptions(**json.loads(properties["read_options"]))
        if settings.shares and properties.get("replaces_stock"):
            log.warning(
                "Rows go to other splits than stock ExampleGen gave them, so do not evaluate a "
                "model trained on stock's splits on these."
            )
        uri = Path(artifact.uri)
        ledger = ingest(inputs, options, settings, uri, step.parallelism, step.work_dir)
        base.describe_examples(artifact, list(settings.shares or inputs), settings.format)
        examples_utils.set_payload_format(artifact, properties["output_data_format"])
        base.record_ledger(artifact, ledger)


def _inputs_and_settings(properties: dict[str, Any]) -> tuple[dict[str, str], IngestSettings]:
    given = proto_utils.json_to_proto(properties["input_config"], example_gen_pb2.Input())
    wanted = proto_utils.json_to_proto(properties["output_config"], example_gen_pb2.Output())
    try:
        names = utils.generate_output_split_names(given, wanted)
    except RuntimeError as error:
        raise InputError(f"`input_config` and `output_config` do not fit: {error}") from None
    for name in names:
        if not re.fullmatch(r"[A-Za-z0-9_-]+", name) or names.count(name) > 1:
            raise InputError(f"Split name {quote(name)} must be unique: letters, digits, - and _.")
    settings = replace(
        IngestSettings(**json.loads(properties["ingest_settings"])),
        shares={split.name: split.hash_buckets for split in wanted.split_config.splits},
        split_by=wanted.split_config.partition_feature_name or None,
    )
    if settings.split_by and (settings.opaque_records or not settings.shares):
        raise InputError("`partition_feature_name` needs tf.Example input and output splits.")
    base_path = properties["input_base"]
    return {
        s.name: input_resolution.split_path(base_path, s.pattern) for s in given.splits
    }, settings


class _BaseExampleGen(base_beam_component.BaseBeamComponent):
    SPEC_CLASS = base.with_parallelism(
        standard_component_specs.FileBasedExampleGenSpec,
        read_options=str,
        ingest_settings=str,
        replaces_stock=int,
    )
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(ExampleGenExecutor)
    DRIVER_CLASS = input_resolution.Driver

    def __init__(
        self,
        input_base: Any,
        input_config: Any,
        output_config: Any,
        range_config: Any,
        parallelism: Parallelism | None,
        options: ReadOptions,
        settings: IngestSettings,
        payload_format: int,
    ) -> None:
        if problems := options.problems():
            raise InputError("\n".join(problems))
        input_config = input_config or utils.make_default_input_config()
        super().__init__(
            spec=self.SPEC_CLASS(
                input_base=os.fspath(input_base) if isinstance(input_base, Path) else input_base,
                input_config=input_config,
                output_config=output_config or utils.make_default_output_config(input_config),
                range_config=range_config,
                output_data_format=payload_format,
                output_file_format=example_gen_pb2.FILE_FORMAT_UNSPECIFIED,
                read_options=json.dumps(asdict(options)),
                ingest_settings=json.dumps(asdict(settings)),
                replaces_stock=int(not isinstance(self, ExampleGen)),
                parallelism=base.encode_parallelism(parallelism),
                examples=types.Channel(type=standard_artifacts.Examples),
            )
        )


class ExampleGen(_BaseExampleGen):
    """Reads any supported format, with lossless types, into shuffled Parquet splits.

    Args:
        input_base: A file, folder or glob.
        input_config, output_config, range_config: As in stock ExampleGen.
        shuffle, seed: Whether rows are shuffled within each split, and how.
        num_files: Files in each split. By default, one for about every 32 MB of input.
        output_format: "parquet", or "tfrecord" for stock components that read nothing else.
        **read_options: The config's `input` keys, such as `delimiter` or `on_bad_row`.

    Outputs `examples`.
    """

    def __init__(
        self,
        input_base: Any = None,
        input_config: Any = None,
        output_config: Any = None,
        range_config: Any = None,
        *,
        parallelism: Parallelism | None = None,
        shuffle: bool = True,
        seed: int = 0,
        num_files: int | None = None,
        output_format: str = "parquet",
        **read_options: Any,
    ) -> None:
        known = [field.name for field in fields(ReadOptions)]
        for name in read_options.keys() - known:
            raise InputError(f"ExampleGen has no argument {name!r}. {suggestion(name, known)}")
        if output_format not in _PAYLOADS:
            raise InputError(
                f"output_format must be 'parquet' or 'tfrecord', not {output_format!r}."
            )
        if seed < 0 or (num_files is not None and num_files < 1):
            raise InputError("seed cannot be negative, and num_files must be at least 1.")
        settings = IngestSettings(
            shuffle=shuffle, seed=seed, num_files=num_files, format=output_format
        )
        configs = input_base, input_config, output_config, range_config
        options = ReadOptions(**read_options)
        super().__init__(*configs, parallelism, options, settings, _PAYLOADS[output_format])


class CsvExampleGen(_BaseExampleGen):
    """Stock CsvExampleGen's arguments, types and gzip TFRecord output."""

    def __init__(
        self,
        input_base: Any = None,
        input_config: Any = None,
        output_config: Any = None,
        range_config: Any = None,
        *,
        parallelism: Parallelism | None = None,
    ) -> None:
        options = ReadOptions(format="csv", header=True, inference="stock")
        configs = input_base, input_config, output_config, range_config
        settings = IngestSettings(format="tfrecord")
        super().__init__(*configs, parallelism, options, settings, _PAYLOADS["tfrecord"])


class ImportExampleGen(_BaseExampleGen):
    """Stock ImportExampleGen's arguments. Records are verified and copied unchanged."""

    def __init__(
        self,
        input_base: Any = None,
        input_config: Any = None,
        output_config: Any = None,
        range_config: Any = None,
        payload_format: int = example_gen_pb2.FORMAT_TF_EXAMPLE,
        *,
        parallelism: Parallelism | None = None,
    ) -> None:
        format = "parquet" if payload_format == _PAYLOADS["parquet"] else "tfrecord"
        opaque = payload_format not in _PAYLOADS.values()
        settings = IngestSettings(format=format, opaque_records=opaque)
        configs = input_base, input_config, output_config, range_config
        super().__init__(
            *configs, parallelism, ReadOptions(format=format), settings, payload_format
        )
