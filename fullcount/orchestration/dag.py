"""The pipeline that a config describes."""

from dataclasses import asdict
from typing import Any

from tfx.components import ExampleValidator, SchemaGen
from tfx.orchestration import metadata
from tfx.orchestration.pipeline import Pipeline
from tfx.proto import example_gen_pb2, trainer_pb2

from fullcount.components import ExampleGen, StatisticsGen, Trainer, Transform
from fullcount.orchestration.config import Config


def build_pipeline(config: Config) -> Pipeline:
    own = config.overrides.get
    example_gen = ExampleGen(
        config.input.path,
        **_split_configs(config),
        shuffle=config.examples.shuffle,
        seed=config.examples.seed,
        num_files=config.examples.num_files,
        output_format=config.examples.format,
        parallelism=own("examples"),
        **asdict(config.input.options),
    )
    examples = example_gen.outputs["examples"]
    statistics_gen = StatisticsGen(examples, parallelism=own("statistics"))
    statistics = statistics_gen.outputs["statistics"]
    schema_gen = SchemaGen(statistics)
    schema = schema_gen.outputs["schema"]
    validator = ExampleValidator(statistics, schema)
    transform = Transform(
        examples=examples,
        schema=schema,
        module_file=config.transform.module_file,
        custom_config=config.transform.custom_config,
        disable_statistics=not config.transform.statistics,
        output_format=config.transform.format,
        exclude=list(config.transform.exclude),
        label=config.trees["label"],
        keep_filled_labels=config.transform.keep_filled_labels,
        parallelism=own("transform"),
    )
    trainer = Trainer(
        examples=transform.outputs["transformed_examples"],
        transform_graph=transform.outputs["transform_graph"],
        schema=schema,
        parallelism=own("trainer"),
        **_run_fn_arguments(config),
        **config.trees,
    )
    return Pipeline(
        pipeline_name=config.name,
        pipeline_root=str(config.output),
        metadata_connection_config=metadata.sqlite_metadata_connection_config(
            str(config.metadata_path)
        ),
        components=[example_gen, statistics_gen, schema_gen, validator, transform, trainer],
        beam_pipeline_args=config.parallelism.to_beam_args(),
    )


def _split_configs(config: Config) -> dict[str, Any]:
    given, wanted = example_gen_pb2.Input(), example_gen_pb2.Output()
    for name, share in config.splits.items():
        if isinstance(share, str):
            given.splits.add(name=name, pattern=share)
        else:
            wanted.split_config.splits.add(name=name, hash_buckets=share)
    if config.examples.split_by:
        wanted.split_config.partition_feature_name = config.examples.split_by
    return {"input_config": given} if given.splits else {"output_config": wanted}


def _run_fn_arguments(config: Config) -> dict[str, Any]:
    run_fn = config.run_fn
    if run_fn.module_file is None:
        return {}
    return {
        "module_file": run_fn.module_file,
        "custom_config": run_fn.custom_config,
        "train_args": trainer_pb2.TrainArgs(num_steps=run_fn.train_steps or 0),
        "eval_args": trainer_pb2.EvalArgs(num_steps=run_fn.eval_steps or 0),
    }
