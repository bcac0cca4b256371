"""The Pusher component."""

from typing import Any

from tfx import types
from tfx.dsl.components.base import base_beam_component, executor_spec
from tfx.orchestration import data_types
from tfx.proto import pusher_pb2
from tfx.types import standard_component_specs

from fullcount.components import base
from fullcount.errors import InputError
from fullcount.pipeline.settings import PusherSettings
from fullcount.storage.paths import StrPath, output_location


class PusherExecutor(base.Executor):
    def settings(self, inputs: Any, outputs: Any, properties: Any) -> PusherSettings:
        destination = base.plain(properties["push_destination"], pusher_pb2.PushDestination)
        if not (folder := destination.get("filesystem", {}).get("base_directory")):
            raise InputError("Pusher: push_destination needs a filesystem's base_directory.")
        return PusherSettings(str(output_location(folder).absolute()), properties.get("name"))


class Pusher(base_beam_component.BaseBeamComponent):
    """Publishes a model, unless a blessing refuses it, as the next numbered version in a folder.

    It takes stock Pusher's `push_destination`, or the folder as `to`, and has its output,
    `pushed_model`. `name` is the one under which the model is served.
    """

    SPEC_CLASS = base.extended(standard_component_specs.PusherSpec, name=str)
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(PusherExecutor)

    def __init__(
        self,
        model: types.BaseChannel,
        model_blessing: types.BaseChannel | None = None,
        infra_blessing: types.BaseChannel | None = None,
        push_destination: pusher_pb2.PushDestination | data_types.RuntimeParameter | None = None,
        *,
        to: StrPath | None = None,
        name: str | None = None,
    ) -> None:
        if (to is None) == (push_destination is None):
            raise InputError("Pusher: give exactly one of `to` and `push_destination`.")
        if to is not None:
            folder = {"base_directory": str(output_location(to).absolute())}
            push_destination = pusher_pb2.PushDestination(filesystem=folder)
        spec = self.SPEC_CLASS(
            model=model,
            model_blessing=model_blessing,
            infra_blessing=infra_blessing,
            push_destination=push_destination,
            name=name,
            **base.channels(PusherSettings.OUTPUTS),
        )
        super().__init__(spec=spec)
