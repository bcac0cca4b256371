"""Statistics before and after a transform, with the options that stock Transform passes to TFDV."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow_data_validation as tfdv
from tensorflow_metadata.proto.v0 import schema_pb2
from tensorflow_transform import TFTransformOutput

from fullcount.engine.user_modules import reported_at, source_file
from fullcount.errors import InputError
from fullcount.tensorflow.stats_options import TfdvOptions


def stats_options(
    updater: Callable[..., Any] | None, schema: schema_pb2.Schema, graph_dir: Path | None = None
) -> tuple[TfdvOptions, schema_pb2.Schema | None]:
    """The options and their schema, once any `stats_options_updater_fn` has changed them.

    With `graph_dir` they are for the transformed rows.
    """
    options = tfdv.StatsOptions(
        schema=copy.deepcopy(schema),
        vocab_paths=_vocabulary_paths(graph_dir) if graph_dir else None,
        experimental_use_sketch_based_topk_uniques=True,
    )
    if updater is None:
        return TfdvOptions(options), options.schema
    from tfx.components.transform.stats_options_util import StatsType

    stats_type = StatsType.POST_TRANSFORM if graph_dir else StatsType.PRE_TRANSFORM
    with reported_at(source_file(updater)):
        options = updater(stats_type, options)
    if not isinstance(options, tfdv.StatsOptions):
        raise InputError(
            f"{source_file(updater)}: stats_options_updater_fn returned {options!r:.60}. "
            "It must return the StatsOptions."
        )
    return TfdvOptions(options), options.schema


def _vocabulary_paths(graph_dir: Path) -> dict[str, str]:
    asset_map = graph_dir / TFTransformOutput.TRANSFORMED_METADATA_DIR / TFTransformOutput.ASSET_MAP
    names = json.loads(asset_map.read_text()) if asset_map.exists() else {}
    assets = graph_dir / TFTransformOutput.TRANSFORM_FN_DIR / "assets"
    return {key: str(assets / name) for key, name in names.items()}
