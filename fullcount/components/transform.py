"""The Transform component: stock's arguments and outputs, on our analysis and apply."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfx import types
from tfx.components.transform import executor_utils
from tfx.components.util import examples_utils
from tfx.dsl.components.base import base_beam_component, executor_spec
from tfx.proto import transform_pb2
from tfx.types import standard_artifacts, standard_component_specs
from tfx.utils import io_utils, json_utils

from fullcount.components import base, stock
from fullcount.engine import Parallelism
from fullcount.errors import InputError
from fullcount.pipeline.settings import PAYLOAD_NUMBERS, TransformSettings
from fullcount.storage.paths import scheme_of


class TransformExecutor(base.Executor):
    def Do(self, input_dict: Any, output_dict: Any, exec_properties: Any) -> None:
        if examples_utils.get_payload_format(input_dict["examples"][0]) in PAYLOAD_NUMBERS.values():
            executor_utils.MatchNumberOfTransformedExamplesArtifacts(input_dict, output_dict)
            return super().Do(input_dict, output_dict, exec_properties)
        settings = self.settings(input_dict, output_dict, exec_properties)
        if settings.label or settings.output_format or not settings.has_function:
            raise InputError(
                "Transform: these examples are SequenceExamples or other protos. They need a "
                "module_file or preprocessing_fn, and take neither label nor output_format."
            )
        # Stock finds a module file's neighbours through a wheel.
        with settings.modules()[0].loaded():
            stock.run_transform(input_dict, output_dict, exec_properties)

    def settings(self, inputs: Any, outputs: Any, properties: Any) -> TransformSettings:
        get, config = properties.get, properties.get("custom_config") or "null"
        has_statistics = outputs.get("pre_transform_stats")
        texts = ("preprocessing_fn", "stats_options_updater_fn", "label", "weight", "output_format")
        return TransformSettings(
            **{key: get(key) for key in texts},
            module_file=get("module_file") and io_utils.ensure_local(get("module_file")),
            splits_config=base.plain(get("splits_config"), transform_pb2.SplitsConfig),
            custom_config=json.loads(config),
            revived_config=json_utils.loads(config),
            features=json.loads(get("features") or "null"),
            graph=None if get("graph") is None else bool(get("graph")),
            exclude=json.loads(get("exclude") or "[]"),
            keep_filled_labels=bool(get("keep_filled_labels")),
            force_tf_compat_v1=bool(get("force_tf_compat_v1")),
            materialize=bool(outputs.get("transformed_examples")),
            disable_analyzer_cache=not outputs.get("updated_analyzer_cache"),
            disable_statistics=bool(get("disable_statistics") or not has_statistics),
        )


class Transform(base_beam_component.BaseBeamComponent):
    """Fits `features` or a tf.Transform `preprocessing_fn` to examples, and transforms them.

    It takes stock Transform's arguments and has its outputs. With neither, it does what
    `features="auto"` does.

    Args:
        features: "auto", or each column's encodings, as in a config.
        graph: Whether `features` is written as a transform graph too. By default, if it can be.
        statistics: Those of a StatisticsGen with `keep_counts`, which save `features` a pass.
        weight: A column that `features` keeps as a number, whatever patterns match it.
        label: The output that is the label. It is written as missing on rows where all the raw
            columns it is computed from are missing, unless `keep_filled_labels` is set.
        exclude: Columns to leave out, where there is no preprocessing_fn.
        output_format: "parquet" or "tfrecord". By default, the format of `examples`.
    """

    SPEC_CLASS = base.extended(
        standard_component_specs.TransformSpec,
        {"statistics": standard_artifacts.ExampleStatistics},
        features=str,
        graph=int,
        label=str,
        weight=str,
        exclude=str,
        keep_filled_labels=int,
        output_format=str,
        module_digest=str,
    )
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(TransformExecutor)

    def __init__(
        self,
        examples: types.BaseChannel,
        schema: types.BaseChannel,
        module_file: Any = None,
        preprocessing_fn: Any = None,
        splits_config: transform_pb2.SplitsConfig | None = None,
        analyzer_cache: types.BaseChannel | None = None,
        materialize: bool = True,
        disable_analyzer_cache: bool = False,
        force_tf_compat_v1: bool = False,
        custom_config: dict[str, Any] | None = None,
        disable_statistics: bool = False,
        stats_options_updater_fn: str | None = None,
        *,
        features: str | Mapping[str, Any] | None = None,
        graph: bool | None = None,
        statistics: types.BaseChannel | None = None,
        label: str | None = None,
        weight: str | None = None,
        exclude: Sequence[str] = (),
        keep_filled_labels: bool = False,
        output_format: str | None = None,
        parallelism: Parallelism | None = None,
    ) -> None:
        if analyzer_cache and disable_analyzer_cache:
            raise InputError("Transform: analyzer_cache is set although disable_analyzer_cache is.")
        if module_file and isinstance(module_file, str | Path) and not scheme_of(module_file):
            module_file = str(Path(module_file).absolute())
        settings = TransformSettings(
            *(module_file, preprocessing_fn, stats_options_updater_fn, None, custom_config, label),
            exclude=exclude if isinstance(exclude, str) else list(exclude or ()),
            features=features,
            graph=graph,
            weight=weight,
            keep_filled_labels=bool(keep_filled_labels),
            output_format=output_format,
            force_tf_compat_v1=bool(force_tf_compat_v1),
            disable_statistics=bool(disable_statistics),
            materialize=materialize,
            disable_analyzer_cache=disable_analyzer_cache,
        )
        if statistics and settings.has_function:
            raise InputError("Transform: statistics serve only a plan, and no preprocessing_fn.")
        outputs = base.channels(settings.outputs())
        if materialize:
            outputs["transformed_examples"].matching_channel_name = "examples"
        parameters = base.own_parameters(
            parallelism, **settings.parameters() | {"custom_config": None}
        )
        parameters |= {
            "splits_config": splits_config,
            "custom_config": json_utils.dumps(custom_config),
        }
        inputs = {"examples": examples, "schema": schema, "analyzer_cache": analyzer_cache}
        inputs |= {"statistics": statistics}
        super().__init__(spec=self.SPEC_CLASS(**inputs, **parameters, **outputs))
