"""The Transform component: stock's arguments and outputs, on our analysis and apply."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfx import types
from tfx.dsl.components.base import base_beam_component, executor_spec
from tfx.proto import transform_pb2
from tfx.types import standard_artifacts, standard_component_specs
from tfx.utils import json_utils

from fullcount.components import base
from fullcount.components.transform_executor import TransformExecutor
from fullcount.engine import Parallelism
from fullcount.errors import InputError
from fullcount.transform.user_code import module_digest

_FORMATS = ("parquet", "tfrecord")
_STATISTICS_OUTPUTS = {
    "pre_transform_schema": standard_artifacts.Schema,
    "pre_transform_stats": standard_artifacts.ExampleStatistics,
    "post_transform_schema": standard_artifacts.Schema,
    "post_transform_stats": standard_artifacts.ExampleStatistics,
    "post_transform_anomalies": standard_artifacts.ExampleAnomalies,
}


class Transform(base_beam_component.BaseBeamComponent):
    """Analyses examples with a tf.Transform `preprocessing_fn`, and transforms them.

    It takes stock Transform's arguments and has its outputs. With neither `module_file` nor
    `preprocessing_fn`, a function is derived from the schema.

    Args:
        label: The output that is the label. It is written as missing on rows where all the raw
            columns it is computed from are missing, unless `keep_filled_labels` is set.
        exclude: Columns that the derived function leaves out.
        output_format: "parquet" or "tfrecord". By default, the format of `examples`.
    """

    SPEC_CLASS = base.with_parallelism(
        standard_component_specs.TransformSpec,
        label=str,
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
        label: str | None = None,
        exclude: Sequence[str] = (),
        keep_filled_labels: bool = False,
        output_format: str | None = None,
        parallelism: Parallelism | None = None,
    ) -> None:
        has_function = bool(module_file or preprocessing_fn)
        faults = {
            "Give module_file or preprocessing_fn, not both.": module_file and preprocessing_fn,
            "With module_file, define stats_options_updater_fn in that file.": (
                module_file and stats_options_updater_fn
            ),
            "analyzer_cache is set although disable_analyzer_cache is.": (
                analyzer_cache and disable_analyzer_cache
            ),
            "exclude must be a list of column names.": isinstance(exclude, str),
            "exclude only shapes the derived function. Leave the columns out of your own.": (
                exclude and has_function
            ),
            "custom_config and keep_filled_labels need a module_file or preprocessing_fn.": (
                (custom_config or keep_filled_labels) and not has_function
            ),
            f"output_format must be 'parquet' or 'tfrecord', not {output_format!r}.": (
                output_format not in (None, *_FORMATS)
            ),
        }
        if found := [f"Transform: {message}" for message, fault in faults.items() if fault]:
            raise InputError("\n".join(found))

        digest = None
        if module_file and isinstance(module_file, str | Path):
            module_file = str(
                module_file if "://" in str(module_file) else Path(module_file).absolute()
            )
            digest = module_digest(Path(module_file))  # So that TFX's cache notices an edit.
        kinds: dict[str, Any] = {"transform_graph": standard_artifacts.TransformGraph}
        if materialize:
            kinds["transformed_examples"] = standard_artifacts.Examples
        if not disable_analyzer_cache:
            kinds["updated_analyzer_cache"] = standard_artifacts.TransformCache
        if not disable_statistics:
            kinds |= _STATISTICS_OUTPUTS
        outputs = {key: types.Channel(type=kind) for key, kind in kinds.items()}
        if materialize:
            outputs["transformed_examples"].matching_channel_name = "examples"
        spec = self.SPEC_CLASS(
            examples=examples,
            schema=schema,
            analyzer_cache=analyzer_cache,
            module_file=module_file,
            module_digest=digest,
            preprocessing_fn=preprocessing_fn,
            stats_options_updater_fn=stats_options_updater_fn,
            splits_config=splits_config,
            force_tf_compat_v1=int(force_tf_compat_v1),
            custom_config=json_utils.dumps(custom_config),
            disable_statistics=int(disable_statistics),
            label=label,
            exclude=json.dumps(list(exclude or ())),
            keep_filled_labels=int(keep_filled_labels),
            output_format=output_format,
            parallelism=base.encode_parallelism(parallelism),
            **outputs,
        )
        super().__init__(spec=spec)
