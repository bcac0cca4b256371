"""What validation found, in a form that is stored in ML Metadata and shown to users."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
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
    """About a `split` or a `partition`, as a whole if `feature` is None. `value` is a distance."""

    kind: str
    split: str | None
    feature: str | None
    description: str
    value: float | None = None
    threshold: float | None = None
    partition: str | None = None

    def stored_form(self) -> dict[str, Any]:
        return {key: v for key, v in asdict(self).items() if key != "partition" or v is not None}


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
