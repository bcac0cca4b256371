"""What validation found, in a form that is stored in ML Metadata and shown to users."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fullcount.errors import quote

# The custom property of the anomalies artifact.
KEY = "findings"
# A finding's kind, by the word that `stop_on` has for it.
KINDS = {"anomalies": "anomaly", "skew": "skew", "drift": "drift"}
_DESCRIBED = 8
_DESCRIPTION_CHARACTERS = 200


@dataclass(frozen=True)
class Finding:
    """`feature` is None for the split as a whole. Skew and drift have a distance, `value`."""

    kind: str
    split: str
    feature: str | None
    description: str
    value: float | None = None
    threshold: float | None = None


def describe(findings: Sequence[Mapping[str, Any]]) -> list[str]:
    """A line for each of the first few stored findings."""
    lines = []
    for finding in findings[:_DESCRIBED]:
        column = "" if finding["feature"] is None else f", column {quote(finding['feature'])}"
        # It may quote the data, which must not move the cursor.
        text = "".join(c if c.isprintable() else " " for c in finding["description"])
        if len(text) > _DESCRIPTION_CHARACTERS:
            text = f"{text[:_DESCRIPTION_CHARACTERS]}..."
        lines.append(f"{finding['kind'].capitalize()} in {finding['split']}{column}: {text}")
    if more := findings[_DESCRIBED:]:
        lines.append(f"The report lists {len(more):,} more.")
    return lines
