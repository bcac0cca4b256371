"""Loads the user's modules, and traces a preprocessing_fn without giving it any rows."""

from pathlib import Path
from typing import Any

from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.config.sections import Config
from fullcount.errors import InputError, notify, require_known, suggestion
from fullcount.readers.feature_types import BY_DTYPE
from fullcount.storage.files import work_area
from fullcount.usercode.modules import UserModule, function_in, reported_at


def check_syntax(module_file: str) -> None:
    """Needs no TensorFlow, so it answers at once."""
    file = Path(module_file)
    if not file.is_file():
        raise InputError(f"{file} is not a file. Check module_file.")
    with reported_at(file):
        compile(file.read_bytes(), file, "exec")


def check_run_fn(module_file: str) -> None:
    with UserModule(Path(module_file)).loaded() as module:
        function_in(module, "run_fn", {})


def traced_outputs(
    config: Config, schema: schema_pb2.Schema, may_differ: bool
) -> schema_pb2.Schema | None:
    """The features that the preprocessing_fn returns.

    Args:
        may_differ: The schema is a sample's, so a run may pass sparse tensors where it gives dense
            ones. A complaint about a tensor is then a notice, and the result is None.
    """
    try:
        outputs = _trace(config, schema)
    except InputError as error:
        cause, names = error.__cause__, [feature.name for feature in schema.feature]
        if isinstance(cause, KeyError) and cause.args and cause.args[0] not in names:
            name = str(cause.args[0])
            raise InputError(
                f"{error}. If that is a column, the data lacks it. {suggestion(name, names)}"
            ) from None
        if may_differ and "Tensor" in str(cause):
            notify(f"{error}\nThat may not happen in a run, if later rows have gaps or text.")
            return None
        raise
    complaint = "the preprocessing_fn has no output {} to use as the label"
    require_known(config.trees["label"], outputs, f"{config.transform.module_file}: {complaint}")
    traced = schema_pb2.Schema()
    for name, tensor in outputs.items():
        feature = traced.feature.add(name=name, type=BY_DTYPE[tensor.dtype.name].code)
        for size in tensor.shape[1:] if tensor.shape.rank else ():
            feature.shape.dim.add(size=size or 1)
    return traced


def _trace(config: Config, schema: schema_pb2.Schema) -> dict[str, Any]:
    module = UserModule(Path(str(config.transform.module_file)))
    with module.loaded() as loaded, work_area() as work_dir:
        function = function_in(loaded, "preprocessing_fn", config.transform.custom_config or {})

        from fullcount.tensors.raw_features import RawFeatures
        from fullcount.transform.tracing_tf2 import Tf2Tracer

        return dict(Tf2Tracer(function, RawFeatures(schema), module, work_dir).graph.outputs)
