"""Keeps ignored columns' values, and text that only one row has, out of a run's page."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fullcount.errors import InputError
from fullcount.evaluation.gate import slice_name
from fullcount.features.spec import specs_by_column
from fullcount.pipeline.config import Config
from fullcount.pipeline.record import ERROR_CHARACTERS
from fullcount.report.features import TextRows, features_by_name
from fullcount.statistics.findings import describe

_HIDDEN = "(hidden)"
# Where a message has a value: in TFDV's two phrases that do not quote it, or in quotes.
_LISTED = re.compile(r"(?<=values missing from the schema: ).*?%\)(?=\.( |$))", re.DOTALL)
_LISTED_VALUE = re.compile(r"(.*?)( \((?:~\d+|<1)%\)(?:, |$))", re.DOTALL)
_LAST_VALUE = re.compile(r"(?<=maximum difference is: ).*", re.DOTALL)
_QUOTED = re.compile(
    r"""(?P<name>\b(?i:column|label|feature|split|partition|key|mean) )?"""
    r"""(?<!\w)(?P<mark>['"])(?P<text>(?:\\.|[^\\\n])*?)(?P=mark)(?![^\s.,:;?)}\]])"""
)


@dataclass
class Mask:
    """`rows` says, by column, how many rows have each text at least."""

    rows: Mapping[str, TextRows]
    ignored: Collection[str]
    label: str | None
    _aliases: dict[tuple[str, Any], str] = field(default_factory=dict)

    @classmethod
    def of(
        cls, splits: Mapping[str, Any], settings: Mapping[str, Any], config: Config | None
    ) -> "Mask":
        """From the input's statistics, and the settings of each step that the run completed."""
        rows = {name: TextRows(by_split) for name, by_split in features_by_name(splits).items()}
        transform, trainer = settings.get("Transform", {}), settings.get("Trainer", {})
        features = [json.loads(transform.get("features") or "null")]
        excluded = [*transform.get("exclude", ()), *trainer.get("exclude", ())]
        label, weights = trainer.get("label"), [trainer.get("weight")]
        if config:
            features.append(config.features)
            excluded += [*config.transform.exclude, *config.trees.get("exclude", ())]
            label = label or config.trees["label"]
            weights.append(config.trees.get("weight"))
        sliced = config.evaluation.slice_columns if config and config.evaluation else ()
        ignored = {name for asked in features for name in _ignored(asked, rows, sliced)}
        return cls(rows, {*excluded, *ignored} - {label, *weights}, label)

    def summary(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        masked = {**summary, "findings": [*map(self._finding, summary.get("findings", ()))]}
        if evaluation := summary.get("evaluation"):
            masked["evaluation"] = self.results(evaluation)
        if error := summary.get("error"):
            for line, masked_line in zip(_stop_lines(summary), _stop_lines(masked), strict=True):
                error = error.replace(line, masked_line)
            if "\n" in error and len(summary["error"]) >= ERROR_CHARACTERS:  # Its last line is cut.
                error = error.rpartition("\n")[0]
            masked["error"] = self._message(error, self.rows)
        return masked

    def model(self, details: Mapping[str, Any]) -> dict[str, Any]:
        masked = dict(details)
        if details.get("classes"):
            masked["classes"] = [*map(self._class, details["classes"])]
        if details.get("positive") is not None:
            masked["positive"] = self._class(details["positive"])
        if "effects" in details:
            masked["effects"] = self._effects(details["effects"])
        return masked

    def _effects(self, effects: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        def masked(effect: Mapping[str, Any]) -> dict[str, Any]:
            groups = [
                {**group, "value": self._value(effect["column"], group["value"], group["rows"])}
                if "value" in group
                else group
                for group in effect["groups"]
            ]
            named = {"class": self._class(effect["class"])} if "class" in effect else {}
            return {**effect, "groups": groups, **named}

        return [masked(effect) for effect in effects if effect["column"] not in self.ignored]

    def _value(self, column: str, value: Any, rows: int = 0) -> Any:
        """The value, or a stand-in that tells it from others. `rows` are known to have it."""
        is_rare = isinstance(value, str) and rows < 2 and not self._rows_of(column).recurs(value)
        if value is None or not (is_rare or column in self.ignored):
            return value
        return self._aliases.setdefault((column, value), f"(hidden {len(self._aliases) + 1})")

    def _class(self, name: Any) -> Any:
        """A class that the statistics do not list was made by the user's code, or is a number."""
        is_listed = self._rows_of(self.label or "").is_listed(name)
        return self._value(self.label or "", name) if is_listed else name

    def _rows_of(self, column: str) -> TextRows:
        return self.rows.get(column, TextRows(()))

    def results(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """For the evaluation, and for its test split."""
        masked, slices = dict(results), results.get("slices", ())
        names = {
            slice_name(figures["slice"]): {
                column: self._value(column, value, figures["rows"])
                for column, value in figures["slice"].items()
            }
            for figures in slices
        }

        def renamed(figures: Mapping[str, Any]) -> dict[str, Any]:
            columns = names.get(name := slice_name(figures["slice"]), {})
            changes: dict[str, Any] = {"slice": columns}
            if "description" in figures:
                changes["description"] = figures["description"].replace(name, slice_name(columns))
            return {**figures, **changes}

        for key in results.keys() & {"slices", "failures"}:
            masked[key] = [*map(renamed, results[key])]
        if results.get("classes"):
            masked["classes"] = [*map(self._class, results["classes"])]
        if results.get("positive") is not None:
            masked["positive"] = self._class(results["positive"])
        if results.get("test"):
            masked["test"] = self.results(results["test"])
        if results.get("baseline_fault"):
            masked["baseline_fault"] = self._message(results["baseline_fault"], self.rows)
        if "notes" in results:
            masked["notes"] = [self._message(note, self.rows) for note in results["notes"]]
        return masked

    def _finding(self, finding: Mapping[str, Any]) -> dict[str, Any]:
        column = finding["feature"]
        if column in self.ignored:
            return {**finding, "description": "The column is ignored, so this is not shown."}
        return {**finding, "description": self._message(finding["description"], [column])}

    def _message(self, message: str, columns: Iterable[str]) -> str:
        """Hides what it quotes, but for names, and text that recurs in one of `columns`."""
        counts = [self.rows[c] for c in columns if c in self.rows and c not in self.ignored]

        def shown(text: str) -> str:
            is_known = text in self.rows or any(rows.recurs(text) for rows in counts)
            return text if is_known else _HIDDEN

        def quoted(found: re.Match[str]) -> str:
            mark = found["mark"]
            return found[0] if found["name"] else f"{mark}{shown(found['text'])}{mark}"

        def listed(found: re.Match[str]) -> str:
            return _LISTED_VALUE.sub(lambda value: shown(value[1]) + value[2], found[0])

        message = _LAST_VALUE.sub(lambda found: shown(found[0]), _LISTED.sub(listed, message))
        return _QUOTED.sub(quoted, message)


def _stop_lines(summary: Mapping[str, Any]) -> list[str]:
    """The lines that the error of a stopped run may repeat."""
    failures = (summary.get("evaluation") or {}).get("failures", ())
    lines = [line for finding in summary.get("findings", ()) for line in describe([finding])]
    return [*lines, *(failure["description"] for failure in failures)]


def _ignored(features: Any, columns: Collection[str], sliced: Collection[str]) -> Collection[str]:
    """Of a `features` setting. Slicing by a column uses it, so the pattern `*` does not hide it."""
    try:
        specs = specs_by_column(features or "auto", columns, ())
    except InputError:  # The run failed on this, and what was meant is not known.
        return columns
    return [
        name
        for name, (spec, *_) in specs.items()
        if spec.kind == "ignore" and not (spec.key == "features.*" and name in sliced)
    ]
