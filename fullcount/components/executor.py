"""What every executor does around its work: reuse an earlier result, or continue a broken run."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from google.protobuf import json_format, message
from tfx.dsl.components.base import base_beam_executor, base_executor
from tfx.types import Artifact

from fullcount.engine import Parallelism
from fullcount.engine.recovery import kept_work_area, locked
from fullcount.engine.storage import WORK_FOLDER
from fullcount.errors import InputError, LedgerError, listing
from fullcount.reuse import provenance
from fullcount.reuse.digests import Digests, digest_of, file_state
from fullcount.reuse.imports import discard_bytecode, isolated_imports
from fullcount.reuse.recipe import Recipe, library_versions
from fullcount.reuse.results import FIRST_RUN, Lookup, Result, Results, digests_under
from fullcount.transform.user_code import UserModule

log = logging.getLogger(__name__)

Artifacts = dict[str, list[Artifact]]

PARALLELISM_KEY = "parallelism"
CACHE_FLAG = "--fullcount_cache"
# Parameters that change no result, or that only stand in for content under TFX's own cache.
_NOT_SETTINGS = (PARALLELISM_KEY, "input_fingerprint", "module_digest")
# Parameters that bundle keyword arguments, which users know by their own names.
_BUNDLES = ("options", "read_options", "ingest_settings")
# What an input says about itself that its files do not.
_INPUT_PROPERTIES = ("split_names", "span", "version", "payload_format")
PROPERTY_MAPS = ("properties", "custom_properties")


@dataclass(frozen=True)
class Step:
    """One execution. `work_dir` is on the outputs' disk, and survives until the step succeeds."""

    inputs: Artifacts
    outputs: Artifacts
    properties: Any
    parallelism: Parallelism
    work_dir: Path


class Executor(base_beam_executor.BaseBeamExecutor):
    """Takes Beam arguments like a stock executor, without building TFX's source package."""

    MAIN_OUTPUT: ClassVar[str]
    FOLLOWS_MEMORY: ClassVar[bool] = False  # Whether the budget can change the result.

    def __init__(self, context: Any = None) -> None:
        base_executor.BaseExecutor.__init__(self, context)
        self._beam_pipeline_args = list(getattr(context, "beam_pipeline_args", None) or [])
        self._make_beam_pipeline_fn = None
        self._node = getattr(context, "pipeline_node", None)

    def run(self, step: Step) -> None:
        raise NotImplementedError

    def prepare(self, inputs: Artifacts, outputs: Artifacts, properties: Any) -> Any:
        """Settles what is only known at run time. Returns the properties to use."""
        return properties

    def read_files(self, properties: Any) -> Sequence[str]:
        """The files that the step reads from outside its input artifacts."""
        return ()

    def modules(self, properties: Any) -> Sequence[UserModule]:
        return ()

    def parallelism(self, properties: Mapping[str, Any]) -> Parallelism:
        """The component's own settings, completed by the pipeline's."""
        own = Parallelism(**json.loads(properties.get(PARALLELISM_KEY) or "{}"))
        return own.within(["--runner=FnApiRunner", *self._beam_pipeline_args])

    def Do(self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: Any) -> None:
        root = _pipeline_root(output_dict[self.MAIN_OUTPUT][0])
        properties = self.prepare(input_dict, output_dict, exec_properties)
        name = (self._node and self._node.node_info.id) or type(self).__name__
        areas = root / WORK_FOLDER / name
        with locked(areas, f"Another run is executing {name} in {root}. Waiting for it to end."):
            self._reuse_or_run(name, root, input_dict, output_dict, properties)

    def _reuse_or_run(
        self, name: str, root: Path, inputs: Artifacts, outputs: Artifacts, properties: Any
    ) -> None:
        digests, results = digests_under(root), Results(root, name)
        artifacts = dict(_named(outputs))
        folders = {key: artifact.uri for key, artifact in artifacts.items()}
        states = {file: file_state(file) for file in self.read_files(properties)}
        recipe = self._recipe(inputs, list(artifacts), properties, list(states), digests)
        switch = self._cache_switch()
        found = results.look_up(recipe, digests) if switch == "on" else Lookup("the cache is off")
        result, reusable = found.result, True
        if result is not None:
            results.restore(result, folders)
            for key, artifact in artifacts.items():
                json_format.ParseDict(result.properties[key], artifact.mlmd_artifact)
        else:
            if switch == "on" and found.reason != FIRST_RUN:
                log.warning(f"{name} runs again because {found.reason}.")
            with kept_work_area(root / WORK_FOLDER / name, recipe.key, switch == "off") as work_dir:
                step = Step(inputs, outputs, properties, self.parallelism(properties), work_dir)
                reusable = self._run_watching_imports(name, step, recipe)
                _check_unchanged(states)
            contents = {key: digests.of_folder(folder) for key, folder in folders.items()}
            result = Result(recipe, contents, {k: _properties(a) for k, a in artifacts.items()})
        if reusable:
            results.store(result, folders)
        for key, artifact in artifacts.items():
            artifact.set_string_custom_property(provenance.DIGEST, digest_of(result.contents[key]))
        record = provenance.Provenance(recipe, found.result is not None, found.reason, reusable)
        outputs[self.MAIN_OUTPUT][0].set_string_custom_property(provenance.KEY, record.to_json())

    def _run_watching_imports(self, name: str, step: Step, recipe: Recipe) -> bool:
        """Says whether the recipe named all the code that ran."""
        code = set(map(Path, recipe.code))
        discard_bytecode(code)
        with isolated_imports() if code else nullcontext(set[Path]()) as imported:
            self.run(step)
        if unforeseen := sorted(str(file) for file in imported - code):
            log.warning(
                f"{name} is not cached, since its module found {listing(unforeseen)} only while it "
                "ran. Import that at the top of the module."
            )
        return not unforeseen

    def _recipe(
        self,
        inputs: Artifacts,
        outputs: Sequence[str],
        properties: Any,
        files: Sequence[str],
        digests: Digests,
    ) -> Recipe:
        settings = dict(_settings(properties), outputs=sorted(outputs))
        if self.FOLLOWS_MEMORY:
            settings["memory"] = self.parallelism(properties).memory_bytes
        code = [file for module in self.modules(properties) for file in module.files()]
        artifacts = {key: _input_digest(artifact, digests) for key, artifact in _named(inputs)}
        read, code_digests = digests.of_files(files), digests.of_files(code)
        return Recipe(settings, read, artifacts, code_digests, library_versions())

    def _cache_switch(self) -> str | None:
        """With neither "on" nor "off", results are not reused but an interrupted run continues."""
        for argument in reversed(self._beam_pipeline_args):
            flag, _, value = argument.partition("=")
            if flag == CACHE_FLAG:
                if value not in ("on", "off"):
                    raise InputError(f"{CACHE_FLAG} must be on or off, not {value!r}.")
                return value
        enabled = self._node and self._node.execution_options.caching_options.enable_cache
        return "on" if enabled else None


