"""TFDV's compiled core, loaded by its path: importing the package would load TensorFlow and Beam.

The tests hold these calls to TFDV's own functions.
"""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from tensorflow_metadata.proto.v0 import anomalies_pb2, schema_pb2

_NAME = "tensorflow_data_validation.pywrap.tensorflow_data_validation_extension"
# TFDV's default: a text column with more distinct values gets no list of them.
_MAX_DOMAIN_SIZE = 100


def _load() -> Any:
    if _NAME not in sys.modules:
        package: Any = importlib.util.find_spec(_NAME.partition(".")[0])
        spec: Any = PathFinder.find_spec(_NAME, [str(Path(package.origin).with_name("pywrap"))])
        sys.modules[_NAME] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_NAME])
    return sys.modules[_NAME].validation


_core = _load()


def infer_schema(splits: Sequence[Any]) -> schema_pb2.Schema:
    """From the first split's statistics, relaxed to fit the others', as stock SchemaGen does.

    A split without rows is left out, since TFDV would take it for every feature having gone.
    """
    first, *others = map(_all_rows, [s for s in splits if s.datasets[0].num_examples] or splits)
    schema = schema_pb2.Schema.FromString(_core.InferSchema(first, _MAX_DOMAIN_SIZE, True))
    if hasattr(schema, "generate_legacy_feature_spec"):
        schema.generate_legacy_feature_spec = False
    for other in others:
        schema.ParseFromString(
            _core.UpdateSchema(schema.SerializeToString(), other, _MAX_DOMAIN_SIZE)
        )
    return schema


def validate(statistics: Any, schema: Any, previous: Any = None, serving: Any = None) -> Any:
    """The Anomalies, with drift from `previous` and skew from `serving` if they are given."""
    compared = (b"" if other is None else _all_rows(other) for other in (previous, serving))
    # Left empty: the environment, then the previous version, the needed features and the config.
    found = _core.ValidateFeatureStatistics(
        _all_rows(statistics), schema.SerializeToString(), b"", *compared, b"", b"", b"", False
    )
    return anomalies_pb2.Anomalies.FromString(found)


def _all_rows(statistics: Any) -> bytes:
    """Our statistics have that slice first."""
    return statistics.datasets[0].SerializeToString()
