"""The pipeline that a config describes."""

from dataclasses import asdict
from typing import Any

from tfx.orchestration.pipeline import Pipeline
from tfx.proto import example_gen_pb2, trainer_pb2

from fullcount.components import ExampleGen, StatisticsGen, Trainer, Transform
from fullcount.components.executor import CACHE_FLAG
from fullcount.components.validation import ExampleValidator, SchemaGen, ValidationGate
from fullcount.orchestration.config import Config
from fullcount.orchestration.metadata_store import connection_config


def build_pipeline(config: Config, cache: bool = True, baseline: str | None = None) -> Pipeline:
    """`baseline` is a file of train statistics to measure drift from."""
    own, validation = config.overrides.get, config.validation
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
    schema_gen = SchemaGen(statistics, validation.schema)
    schema = schema_gen.outputs["schema"]
    validator = ExampleValidator(
        statistics,
        schema,
        baseline_file=baseline,
        skew_threshold=float(validation.skew_threshold),
        drift_threshold=float(validation.drift_threshold),
    )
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
    components = [example_gen, statistics_gen, schema_gen, validator, transform, trainer]
    if validation.stop_on:
        components.append(ValidationGate(validator.outputs["anomalies"], validation.stop_on))
        transform.add_upstream_node(components[-1])
    # TFX's cache stays off: it would serve an artifact whose files were altered.
    switch = f"{CACHE_FLAG}={'on' if cache else 'off'}"
    return Pipeline(
        pipeline_name=config.name,
        pipeline_root=str(config.output),
        metadata_connection_config=connection_config(config.metadata, config.output),
        components=components,
        beam_pipeline_args=[*config.parallelism.to_beam_args(), switch],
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
