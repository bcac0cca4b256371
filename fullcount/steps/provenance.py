"""What an execution leaves in ML Metadata about how its outputs came to be."""

import json
from dataclasses import asdict, dataclass

from fullcount.errors import InputError
from fullcount.steps.recipe import Recipe

# Custom properties: of a step's main output, and of every output.
KEY = "provenance"
DIGEST = "content_digest"
_VERSION = 1


@dataclass(frozen=True)
class Provenance:
    """`reusable` is false where the step ran code that its recipe does not name."""

    recipe: Recipe
    cached: bool
    reason: str
    reusable: bool

    def to_json(self) -> str:
        return json.dumps({"version": _VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: str) -> "Provenance":
        stored = json.loads(text)
        if stored.pop("version") > _VERSION:
            raise InputError("A later release wrote this run's metadata. Upgrade fullcount.")
        return cls(**{**stored, "recipe": Recipe(**stored["recipe"])})
