"""One side of the ingest benchmark. Each job runs in a process of its own and prints JSON."""

import argparse
import json
from pathlib import Path
from typing import Any

# Stock's best local setting. Naming an image stops TFX from packaging itself for the workers.
STOCK_BEAM_ARGS = [
    "--runner=FnApiRunner",
    "--direct_running_mode=multi_processing",
    "--sdk_container_image=unused",
]


def components(side: str, data: Path, root: Path, workers: int) -> dict[str, Any]:
    """ExampleGen and StatisticsGen on TFX's local orchestrator, timed by ML Metadata."""
    from tfx import v1 as tfx

    from fullcount import Parallelism
    from fullcount import components as ours
    from fullcount.orchestration.local import run_local

    if side == "stock":
        example_gen = tfx.components.CsvExampleGen(input_base=str(data))
        statistics_gen = tfx.components.StatisticsGen(examples=example_gen.outputs["examples"])
        beam_args = [*STOCK_BEAM_ARGS, f"--direct_num_workers={workers}"]
    else:
        kind = ours.CsvExampleGen if side == "drop-in" else ours.ExampleGen
        example_gen = kind(input_base=str(data))
        statistics_gen = ours.StatisticsGen(examples=example_gen.outputs["examples"])
        beam_args = Parallelism(workers).to_beam_args()
    metadata = tfx.orchestration.metadata.sqlite_metadata_connection_config
    pipeline = tfx.dsl.Pipeline(
        pipeline_name="ingest",
        pipeline_root=str(root),
        metadata_connection_config=metadata(str(root / "metadata.sqlite")),
        components=[example_gen.with_id("ExampleGen"), statistics_gen],
        beam_pipeline_args=beam_args,
    )
    summary = run_local(pipeline)
    assert summary is not None
    return summary["components"]


def tfdv_statistics(data: Path, root: Path, workers: int) -> dict[str, Any]:
    import tensorflow_data_validation as tfdv
    from apache_beam.options.pipeline_options import PipelineOptions

    options = PipelineOptions([*STOCK_BEAM_ARGS, f"--direct_num_workers={workers}"])
    statistics = tfdv.generate_statistics_from_tfrecord(str(data / "*"), pipeline_options=options)
    root.mkdir(parents=True, exist_ok=True)
    (root / "stats.pb").write_bytes(statistics.SerializeToString())
    return {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["stock", "fullcount", "drop-in", "tfdv"])
    parser.add_argument("data", type=Path)
    parser.add_argument("root", type=Path)
    parser.add_argument("workers", type=int)
    args = vars(parser.parse_args())
    side = args.pop("side")
    print(json.dumps(tfdv_statistics(**args) if side == "tfdv" else components(side, **args)))
