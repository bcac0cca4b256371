"""ExampleGen, and its variants with stock signatures."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from tfx.components.example_gen import driver, utils
from tfx.dsl.components.base import base_beam_component, executor_spec
from tfx.proto import example_gen_pb2, range_config_pb2
from tfx.types import standard_component_specs

from fullcount.components import base
from fullcount.credentials import has_credentials
from fullcount.data.ingest.settings import IngestSettings
from fullcount.engine import Parallelism
from fullcount.errors import InputError, refuse, require_known
from fullcount.pipeline.mlmd import execution_properties
from fullcount.pipeline.settings import PAYLOAD_NUMBERS, ExampleGenSettings
from fullcount.pipeline.spans import has_spans
from fullcount.read_options import ReadOptions


def _settings(properties: Any) -> ExampleGenSettings:
    input_config = base.plain(properties["input_config"], example_gen_pb2.Input)
    output_config = base.plain(properties["output_config"], example_gen_pb2.Output)
    try:
        utils.generate_output_split_names(input_config, output_config)
    except (KeyError, RuntimeError) as error:
        raise InputError(f"`input_config` and `output_config` do not fit: {error}") from None
    patterns = {split["name"]: split["pattern"] for split in input_config["splits"]}
    split_config = output_config.get("split_config", {})
    ingest = replace(
        IngestSettings(**json.loads(properties["ingest_settings"])),
        shares={split["name"]: split["hash_buckets"] for split in split_config.get("splits", ())},
        split_by=split_config.get("partition_feature_name"),
    )
    payload = example_gen_pb2.PayloadFormat.Name(properties["output_data_format"])
    return ExampleGenSettings(
        properties["input_base"],
        patterns,
        ReadOptions(**json.loads(properties["read_options"])),
        ingest,
        # The driver has found the span, unless the orchestrator runs none.
        span=properties["span"] if "span" in properties else _requested_span(properties, patterns),
        version=properties.get("version"),
        replaces_stock=bool(properties.get("replaces_stock")),
        opaque_payload=payload if ingest.opaque_records else None,
    )


def _requested_span(properties: Any, patterns: Mapping[str, str]) -> int | None:
    range_config = base.plain(properties.get("range_config"), range_config_pb2.RangeConfig)
    if range_config is None or (
        has_spans(patterns) and range_config == {"rolling_range": {"num_spans": 1}}
    ):
        return None
    bounds = range_config.get("static_range", {})
    first, last = bounds.get("start_span_number", 0), bounds.get("end_span_number", 0)
    if first != last or "static_range" not in range_config or not has_spans(patterns):
        raise InputError(
            f"{properties['input_base']}: `range_config` must choose one span, by a static or a "
            "rolling range, and `input_config` needs patterns with {SPAN} or a date."
        )
    return first


class ExampleGenExecutor(base.Executor):
    def settings(self, inputs: Any, outputs: Any, properties: Any) -> ExampleGenSettings:
        return _settings(properties)


class Driver(driver.Driver):
    """Resolves the input before TFX looks in its cache, so that new data is not taken for old."""

    def resolve_exec_properties(self, exec_properties: Any, *_: Any, **__: Any) -> Any:
        properties = execution_properties(_settings(exec_properties).resolved().parameters())
        resolved = ("input_config", "span", "version", "input_fingerprint")
        return exec_properties | {key: properties.get(key) for key in resolved}


class _BaseExampleGen(base_beam_component.BaseBeamComponent):
    SPEC_CLASS = base.extended(
        standard_component_specs.FileBasedExampleGenSpec,
        read_options=str,
        ingest_settings=str,
        replaces_stock=int,
    )
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(ExampleGenExecutor)
    DRIVER_CLASS = Driver

    def __init__(
        self,
        configs: Sequence[Any],
        parallelism: Parallelism | None,
        options: ReadOptions,
        settings: IngestSettings,
        payload: int | None = None,
    ) -> None:
        input_base, input_config, output_config, range_config = configs
        if isinstance(input_base, str) and has_credentials(input_base):
            raise InputError(
                "input_base holds a token or password, which TFX would record. Download the file, "
                "or run a config."
            )
        refuse("", [*options.problems(), *settings.problems()])
        input_config = input_config or utils.make_default_input_config()
        parameters = {"read_options": asdict(options), "ingest_settings": asdict(settings)}
        spec = self.SPEC_CLASS(
            input_base=os.fspath(input_base) if isinstance(input_base, Path) else input_base,
            input_config=input_config,
            output_config=output_config or utils.make_default_output_config(input_config),
            range_config=range_config,
            output_data_format=PAYLOAD_NUMBERS[settings.format] if payload is None else payload,
            output_file_format=example_gen_pb2.FILE_FORMAT_UNSPECIFIED,
            replaces_stock=int(not isinstance(self, ExampleGen)),
            **base.own_parameters(parallelism, **parameters),
            **base.channels({"examples": "Examples"}),
        )
        super().__init__(spec=spec)


class ExampleGen(_BaseExampleGen):
    """Reads any supported format, with lossless types, into shuffled Parquet splits.

    Args:
        input_base: A file, folder or glob.
        input_config, output_config, range_config: As in stock ExampleGen.
        shuffle, seed: Whether rows are shuffled within each split, and how.
        num_files: Files in each split. By default, one for about every 32 MB of input.
        output_format: "parquet", or "tfrecord" for stock components that read nothing else.
        derive, where: SQL for further columns by their names, and for the rows to keep.
        split_by_time: The column that puts the splits in order, oldest first.
        gap: The time before each later split whose rows are dropped, such as "7d".
        splits: In place of `output_config`: shares, or with `split_by_time` periods, by name.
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
        derive: Mapping[str, str] | None = None,
        where: str | None = None,
        split_by_time: str | None = None,
        gap: str | None = None,
        splits: Mapping[str, Any] | None = None,
        **read_options: Any,
    ) -> None:
        known = [field.name for field in fields(ReadOptions)]
        for name in read_options:
            require_known(name, known, "ExampleGen has no argument {}")
        if output_format not in PAYLOAD_NUMBERS:
            raise InputError(f"output_format is 'parquet' or 'tfrecord', not {output_format!r}.")
        settings = IngestSettings({}, None, shuffle, seed, num_files, output_format)
        settings = replace(
            settings, derive=dict(derive or {}), where=where, split_by_time=split_by_time, gap=gap
        )
        if splits is not None:
            settings = settings.divided_as(splits)
            if output_config or len(settings.shares) < len(splits):
                raise InputError(
                    "`splits` takes the place of `output_config`, and holds whole shares unless "
                    "there is a `split_by_time`."
                )
            split_specs = [{"name": name, "hash_buckets": n} for name, n in settings.shares.items()]
            output_config = example_gen_pb2.Output(split_config={"splits": split_specs})
        refuse("", [*settings.sql_problems(), *settings.time_problems()])
        configs = input_base, input_config, output_config, range_config
        settings = replace(settings, shares={})
        super().__init__(configs, parallelism, ReadOptions(**read_options), settings)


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
        super().__init__(configs, parallelism, options, IngestSettings(format="tfrecord"))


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
        format = "parquet" if payload_format == PAYLOAD_NUMBERS["parquet"] else "tfrecord"
        opaque = payload_format not in PAYLOAD_NUMBERS.values()
        settings = IngestSettings(format=format, opaque_records=opaque)
        configs = input_base, input_config, output_config, range_config
        super().__init__(configs, parallelism, ReadOptions(format=format), settings, payload_format)
