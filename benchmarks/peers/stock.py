"""Stock TFX at its best local setting, and the same script with our components dropped in.

    python -m benchmarks.peers.stock JOB INPUT ROOT WORKERS

Stock is spared what it can be: building wheels and a source package, and the analyzer cache.
"""

import sys
from pathlib import Path
from typing import Any

# Naming an image stops TFX from packaging itself for the workers.
STOCK_BEAM_ARGS = [
    "--runner=FnApiRunner",
    "--direct_running_mode=multi_processing",
    "--sdk_container_image=unused",
]
PIPELINE = "benchmark"
PREPROCESSING_FN = "configs.criteo.preprocessing_fn"
_DECODED_ROWS = 20_000


def prepare(data: Path, root: Path, workers: int, drop_in: bool = False) -> None:
    """From CSV files to transformed examples."""
    from tfx import components as stock

    chosen, beam_args = stock, STOCK_BEAM_ARGS
    if drop_in:
        from fullcount import components as ours

        chosen, beam_args = ours, []
    example_gen = chosen.CsvExampleGen(input_base=str(data)).with_id("ExampleGen")
    examples = example_gen.outputs["examples"]
    statistics_gen = chosen.StatisticsGen(examples=examples)
    statistics = statistics_gen.outputs["statistics"]
    schema_gen = stock.SchemaGen(statistics)
    validator = stock.ExampleValidator(statistics, schema_gen.outputs["schema"])
    transform = chosen.Transform(
        examples=examples,
        schema=schema_gen.outputs["schema"],
        preprocessing_fn=PREPROCESSING_FN,
        custom_config={},
        disable_statistics=True,
        disable_analyzer_cache=True,
    )
    components = [example_gen, statistics_gen, schema_gen, validator, transform]
    _run(components, root, [*beam_args, f"--direct_num_workers={workers}"])


def train(prepared: Path, root: Path, workers: int) -> None:
    """Stock's Trainer has no trees, so it calls XGBoost, on what `prepare` left in a folder."""
    from tfx import v1 as tfx

    kinds = tfx.types.standard_artifacts
    (graph,) = prepared.glob("Transform/transform_graph/*")
    (examples,) = prepared.glob("Transform/transformed_examples/*")
    importer = tfx.dsl.Importer(
        str(examples), kinds.Examples, properties={"split_names": '["train", "eval"]'}
    )
    trainer = tfx.components.Trainer(
        examples=importer.outputs["result"],
        run_fn="benchmarks.peers.stock.run_fn",
        custom_config={"workers": workers, "graph": str(graph)},
    )
    _run([importer, trainer], root, [])


def run_fn(args: Any) -> None:
    from concurrent.futures import ThreadPoolExecutor

    import numpy as np
    import tensorflow as tf
    import tensorflow_transform as tft
    from tfx_bsl.coders.example_coder import ExamplesToRecordBatchDecoder

    from benchmarks.peers.by_hand import MAX_CATEGORIES, boost

    schema = tft.TFTransformOutput(args.custom_config["graph"]).transformed_metadata.schema
    features = [feature for feature in schema.feature if feature.name != "label"]
    names = ["label", *(feature.name for feature in features)]

    def read(file: str) -> list[np.ndarray]:
        decoder = ExamplesToRecordBatchDecoder(schema.SerializeToString())  # Not thread-safe.
        records = tf.data.TFRecordDataset(file, "GZIP").batch(_DECODED_ROWS).as_numpy_iterator()
        return [
            np.stack([batch[name].flatten().to_numpy().astype(np.float32) for name in names], 1)
            for batch in (decoder.DecodeBatch(serialized.tolist()) for serialized in records)
        ]

    with ThreadPoolExecutor(workers := args.custom_config["workers"]) as pool:
        splits = [
            np.concatenate(
                [block for blocks in pool.map(read, tf.io.gfile.glob(files)) for block in blocks]
            )
            for files in (args.train_files, args.eval_files)
        ]
    small = [f.int_domain.is_categorical and f.int_domain.max < MAX_CATEGORIES for f in features]
    boost(splits[0], splits[1], small, Path(args.serving_model_dir), workers)


def tfdv_statistics(data: Path, root: Path, workers: int) -> None:
    import tensorflow_data_validation as tfdv
    from apache_beam.options.pipeline_options import PipelineOptions

    options = PipelineOptions([*STOCK_BEAM_ARGS, f"--direct_num_workers={workers}"])
    statistics = tfdv.generate_statistics_from_tfrecord(str(data / "*"), pipeline_options=options)
    root.mkdir(parents=True, exist_ok=True)
    (root / "stats.pb").write_bytes(statistics.SerializeToString())


def _run(components: list[Any], root: Path, beam_args: list[str]) -> None:
    from tfx.orchestration import metadata, pipeline
    from tfx.orchestration.local.local_dag_runner import LocalDagRunner

    store = metadata.sqlite_metadata_connection_config(str(root / "metadata.sqlite"))
    LocalDagRunner().run(
        pipeline.Pipeline(PIPELINE, str(root), store, components, beam_pipeline_args=beam_args)
    )


if __name__ == "__main__":
    job, source, root, workers = sys.argv[1:]
    jobs: dict[str, Any] = {
        "prepare": prepare,
        "drop-in": lambda *given: prepare(*given, drop_in=True),  # type: ignore[misc]
        "train": train,
        "tfdv": tfdv_statistics,
    }
    jobs[job](Path(source), Path(root), int(workers))
