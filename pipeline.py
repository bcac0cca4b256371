"""The flights job as plain TFX: configs/flights-module.yaml describes the same pipeline.

python pipeline.py [--input PATH|URL] [--output DIR|URL] [--workers N] [--beam-arg=--OPTION]...
tfx pipeline create --engine=local --pipeline_path=pipeline.py
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from fullcount import Parallelism
from fullcount.cli import run_script

HERE = Path(__file__).resolve().parent


def create_pipeline(data: str, root: str, metadata: str, parallelism: Parallelism) -> Any:
    from tfx import v1 as tfx

    from fullcount.components import ExampleGen, StatisticsGen, Trainer, Transform

    example_gen = ExampleGen(input_base=data, shuffle=False)  # Trees need no shuffle.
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
    in_sqlite = tfx.orchestration.metadata.sqlite_metadata_connection_config
    return tfx.dsl.Pipeline(
        pipeline_name="flights",
        pipeline_root=root,
        metadata_connection_config=in_sqlite(metadata),
        components=[example_gen, statistics_gen, schema_gen, validator, transform, trainer],
        beam_pipeline_args=parallelism.to_beam_args(),
    )


def absolute(place: str) -> str:
    return place if "://" in place else os.path.abspath(place)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Runs the flights job.")
    parser.add_argument("--input", type=absolute, default=str(HERE / "data" / "flights"))
    parser.add_argument("--output", type=absolute, default=str(HERE / "runs" / "flights"))
    parser.add_argument("--metadata", type=absolute, help="default: metadata.sqlite in --output")
    parser.add_argument("--workers", default="auto")
    parser.add_argument("--beam-arg", action="append", default=[], metavar="=--OPTION")
    parser.add_argument("--verbose", action="store_true")
    # Under the `tfx` command, the arguments are that command's own.
    args = parser.parse_args(
        sys.argv[1:] if Path(sys.argv[0]).resolve() == HERE / "pipeline.py" else []
    )
    if "://" in (metadata := args.metadata or f"{args.output}/metadata.sqlite"):
        parser.error("with a URL as --output, --metadata must name a local file")

    def build() -> Any:
        parallelism = Parallelism(args.workers, beam_args=args.beam_arg)
        return create_pipeline(args.input, args.output, metadata, parallelism)

    if status := run_script(build, args.verbose):
        sys.exit(status)
