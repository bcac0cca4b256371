"""The flights job as plain TFX: configs/flights-module.yaml describes the same pipeline.

python pipeline.py [--input PATH] [--output DIR] [--workers N]
tfx pipeline create --engine=local --pipeline_path=pipeline.py
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from fullcount import Parallelism
from fullcount.cli import run_script

HERE = Path(__file__).resolve().parent


def create_pipeline(data: Path, root: Path, parallelism: Parallelism) -> Any:
    from tfx import v1 as tfx

    from fullcount.components import ExampleGen, StatisticsGen, Trainer, Transform

    example_gen = ExampleGen(input_base=str(data), shuffle=False)  # Trees need no shuffle.
    statistics_gen = StatisticsGen(examples=example_gen.outputs["examples"])
    schema_gen = tfx.components.SchemaGen(statistics=statistics_gen.outputs["statistics"])
    validator = tfx.components.ExampleValidator(
        statistics=statistics_gen.outputs["statistics"], schema=schema_gen.outputs["schema"]
    )
    transform = Transform(
        examples=example_gen.outputs["examples"],
        schema=schema_gen.outputs["schema"],
        module_file=str(HERE / "configs" / "flights.py"),
        label="late",
        disable_analyzer_cache=True,  # It spares old spans, and this input has only one.
    )
    trainer = Trainer(
        examples=transform.outputs["transformed_examples"],
        transform_graph=transform.outputs["transform_graph"],
        label="late",
        trees=100,
    )
    metadata = tfx.orchestration.metadata.sqlite_metadata_connection_config
    return tfx.dsl.Pipeline(
        pipeline_name="flights",
        pipeline_root=str(root),
        metadata_connection_config=metadata(str(root / "metadata.sqlite")),
        components=[example_gen, statistics_gen, schema_gen, validator, transform, trainer],
        beam_pipeline_args=parallelism.to_beam_args(),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Runs the flights job.")
    parser.add_argument("--input", type=Path, default=HERE / "data" / "flights")
    parser.add_argument("--output", type=Path, default=HERE / "runs" / "flights")
    parser.add_argument("--workers", default="auto")
    parser.add_argument("--verbose", action="store_true")
    # Under the `tfx` command, the arguments are that command's own.
    args = parser.parse_args(
        sys.argv[1:] if Path(sys.argv[0]).resolve() == HERE / "pipeline.py" else []
    )
    if args.output.parts and args.output.parts[0].endswith(":"):
        parser.error("--output must be a local folder, not a URL")
    data, root = args.input.absolute(), args.output.absolute()
    if status := run_script(
        lambda: create_pipeline(data, root, Parallelism(args.workers)), args.verbose
    ):
        sys.exit(status)
