"""Applies a plan to examples, for Transform to write or for the Trainer to use at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from fullcount.data.folds import Folding
from fullcount.engine import Needs
from fullcount.features.plan import Plan
from fullcount.features.target_encodings import FoldedRows, Score


@dataclass(frozen=True)
class Encoder:
    """`folds_folder` and `folding` are given only for the rows that the plan was fitted to."""

    plan: Plan
    folds_folder: Path | None = None
    folding: Folding = field(default_factory=Folding)
    _parts: dict[tuple[str, ...], Plan] = field(default_factory=dict, repr=False)

    @property
    def needs(self) -> Needs:
        return Needs(process=Needs.process + self.plan.lookup_bytes)

    def columns_for(self, outputs: Sequence[str]) -> list[str]:
        plan = self._part(outputs)
        return list(dict.fromkeys([*plan.columns, *self.folding.columns * self._is_folded(plan)]))

    def __call__(
        self, batch: pa.RecordBatch, outputs: Sequence[str], row_numbers: np.ndarray
    ) -> pa.RecordBatch:
        """At least these outputs, for rows with these numbers in their unit."""
        plan, folder = self._part(outputs), self.folds_folder
        if folder and self._is_folded(plan):
            folds = self.folding.folds(batch, row_numbers)
            return plan.apply(batch, True, FoldedRows(folder, folds))
        return plan.apply(batch, True)

    def _is_folded(self, plan: Plan) -> bool:
        return bool(self.folds_folder) and any(isinstance(e, Score) for e in plan.encodings)

    def _part(self, outputs: Sequence[str]) -> Plan:
        if (key := tuple(outputs)) not in self._parts:
            self._parts[key] = self.plan.only(outputs)
        return self._parts[key]
