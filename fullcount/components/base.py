"""What our components share: the `parallelism` parameter and the ledger's record."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from tfx.components.util import examples_utils
from tfx.proto import example_gen_pb2
from tfx.types import Artifact, artifact_utils
from tfx.types.component_spec import ExecutionParameter

from fullcount.components.executor import PARALLELISM_KEY
from fullcount.engine import Ledger, Parallelism, read_manifest, write_manifest


def with_parallelism(stock_spec: Any, **parameters: type) -> Any:
    """A subclass of a stock spec with `parallelism`, and any further optional parameters."""
    added = {PARALLELISM_KEY: str, **parameters}
    optional = {key: ExecutionParameter(type=kind, optional=True) for key, kind in added.items()}
    return type(
        stock_spec.__name__, (stock_spec,), {"PARAMETERS": {**stock_spec.PARAMETERS, **optional}}
    )


def encode_parallelism(parallelism: Parallelism | None) -> str | None:
    return None if parallelism is None else json.dumps(asdict(parallelism))


def record_ledger(
    artifact: Artifact, ledger: Ledger, details: Mapping[str, Any] | None = None
) -> None:
    """Stores the counts beside the artifact and, as its custom properties, in ML Metadata.

    A manifest that `publish_examples` wrote keeps its file list and details.
    """
    earlier = read_manifest(artifact.uri)
    merged = {**(earlier.details if earlier else {}), **(details or {})}
    write_manifest(artifact.uri, ledger, merged, earlier.files if earlier else ())
    total = ledger.total
    artifact.set_int_custom_property("rows_in", total.rows_in)
    artifact.set_int_custom_property("rows_out", total.rows_out)
    artifact.set_string_custom_property("rows_dropped", json.dumps(total.rows_dropped))
    artifact.set_string_custom_property("rows_by_file", json.dumps(ledger.to_dict()["files"]))
    if "metrics" in merged:
        artifact.set_string_custom_property("metrics", json.dumps(merged["metrics"]))


def describe_examples(artifact: Artifact, splits: Sequence[str], format: str) -> None:
    """Sets the properties by which stock components know an Examples artifact's layout."""
    artifact.split_names = artifact_utils.encode_split_names(list(splits))
    if format == "parquet":
        examples_utils.set_payload_format(artifact, example_gen_pb2.FORMAT_PARQUET)
        examples_utils.set_file_format(artifact, "parquet")
    else:
        examples_utils.set_payload_format(artifact, example_gen_pb2.FORMAT_TF_EXAMPLE)
        examples_utils.set_file_format(artifact, "tfrecords_gzip")
