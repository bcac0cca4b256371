"""What our components share: their added parameters, and the executor that calls a step."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from tfx import types
from tfx.dsl.components.base import base_beam_executor, base_executor
from tfx.types import standard_artifacts
from tfx.types.component_spec import ChannelParameter, ExecutionParameter
from tfx.utils import io_utils, proto_utils

from fullcount.components.stock_files import exit_before_tensorflow_io, register_s3
from fullcount.engine import Parallelism
from fullcount.engine.processes import POOL
from fullcount.errors import InputError
from fullcount.pipeline.artifact import Artifact, Artifacts
from fullcount.pipeline.execute import RunOptions, execute
from fullcount.pipeline.mlmd import execution_properties
from fullcount.pipeline.step import Settings
from fullcount.storage.files import work_area
from fullcount.storage.layout import root_of
from fullcount.storage.mirror import forget, mirrored
from fullcount.storage.paths import is_remote, local_path, scheme_of

StockArtifacts = dict[str, list[types.Artifact]]

_CACHE_FLAG = "--fullcount_cache"


def extended(stock_spec: Any, inputs: Mapping[str, Any] | None = None, **parameters: type) -> Any:
    """A subclass of a stock spec with `parallelism`, and further optional inputs and parameters."""
    added = {"parallelism": str, **parameters}
    optional = {key: ExecutionParameter(type=kind, optional=True) for key, kind in added.items()}
    fed = {key: ChannelParameter(type=kind, optional=True) for key, kind in (inputs or {}).items()}
    members = {"PARAMETERS": stock_spec.PARAMETERS | optional, "INPUTS": stock_spec.INPUTS | fed}
    return type(stock_spec.__name__, (stock_spec,), members)


def own_parameters(parallelism: Parallelism | None, **parameters: Any) -> dict[str, Any]:
    return execution_properties({"parallelism": parallelism and asdict(parallelism), **parameters})


def channels(outputs: Mapping[str, str]) -> dict[str, types.Channel]:
    return {key: types.Channel(getattr(standard_artifacts, kind)) for key, kind in outputs.items()}


def plain(text: str | None, proto: Any) -> Any:
    """A proto's JSON, however it spells the fields, as plain data with the proto's own names."""
    parsed = text and proto_utils.json_to_proto(text, proto())
    return json.loads(proto_utils.proto_to_json(parsed)) if text else None


class Executor(base_beam_executor.BaseBeamExecutor):
    """Takes Beam arguments like a stock executor, without building TFX's source package."""

    def __init__(self, context: Any = None) -> None:
        base_executor.BaseExecutor.__init__(self, context)
        self._beam_pipeline_args = list(getattr(context, "beam_pipeline_args", None) or [])
        self._make_beam_pipeline_fn = None
        self._node = getattr(context, "pipeline_node", None)
        self._run_id = getattr(context, "pipeline_run_id", None)

    def settings(
        self, inputs: StockArtifacts, outputs: StockArtifacts, properties: Any
    ) -> Settings:
        raise NotImplementedError

    def Do(
        self, input_dict: StockArtifacts, output_dict: StockArtifacts, exec_properties: Any
    ) -> None:
        settings = self.settings(input_dict, output_dict, exec_properties).resolved()
        override = Parallelism(**json.loads(exec_properties.get("parallelism") or "{}"))
        parallelism = override.within(["--runner=FnApiRunner", *self._beam_pipeline_args])
        name = (self._node and self._node.node_info.id) or type(self).__name__
        inputs, outputs = _ours(input_dict), _ours(output_dict)
        stored = [a.uri for a in itertools.chain(*outputs.values()) if is_remote(a.uri)]
        has_next = bool(self._node and self._node.downstream_nodes)
        with POOL.kept(self._run_id, linger=has_next), work_area() as folder:
            for number, artifact in enumerate(itertools.chain(*inputs.values())):
                # TensorFlow reads some stores for which fsspec may have no package here.
                if is_remote(artifact.uri) and not stored and artifact.type != "Examples":
                    io_utils.copy_dir(artifact.uri, local := str(folder / str(number)))
                    artifact.uri = local
            execute(name, settings, inputs, outputs, RunOptions(parallelism, self._cache()))
        if stored:
            exit_before_tensorflow_io()
        if stored and not has_next:
            forget(mirrored(root_of(stored[0])))
        for key, artifacts in outputs.items():
            for artifact, stock in zip(artifacts, output_dict[key], strict=True):
                artifact.write_to(stock.mlmd_artifact)

    def _cache(self) -> bool | None:
        for argument in reversed(self._beam_pipeline_args):
            flag, _, value = argument.partition("=")
            if flag == _CACHE_FLAG:
                if value not in ("on", "off"):
                    raise InputError(f"{_CACHE_FLAG} must be on or off, not {value!r}.")
                return value == "on"
        return (self._node and self._node.execution_options.caching_options.enable_cache) or None


def _ours(artifacts: StockArtifacts) -> Artifacts:
    return {
        key: [_without_scheme(Artifact.from_proto(s.mlmd_artifact, s.type_name)) for s in members]
        for key, members in artifacts.items()
        if members
    }


def _without_scheme(artifact: Artifact) -> Artifact:
    is_file_url = scheme_of(artifact.uri) == "file"
    return replace(artifact, uri=local_path(artifact.uri)) if is_file_url else artifact


register_s3()