def _pipeline_root(artifact: Artifact) -> Path:
    if "://" in artifact.uri:
        raise InputError(
            f"{artifact.uri}: the pipeline root must be a local or mounted folder, since results "
            "are published by renaming and linking files."
        )
    uri = Path(artifact.uri).absolute()
    # TFX lays outputs out as <root>/<component>/<output key>/<execution id>.
    return uri.parents[2] if uri.name.isdigit() and len(uri.parents) > 3 else uri.parent


def _named(artifacts: Artifacts) -> Iterator[tuple[str, Artifact]]:
    for key, members in artifacts.items():
        for index, artifact in enumerate(members):
            yield f"{key}[{index}]" if index else key, artifact


def _settings(properties: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in properties.items():
        if isinstance(value, message.Message):
            value = json_format.MessageToDict(value)
        elif isinstance(value, str) and (value == "null" or value.startswith(("{", "["))):
            with suppress(ValueError):
                value = json.loads(value)
        if key in _BUNDLES and isinstance(value, dict):
            # Both ExampleGen bundles have a `format`.
            renamed: Any = {"format": "output_format"} if key == "ingest_settings" else {}
            yield from ((renamed.get(k, k), v) for k, v in value.items() if v is not None)
        elif key not in _NOT_SETTINGS and value is not None:
            yield key, value


def _input_digest(artifact: Artifact, digests: Digests) -> str:
    """Examples are checked against their manifest when they are read, so are not read here."""
    stored = {key: value for part in _properties(artifact).values() for key, value in part.items()}
    content = artifact.type_name == "Examples" and stored.get(provenance.DIGEST)
    if not content and "://" in artifact.uri:  # Another component's, which TFX never rewrites.
        content = artifact.uri
    described = [stored.get(key) for key in _INPUT_PROPERTIES]
    return digest_of([content or digests.of_folder(artifact.uri), described])


def _properties(artifact: Artifact) -> dict[str, Any]:
    whole = json_format.MessageToDict(artifact.mlmd_artifact, preserving_proto_field_name=True)
    return {key: whole[key] for key in PROPERTY_MAPS if key in whole}


def _check_unchanged(states: Mapping[str, Any]) -> None:
    """An object in a store is checked by every read of it."""
    for file, state in states.items():
        if "://" not in file and file_state(file) != state:
            raise LedgerError(f"{file} changed while it was read. Run again once it is complete.")
