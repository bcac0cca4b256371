"""What a Kubeflow pod gets, a config packed with its files, and how it runs one node of that."""

import base64
import io
import json
import os
import re
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from fullcount.credentials import has_credentials, redacted
from fullcount.data.related.settings import paths_of, with_paths
from fullcount.engine import Parallelism
from fullcount.engine.user_modules import imported_files
from fullcount.errors import InputError
from fullcount.model.versions import last_version
from fullcount.pipeline.artifact import DECLARED, EVALUATION_KEY, Artifact, Artifacts
from fullcount.pipeline.cache import PROVENANCE_KEY
from fullcount.pipeline.config import Config, MetadataConfig
from fullcount.pipeline.config_file import load_config
from fullcount.pipeline.execute import RunOptions, execute
from fullcount.pipeline.graph import graph_of, input_types
from fullcount.statistics import findings
from fullcount.storage.files import work_area
from fullcount.storage.paths import location_of

INPUT_PARAMETER = "input"
_VERSION = 1
# Linux allows an argument 128 KiB, and Kubeflow passes a task's whole description as one.
_MAX_ARCHIVE_CHARACTERS = 100_000
# The Config fields that name a file, by their section.
_FILES = {"transform": "module_file", "run_fn": "module_file", "validation": "schema"}
# Where Kubeflow's launcher puts a pod's copy of an artifact, and uploads it from afterwards.
_LOCAL_COPIES = {"gs": "/gcs/", "minio": "/minio/", "s3": "/s3/", "file": ""}
# These grow with the files or slices, and the next pod gets all properties in one 128 KiB argument.
_GROWING = ("rows_by_file", "tables", PROVENANCE_KEY, EVALUATION_KEY)
_MAX_PROPERTY_CHARACTERS = 8000


def pack(config_file: Path, config: Config) -> str:
    """Base64, so that Kubeflow finds none of its placeholders in the user's text."""
    files, names = {"config.yaml": _without_token(config_file, config)}, {}
    for section, key in _FILES.items():
        if (path := getattr(getattr(config, section), key)) is not None:
            file = Path(path)
            names[section] = f"{section}/{file.name}"
            needed = imported_files(file) if key == "module_file" else {file: Path(file.name)}
            files |= {f"{section}/{place}": source.read_bytes() for source, place in needed.items()}
    index = {"version": _VERSION, "input": redacted(config.input.path), "files": names}
    index |= {"tables": paths_of(config.tables)} if config.tables else {}
    index |= {"push_to": config.push_to} if config.push_to else {}
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as packed:
        for name, content in {**files, "index.json": json.dumps(index).encode()}.items():
            # A bare ZipInfo has a fixed date, so the same config compiles to the same text.
            packed.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    text = base64.b64encode(archive.getvalue()).decode()
    if len(text) > _MAX_ARCHIVE_CHARACTERS:
        raise InputError(
            f"{config_file}: its modules and schema pack to {len(text):,} bytes, and a Kubeflow "
            f"task can carry {_MAX_ARCHIVE_CHARACTERS:,}. Install what the modules import as a "
            "package."
        )
    return text


def _without_token(config_file: Path, config: Config) -> bytes:
    """The config, without the token of its input. A pod gets that URL from the run."""
    content, path = config_file.read_bytes(), config.input.path
    if redacted(path) != path:
        document: Any = yaml.compose(content, yaml.SafeLoader)
        section = next(value for key, value in document.value if key.value == "input")
        for _, value in section.value:
            value.value = redacted(path) if value.value == path else value.value
        content = yaml.serialize(document, encoding="utf-8")
    if has_credentials(content.decode(errors="replace")):
        raise InputError(
            f"{config_file}: a URL holds a password or token, which the compiled pipeline would "
            "carry. Have your module read it from a variable, and set that with --secret."
        )
    return content


def unpack(text: str, folder: Path, input_path: str | None) -> Config:
    """The config with its files in `folder`. Its `output` and `metadata` are not used."""
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(text))) as packed:
        packed.extractall(folder)
    index = json.loads((folder / "index.json").read_text())
    if index["version"] != _VERSION:
        raise InputError(
            "Another release of fullcount compiled this pipeline. Compile it with the image's."
        )
    config = load_config(folder / "config.yaml", output=os.devnull)
    sections: dict[str, Any] = {
        section: replace(getattr(config, section), **{_FILES[section]: os.fspath(folder / name)})
        for section, name in index["files"].items()
    }
    input = replace(config.input, path=input_path or index["input"])
    sections["tables"] = with_paths(config.tables, index.get("tables", {}))
    sections["push_to"] = index.get("push_to")
    return replace(config, input=input, metadata=MetadataConfig(), **sections)


def run_node(
    name: str, archive: str, parallelism: Parallelism, executor_input: Mapping[str, Any]
) -> list[str]:
    """Returns the node's validation findings, in words."""
    input_spec, output_spec = executor_input.get("inputs", {}), executor_input["outputs"]
    with work_area() as folder:
        input_path = input_spec.get("parameterValues", {}).get(INPUT_PARAMETER)
        graph = graph_of(config := unpack(archive, folder, input_path))
        settings = graph[name].settings.resolved()
        inputs = _artifacts(input_types(graph, name), input_spec)
        # Kubeflow keeps its history to itself, so the version in use is the baseline.
        if (
            name == "Evaluator"
            and config.push_to
            and (last := last_version(location_of(config.push_to)))
        ):
            inputs = {**inputs, "baseline_model": [Artifact("Model", str(last))]}
        outputs = _artifacts(settings.outputs(), output_spec)
        execute(name, settings, inputs, outputs, RunOptions(parallelism, cache=None))
    described = {key: _metadata(artifact) for key, (artifact,) in outputs.items()}
    results = {
        key: {
            "artifacts": [{**output_spec["artifacts"][key]["artifacts"][0], "metadata": metadata}]
        }
        for key, metadata in described.items()
    }
    target = Path(_local(output_spec["outputFile"]))
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(json.dumps({"artifacts": results}))
    return findings.describe(json.loads(described.get("anomalies", {}).get(findings.KEY, "[]")))


def _artifacts(kinds: Mapping[str, str], side: Mapping[str, Any]) -> Artifacts:
    artifacts = {}
    for key, kind in kinds.items():
        (described,) = side["artifacts"][key]["artifacts"]
        artifacts[key] = [artifact := Artifact(kind, _local(described["uri"]))]
        for name, value in described.get("metadata", {}).items():
            stored = artifact.declared if name in DECLARED.get(kind, ()) else artifact.custom
            # All our numbers are counts, which come back as floats.
            stored[name] = int(value) if isinstance(value, float) else value
    return artifacts


def _metadata(artifact: Artifact) -> dict[str, Any]:
    """Carries the ledger and the splits' names to the next pod, and to Kubeflow's lineage."""
    properties = artifact.custom | artifact.declared
    return {
        k: v
        for k, v in properties.items()
        if k not in _GROWING or len(v) <= _MAX_PROPERTY_CHARACTERS
    }


def _local(uri: str) -> str:
    match = re.match(r"(\w+)://([^?]*)", uri)
    return _LOCAL_COPIES[match[1]] + match[2] if match and match[1] in _LOCAL_COPIES else uri
