"""Reads YAML into dataclass fields by their annotations, collecting every problem with its line."""

import dataclasses
import json
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import yaml

from fullcount.errors import quote, suggestion

_NOUNS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_DATE_TAG = "tag:yaml.org,2002:timestamp"
_INVALID = object()
ANY_KEY = "*"


def field_types(cls: type, besides: Collection[str] = ()) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {f.name: hints[f.name] for f in dataclasses.fields(cls) if f.name not in besides}


class FieldReader:
    """`problems` holds (line, message) pairs, and `lines` the line of each dotted key read."""

    def __init__(self, upgrade_steps: Mapping[str, str]) -> None:
        """`upgrade_steps` say what to do in place of each key that was removed."""
        self._upgrade_steps = upgrade_steps
        self.problems: list[tuple[int, str]] = []
        self.lines: dict[str, int] = {}

    def section(self, node: Any, fields: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """The valid entries of a mapping. A nested dict of fields describes a subsection.

        Under ANY_KEY are the fields of subsections that the user names.
        """
        values = {}
        for key, child in self._entries(node, prefix).items():
            name = prefix + key
            if name in self._upgrade_steps:
                self.report(f"{name}: {self._upgrade_steps[name]}")
            elif ANY_KEY in fields:
                values[key] = self.section(child, fields[ANY_KEY], f"{name}.")
            elif key not in fields:
                hint = suggestion(key, fields)
                self.problems.append((self.lines[name], f"unknown key {quote(name)}. {hint}"))
            elif isinstance(fields[key], dict):
                values[key] = self.section(child, fields[key], f"{name}.")
            elif not _is_null(child):
                values[key] = self._value(child, fields[key], name)
        return {key: value for key, value in values.items() if value is not _INVALID}

    def report(self, message: str) -> None:
        """Adds a problem at the line of the key that starts it, or of the section above that."""
        starts = (k for k in self.lines if message.startswith((f"{k} ", f"{k}:", f"{k}.")))
        key = max(starts, key=len, default="")
        self.problems.append((self.lines.get(key, 1), message))

    def _entries(self, node: Any, prefix: str) -> dict[str, Any]:
        if _is_null(node):
            return {}
        if not isinstance(node, yaml.MappingNode):
            self._wrong(node, prefix.rstrip(".") or "the config", "`key: value` lines")
            return {}
        self._report_repeats(node, prefix)
        yaml.SafeLoader("").flatten_mapping(node)
        for key, _ in node.value:
            self.lines[f"{prefix}{key.value}"] = key.start_mark.line + 1
        return {str(key.value): child for key, child in node.value}

    def _report_repeats(self, node: Any, prefix: str) -> None:
        """YAML libraries let the last of two equal keys win without a word."""
        seen = set()
        for key, _ in node.value:
            if (name := f"{prefix}{key.value}") in seen:
                self.problems.append((key.start_mark.line + 1, f"{quote(name)} is given twice."))
            seen.add(name)

    def _value(self, node: Any, kind: Any, name: str) -> Any:
        is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
        choices = typing.get_args(kind) if is_union else (kind,)
        # Text comes last, since any scalar can be read as the text it was written as.
        for choice in sorted(choices, key=lambda choice: choice is str):
            origin, inner = typing.get_origin(choice), typing.get_args(choice)
            if choice is Any:
                return self._plain(node, name)
            if origin in (list, Sequence) and isinstance(node, yaml.SequenceNode):
                items = [self._value(item, inner[0], name) for item in node.value]
                return _INVALID if _INVALID in items else items
            if origin in (dict, Mapping) and isinstance(node, yaml.MappingNode):
                entries = self._entries(node, f"{name}.").items()
                values = {
                    key: self._value(item, inner[1], f"{name}.{key}") for key, item in entries
                }
                return _INVALID if _INVALID in values.values() else values
            if choice in _NOUNS and isinstance(node, yaml.ScalarNode):
                if choice is str:  # As written, so that NO, 007 and null stay what they say.
                    return node.value
                value = None if node.tag == _DATE_TAG else self._plain(node, name)
                if type(value) is choice or (type(value), choice) == (int, float):
                    return value
        nouns = [
            _NOUNS.get(c, "a list" if typing.get_origin(c) in (list, Sequence) else "a mapping")
            for c in choices
            if c is not type(None)
        ]
        return self._wrong(node, name, " or ".join(nouns))

    def _plain(self, node: Any, name: str) -> Any:
        try:
            # Through JSON, since a step must get the same values from a config as from TFX.
            return json.loads(json.dumps(yaml.SafeLoader("").construct_document(node)))
        except (yaml.YAMLError, TypeError, ValueError):
            return self._wrong(node, name, "plain YAML, with any date in quotes")

    def _wrong(self, node: Any, name: str, expected: str) -> Any:
        actual = quote(node.value) if isinstance(node, yaml.ScalarNode) else f"a {node.id}"
        self.problems.append(
            (node.start_mark.line + 1, f"{name} must be {expected}, not {actual}.")
        )
        return _INVALID


def _is_null(node: Any) -> bool:
    return node is None or node.tag == "tag:yaml.org,2002:null"
