"""An artifact as steps and records see it, and the Evaluator's two artifacts."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from fullcount.data.manifest import Manifest
from fullcount.errors import InputError
from fullcount.storage.digests import digest_of
from fullcount.storage.locations import read_file
from fullcount.storage.paths import StrPath, location_of

# The properties that TFX's types declare. All others are custom properties.
DECLARED: dict[str, dict[str, type]] = {
    "Examples": {"span": int, "split_names": str, "version": int},
    "ExampleStatistics": {"span": int, "split_names": str},
    "ExampleAnomalies": {"span": int, "split_names": str},
}
# For each format of Examples, TFX's names of its payload and of its files.
PAYLOADS = {"parquet": "FORMAT_PARQUET", "tfrecord": "FORMAT_TF_EXAMPLE"}
_FILE_FORMATS = {"parquet": "parquet", "tfrecord": "tfrecords_gzip"}
_VALUE_FIELDS = {str: "string_value", int: "int_value", float: "double_value"}
EVALUATION_VERSION = 2
# The custom property that keeps the main figures after the files are cleaned away.
EVALUATION_KEY = "evaluation"
# The custom property that is the same for two models which score alike.
MODEL_DIGEST_KEY = "model_digest"
_EVALUATION_FILE = "evaluation.json"
_DETAILS = ("intervals", "calibration", "confusion", "roc", "thresholds")


@dataclass
class Artifact:
    """A folder, with the name of its TFX type and its properties. `id` is ML Metadata's."""

    type: str
    uri: str
    declared: dict[str, Any] = field(default_factory=dict)
    custom: dict[str, Any] = field(default_factory=dict)
    id: int | None = None
    is_removed: bool = False

    @classmethod
    def from_proto(cls, proto: Any, type: str) -> "Artifact":
        declared, custom = map(read_values, (proto.properties, proto.custom_properties))
        return cls(type, proto.uri, declared, custom, proto.id or None)

    def write_to(self, proto: Any) -> None:
        write_values(self.declared, proto.properties)
        write_values(self.custom, proto.custom_properties)

    @property
    def splits(self) -> list[str]:
        return json.loads(self.declared.get("split_names") or "[]")

    @property
    def payload(self) -> str:
        return self.custom.get("payload_format") or PAYLOADS["tfrecord"]

    @property
    def is_table(self) -> bool:
        """Whether these examples have columns, unlike SequenceExamples and other protos."""
        return self.payload in PAYLOADS.values()

    def describe_splits(self, splits: Sequence[str], source: "Artifact") -> None:
        self.declared |= {"split_names": json.dumps(splits), "span": source.declared.get("span", 0)}

    def describe_manifest(self, manifest: Manifest) -> None:
        """Repeats the ledger for ML Metadata, and the layout of Examples for stock components."""
        total, details = manifest.ledger.to_dict(), manifest.details
        self.custom |= {
            "rows_in": total["rows_in"],
            "rows_out": total["rows_out"],
            "rows_dropped": json.dumps(total["rows_dropped"]),
            "rows_by_file": json.dumps(total["files"]),
        }
        self.custom |= {"odd_cells": json.dumps(total["odd_cells"])} if total["odd_cells"] else {}
        counts = {key: details.get(key) for key in ("rows_offered", "rows_read", "copies_together")}
        self.custom |= {key: rows for key, rows in counts.items() if rows is not None}
        # Joined examples only repeat ExampleGen's split.
        shown = "metrics", "constant", "leaks", "tables" if "tables" in details else "time_split"
        self.custom |= {key: json.dumps(details[key]) for key in shown if key in details}
        if "split_hash_version" in details and "readings" in details:
            hashed = details["readings"].keys() - details.get("row_ids", ())
            self.custom["readings_digest"] = digest_of({n: details["readings"][n] for n in hashed})
        if "splits" in details:
            self.declared["split_names"] = json.dumps(details["splits"])
            self.custom["file_format"] = _FILE_FORMATS[details["format"]]
            self.custom.setdefault("payload_format", PAYLOADS[details["format"]])


Artifacts = Mapping[str, Sequence[Artifact]]


def read_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """One of ML Metadata's maps of properties, as plain values."""
    plain = {key: getattr(v, kind) for key, v in values.items() if (kind := v.WhichOneof("value"))}
    return {k: v if type(v) in _VALUE_FIELDS else _struct(v) for k, v in plain.items()}


def write_values(values: Mapping[str, Any], target: Any) -> None:
    for key, value in values.items():
        if isinstance(value, dict):
            target[key].struct_value.update(value)
        elif value is not None:
            setattr(target[key], _VALUE_FIELDS[type(value)], value)


def _struct(value: Any) -> Any:
    return json_format.MessageToDict(value) if hasattr(value, "fields") else None


def write_evaluation(evaluation: Artifact, blessing: Artifact, figures: Mapping[str, Any]) -> None:
    stored = {"version": EVALUATION_VERSION, **figures}
    Path(evaluation.uri, _EVALUATION_FILE).write_text(json.dumps(stored, allow_nan=False) + "\n")
    evaluation.custom[EVALUATION_KEY] = json.dumps(_without_details(stored))
    # As in TFX, a model that no gate judged may be pushed.
    Path(blessing.uri, "NOT_BLESSED" if figures["failures"] else "BLESSED").touch()
    blessing.custom["blessed"] = int(not figures["failures"])


def read_evaluation(uri: StrPath, kept: str | None = None) -> dict[str, Any]:
    """`kept` is the custom property, which stands in for a file that is gone or damaged."""
    try:
        stored = json.loads(read_file(location_of(uri) / _EVALUATION_FILE) or b"")
    except ValueError:
        if kept is None:
            raise
        stored = json.loads(kept)
    if stored.pop("version") > EVALUATION_VERSION:
        raise InputError(f"A later release wrote {uri}. Upgrade fullcount.")
    return stored


def _without_details(figures: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in figures.items() if key not in _DETAILS}
    for key in ("baseline", "test") if "version" in kept else ():
        kept[key] = kept[key] and _without_details(kept[key])
    return kept | (
        {"slices": list(map(_without_details, kept["slices"]))} if "slices" in kept else {}
    )
