"""What validation found, in a form that is stored in ML Metadata and shown to users."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import IntEnum
from typing import Any

from fullcount.errors import quote

# The custom property of the anomalies artifact.
KEY = "findings"
# The largest distance between two distributions that is no finding, by default.
DRIFT_THRESHOLD = 0.1
# A finding's kind, by the word that `stop_on` has for it.
KINDS = {"anomalies": "anomaly", "skew": "skew", "drift": "drift"}
_DESCRIBED = 8
_DESCRIPTION_CHARACTERS = 200
# One fault in more partitions than this is listed once.
_LISTED_PARTITIONS = 3


class Topic(IntEnum):
    """What a finding is about, from the most serious."""

    LOST, TYPE, SCHEMA, ROWS, MISSING, RENAMED, VALUES = range(7)


@dataclass(frozen=True)
class Finding:
    """About a `split` or a `partition`, as a whole if `feature` is None. `value` is a distance."""

    kind: str
    split: str | None
    feature: str | None
    description: str
    value: float | None = None
    threshold: float | None = None
    partition: str | None = None
    topic: Topic = field(default=Topic.SCHEMA, compare=False)

    def stored_form(self) -> dict[str, Any]:
        unstored = ["topic", "partition"] if self.partition is None else ["topic"]
        return {key: value for key, value in asdict(self).items() if key not in unstored}


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """By topic, and then by how far each is beyond its limit."""
    alike = defaultdict(list)
    for finding in findings:
        alike[finding.kind, finding.split, finding.feature, finding.topic].append(finding)
    listed = []
    for first, *others in alike.values():
        if first.partition is None or len(others) < _LISTED_PARTITIONS:
            listed += [first, *others]
            continue
        more = f"So it is in {len(others)} more, up to {quote(str(others[-1].partition))}."
        listed.append(replace(first, description=f"{first.description} {more}"))
    return sorted(listed, key=lambda f: (f.topic, -(f.value or 0) / (f.threshold or 1)))


def describe(findings: Sequence[Mapping[str, Any]]) -> list[str]:
    """A line for each of the first few stored findings."""
    lines = []
    for finding in findings[:_DESCRIBED]:
        column = "" if finding["feature"] is None else f", column {quote(finding['feature'])}"
        # It may quote the data, which must not move the cursor.
        text = "".join(c if c.isprintable() else " " for c in finding["description"])
        if len(text) > _DESCRIPTION_CHARACTERS:
            text = f"{text[:_DESCRIPTION_CHARACTERS]}..."
        place = finding["split"] or f"partition {finding['partition']!r}"
        lines.append(f"{finding['kind'].capitalize()} in {place}{column}: {text}")
    if more := findings[_DESCRIBED:]:
        lines.append(f"The report lists {len(more):,} more.")
    return lines
