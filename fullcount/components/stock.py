"""The two places where we call into stock executors. All TFX's internals are here."""

from typing import Any

from fullcount.components.base import StockArtifacts
from fullcount.errors import notify


def fn_args(inputs: StockArtifacts, outputs: StockArtifacts, properties: Any) -> Any:
    from tfx.components.trainer.executor import GenericExecutor

    return GenericExecutor()._GetFnArgs(inputs, outputs, properties)


def run_transform(inputs: StockArtifacts, outputs: StockArtifacts, properties: Any) -> None:
    """For records that are not tf.Examples, which only stock Transform can decode."""
    from tfx.components.transform.executor import Executor

    notify(
        "The examples are not tf.Examples or Parquet, so stock Transform runs: on one core, "
        "outside the memory budget and without a ledger."
    )
    executor = Executor()
    executor._beam_pipeline_args = ["--runner=FnApiRunner"]
    executor.Do(inputs, outputs, properties)
