"""Judges a trained model on new files, beside its figures from training."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import ColumnFormats, from_stored, typed
from fullcount.data.derived_columns import Derivation
from fullcount.data.examples import Examples
from fullcount.data.ingest.prescan import FILTERED
from fullcount.data.ingest.time_split import NO_TIME, TimeColumn
from fullcount.data.readers.dataset import Chain
from fullcount.data.sampling import sample_rows
from fullcount.data.times import DAY
from fullcount.engine import Ledger, Parallelism, Receipt
from fullcount.engine.kernels.columns import is_list
from fullcount.engine.processes import POOL
from fullcount.errors import InputError, listing, quote, require_known
from fullcount.evaluation.drift import input_drift, prediction_drift
from fullcount.evaluation.evaluator import EvaluationJob, evaluate, most_slices, unjudged
from fullcount.evaluation.gate import check_thresholds
from fullcount.evaluation.labels import MOST_UNKNOWN, UNKNOWN_CLASS, Labeller, labeller_of
from fullcount.evaluation.models import TreeScorer
from fullcount.evaluation.new_rows import Columns, NewRows
from fullcount.evaluation.options import (
    ABSOLUTE,
    DEFAULT_GATE,
    MOST_SLICES,
    NO_GATE,
    EvaluationOptions,
)
from fullcount.evaluation.slices import EVAL, Splits
from fullcount.features.coverage import coverage_of
from fullcount.model.input_checks import history_notes
from fullcount.model.predictor import Predictor
from fullcount.model.tree_model import training_report
from fullcount.read_options import ReadOptions
from fullcount.statistics.findings import DRIFT_THRESHOLD
from fullcount.storage.files import work_area
from fullcount.storage.paths import Paths, StrPath

# Numbers with more distinct values than this are sliced by buckets.
_MOST_VALUES, _BUCKETS = {"int": 1000, "float": 50}, 5


@dataclass(frozen=True)
class Monitoring:
    """What to report. A config gives all but `by`, and the model's own SQL comes before its.

    Attributes:
        by: Further columns to slice by.
        where: The rows to judge, in place of those that training kept.
        selection: The config's `derive`, `where` and `time`, for a model that stores none.
        tables: By name, where to read the related tables.
    """

    options: EvaluationOptions = field(default_factory=EvaluationOptions)
    by: Sequence[str] = ()
    where: str | None = None
    selection: Mapping[str, Any] = field(default_factory=dict)
    drift_threshold: float = DRIFT_THRESHOLD
    tables: Mapping[str, str] = field(default_factory=dict)


def monitor(
    model: StrPath, input: Paths, asked: Monitoring, options: ReadOptions, parallelism: Parallelism
) -> dict[str, Any]:
    """An evaluation, with the drift of the inputs and the predictions. It runs on this machine.

    For an outcome's model, `input` takes the place of the outcome's table.
    """
    predictor = Predictor(model, threads=1, tables=asked.tables)
    mode = None if parallelism.chooses_mode else parallelism.worker_mode
    local = Parallelism(parallelism.worker_count, parallelism.memory_bytes, mode)
    with POOL.kept(), work_area() as work_dir:
        if (join := predictor.model.join) and join.outcome:
            predictor = Predictor(
                model, threads=1, tables={**asked.tables, join.outcome.table: input}
            )
            input, options = _later_outcomes(predictor, local, work_dir / "outcome"), ReadOptions()
        return _Monitor(predictor, asked, local, work_dir).run(input, options)


def _later_outcomes(predictor: Predictor, parallelism: Parallelism, work_dir: Path) -> Paths:
    """Files with the rows of the moments that came after all that training learned of."""
    from fullcount.data.related.outcome import labelled_rows, outcome_end  # It loads DuckDB.

    assert predictor.joiner and predictor.joiner.whole.outcome
    outcome = predictor.joiner.whole.outcome
    last = training_report(predictor.folder)["data"]["selection"].get("trained_until")
    after = NO_TIME if last is None else outcome_end(outcome, last) - 1
    table = predictor.joiner.whole.table(outcome.table)
    return labelled_rows(table, outcome, {}, parallelism, work_dir, after).files


class _Monitor:
    def __init__(
        self, predictor: Predictor, asked: Monitoring, parallelism: Parallelism, work_dir: Path
    ) -> None:
        self._predictor, self._asked = predictor, asked
        self._model = model = TreeScorer(predictor.for_joined_rows())
        self._parallelism, self._work_dir, self._notes = parallelism, work_dir, list[str]()
        self._report = training_report(model.predictor.folder)
        self._data = self._report.get("data", {})
        self._selection = self._data.get("selection", {}) if self._data else asked.selection
        self._labeller: Labeller = labeller_of(model.predictor, {}, work_dir / "graph")

    def run(self, input: Paths, options: ReadOptions) -> dict[str, Any]:
        asked, labels, time = self._asked, self._labeller.columns, self._selection.get("time")
        profiled, where = [*self._data.get("profiles", ())], self._selection.get("where")
        optional = [*labels, *asked.by, *asked.options.slice_columns, *filter(None, [time])]
        reading = self._columns(), [*optional, *profiled], asked.where or where
        rows = NewRows(input, options, self._predictor, *reading, self._parallelism, self._work_dir)
        for name in (name for name in asked.by if not rows.has(name)):
            require_known(name, rows.names, "--by: the input has no column {}")
        examples, ledger = self._examples(rows, [*filter(rows.has, optional), *profiled], where)
        chain = Chain([examples.dataset(EVAL)])
        sample, _ = sample_rows(
            chain, list(examples.formats or ()), self._parallelism, self._work_dir
        )
        time = time if time and rows.has(time) else None
        result, dropped = unjudged(self._model.predictor.model.target), Counter[str]()
        if self._has_labels(rows, chain):
            slices = list(self._slices(rows, sample, examples.formats or {}, time))
            result, dropped = self._judged(examples, slices)
            self._notes += self._on_training_rows(sample, examples.formats or {}, time)
        else:
            result["rows"] = ledger.total.rows_out
        if not self._data.get("profiles"):
            self._notes.append("The model has no profile of its training rows to tell drift by.")
        if (join := self._predictor.model.join) and (plan := self._predictor.plan):
            coverage = coverage_of(plan, sample, is_derived=True)
            self._notes += history_notes({n: coverage[n] for n in join.history & {*coverage}}, plan)
        drift = self._model, self._report, sample, asked.drift_threshold
        return result | {
            "notes": [*self._notes, *result["notes"]],
            "rows_in": ledger.total.rows_in,
            "rows_dropped": dict(Counter(ledger.total.rows_dropped) + dropped),
            "training": {key: self._report.get(key, {}) for key in ("metrics", "constant")},
            "time": time,
            "drift": input_drift(*drift) if self._data else [],
            "prediction_drift": prediction_drift(*drift) if self._data else None,
        }

    def _columns(self) -> Columns:
        predictor, selection = self._predictor, self._selection
        derivation = predictor.whole_derivation
        formats = {**(from_stored(selection.get("readings")) or {}), **derivation.formats}
        derive = {**self._asked.selection.get("derive", {}), **selection.get("derive", {})}
        derive |= {name: expression.text for name, expression in derivation.expressions.items()}
        if join := predictor.model.join:
            keys = Derivation.from_stored(join.derivation)
            formats |= {**keys.formats, **join.formats}
            derive |= {name: expression.text for name, expression in keys.expressions.items()}
        formats |= predictor.model.formats or {}
        read = (name for name in formats if name in predictor.inputs)
        derive = {name: derive[name] for name in derive.keys() - {*read}}
        return Columns(formats, derive, derivation.version)

    def _examples(
        self, rows: NewRows, names: Sequence[str], where: str | None
    ) -> tuple[Examples, Ledger]:
        """Training's filter may have been there to hold out just these rows."""
        subject = f"Training's filter, {quote(where or '')},"
        if where and not (self._asked.where or rows.can_evaluate(where)):
            self._notes.append(f"{subject} is not applied, since the input lacks its columns.")
            where = None
        examples, ledger = rows.examples(names, self._asked.where or where)
        if where and not self._asked.where and ledger.total.rows_out < ledger.total.rows_in:
            if not ledger.total.rows_out:
                self._notes.append(f"{subject} keeps none of these rows, so all are taken.")
                examples, ledger = rows.examples(names, None)
            elif FILTERED in ledger.total.rows_dropped:
                self._notes.append(f"{subject} is applied. `--where true` takes all rows.")
        if not ledger.total.rows_out:
            fault = "--where keeps none of the rows" if ledger.total.rows_in else "It has no rows"
            raise InputError(f"{listing(ledger.files)}: {fault}, so there is nothing to judge.")
        return examples, ledger

    def _has_labels(self, rows: NewRows, chain: Chain) -> bool:
        """Rows that have labels and no weights are judged without those."""
        unweighted = replace(self._labeller, weight=None)
        if lack := self._lack(unweighted, rows, chain):
            self._notes.append(f"{lack}, so only drift is measured.")
            return False
        if self._labeller.weight and (lack := self._lack(self._labeller, rows, chain)):
            self._notes.append(f"{lack}, so all rows weigh the same.")
            self._labeller = unweighted
        return True

    def _lack(self, labeller: Labeller, rows: NewRows, chain: Chain) -> str | None:
        """Why the labeller keeps no row."""
        if absent := [name for name in labeller.columns if not rows.has(name)]:
            sources = [n for n in self._columns().behind(absent) if not rows.has(n)]
            return f"The input lacks {listing(sources)}"
        batches = (batch for unit in chain.units for batch in chain.read(unit, labeller.columns))
        if any(labeller(batch, Receipt("")).keep.any() for batch in batches):
            return None
        return f"No row has a value for {quote(labeller.weight or labeller.label)}"

    def _slices(
        self, rows: NewRows, sample: pa.RecordBatch, formats: ColumnFormats, time: str | None
    ) -> Iterator[Any]:
        """The config's, those of --by, and the days of the column that split the training rows."""
        if absent := [name for name in self._asked.options.slice_columns if not rows.has(name)]:
            self._notes.append(f"The input lacks {listing(absent)}, so it is not sliced by that.")
        for entry in self._asked.options.slices:
            if not {*absent} & {*EvaluationOptions([entry]).slice_columns}:
                yield entry
        # The gate would take a second slicing by the same column for the config's.
        sliced = {s[0].column for s in self._asked.options.slicings if len(s) == 1}
        for name in dict.fromkeys([*self._asked.by, *filter(None, [time])]):
            if name in sliced:
                continue
            kind, values = typed(formats[name]).type, sample[name]
            if kind in ("date", "time"):
                classes = len(self._model.predictor.model.target.classes)
                keys = TimeColumn.of(name, values.type, formats[name], None).keys(sample)
                days = len(np.unique(keys // DAY))
                if name in self._asked.by or 2 * days < most_slices(classes):
                    yield {name: "day"}
            elif (
                kind in _MOST_VALUES
                and not is_list(values.type)
                and len(values.unique()) > _MOST_VALUES[kind]
            ):
                yield {name: {"buckets": _BUCKETS}}
            else:
                yield name

    def _judged(
        self, examples: Examples, slices: Sequence[Any]
    ) -> tuple[dict[str, Any], Counter[str]]:
        """Only the gate's own limits apply. It has no other model to compare with."""
        gated = self._asked.options
        gate = DEFAULT_GATE if gated.gate == DEFAULT_GATE else NO_GATE
        options = EvaluationOptions(slices, gate, MOST_SLICES)
        job = EvaluationJob(options, Splits([examples], [EVAL]), self._model, self._labeller)
        ledger, result = evaluate(job, self._parallelism, self._work_dir / "evaluation")
        if limits := [rule for rule in gated.thresholds if rule.kind in ABSOLUTE]:
            slicings = [[dimension.column for dimension in s] for s in gated.slicings]
            gated_slices = [s for s in result["slices"] if [*s["slice"]] in slicings]
            whole = {"slice": {}, "rows": result["rows"], "metrics": result["metrics"]}
            checks, failures, notes = check_thresholds(limits, [whole, *gated_slices], None)
            result |= {"blessed": not failures, "checks": checks, "failures": failures}
            self._notes += notes
        unknown = ledger.total.rows_dropped.get(UNKNOWN_CLASS, 0)
        if result["checks"] and unknown > MOST_UNKNOWN * (result["rows"] + unknown):
            description = (
                f"{unknown:,} rows have a class that the model does not know, and the metrics "
                "leave them out. Check how the label is written, or train on the new classes."
            )
            failure: dict[str, Any] = {"metric": None, "slice": {}, "description": description}
            result |= {"blessed": False, "failures": [failure, *result["failures"]]}
            result["checks"] += 1
        if gated.needs_baseline:
            self._notes.append("The gate's max_increase and max_decrease apply only in a run.")
        return result, Counter(ledger.total.rows_dropped)

    def _on_training_rows(
        self, sample: pa.RecordBatch, formats: ColumnFormats, time: str | None
    ) -> Iterator[str]:
        if time and (last := self._selection.get("trained_until")) is not None:
            keys = TimeColumn.of(time, sample[time].type, formats[time], None).keys(sample)
            if share := np.mean((keys <= last) & (keys != NO_TIME)):
                yield (
                    f"{max(share, 0.01):.0%} of these rows are no later than the training rows. "
                    "If the model learned them, the figures flatter it."
                )
