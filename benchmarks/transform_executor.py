"""Runs our Transform's executor by itself, without statistics or an analyzer cache."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def run_executor(examples: Path, schema: Any, output: Path, properties: Mapping[str, Any]) -> None:
    """Writes the folders transform_graph and transformed_examples under `output`."""
    from tfx.types import artifact_utils, standard_artifacts
    from tfx.utils import io_utils

    from fullcount.components.transform import TransformExecutor
    from fullcount.data.examples import open_examples

    def artifact(kind: Any, uri: Path) -> list[Any]:
        result = kind()
        result.uri = str(uri)
        return [result]

    shutil.rmtree(output, ignore_errors=True)
    io_utils.write_pbtxt_file(str(output / "schema" / "schema.pbtxt"), schema)
    inputs = {
        "examples": artifact(standard_artifacts.Examples, examples),
        "schema": artifact(standard_artifacts.Schema, output / "schema"),
    }
    splits = list(open_examples(examples).splits)
    inputs["examples"][0].split_names = artifact_utils.encode_split_names(splits)
    kinds = {
        "transform_graph": standard_artifacts.TransformGraph,
        "transformed_examples": standard_artifacts.Examples,
    }
    outputs = {key: artifact(kind, output / key) for key, kind in kinds.items()}
    executor = TransformExecutor()
    executor._beam_pipeline_args = ["--direct_num_workers=2"]
    executor.Do(inputs, outputs, {"disable_statistics": 1, "custom_config": "{}", **properties})
